//! What one shard's application has done lately: the facts behind progress and gathering.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::progress::PROMPT;

/// Any thread updates it without a lock, since a lost update costs no more than a system call. Times are
/// in nanoseconds since `origin`.
#[derive(Debug)]
pub(crate) struct Activity {
    origin: Instant,
    turns: AtomicU32,
    /// The end of its last turn, and of that or its last transmission.
    last_turn: AtomicU64,
    last_active: AtomicU64,
    /// How long it has spent in transmissions of its own since that turn.
    transmitting: AtomicU64,
    overdue: AtomicBool,
}

/// The time from one turn to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Interval {
    /// The part that the application spent elsewhere.
    pub(crate) absent: Duration,
    /// The part that it spent transmitting.
    pub(crate) present: Duration,
}

impl Activity {
    pub(crate) fn new(origin: Instant) -> Self {
        let (turns, last_turn, last_active, transmitting, overdue) = Default::default();
        Self { origin, turns, last_turn, last_active, transmitting, overdue }
    }

    /// How many turns it has had.
    #[inline]
    pub(crate) fn turns(&self) -> u32 {
        self.turns.load(Relaxed)
    }

    #[inline]
    pub(crate) fn begin_turn(&self) {
        self.turns.store(self.turns().wrapping_add(1), Relaxed);
        self.overdue.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn end_turn(&self, now: Instant) {
        let now = self.since_origin(now);
        self.last_turn.store(now, Relaxed);
        self.last_active.store(now, Relaxed);
        self.transmitting.store(0, Relaxed);
    }

    /// Notes a transmission that it made outside a turn.
    #[inline]
    pub(crate) fn note_transmission(&self, start: Instant, end: Instant) {
        let (start, end) = (self.since_origin(start), self.since_origin(end));
        self.transmitting
            .store(self.transmitting.load(Relaxed) + end.saturating_sub(start), Relaxed);
        self.last_active.store(end, Relaxed);
        if since(&self.last_turn, end) > PROMPT {
            self.overdue.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn since_last_turn(&self, now: Instant) -> Interval {
        let present = Duration::from_nanos(self.transmitting.load(Relaxed));
        Interval {
            absent: since(&self.last_turn, self.since_origin(now)).saturating_sub(present),
            present,
        }
    }

    /// Whether it has had a turn or transmitted a moment ago.
    #[inline]
    pub(crate) fn is_recent(&self, now: Instant) -> bool {
        since(&self.last_active, self.since_origin(now)) <= PROMPT
    }

    /// Whether it has gone on transmitting for long without a turn, as one does that never finds its
    /// queue empty. Its input must be read all the same.
    #[inline]
    pub(crate) fn is_turn_overdue(&self) -> bool {
        self.overdue.load(Relaxed)
    }

    #[inline]
    fn since_origin(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.origin).as_nanos() as u64
    }
}

#[inline]
fn since(then: &AtomicU64, now: u64) -> Duration {
    Duration::from_nanos(now.saturating_sub(then.load(Relaxed)))
}
