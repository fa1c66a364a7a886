//! A network that stands in for the kernel's, for all that one thread does.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    marker::PhantomData,
    mem,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use iwarp_engine::{
    self as engine, ByteStream, Caller, Clock, Events, Greeting, Next, Ran, Registration, Request,
    Shard, Signal, Task, Transport, Turn,
};

/// What a [`Simulation`] has in place of TCP.
pub trait Network: Clock {
    /// Opens a stream to the first of `addresses` that listens: there is at least one. If none does, the
    /// stream fails.
    fn connect(&self, source: Option<IpAddr>, addresses: &[SocketAddr]) -> Box<dyn Transport>;

    /// Listens on `address`, or on any port if its own is 0.
    fn bind(&self, address: SocketAddr) -> io::Result<Box<dyn Port>>;
}

/// What stands in for a listening socket. Dropping it closes that.
pub trait Port: Send {
    /// The address that was bound.
    fn local_addr(&self) -> SocketAddr;

    /// The next client, if there is one. It is asked again at each turn.
    fn accept(&mut self) -> Option<Box<dyn Transport>>;
}

/// Queues, listeners and connections on a [`Network`], which are all driven together.
#[derive(Clone)]
pub struct Simulation {
    pub(crate) shard: Shard,
    pub(crate) network: Arc<dyn Network>,
}

/// A thread's stay in a [`Simulation`]. Dropping it ends the simulation's connections.
#[derive(Debug)]
pub struct Entered(PhantomData<*const ()>);

/// Reads the Requests of a port's clients.
pub(crate) struct Listener(Arc<Listening>);

struct Listening {
    clients: Mutex<Clients>,
    config: Arc<engine::Config>,
    registration: Registration,
    on_request: Arc<Signal>,
}

struct Clients {
    port: Box<dyn Port>,
    greetings: Vec<Greeting>,
    requests: VecDeque<Request>,
}

thread_local!(static CURRENT: RefCell<Option<Simulation>> = const { RefCell::new(None) });

impl Simulation {
    /// A simulation with nothing in it.
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self { shard: Shard::simulated(network.clone()), network }
    }

    /// Has the queues, listeners and connections that this thread makes in the usual way belong to the
    /// simulation, until the guard is dropped.
    ///
    /// # Panics
    ///
    /// If the thread is in one already.
    pub fn enter(&self) -> Entered {
        assert!(current().is_none(), "one simulation cannot run within another");
        CURRENT.set(Some(self.clone()));
        Entered(PhantomData)
    }

    /// Gives everything in it one turn.
    pub fn drive(&self) {
        self.shard.poll(Caller::Polling);
    }

    /// When to drive it again, even if no byte moves.
    pub fn next_turn(&self) -> Option<Instant> {
        self.shard.next_turn()
    }
}

/// The simulation that this thread is in.
pub(crate) fn current() -> Option<Simulation> {
    CURRENT.try_with(|it| it.borrow().clone()).ok()?
}

/// The shard of that simulation, or else what `real` makes.
pub(crate) fn shard_or(real: fn() -> io::Result<Shard>) -> io::Result<Shard> {
    current().map_or_else(real, |simulation| Ok(simulation.shard))
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.take().inspect(|simulation| simulation.shard.abandon());
    }
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulation").finish_non_exhaustive()
    }
}

impl Listener {
    pub(crate) fn new(
        shard: &Shard,
        port: Box<dyn Port>,
        config: &engine::Config,
        on_request: Arc<Signal>,
    ) -> Self {
        let clients =
            Mutex::new(Clients { port, greetings: Vec::new(), requests: VecDeque::new() });
        let (config, registration) = (Arc::new(config.clone()), shard.register());
        let task = Arc::new(Listening { clients, config, registration, on_request });
        task.registration.start(task.clone());
        Self(task)
    }

    pub(crate) fn pop(&self) -> Option<Request> {
        self.0.clients().requests.pop_front()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.registration.stop();
    }
}

impl Listening {
    fn clients(&self) -> MutexGuard<'_, Clients> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Task for Listening {
    fn run(&self, _: Events, _: Turn) -> Ran {
        let mut clients = self.clients();
        while let Some(transport) = clients.port.accept() {
            let stream = ByteStream::simulated(transport);
            clients.greetings.push(Greeting::new(stream, &[], self.config.clone()));
        }
        let before = clients.requests.len();
        for greeting in mem::take(&mut clients.greetings) {
            match greeting.poll() {
                Ok(Ok(request)) => clients.requests.push_back(request),
                Ok(Err(greeting)) => clients.greetings.push(greeting),
                Err(error) => tracing::info!(%error, "dropped a client"),
            }
        }
        let requested = clients.requests.len() > before;
        drop(clients);
        if requested {
            self.on_request.notify();
        }
        Ran { next: Next::Event, found_work: false }
    }
}
