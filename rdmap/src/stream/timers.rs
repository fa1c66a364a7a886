//! What a stream remembers of time: its deadlines, and whether anything has moved.

use std::time::{Duration, Instant};

/// What TCP knows of the bytes that it was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    /// A count that rises as the peer acknowledges them.
    pub acknowledged: u64,
    /// Some are not yet acknowledged.
    pub pending: bool,
    /// The peer's receive window has no room for a segment.
    pub window_shut: bool,
}

/// A deadline is set when the driver first sees its wait, so the data path never needs the time.
#[derive(Debug, Default)]
pub(super) struct Timers {
    pub(super) deadlines: [Option<Instant>; TIMERS.len()],
    /// The stream has moved since the deadlines were last set.
    pub(super) moved: bool,
    pub(super) nudges: u8,
}

#[derive(Clone, Copy)]
pub(super) enum Timer {
    Startup,
    Receive,
    Close,
    Nudge,
    /// Only has the driver report a [`Delivery`].
    Delivery,
}

pub(super) const TIMERS: [Timer; 5] =
    [Timer::Startup, Timer::Receive, Timer::Close, Timer::Nudge, Timer::Delivery];

#[derive(Debug, Default)]
pub(super) struct Watchdog {
    /// Absent unless the driver reports.
    pub(super) timeout: Option<Duration>,
    /// Bytes were sent since TCP last had none pending.
    pub(super) undelivered: bool,
    /// Input has come since the last report.
    pub(super) heard: bool,
    /// The last report, and since when it has stood.
    pub(super) last: Delivery,
    pub(super) since: Option<Instant>,
}

impl Timers {
    #[inline]
    pub(super) fn restart_receive(&mut self) {
        self.deadlines[Timer::Receive as usize] = None;
    }

    pub(super) fn restart_close(&mut self) {
        self.deadlines[Timer::Close as usize] = None;
        self.deadlines[Timer::Delivery as usize] = None;
    }
}
