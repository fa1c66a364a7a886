//! Whoever waits does the work.
//!
//! A [`Reactor`] is some state under one lock, with the epoll instance that feeds it. A thread
//! that polls or waits drives the state itself. Of several waiting threads, one sleeps in epoll and
//! the others on a condition variable.

mod helper;
mod io;
mod source;
mod timer;
#[cfg(feature = "tokio")]
mod tokio;

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use mio::{Events, Poll, Registry, Token};
use nix::sys::eventfd::EventFd;
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use self::{helper::spawn_helper, io::Io, source::mio_source};
use crate::sim::Clock;

/// The state that a reactor drives.
pub(crate) trait Driven: Send + 'static {
    fn handle_event(&mut self, event: &mio::event::Event);

    /// Offers to do a spinning application's turn in a quicker way. Gives whether that is done.
    fn skim(&mut self, _io: &mut Io) -> bool {
        false
    }

    /// Offers to look for input directly, which is cheaper than asking epoll first. Gives whether
    /// that makes epoll needless for this turn.
    fn probe(&mut self, _io: &Io) -> bool {
        false
    }

    /// Does a bounded amount of the work that is due.
    fn run(&mut self, io: &mut Io);

    /// Whether `run` has work without any event.
    fn is_busy(&self) -> bool;

    /// Whether nothing is left to drive once the application has let go.
    fn is_drained(&self) -> bool {
        true
    }
}

pub(crate) struct Reactor<S> {
    #[cfg(feature = "tokio")]
    tokio: std::sync::OnceLock<::tokio::io::unix::AsyncFd<Arc<Registry>>>,
    #[cfg(feature = "tokio")]
    tasks: ::tokio::sync::Notify,
    inner: Mutex<Inner<S>>,
    followers: Condvar,
    waker: mio::Waker,
    /// Shared rather than duplicated: with a queue for each connection, descriptors add up.
    epoll: Arc<Registry>,
    /// Present if there is a helper.
    lease_timer: Option<timer::Timer>,
}

pub(crate) struct Inner<S> {
    pub(crate) state: S,
    pub(crate) io: Io,
    /// Absent while a thread sleeps in it.
    poller: Option<Box<(Poll, Events)>>,
    /// Somebody may have begun to wait since all were last woken.
    awaited: bool,
    /// The thread in `poller` has been told to wake.
    woken: bool,
    /// Epoll may hold more events than were taken. An outer loop gets no edge for those.
    overflowed: bool,
    followers: usize,
    #[cfg(feature = "tokio")]
    tasks_waiting: bool,
    /// The application's own loop, or tokio, waits for this reactor.
    nested: bool,
    /// Tells the application's own loop of what epoll cannot: results that are already in hand.
    bell: Option<EventFd>,
    /// That loop has been told that there is nothing, and will not ask again unprompted.
    bell_armed: bool,
    lease: helper::Lease,
    abandoned: bool,
}

/// The lock on a reactor. Letting go wakes whoever should know of what changed.
pub(crate) struct Locked<'a, S: Driven> {
    reactor: &'a Reactor<S>,
    inner: MutexGuard<'a, Inner<S>>,
}

const WAKER: Token = Token(usize::MAX);
const TIMER: Token = Token(usize::MAX - 1);

