//! An epoll instance, with a doorbell and a timer in it.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
    timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
};

use super::task::Readiness;

/// The most events that one wait gives.
pub(super) const MAX_EVENTS: usize = 64;

/// The token of a poller's own doorbell.
pub(super) const DOORBELL: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Poller {
    epoll: Epoll,
    /// Never read: each write is an edge, and the count is far from overflow.
    doorbell: EventFd,
}

/// Gives an edge each time that it rings.
#[derive(Debug)]
pub(super) struct Timer(TimerFd);

/// The events of one wait.
pub(super) struct Batch {
    events: [EpollEvent; MAX_EVENTS],
    len: usize,
}

/// What a descriptor is watched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Each arrival of input.
    Read,
    /// That, and each time that room for output appears.
    ReadWrite,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            doorbell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
        };
        poller.add(poller.doorbell.as_fd(), DOORBELL, Interest::Read)?;
        Ok(poller)
    }

    /// The present, by the clock that timers go by.
    #[inline]
    pub(super) fn now() -> Instant {
        Instant::now()
    }

    pub(super) fn add(&self, fd: BorrowedFd<'_>, token: u64, interest: Interest) -> io::Result<()> {
        let mut flags = EpollFlags::EPOLLET | EpollFlags::EPOLLIN | EpollFlags::EPOLLRDHUP;
        flags.set(EpollFlags::EPOLLOUT, interest == Interest::ReadWrite);
        Ok(self.epoll.add(fd, EpollEvent::new(flags, token))?)
    }

    pub(super) fn remove(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not there, which is the aim.
        _ = self.epoll.delete(fd);
    }

    pub(super) fn add_timer(&self, token: u64) -> io::Result<Timer> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        self.add(timer.as_fd(), token, Interest::Read)?;
        Ok(Timer(timer))
    }

    /// Gives `token` for as long as `inner` has events and is [watched](Self::watch), as it is at first.
    pub(super) fn nest(&self, inner: &Self, token: u64) -> io::Result<()> {
        Ok(self.epoll.add(inner, EpollEvent::new(EpollFlags::EPOLLIN, token))?)
    }

    pub(super) fn watch(&self, inner: &Self, token: u64, watched: bool) {
        let flags = if watched { EpollFlags::EPOLLIN } else { EpollFlags::empty() };
        let changed = self.epoll.modify(inner, &mut EpollEvent::new(flags, token));
        changed.expect("changing what is registered allocates nothing");
    }

    pub(super) fn unnest(&self, inner: &Self, timer: &Timer) {
        self.remove(inner.as_fd());
        self.remove(timer.0.as_fd());
    }

    pub(super) fn ring(&self) {
        _ = self.doorbell.write(1);
    }

    /// Waits for events: without limit if `limit` is `None`. A signal ends the wait with none.
    #[inline]
    pub(super) fn wait(&self, batch: &mut Batch, limit: Option<Duration>) {
        let timeout = match limit {
            None => EpollTimeout::NONE,
            Some(Duration::ZERO) => EpollTimeout::ZERO,
            Some(limit) => {
                limit.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(EpollTimeout::MAX)
            }
        };
        batch.len = self.epoll.wait(&mut batch.events, timeout).unwrap_or(0);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Timer {
    pub(super) fn set(&self, delay: Duration) {
        // Zero would disarm it.
        let delay = Expiration::OneShot(delay.max(Duration::from_nanos(1)).into());
        self.0.set(delay, TimerSetTimeFlags::empty()).expect("a timerfd takes any positive delay");
    }
}

impl Batch {
    #[inline]
    pub(super) fn new() -> Self {
        Self { events: [const { EpollEvent::new(EpollFlags::empty(), 0) }; MAX_EVENTS], len: 0 }
    }

    /// Whether more events may have been left behind.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len == MAX_EVENTS
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Readiness)> {
        self.events[..self.len].iter().map(|event| {
            let has = |flags| event.events().intersects(flags);
            let failed = EpollFlags::EPOLLERR | EpollFlags::EPOLLHUP;
            let mut readiness = Readiness::empty();
            readiness.set(Readiness::CLOSED, has(failed | EpollFlags::EPOLLRDHUP));
            readiness.set(
                Readiness::READABLE,
                has(failed | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLIN),
            );
            readiness.set(Readiness::WRITABLE, has(failed | EpollFlags::EPOLLOUT));
            (event.data(), readiness)
        })
    }
}
