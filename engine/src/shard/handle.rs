//! A shard as its users hold it.

use std::{
    fmt, io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    driver::{Caller, Core, Source, Stay, Urgency},
    poller::{Interest, Poller},
    sleeper::Waiter,
    task::Task,
};
use crate::{
    activity::Activity,
    clock::Clock,
    signal::{Signal, WaiterId},
};

/// An epoll instance and timers, with the queue pairs and listeners that they drive.
///
/// A thread that [polls](Self::poll) or [waits](Self::wait) here does the I/O itself. On a
/// [shared](Self::shared) shard, a worker thread does it at all other times.
#[derive(Clone)]
pub struct Shard(pub(super) Arc<Core>);

/// One task's place in a shard.
#[derive(Debug)]
pub struct Registration {
    shard: Shard,
    key: usize,
}

/// A shard as a source of events in one of the application's own loops.
///
/// When its descriptor gives an edge, or its waker is woken, the loop calls [`Shard::poll`].
#[derive(Debug)]
pub struct EventLoop {
    shard: std::sync::Weak<Core>,
    poller: Arc<Poller>,
    id: WaiterId,
}

impl Shard {
    /// A new shard with no thread. Nothing moves unless the application polls or waits, and the
    /// application must [`abandon`](Self::abandon) it in the end.
    pub fn without_worker() -> io::Result<Self> {
        Ok(Self(Core::new(Source::kernel()?, None)))
    }

    /// Like [`without_worker`](Self::without_worker), for tasks that have no descriptors. Each is run
    /// in every turn, and waits and deadlines go by `clock`.
    pub fn simulated(clock: Arc<dyn Clock>) -> Self {
        Self(Core::new(Source::Simulated(clock), None))
    }

    /// Does one turn of the work that is due. Never blocks.
    #[inline]
    pub fn poll(&self, caller: Caller) {
        self.0.poll(caller);
    }

    /// Whether to [`poll`](Self::poll) even though there are completions to take, because the
    /// application has posted for long without a turn.
    #[inline]
    pub fn is_poll_overdue(&self) -> bool {
        self.0.activity.is_turn_overdue()
    }

    /// Drives the shard until `ready` gives something, or `timeout` has passed. `signal` must be
    /// notified whenever `ready` might.
    pub fn wait<T>(
        &self,
        signal: &Signal,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        Waiter::with(|waiter| {
            let start = self.now();
            let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
            let (mut stay, mut left) = (Stay::begin(&self.0, start), timeout);
            let value = loop {
                waiter.sleeper.reset();
                signal.register(waiter.id, &waiter.waker);
                let value = ready().or_else(|| {
                    stay.step(&waiter.sleeper, left);
                    ready()
                });
                if value.is_some() {
                    break value;
                }
                left = deadline.map(|deadline| deadline.saturating_duration_since(self.now()));
                if left == Some(Duration::ZERO) {
                    break None;
                }
            };
            signal.unregister(waiter.id);
            value
        })
    }

    /// Has the worker take over now, for an application that knows that it is about to sleep elsewhere.
    pub fn release(&self) {
        let mut state = self.0.lock();
        state.progress.release();
        self.0.hand_over(state);
    }

    /// Drops the tasks of a shard that has no worker to finish them.
    pub fn abandon(&self) {
        if self.0.worker.is_none() {
            let mut state = self.0.lock();
            let keys = state.schedule.keys().into_iter();
            let tasks: Vec<_> = keys.map(|key| state.schedule.replace(key, None)).collect();
            drop(state);
            drop(tasks);
        }
    }

    /// Makes room for a task, which is driven once it is [started](Registration::start).
    pub fn register(&self) -> Registration {
        Registration { shard: self.clone(), key: self.0.lock().schedule.reserve() }
    }

    /// Lets an event loop wait for this shard, unless it is simulated.
    pub fn attach(&self) -> Option<EventLoop> {
        let poller = self.0.source.poller()?.clone();
        self.0.lock().event_loops += 1;
        Some(EventLoop { shard: Arc::downgrade(&self.0), poller, id: WaiterId::unique() })
    }

    /// Whether it is [shared](Self::shared), and so has a worker thread.
    #[inline]
    pub fn has_worker(&self) -> bool {
        self.0.worker.is_some()
    }

    /// How many event loops are [attached](Self::attach).
    pub fn event_loops(&self) -> usize {
        self.0.lock().event_loops
    }

