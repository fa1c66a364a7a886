use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use iwarp_engine::{self as engine, Shard, Signal, port_mapper::Answerer};

use crate::{
    address::resolve,
    backend::Backend,
    choice,
    config::Config,
    error::{Error, Reason, Result},
    incoming::Incoming,
    simulation,
    waiting::{Waiting, mio_source},
};

/// Waits for initiators, and gives each one's Request to the application.
///
/// A client that is slow, silent or not an iWARP peer holds up no other and is never seen here: it
/// is dropped, with a `tracing` event. A listener has no thread: it works within its calls, or on the tokio
/// runtime that waits for it. Once a task of another executor has waited, a worker thread serves it.
pub struct Listener {
    /// With the reason why those who come this way are not offloaded.
    tcp: Option<(engine::Listener, Reason)>,
    /// Beside it, or in its place.
    rnic: Option<choice::Acceptor>,
    _port_mapper: Option<Answerer>,
    /// They take turns.
    rnic_first: AtomicBool,
    /// In the place of both.
    simulated: Option<simulation::Listener>,
    on_request: Arc<Signal>,
    waiting: Waiting,
    address: SocketAddr,
    config: Config,
}

const PAST_THE_DEVICE: Reason =
    Reason::Setting("a connection that came through the host's own TCP");

impl Listener {
    /// Listens on the first of the addresses that works. Connections get `config`, unless it is
    /// [changed](Incoming::configure) for one.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        let addresses = resolve(address)?;
        let mut bound = Self::bind_one(addresses[0], config);
        for &address in &addresses[1..] {
            bound = bound.or_else(|_| Self::bind_one(address, config));
        }
        bound
    }

    /// [`bind`](Self::bind) on tokio, which a host name does not block.
    #[cfg(feature = "tokio")]
    pub async fn bind_async(
        address: impl tokio::net::ToSocketAddrs,
        config: &Config,
    ) -> Result<Self> {
        Self::bind(&crate::address::resolve_async(address).await?[..], config)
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
        self.waiting
            .wait(&self.on_request, timeout, || self.pop())?
            .ok_or(Error::Elapsed { held: false })
    }

    /// The next Request, if one is in. Never blocks.
    pub fn try_accept(&self) -> Option<Incoming> {
        self.waiting.check().inspect_err(|error| tracing::error!(%error, "cannot accept")).ok()?;
        self.pop().or_else(|| self.waiting.poll(&self.on_request, || self.pop()))
    }

    /// Waits for the next Request in a task. Dropping the future loses nothing.
    pub async fn accept_async(&self) -> Result<Incoming> {
        self.waiting.wait_async(&self.on_request, || self.pop()).await
    }

    fn bind_one(mut address: SocketAddr, config: &Config) -> Result<Self> {
        let shard = simulation::shard_or(Shard::without_worker)
            .map_err(|cause| Error::io("creating a listener", cause))?;
        let (waiting, on_request) = (Waiting::new(shard), Arc::<Signal>::default());
        let over_tcp = |address| {
            engine::Listener::bind(&waiting.shard, address, &config.engine, on_request.clone())
        };
        let offloaded = |address| choice::listen(address, config, &waiting.shard, &on_request);
        let mut simulated = None;
        let (tcp, rnic) = if let Some(simulation) = simulation::current() {
            let port = simulation.network.bind(address);
            let port =
                port.map_err(|cause| Error::io(format_args!("listening on {address}"), cause))?;
            address = port.local_addr();
            let on_request = on_request.clone();
            simulated =
                Some(simulation::Listener::new(&waiting.shard, port, &config.engine, on_request));
            (None, None)
        } else if config.backend == Backend::Auto && address.ip().is_unspecified() {
            // TCP has every interface, and a card takes what comes to its own before TCP sees it.
            let tcp = over_tcp(address)?;
            match offloaded(tcp.local_addr()) {
                Ok((rnic, _)) => (Some((tcp, Reason::NotOnDevice(address.ip()))), Some(rnic)),
                Err(reason) => (Some((tcp, reason)), None),
            }
        } else {
            match offloaded(address) {
                Ok((rnic, bound)) => {
                    address = bound;
                    let tcp =
                        match config.backend == Backend::Auto && config.receive_queue.is_none() {
                            true if rnic.takes_tcp_clients() => over_tcp(address).ok(),
                            true => Some(over_tcp(address)?),
                            false => None,
                        };
                    (tcp.map(|tcp| (tcp, PAST_THE_DEVICE)), Some(rnic))
                }
                Err(reason) => {
                    let reason = config.backend.fall_back(reason)?;
                    (Some((over_tcp(address)?, reason)), None)
                }
            }
        };
        let address = tcp.as_ref().map_or(address, |(tcp, _)| tcp.local_addr());
        Ok(Self {
            tcp,
            rnic,
            _port_mapper: config.answer_port_mapper.then(|| Answerer::beside(address)).flatten(),
            rnic_first: false.into(),
            simulated,
            on_request,
            waiting,
            address,
            config: config.clone(),
        })
    }

    fn pop(&self) -> Option<Incoming> {
        if let Some(simulated) = &self.simulated {
            return Some(Incoming::new(simulated.pop()?, &self.config));
        }
        let tcp = || {
            let (tcp, reason) = self.tcp.as_ref()?;
            Some(Incoming::new(tcp.pop()?, &self.config).because(reason.clone()))
        };
        let rnic = || {
            let (request, reason) = self.rnic.as_ref()?.pop(&self.config)?;
            Some(Incoming::offloaded(request, &self.config, reason))
        };
        let incoming = match self.rnic_first.load(Ordering::Relaxed) {
            true => rnic().or_else(tcp),
            false => tcp().or_else(rnic),
        }?;
        self.rnic_first.store(incoming.backend() == Backend::Tcp, Ordering::Relaxed);
        Some(incoming)
    }

    fn waiting(&self) -> (&Waiting, &Signal) {
        (&self.waiting, &self.on_request)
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
