use std::{
    fmt,
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp::{CompletionQueue, Config, Incoming, Outgoing, Result, sim};

use crate::{socket::Socket, world::World};

/// One of the two machines of a [`Network`](crate::Network). Either can connect to the other, any
/// number of times.
///
/// Use it, its queue and its connections only from the code that it was given to. A loop that
/// polls must [`sleep`](Self::sleep) too, or the other host never runs.
pub struct Host {
    clock: Arc<Clock>,
    queue: CompletionQueue,
}

struct Clock {
    world: Arc<World>,
    side: usize,
}

impl Host {
    /// The queue for all of this host's connections. Its timeouts go by the virtual clock.
    pub fn queue(&self) -> &CompletionQueue {
        &self.queue
    }

    /// Opens a stream to the other host, in place of [`Outgoing::new`].
    pub fn outgoing(&self, config: &Config) -> Result<Outgoing> {
        let socket = Socket::connect(&self.clock.world, self.clock.side);
        sim::outgoing(Box::new(socket), &self.queue, config)
    }

    /// Waits for the other host's next Request, in place of [`iwarp::Listener::accept`]. Gives
    /// `None` once that host's code has returned and no Request is left.
    pub fn accept(&self, config: &Config) -> Option<Result<Incoming>> {
        let Clock { world, side } = &*self.clock;
        let socket = loop {
            match Socket::accept(world, *side) {
                Some(socket) => break socket,
                None if world.lock().sides[1 - side].returned => return None,
                None => _ = self.serve(None),
            }
        };
        let mut responder = sim::Responder::new(Box::new(socket), config);
        loop {
            match responder.poll().transpose() {
                None => _ = self.serve(None),
                incoming => return incoming,
            }
        }
    }

    /// Lets virtual time pass. The peer's Reads and Writes are served meanwhile.
    pub fn sleep(&self, time: Duration) {
        let until = self.now() + time;
        while self.serve(Some(until)) && self.now() < until {}
    }

    /// The virtual time, in place of [`Instant::now`].
    pub fn now(&self) -> Instant {
        sim::Clock::now(&*self.clock)
    }

    pub(crate) fn new(world: &Arc<World>, side: usize) -> Self {
        let clock = Arc::new(Clock { world: world.clone(), side });
        let queue = sim::queue(clock.clone()).unwrap_or_else(|error| panic!("{error}"));
        Self { clock, queue }
    }

    /// Runs `code` in its turns, and then serves what it left open. Gives `None` if it panicked.
    pub(crate) fn run<T>(&self, code: impl FnOnce(&Self) -> T) -> Option<T> {
        let Clock { world, side } = &*self.clock;
        world.await_turn(*side);
        let result = self.catch(|| code(self));
        let mut state = world.lock();
        let now = state.now;
        state.sides[*side].returned = true;
        state.sides[1 - side].alarms.insert(now);
        drop(state);
        if self.catch(|| while self.serve(None) {}).is_none() {
            // The queue itself has panicked, and the other host still needs its turns.
            while world.pause(*side, None) {}
        }
        result
    }

    fn catch<T>(&self, code: impl FnOnce() -> T) -> Option<T> {
        let result = panic::catch_unwind(AssertUnwindSafe(code));
        result.map_err(|cause| _ = self.clock.world.lock().panic.get_or_insert(cause)).ok()
    }

    /// Does the worker thread's job for one turn. Gives false once the run is over.
    fn serve(&self, until: Option<Instant>) -> bool {
        let deadline = sim::drive(&self.queue).into_iter().chain(until).min();
        self.clock.world.pause(self.clock.side, deadline)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.clock.side).finish()
    }
}

impl sim::Clock for Clock {
    fn now(&self) -> Instant {
        self.world.now()
    }

    fn idle(&self, until: Option<Instant>) {
        assert!(self.world.pause(self.side, until), "a wait after the network's run is over");
    }

    fn suspend(&self) {
        panic!(
            "nothing would wake a task that waits on a `Host`: run async code with `Network::block_on`"
        );
    }

    fn key(&self) -> [u8; 16] {
        self.world.key()
    }
}