impl<S: Driven> Reactor<S> {
    pub(crate) fn new(
        state: S,
        helper: bool,
        clock: Option<Arc<dyn Clock>>,
    ) -> std::io::Result<Self> {
        let poll = Poll::new()?;
        let epoll = Arc::new(poll.registry().try_clone()?);
        Ok(Self {
            #[cfg(feature = "tokio")]
            tokio: Default::default(),
            #[cfg(feature = "tokio")]
            tasks: Default::default(),
            followers: Condvar::new(),
            waker: mio::Waker::new(poll.registry(), WAKER)?,
            epoll: epoll.clone(),
            lease_timer: helper.then(timer::Timer::new).transpose()?,
            inner: Mutex::new(Inner {
                state,
                io: Io::new(epoll, clock)?,
                poller: Some(Box::new((poll, Events::with_capacity(256)))),
                awaited: false,
                woken: false,
                overflowed: false,
                followers: 0,
                #[cfg(feature = "tokio")]
                tasks_waiting: false,
                nested: false,
                bell: None,
                bell_armed: false,
                lease: Default::default(),
                abandoned: false,
            }),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, S> {
        Locked { reactor: self, inner: self.inner.lock() }
    }

    /// Drives the state until `ready` gives something, or `timeout` has passed.
    pub(crate) fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut ready: impl FnMut(&mut S) -> Option<T>,
    ) -> Option<T> {
        let mut locked = self.lock();
        if let Some(value) = ready(&mut locked.state) {
            return Some(value);
        }
        let deadline = timeout.and_then(|timeout| locked.io.now().checked_add(timeout));
        let mut left = timeout;
        loop {
            if let Some(value) = locked.block(left, &mut ready) {
                return Some(value);
            }
            left = deadline.map(|deadline| deadline.saturating_duration_since(locked.io.now()));
            if left == Some(Duration::ZERO) {
                return None;
            }
        }
    }
}

impl<S: Driven> Locked<'_, S> {
    /// What `ready` gives, after one turn if it has nothing at first.
    #[inline(always)]
    pub(crate) fn poll<T>(&mut self, mut ready: impl FnMut(&mut S) -> Option<T>) -> Option<T> {
        let mut value = ready(&mut self.state);
        if value.is_none() {
            self.io.spinning = !self.nested;
            let inner = &mut *self.inner;
            match inner.io.spinning && inner.state.skim(&mut inner.io) {
                true => self.note_application(),
                false => self.turn(),
            }
            self.io.spinning = false;
            value = ready(&mut self.state);
        }
        if self.bell.is_some() {
            self.bell_armed = value.is_none();
            self.awaited |= self.bell_armed;
        }
        value
    }

    /// Drives the state once, without blocking, for the application.
    pub(crate) fn turn(&mut self) {
        self.note_application();
        let inner = &mut *self.inner;
        if !inner.state.probe(&inner.io) || inner.overflowed {
            self.take_events();
        }
        self.run();
    }

    /// Empties epoll, unless a thread that sleeps in it is about to.
    fn take_events(&mut self) {
        if let Some(mut poller) = self.poller.take() {
            collect(&mut poller, Some(Duration::ZERO));
            self.dispatch(poller);
        }
    }

    fn run(&mut self) {
        let inner = &mut *self.inner;
        inner.state.run(&mut inner.io);
        // Now rather than at the unlock, so that a caller about to sleep is not woken by itself.
        self.announce();
    }

    /// One round of waiting, which may end for any reason.
    fn block<T>(
        &mut self,
        limit: Option<Duration>,
        ready: &mut impl FnMut(&mut S) -> Option<T>,
    ) -> Option<T> {
        if let Some(clock) = self.io.clock().cloned() {
            self.turn();
            let value = ready(&mut self.state);
            if value.is_none() && !self.state.is_busy() {
                let limit = limit.and_then(|limit| clock.now().checked_add(limit));
                let until = limit.into_iter().chain(self.io.deadline()).min();
                MutexGuard::unlocked(&mut self.inner, || clock.idle(until));
                self.turn();
            }
            return value.or_else(|| ready(&mut self.state));
        }
        if self.is_busy() {
            // A busy state never sleeps, so other threads get the lock here.
            MutexGuard::bump(&mut self.inner);
            self.turn();
        } else if let Some(mut poller) = self.poller.take() {
            self.note_application();
            self.awaited = true;
            MutexGuard::unlocked(&mut self.inner, || collect(&mut poller, limit));
            self.inner.dispatch(poller);
            self.note_application();
            // A follower must take over if this thread leaves.
            self.io.changed |= self.followers > 0;
            self.run();
        } else {
            self.inner.followers += 1;
            self.awaited = true;
            match limit {
                Some(limit) => _ = self.reactor.followers.wait_for(&mut self.inner, limit),
                None => self.reactor.followers.wait(&mut self.inner),
            }
            self.inner.followers -= 1;
        }
        ready(&mut self.state)
    }

    #[inline(always)]
    fn announce(&mut self) {
        let changed = std::mem::take(&mut self.io.changed);
        if self.awaited && (changed || self.is_busy()) {
            self.wake_all();
        }
    }

    #[inline(never)]
    fn wake_all(&mut self) {
        let inner = &mut *self.inner;
        // Writing to an eventfd of ours cannot fail: its counter is far from overflow.
        if inner.poller.is_none() && !std::mem::replace(&mut inner.woken, true) {
            _ = self.reactor.waker.wake();
        }
        if inner.followers > 0 {
            self.reactor.followers.notify_all();
        }
        #[cfg(feature = "tokio")]
        if std::mem::take(&mut inner.tasks_waiting) {
            self.reactor.tasks.notify_waiters();
        }
        if std::mem::take(&mut inner.bell_armed)
            && let Some(bell) = &inner.bell
        {
            _ = bell.write(1);
        }
        if self.is_busy() {
            self.wake_helper();
        }
        self.awaited = self.lease.is_helper_idle();
    }
}

impl<S: Driven> Inner<S> {
    /// Whether a turn is due that no new event will prompt.
    #[inline]
    fn is_busy(&self) -> bool {
        self.state.is_busy() || self.overflowed
    }

    fn dispatch(&mut self, poller: Box<(Poll, Events)>) {
        self.overflowed = poller.1.iter().count() == poller.1.capacity();
        for event in &poller.1 {
            match event.token() {
                WAKER => {}
                TIMER => self.io.handle_timer(),
                _ => self.state.handle_event(event),
            }
        }
        self.woken = false;
        self.poller = Some(poller);
    }
}

impl<S: Driven> Drop for Locked<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.announce();
    }
}

impl<S: Driven> Deref for Locked<'_, S> {
    type Target = Inner<S>;

    #[inline]
    fn deref(&self) -> &Inner<S> {
        &self.inner
    }
}

impl<S: Driven> DerefMut for Locked<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Inner<S> {
        &mut self.inner
    }
}

fn collect((poll, events): &mut (Poll, Events), limit: Option<Duration>) {
    // A valid epoll instance fails only for a signal, and the caller goes round again anyway.
    if poll.poll(events, limit).is_err() {
        events.clear();
    }
}
