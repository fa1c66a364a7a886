use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    time::Duration,
};

use crate::{
    Config, Error, Incoming, Result,
    reactor::{Reactor, mio_source},
    tcp::Acceptor,
};

/// Waits for initiators, and gives each one's Request to the application.
///
/// A client that is slow, silent or not an iWARP peer holds up no other and is never seen here: it
/// is dropped, with a `tracing` event. A listener has no thread, and works only within its calls.
pub struct Listener {
    reactor: Reactor<Acceptor>,
    address: SocketAddr,
}

impl Listener {
    /// Listens on the first of the addresses that works. Connections get `config`, unless it is
    /// [changed](Incoming::configure) for one.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        let addresses = address
            .to_socket_addrs()
            .map_err(|cause| Error::io("resolving the address", cause))?;
        let (acceptor, address) = Acceptor::bind(addresses, config)?;
        let failed = |cause| Error::io("creating a listener", cause);
        let reactor = Reactor::new(acceptor, false, None).map_err(failed)?;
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
        self.reactor
            .wait(timeout, Acceptor::pop)
            .ok_or(Error::Elapsed { held: false })
    }

    /// The next Request, if one is in. Never blocks.
    pub fn try_accept(&self) -> Option<Incoming> {
        self.reactor.lock().poll(Acceptor::pop)
    }

    /// Waits for the next Request on tokio. Dropping the future loses nothing.
    #[cfg(feature = "tokio")]
    pub async fn accept_async(&self) -> Result<Incoming> {
        self.reactor.wait_async(Acceptor::pop).await
    }

    fn reactor(&self) -> &Reactor<Acceptor> {
        &self.reactor
    }
}

mio_source! {
    /// On each event, call [`try_accept`](Listener::try_accept) until it gives `None`.
    Listener
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}
