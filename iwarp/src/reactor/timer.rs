//! A timer that is a descriptor, and so can be waited for beside others.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// Readable from when it rings until it is set or silenced.
pub(super) struct Timer(TimerFd);

impl Timer {
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        Ok(Self(TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?))
    }

    pub(super) fn set(&self, delay: Duration) {
        // Zero would disarm it.
        let delay = Expiration::OneShot(delay.max(Duration::from_nanos(1)).into());
        self.0.set(delay, TimerSetTimeFlags::empty()).expect("a timerfd takes any positive delay");
    }

    /// Forgets that it has rung, if it has.
    pub(super) fn silence(&self) {
        _ = self.0.wait();
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
