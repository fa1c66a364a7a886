//! The threads that drive shards while the application does not. A process has at most one for each
//! processor, and each ends with the last of its shards.

use std::{
    io,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::signal::{SigSet, SigmaskHow},
    unistd::Pid,
};
use slab::Slab;

use super::{
    poller::{Batch, DOORBELL, Poller, Timer},
    pool::Pool,
};
use crate::{
    fork::{PerProcess, Process},
    lingering::Lingering,
    sync::thread,
    workspace::{free_workspace, has_workspace},
};

/// What a worker drives.
pub(super) trait Served: Send + Sync {
    /// Gives whether there was work that a card would have done.
    fn serve(&self, cause: Cause) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The shard's poller has events.
    Events,
    /// Its [timer](Assignment::set_timer) rang.
    Timer,
}

/// One shard's place with a worker.
#[derive(Debug)]
pub(super) struct Assignment {
    worker: Arc<Worker>,
    key: usize,
    poller: Arc<Poller>,
    timer: Timer,
}

/// Ends the thread as it is dropped.
#[derive(Debug)]
struct Worker(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    poller: Poller,
    shards: Mutex<Slab<Option<Weak<dyn Served>>>>,
    process: Process,
}

/// Set in the token of a shard's timer.
const TIMER: u64 = 1 << 32;

/// A worker that has had nothing to do for this long frees its working memory.
const IDLE: Duration = Duration::from_millis(600);

/// How many processors this process may use.
pub(super) fn processors() -> usize {
    let count =
        |set: CpuSet| (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).count();
    affinity().map_or(1, count).max(1)
}

impl Assignment {
    /// Has the least busy worker watch `poller`, once there is a shard to [`serve`](Self::serve).
    pub(super) fn new(poller: &Arc<Poller>) -> io::Result<Self> {
        static WORKERS: PerProcess<Pool<Worker>> = PerProcess::new();
        let worker = WORKERS.get().take(processors(), Worker::spawn)?;
        let key = worker.0.shards().insert(None);
        let timer = worker.0.poller.add_timer(key as u64 | TIMER);
        let timer = timer.inspect_err(|_| _ = worker.0.shards().remove(key))?;
        let assignment = Self { worker, key, poller: poller.clone(), timer };
        assignment.worker.0.poller.nest(poller, key as u64)?;
        Ok(assignment)
    }

    pub(super) fn serve(&self, shard: Weak<dyn Served>) {
        self.worker.0.shards()[self.key] = Some(shard);
    }

    pub(super) fn watch(&self, watched: bool) {
        self.worker.0.poller.watch(&self.poller, self.key as u64, watched);
    }

    pub(super) fn set_timer(&self, delay: Duration) {
        self.timer.set(delay);
    }
}

impl Drop for Assignment {
    fn drop(&mut self) {
        let shared = &self.worker.0;
        if !shared.process.is_ancestor() {
            // Closing alone would leave them registered if a forked child still shared them.
            shared.poller.unnest(&self.poller, &self.timer);
            shared.shards().remove(self.key);
        }
    }
}

impl Worker {
    fn spawn() -> io::Result<Arc<Self>> {
        let (poller, process) = (Poller::new()?, Process::current());
        let worker = Self(Arc::new(Shared { poller, shards: Mutex::default(), process }));
        let shared = worker.0.clone();
        // A thread inherits its signal mask, and no signal of the application's is for this one.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let spawned =
            thread::Builder::new().name("iwarp-worker".into()).spawn(move || shared.run());
        mask.thread_set_mask()?;
        spawned.map(|_| Arc::new(worker))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.0.process.is_ancestor() {
            self.0.poller.ring();
        }
    }
}

impl Shared {
    fn run(&self) {
        // It serves the whole process, even if the thread that happened to start it is pinned.
        _ = affinity().map(|set| sched_setaffinity(Pid::from_raw(0), &set));
        let (mut batch, mut lingering, mut served) = (Batch::new(), Lingering::default(), false);
        loop {
            let look = || {
                self.poller.wait(&mut batch, Some(Duration::ZERO));
                batch.iter().next().is_some()
            };
            // A model's clock stands still.
            if !(std::mem::take(&mut served) && !cfg!(loom) && lingering.linger(Poller::now, look))
            {
                self.poller.wait(&mut batch, has_workspace().then_some(IDLE));
            }
            if batch.iter().next().is_none() {
                free_workspace();
            }
            for (token, _) in batch.iter() {
                if token == DOORBELL {
                    return;
                }
                let shard = self.shards().get(token as u32 as usize).cloned().flatten();
                if let Some(shard) = shard.and_then(|shard| shard.upgrade()) {
                    served |=
                        shard.serve(if token & TIMER == 0 { Cause::Events } else { Cause::Timer });
                }
            }
        }
    }

    fn shards(&self) -> std::sync::MutexGuard<'_, Slab<Option<Weak<dyn Served>>>> {
        self.shards.lock().unwrap_or_else(|poison| poison.into_inner())
    }
}

/// That of the main thread, which is what `taskset` and MPI launchers set.
fn affinity() -> Option<CpuSet> {
    sched_getaffinity(Pid::this()).ok()
}
