//! The two ways to run code on a network.

use std::{panic, sync::Arc, thread};

use crate::{Host, Network, runtime, world::World};

impl Network {
    /// Runs async code, with any number of hosts, and gives what it returns.
    ///
    /// The code is the real thing: it makes its queues, listeners, connections and channels as it does in
    /// production, spawns tokio tasks and uses `tokio::time`. A host is an address. A listener may bind any,
    /// and an initiator has its [`source_address`](iwarp::Config::source_address), or else one that all such
    /// share. No socket is opened.
    ///
    /// It all runs on the calling thread, and time passes, in whole milliseconds, only when every task
    /// waits. A `tokio::select!` must be `biased` for a seed to replay. Tasks that are left are dropped.
    ///
    /// # Panics
    ///
    /// If `future` does, if it makes a call of `iwarp` that has to block, if it deadlocks, or if it is still
    /// going after a day of virtual time.
    pub fn block_on<F: Future>(self, future: F) -> F::Output {
        runtime::block_on(self, future)
    }

    /// Runs `first` and `second`, each on a [`Host`] of its own, and gives what they return.
    ///
    /// Each has a thread, but only one runs at a time: until it blocks on its host's queue, on a
    /// connection, or in a call of [`Host`]. Time passes only then.
    ///
    /// # Panics
    ///
    /// If either does, if they deadlock, or if they are still going after a day of virtual time.
    pub fn run<A: Send, B: Send>(
        self,
        first: impl FnOnce(&Host) -> A + Send,
        second: impl FnOnce(&Host) -> B + Send,
    ) -> (A, B) {
        let world = Arc::new(World::new(self));
        let hosts = [0, 1].map(|side| Host::new(&world, side));
        let results = thread::scope(|scope| {
            let second = scope.spawn(|| hosts[1].run(second));
            (hosts[0].run(first), second.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        let cause = world.lock().panic.take();
        match (results, cause) {
            ((Some(first), Some(second)), None) => (first, second),
            (_, cause) => panic::resume_unwind(cause.expect("a host with no result has panicked")),
        }
    }
}
