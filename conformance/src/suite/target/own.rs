//! Our own stack as the target, through the library's public API. Its ULP is a copy of stock
//! rping's habits, or the case itself.

use std::{
    error::Error,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread,
    time::Duration,
};

use iwarp::{CompletionQueue, Config, Incoming, Listener, Outgoing};

use super::{
    driver::{Driver, Endpoint, Patience},
    own_app::OwnApp,
    own_rping::End,
    tcp::{self, TICK},
};
use crate::suite::{
    check::Check,
    options::Options,
    role::Role,
    ulp::{App, Application, Settings},
};

/// The stack, behind a relay that is given each connection to it.
pub(super) struct Own(pub(super) Box<dyn Fn(TcpStream, Role) -> TcpStream + Send + Sync>);

/// The stack, for the length of one case.
struct Stack<'a> {
    own: &'a Own,
    role: Role,
    ulp: Ulp,
    timeout: Duration,
    /// The listener's thread ends when this is dropped.
    listener: Option<Arc<SocketAddr>>,
}

/// What the stack's ULP does at startup.
#[derive(Clone)]
struct Ulp {
    config: Config,
    settings: Settings,
    /// Where the connection goes, if the case is to be the ULP.
    case: Option<Sender<End>>,
}

impl Driver for Own {
    fn plays(&self, _: Role) -> bool {
        true
    }

    fn application(&self) -> Application {
        Application::Own
    }

    fn describe(&self) -> String {
        "this stack, on loopback".to_owned()
    }

    fn prepare(
        &self,
        role: Role,
        settings: &Settings,
        options: &Options,
    ) -> Box<dyn Endpoint + '_> {
        let ulp = Ulp { config: config(settings, options), settings: settings.clone(), case: None };
        Box::new(Stack { own: self, role, ulp, timeout: options.timeout, listener: None })
    }
}

impl Endpoint for Stack<'_> {
    fn connect(&mut self, patience: &Patience<'_>) -> Result<TcpStream, String> {
        let stream = self.open(patience).map_err(|it| format!("setting up our own stack: {it}"))?;
        Ok((self.own.0)(stream, self.role))
    }

    fn direct(&mut self) -> Check<Box<dyn App>> {
        let (sender, arrival) = mpsc::channel();
        self.ulp.case = Some(sender);
        Ok(Box::new(OwnApp::new(arrival, self.timeout)))
    }
}

impl Stack<'_> {
    fn open(&mut self, patience: &Patience<'_>) -> Result<TcpStream, Box<dyn Error>> {
        const LOOPBACK: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
        let ulp = self.ulp.clone();
        if self.role == Role::Initiator {
            let listener = TcpListener::bind(LOOPBACK)?;
            ulp.initiate(listener.local_addr()?)?;
            return Ok(tcp::accept(&listener, &Patience { busy: &|| false, ..*patience })?);
        }
        if let Some(address) = &self.listener {
            return Ok(TcpStream::connect(**address)?);
        }
        let listener = Listener::bind(LOOPBACK, &ulp.config)?;
        let wanted = Arc::downgrade(self.listener.insert(Arc::new(listener.local_addr())));
        thread::spawn(move || {
            while wanted.strong_count() > 0 {
                // The case sees a failure here as a Reply that does not come.
                let _ = listener.accept_timeout(TICK).and_then(|it| ulp.respond(it));
            }
        });
        self.open(patience)
    }
}

impl Ulp {
    fn respond(&self, incoming: Incoming) -> iwarp::Result<()> {
        if self.settings.rejects {
            return incoming.reject(self.settings.private_data).map(drop);
        }
        let queue = CompletionQueue::new()?;
        let connection = incoming.accept(&queue, self.settings.private_data)?;
        self.adopt(End { connection, queue }, End::serve);
        Ok(())
    }

    fn initiate(&self, address: SocketAddr) -> iwarp::Result<()> {
        let queue = CompletionQueue::new()?;
        let connection =
            Outgoing::new(address, &queue, &self.config)?.start(self.settings.private_data)?;
        self.adopt(End { connection, queue }, End::ping);
        Ok(())
    }

    fn adopt(&self, end: End, rping: fn(&End) -> Option<()>) {
        match &self.case {
            Some(case) => drop(case.send(end)),
            None => drop(thread::spawn(move || rping(&end))),
        }
    }
}

fn config(settings: &Settings, options: &Options) -> Config {
    // Longer than any wait of the suite's, so that they pass only where a case shortens them.
    let long = 4 * (options.timeout + options.quiet);
    let mut config = Config::default()
        .reconnect(false)
        .startup_timeout(settings.startup_timeout.unwrap_or(long))
        .receive_timeout(settings.receive_timeout.unwrap_or(long))
        .close_timeout(long);
    if let Some(crc) = settings.crc {
        config = config.crc(crc);
    }
    if let Some(markers) = settings.markers {
        config = config.markers(markers);
    }
    if let Some(rtr) = settings.rtr {
        config = config.rtr(rtr);
    }
    if let Some(ird) = settings.ird {
        config = config.read_limits(ird, 32);
    }
    config
}
