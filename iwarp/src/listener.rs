use std::{
    fmt, io,
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use crate::{
    Backend, Config, Error, Incoming, Reason, Result,
    address::resolve,
    reactor::{Driven, Io, Reactor, mio_source},
    rnic, tcp,
};

/// Waits for initiators, and gives each one's Request to the application.
///
/// A client that is slow, silent or not an iWARP peer holds up no other and is never seen here: it
/// is dropped, with a `tracing` event. A listener has no thread, and works only within its calls.
pub struct Listener {
    reactor: Reactor<Acceptors>,
    address: SocketAddr,
}

/// One back end or, on a wildcard address, perhaps both.
struct Acceptors {
    /// With the reason why those who come this way are not offloaded.
    tcp: Option<(tcp::Acceptor, Reason)>,
    rnic: Option<rnic::Acceptor>,
    /// They take turns.
    rnic_first: bool,
}

impl Listener {
    /// Listens on the first of the addresses that works. Connections get `config`, unless it is
    /// [changed](Incoming::configure) for one.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        let addresses = resolve(address)?;
        let mut bound = Acceptors::bind(addresses[0], config);
        for &address in &addresses[1..] {
            bound = bound.or_else(|_| Acceptors::bind(address, config));
        }
        let (acceptors, address) = bound?;
        let failed = |cause| Error::io("creating a listener", cause);
        let reactor = Reactor::new(acceptors, false, None).map_err(failed)?;
        let locked = reactor.lock();
        locked.state.register(&locked.io).map_err(failed)?;
        drop(locked);
        Ok(Self { reactor, address })
    }

    /// The address, with the port that the system chose if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next Request.
    pub fn accept(&self) -> Result<Incoming> {
        self.accept_timeout(Duration::MAX)
    }

    /// Waits for the next Request, or fails with [`Error::Elapsed`].
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Incoming> {
        let timeout = Some(timeout).filter(|&timeout| timeout != Duration::MAX);
        self.reactor.wait(timeout, Acceptors::pop).ok_or(Error::Elapsed { held: false })
    }

    /// The next Request, if one is in. Never blocks.
    pub fn try_accept(&self) -> Option<Incoming> {
        self.reactor.lock().poll(Acceptors::pop)
    }

    /// Waits for the next Request on tokio. Dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self) -> Result<Incoming> {
        self.reactor.wait_async(Acceptors::pop).await
    }

    fn reactor(&self) -> &Reactor<Acceptors> {
        &self.reactor
    }
}

mio_source! {
    /// On each event, call [`try_accept`](Listener::try_accept) until it gives `None`.
    Listener
}

impl Acceptors {
    fn bind(address: SocketAddr, config: &Config) -> Result<(Self, SocketAddr)> {
        let (tcp, rnic, address) =
            if config.backend == Backend::Auto && address.ip().is_unspecified() {
                // TCP has every interface, and a card takes what comes to its own before TCP sees it.
                let (tcp, address) = tcp::Acceptor::bind(address, config)?;
                let (rnic, reason) = match rnic::listen(address, config) {
                    Ok((rnic, _)) => (Some(rnic), Reason::NotOnDevice(address.ip())),
                    Err(reason) => (None, reason),
                };
                (Some((tcp, reason)), rnic, address)
            } else {
                match rnic::listen(address, config) {
                    Ok((rnic, address)) => (None, Some(rnic), address),
                    Err(reason) => {
                        let reason = config.backend.fall_back(reason)?;
                        let (tcp, address) = tcp::Acceptor::bind(address, config)?;
                        (Some((tcp, reason)), None, address)
                    }
                }
            };
        Ok((Self { tcp, rnic, rnic_first: false }, address))
    }

    fn register(&self, io: &Io) -> io::Result<()> {
        self.tcp.iter().try_for_each(|(tcp, _)| tcp.register(io))?;
        self.rnic.iter().try_for_each(|rnic| rnic.register(io))
    }

    fn pop(&mut self) -> Option<Incoming> {
        let mut tcp = || {
            let (tcp, reason) = self.tcp.as_mut()?;
            Some(tcp.pop()?.because(reason.clone()))
        };
        let mut rnic = || self.rnic.as_mut()?.pop();
        let incoming = match self.rnic_first {
            true => rnic().or_else(tcp),
            false => tcp().or_else(rnic),
        }?;
        self.rnic_first = incoming.backend() == Backend::Tcp;
        Some(incoming)
    }
}

impl Driven for Acceptors {
    fn handle_event(&mut self, event: &mio::event::Event) {
        match (event.token(), &mut self.tcp, &mut self.rnic) {
            (rnic::Acceptor::TOKEN, _, Some(rnic)) => rnic.handle_event(),
            (_, Some((tcp, _)), _) => tcp.handle_event(event),
            _ => {}
        }
    }

    fn run(&mut self, io: &mut Io) {
        io.changed |= self.rnic.as_ref().is_some_and(rnic::Acceptor::is_readable);
        if let Some((tcp, _)) = &mut self.tcp {
            tcp.run(io);
        }
    }

    fn is_busy(&self) -> bool {
        self.tcp.as_ref().is_some_and(|(tcp, _)| tcp.is_busy())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