    /// When a turn is due, even if no event comes.
    pub fn next_turn(&self) -> Option<Instant> {
        let state = self.0.lock();
        if state.has_work() { Some(self.now()) } else { state.schedule.next_deadline() }
    }

    /// Whether a parent process made it. Then it must not be used.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.0.process.is_ancestor()
    }

    /// The present, by the shard's clock.
    #[inline]
    pub fn now(&self) -> Instant {
        self.0.source.now()
    }

    /// The clock of a simulated shard.
    #[inline]
    pub fn clock(&self) -> Option<&Arc<dyn Clock>> {
        match &self.0.source {
            Source::Simulated(clock) => Some(clock),
            Source::Kernel { .. } => None,
        }
    }

    /// Whether `other` is a handle to the same shard.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(crate) fn activity(&self) -> &Activity {
        &self.0.activity
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shard").field("worker", &self.0.worker.is_some()).finish_non_exhaustive()
    }
}

impl Registration {
    /// The shard.
    #[inline]
    pub fn shard(&self) -> &Shard {
        &self.shard
    }

    /// Has the shard keep `task`, and run it for its events, until it is [stopped](Self::stop). The
    /// task must own the registration, which then outlives each run.
    pub fn start(&self, task: Arc<dyn Task>) {
        let former = self.shard.0.lock().schedule.replace(self.key, Some(task));
        drop(former);
    }

    /// Has the shard let go of the task.
    pub fn stop(&self) {
        let state = if self.shard.is_inherited() {
            self.shard.0.try_lock()
        } else {
            Some(self.shard.0.lock())
        };
        let former = state.and_then(|mut state| state.schedule.replace(self.key, None));
        drop(former);
    }

    /// Asks for the edges of `fd`, which the task knows by the number `source`.
    pub fn watch(&self, fd: &impl AsFd, source: u32, interest: Interest) -> io::Result<()> {
        let poller = self.shard.0.source.poller().ok_or(io::ErrorKind::Unsupported)?;
        poller.add(fd.as_fd(), u64::from(source) << 32 | self.key as u64, interest)
    }

    /// Ends that. Closing `fd` is not enough, since a forked child may share it.
    pub fn unwatch(&self, fd: &impl AsFd) {
        self.shard.0.source.poller().inspect(|poller| poller.remove(fd.as_fd()));
    }

    /// Has the task run soon.
    pub fn wake(&self) {
        self.schedule(Urgency::Now);
    }

    /// Like [`wake`](Self::wake), for a task that takes what another has just made. If a turn is under way,
    /// it runs next in that turn, and no thread is woken.
    pub fn wake_next(&self) {
        self.shard.0.wake_next(self.key);
    }

    /// Has the task run when gathered posts leave.
    pub fn wake_soon(&self) {
        self.schedule(Urgency::Soon);
    }

    /// Has the task run once `deadline` has passed, in place of any other.
    pub fn set_deadline(&self, deadline: Option<Instant>) {
        self.shard.0.set_deadline(self.key, deadline);
    }

    pub(crate) fn schedule(&self, urgency: Urgency) {
        self.shard.0.wake(self.key, urgency);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.shard.is_inherited() {
            self.shard.0.lock().schedule.free(self.key);
        }
    }
}

impl EventLoop {
    /// The shard, unless all its users are gone.
    pub fn shard(&self) -> Option<Shard> {
        self.shard.upgrade().map(Shard)
    }

    /// Wakes `waker` once there is work that no event will prompt: at once, if there is now. The loop
    /// calls this before each sleep.
    pub fn wake_for_work(&self, waker: &Waker) {
        if let Some(core) = self.shard.upgrade() {
            core.on_work.register(self.id, waker);
            let work = core.lock().has_work();
            if work {
                core.on_work.notify();
            }
        }
    }

    /// Undoes [`wake_for_work`](Self::wake_for_work), for a loop that is awake.
    pub fn forget_waker(&self) {
        self.shard.upgrade().inspect(|core| core.on_work.unregister(self.id));
    }
}

impl AsFd for EventLoop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl AsRawFd for EventLoop {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        if let Some(core) = self.shard.upgrade().filter(|core| !core.process.is_ancestor()) {
            core.on_work.unregister(self.id);
            let mut state = core.lock();
            state.event_loops -= 1;
            state.progress.release();
            core.hand_over(state);
        }
    }
}
