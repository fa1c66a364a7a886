//! What stands in for epoll, timers and the clock under the model checker.
//!
//! Time stands still until a thread would sleep with a timer set. Then it jumps to that timer. The checker
//! runs that thread early and late, so a timer rings at any moment.

use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use super::task::Readiness;
use crate::sync::{Condvar, Mutex};

/// So few that a scenario can fill a batch.
pub(super) const MAX_EVENTS: usize = 2;

pub(super) const DOORBELL: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Poller {
    kernel: Arc<Mutex<Kernel>>,
    id: usize,
}

#[derive(Debug)]
pub(super) struct Timer(Poller, u64);

pub(super) struct Batch(Vec<u64>);

/// As the real poller has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Interest {
    Read,
    ReadWrite,
}

#[derive(Debug, Default)]
struct Kernel(Vec<Epoll>);

#[derive(Debug, Default)]
struct Epoll {
    edges: Vec<u64>,
    timers: Vec<(u64, Instant)>,
    nested: Vec<Nested>,
    woken: Arc<Condvar>,
}

#[derive(Clone, Copy, Debug)]
struct Nested {
    inner: usize,
    token: u64,
    trigger: Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Trigger {
    Never,
    Level,
    /// Only if an event has come since it was last looked at.
    Edge {
        fresh: bool,
    },
}

// The checker runs all its threads on one of the system's.
thread_local! {
    static KERNEL: RefCell<Weak<Mutex<Kernel>>> = RefCell::default();
    static NOW: Cell<Instant> = Cell::new(*START);
}

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let kernel = KERNEL.with_borrow(Weak::upgrade).unwrap_or_else(|| {
            NOW.set(*START);
            Arc::default()
        });
        KERNEL.set(Arc::downgrade(&kernel));
        let mut locked = kernel.lock();
        locked.0.push(Epoll::default());
        let id = locked.0.len() - 1;
        drop(locked);
        Ok(Self { kernel, id })
    }

    pub(super) fn now() -> Instant {
        NOW.get()
    }

    pub(super) fn add(&self, _: BorrowedFd<'_>, _: u64, _: Interest) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(super) fn remove(&self, _: BorrowedFd<'_>) {}

    pub(super) fn add_timer(&self, token: u64) -> io::Result<Timer> {
        Ok(Timer(Self { kernel: self.kernel.clone(), id: self.id }, token))
    }

    pub(super) fn nest(&self, inner: &Self, token: u64) -> io::Result<()> {
        self.watch(inner, token, true);
        Ok(())
    }

    /// As mio and tokio do it.
    pub(super) fn nest_edge_triggered(&self, inner: &Self) {
        self.set_trigger(inner, 0, Trigger::Edge { fresh: true });
    }

    pub(super) fn watch(&self, inner: &Self, token: u64, watched: bool) {
        self.set_trigger(inner, token, if watched { Trigger::Level } else { Trigger::Never });
    }

    pub(super) fn unnest(&self, inner: &Self, _: &Timer) {
        self.watch(inner, 0, false);
    }

    pub(super) fn ring(&self) {
        self.raise([DOORBELL]);
    }

    /// Gives each of `tokens` an edge, all at once.
    pub(super) fn raise(&self, tokens: impl IntoIterator<Item = u64>) {
        let mut kernel = self.kernel.lock();
        tokens.into_iter().for_each(|token| kernel.raise(self.id, token));
    }

    /// Any `limit` but zero is for ever, so that a timeout cannot hide a lost wake-up.
    pub(super) fn wait(&self, batch: &mut Batch, limit: Option<Duration>) {
        let mut kernel = self.kernel.lock();
        loop {
            batch.0 = kernel.take(self.id);
            if !batch.0.is_empty() || limit == Some(Duration::ZERO) {
                return;
            }
            if !kernel.ring_next_timer(self.id) {
                let woken = kernel.0[self.id].woken.clone();
                kernel = woken.wait(kernel, None);
            }
        }
    }

    fn set_trigger(&self, inner: &Self, token: u64, trigger: Trigger) {
        let mut kernel = self.kernel.lock();
        let Epoll { edges, timers, .. } = &kernel.0[inner.id];
        let due = trigger != Trigger::Never && edges.len() + timers.len() > 0;
        let outer = &mut kernel.0[self.id];
        outer.nested.retain(|nested| nested.inner != inner.id);
        outer.nested.push(Nested { inner: inner.id, token, trigger });
        if due {
            outer.woken.notify_all();
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        unreachable!("the model has no descriptors")
    }
}

impl Timer {
    /// As with a timerfd, that takes back an edge which nobody has seen.
    pub(super) fn set(&self, delay: Duration) {
        let Self(Poller { kernel, id }, token) = self;
        let mut kernel = kernel.lock();
        let epoll = &mut kernel.0[*id];
        epoll.edges.retain(|edge| edge != token);
        epoll.timers.retain(|timer| timer.0 != *token);
        epoll.timers.push((*token, NOW.get() + delay));
        kernel.wake(*id);
    }
}

impl Batch {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.len() >= MAX_EVENTS
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Readiness)> {
        self.0.iter().map(|&token| (token, Readiness::READABLE))
    }
}

impl Kernel {
    fn raise(&mut self, id: usize, token: u64) {
        if !self.0[id].edges.contains(&token) {
            self.0[id].edges.push(token);
        }
        for nested in self.0.iter_mut().flat_map(|outer| &mut outer.nested) {
            if let (true, Trigger::Edge { fresh }) = (nested.inner == id, &mut nested.trigger) {
                *fresh = true;
            }
        }
        self.wake(id);
    }

    fn wake(&self, id: usize) {
        for outer in (0..self.0.len()).filter(|&outer| self.heard_by(outer).any(|it| it == id)) {
            self.0[outer].woken.notify_all();
        }
    }

    /// The instances whose events wake a thread that sleeps in `id`.
    fn heard_by(&self, id: usize) -> impl Iterator<Item = usize> {
        let watched = self.0[id].nested.iter().filter(|it| it.trigger != Trigger::Never);
        watched.map(|nested| nested.inner).chain([id])
    }

    fn take(&mut self, id: usize) -> Vec<u64> {
        let edges = &mut self.0[id].edges;
        let mut tokens = Vec::from_iter(edges.drain(..edges.len().min(MAX_EVENTS)));
        for index in 0..self.0[id].nested.len() {
            let Nested { inner, token, trigger } = self.0[id].nested[index];
            let looks = matches!(trigger, Trigger::Level | Trigger::Edge { fresh: true });
            tokens.extend((looks && !self.0[inner].edges.is_empty()).then_some(token));
            if let Trigger::Edge { fresh } = &mut self.0[id].nested[index].trigger {
                *fresh = false;
            }
        }
        tokens
    }

    /// Gives whether there was one that `id` would hear.
    fn ring_next_timer(&mut self, id: usize) -> bool {
        let timers = |id: usize| self.0[id].timers.iter().map(move |&(token, at)| (at, id, token));
        let Some((at, id, token)) = self.heard_by(id).flat_map(timers).min() else {
            return false;
        };
        NOW.set(at.max(NOW.get()));
        self.0[id].timers.retain(|timer| timer.0 != token);
        self.raise(id, token);
        true
    }
}
