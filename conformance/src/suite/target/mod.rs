//! What is tested. Each kind of target is one [`Driver`].

mod agent;
mod agent_app;
pub(super) mod driver;
mod own;
mod own_app;
mod own_rping;
mod remote;
mod rping;
mod tcp;

use std::{
    fmt, io,
    net::{SocketAddr, TcpListener, TcpStream},
    sync::OnceLock,
    time::Duration,
};

use iwarp_engine::port_mapper::Answerer;

use self::{agent::Agent, driver::Driver, own::Own, rping::Rping};
use super::role::Role;

/// The implementation under test.
pub struct Target {
    pub(super) driver: Box<dyn Driver>,
    pub(super) device: Option<String>,
    _port_mapper: Option<Answerer>,
}

impl Target {
    /// This project's stack, in both roles, on loopback. The suite plays its ULP too.
    pub fn own() -> Self {
        Self::own_behind(|stream, _| stream)
    }

    /// Like [`own`](Self::own), with something in between. `relay` is given each connection to the
    /// stack and the stack's role, and returns the connection that the suite is to use.
    pub fn own_behind(
        relay: impl Fn(TcpStream, Role) -> TcpStream + Send + Sync + 'static,
    ) -> Self {
        Self::new(Own(Box::new(relay))).device(concat!(
            "iwarp ",
            env!("CARGO_PKG_VERSION"),
            " over TCP"
        ))
    }

    /// A responder that runs `rping -s -P` at one of these addresses.
    pub fn responder(addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self::new(Rping::Server(addresses.into_iter().collect()))
    }

    /// An initiator that runs `rping -c` against `listener`, over and over. Beyond loopback, the target
    /// answers the initiator's port mapper.
    pub fn initiator(listener: TcpListener) -> Self {
        let _port_mapper = listener.local_addr().ok().and_then(Answerer::beside);
        Self { _port_mapper, ..Self::new(Rping::Client(listener, OnceLock::new())) }
    }

    /// The device under the [agent](crate::agent) at one of these addresses, in both roles. It fails
    /// unless the agent answers within `timeout`, and has an iWARP device that leads back here.
    pub fn agent(addresses: &[SocketAddr], timeout: Duration) -> io::Result<Self> {
        let (agent, device) = Agent::find(addresses, timeout)?;
        Ok(Self::new(agent).device(device))
    }

    /// Names the device for the report, such as `Chelsio T62100, firmware 1.27`. Only an agent can
    /// tell it otherwise.
    pub fn device(self, name: impl Into<String>) -> Self {
        Self { device: Some(name.into()), ..self }
    }

    /// Whether the target can be tested in `role`.
    pub fn plays(&self, role: Role) -> bool {
        self.driver.plays(role)
    }

    fn new(driver: impl Driver + 'static) -> Self {
        Self { driver: Box::new(driver), device: None, _port_mapper: None }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.driver.describe()).finish()
    }
}
