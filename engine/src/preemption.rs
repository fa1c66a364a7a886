//! Telling a thread that went elsewhere from one that the scheduler kept off its processor.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use nix::{
    sys::resource::{UsageWho, getrusage},
    time::ClockId,
};

#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    running: Duration,
    sleeps: nix::libc::c_long,
}

/// How long this thread has been ready and not running since the last call. Zero if it has also slept,
/// since the two cannot then be told apart.
#[cold]
pub(crate) fn take_preempted_time(now: Instant) -> Duration {
    thread_local!(static LAST: Cell<Option<Usage>> = const { Cell::new(None) });
    let usage = Usage::of_this_thread(now);
    match (LAST.replace(usage), usage) {
        (Some(last), Some(usage)) if usage.sleeps == last.sleeps => now
            .saturating_duration_since(last.at)
            .saturating_sub(usage.running.saturating_sub(last.running)),
        _ => Duration::ZERO,
    }
}

impl Usage {
    fn of_this_thread(at: Instant) -> Option<Self> {
        let running = ClockId::CLOCK_THREAD_CPUTIME_ID.now().ok()?.into();
        Some(Self {
            at,
            running,
            sleeps: getrusage(UsageWho::RUSAGE_THREAD).ok()?.voluntary_context_switches(),
        })
    }
}
