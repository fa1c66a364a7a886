//! A foreign target under `iwarp agent`, which each case reaches by a side connection of its own.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream},
    rc::Rc,
    time::Duration,
};

use iwarp_engine::port_mapper::{self, Answerer};

use super::{
    agent_app::AgentApp,
    driver::{Driver, Endpoint, Patience},
    remote::Remote,
    tcp,
};
use crate::{
    agent::protocol::{Answer, Request, Setup},
    suite::{
        check::Check,
        options::Options,
        role::Role,
        ulp::{App, Application, Settings},
    },
};

pub(super) struct Agent {
    address: SocketAddr,
    /// Whether its host has a port mapper, which moves a card's listeners.
    maps_ports: bool,
    /// Lets its initiators go ahead at once, whatever port they ask about.
    _answerer: Option<Answerer>,
}

/// The agent, for the length of one case.
struct Visit {
    remote: Rc<Remote>,
    role: Role,
    setup: Setup,
    quiet: Duration,
    /// Where the agent listens for this case, once it does.
    listener: Option<SocketAddr>,
    maps_ports: bool,
}

/// The IRD and ORD, as far as the device has them. No case needs more.
const DEPTH: u8 = 8;

impl Agent {
    /// Finds the agent at one of `addresses`, and gives the description of its device too.
    pub(super) fn find(addresses: &[SocketAddr], timeout: Duration) -> io::Result<(Self, String)> {
        let stream = tcp::connect(addresses, timeout).map_err(io::Error::other)?;
        let address = stream.peer_addr()?;
        let remote = Remote::over(stream, timeout)?;
        let Answer::Device(device) = remote.call(&Request::Describe).map_err(io::Error::other)?
        else {
            return Err(io::Error::other("the agent named no device"));
        };
        let maps_ports = !address.ip().is_loopback() && port_mapper::is_present(address, timeout);
        let _answerer = remote.local_address().ok().and_then(Answerer::beside);
        Ok((Self { address, maps_ports, _answerer }, device))
    }
}

impl Driver for Agent {
    fn plays(&self, _: Role) -> bool {
        true
    }

    fn application(&self) -> Application {
        Application::Agent
    }

    fn describe(&self) -> String {
        format!("an agent at {}", self.address)
    }

    fn prepare(&self, role: Role, ulp: &Settings, options: &Options) -> Box<dyn Endpoint + '_> {
        // The other settings are the administrator's, and out of an application's reach.
        let setup = Setup {
            directed: false,
            rejects: ulp.rejects,
            private_data: ulp.private_data.to_vec(),
            ird: ulp.ird.map_or(DEPTH, |ird| ird.try_into().unwrap_or(u8::MAX)),
            ord: DEPTH,
            timeout: options.timeout.as_millis().try_into().unwrap_or(u32::MAX),
        };
        let remote = Rc::new(Remote::new(self.address, options.timeout));
        Box::new(Visit {
            remote,
            role,
            setup,
            quiet: options.quiet,
            listener: None,
            maps_ports: self.maps_ports,
        })
    }
}

impl Endpoint for Visit {
    fn connect(&mut self, patience: &Patience<'_>) -> Result<TcpStream, String> {
        match self.role {
            Role::Responder if self.maps_ports => {
                let address = self.listener()?;
                port_mapper::connect_mapped(address, patience.limit)
                    .map_err(|error| format!("connecting to {address}: {error}"))
            }
            Role::Responder => tcp::connect(&[self.listener()?], patience.limit),
            Role::Initiator => {
                let failed = |error| format!("listening for the agent: {error}");
                let listener = TcpListener::bind(self.remote.local_address()?).map_err(failed)?;
                let port = listener.local_addr().map_err(failed)?.port();
                self.remote.call(&Request::Connect(port, self.setup.clone()))?;
                tcp::accept(&listener, &Patience { busy: &|| false, ..*patience })
            }
        }
    }

    fn direct(&mut self) -> Check<Box<dyn App>> {
        (self.setup.directed, self.listener) = (true, None);
        Ok(Box::new(AgentApp { remote: self.remote.clone(), quiet: self.quiet }))
    }
}

impl Visit {
    fn listener(&mut self) -> Result<SocketAddr, String> {
        if let Some(address) = self.listener {
            return Ok(address);
        }
        let Answer::Port(port) = self.remote.call(&Request::Listen(self.setup.clone()))? else {
            return Err("the agent named no port".into());
        };
        let mut address = self.remote.address;
        address.set_port(port);
        Ok(*self.listener.insert(address))
    }
}
