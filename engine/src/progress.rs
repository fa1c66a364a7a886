//! Who does a shard's I/O: the application, or the shard's worker thread.
//!
//! **The rule.** The worker watches a shard's sockets, except while a thread of the application waits
//! there, or while the application holds a *lease*. A lease is a bet that an application which keeps
//! polling will be straight back, and it saves waking the worker for each message. The application
//! earns credit for the time that it is present, and pays for each absence that kept a peer's
//! operation or its own posts waiting. It gets a lease only while it is in credit. Being preempted is
//! not an absence, since a worker would fare no better on such a machine.
//!
//! This module only decides. It reads no clock and makes no system call.

use std::time::{Duration, Instant};

use crate::tuning::Optimisation;

/// The longest absence that counts as coming straight back.
pub(crate) const PROMPT: Duration = Duration::from_micros(100);

/// How soon the worker sends gathered posts for an application that has no lease.
pub(crate) const FLUSH_DELAY: Duration = Duration::from_micros(40);

/// How much one connection may read, and write, before the others have their turn.
pub(crate) const CALLS_PER_RUN: usize = 4;
pub(crate) const BYTES_PER_RUN: usize = 1 << 20;

/// An application that spins on a shard's only connection reads its socket directly. After so many
/// turns the socket leaves epoll, which would otherwise be told of every segment, for nobody.
pub(crate) const POLLS_IN_EPOLL: u8 = 64;

/// A lease lasts this long without renewal. Moving a timer is cheap only if the kernel's own tick is
/// due before it, so a short term would cost an application that does come back.
const TERM: Duration = Duration::from_millis(5);
const RENEW_AFTER: Duration = Duration::from_millis(2);

/// The prompt returns in a row that show an application to be polling.
const STREAK: u32 = 4;

/// Presence earns credit at this fraction, which bounds the share of time that work may wait.
const EARNING: i64 = 16;

/// In nanoseconds. The first lets a new application have one short absence, and the last has a
/// repeated offender bet again after a second of presence.
const FIRST_CREDIT: i64 = 500_000;
const MAX_CREDIT: i64 = 3_000_000;
const MIN_CREDIT: i64 = -64_000_000;

/// A lease that runs out with work waiting costs twice as much as the last, unless that was this long ago.
const FORGIVEN_AFTER: Duration = Duration::from_secs(2);

/// The record of one shard's application.
#[derive(Debug)]
pub(crate) struct Progress {
    lease: Lease,
    streak: u32,
    credit: i64,
    /// A lease has run out with work waiting, and the application has yet to come back.
    unpaid_lapse: bool,
    /// When a lease last ran out with work waiting, and what that cost.
    last_lapse: Option<(Instant, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lease {
    None,
    /// The worker's timer was set at this time.
    Renewed(Instant),
    /// The timer rang while the application was present. It is set again as that leaves.
    Suspended,
}

/// One call of the application's that drove the shard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Visit {
    /// The time since it was last active, but for what it spent preempted, or asleep in its own event
    /// loop.
    pub(crate) absence: Duration,
    /// Whether work was waiting that a card would have done meanwhile.
    pub(crate) found_work: bool,
    /// How long the call ran, not counting sleep.
    pub(crate) presence: Duration,
}

/// What the worker's timer meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// There was no lease, or the application is present.
    Harmless,
    /// The lease has this long to run.
    Early(Duration),
    /// The application has gone. The worker takes over, and [reports](Progress::lapsed) any work.
    Lapsed,
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self {
            lease: Lease::None,
            streak: 0,
            credit: FIRST_CREDIT,
            unpaid_lapse: false,
            last_lapse: None,
        }
    }

    #[inline]
    pub(crate) fn is_leased(&self) -> bool {
        self.lease != Lease::None
    }

    /// Notes a visit that ends `now`. Gives the delay to set the worker's timer to, if it must move.
    #[inline]
    pub(crate) fn visited(&mut self, visit: Visit, now: Instant) -> Option<Duration> {
        if std::mem::take(&mut self.unpaid_lapse) && visit.absence > RENEW_AFTER {
            self.pay_for_lapse(now);
        }
        let mut present = visit.presence;
        if visit.absence <= PROMPT {
            self.streak = STREAK.min(self.streak + 1);
            present += visit.absence;
        } else if !self.is_leased() {
            self.streak = 0;
        } else if visit.found_work {
            self.credit -= nanoseconds(visit.absence);
        }
        self.credit = (self.credit + nanoseconds(present) / EARNING).clamp(MIN_CREDIT, MAX_CREDIT);
        if self.credit < 0 || self.streak < STREAK || !Optimisation::Lease.is_on() {
            self.lease = Lease::None;
            return None;
        }
        match self.lease {
            Lease::Renewed(at) if now < at + RENEW_AFTER => None,
            _ => {
                self.lease = Lease::Renewed(now);
                Some(TERM)
            }
        }
    }

    /// Notes that the worker's timer rang, while the application was `present` in the shard or not.
    pub(crate) fn expire(&mut self, now: Instant, present: bool) -> Expiry {
        let Lease::Renewed(at) = self.lease else {
            return Expiry::Harmless;
        };
        if now < at + TERM {
            return Expiry::Early(at + TERM - now);
        }
        if present {
            self.lease = Lease::Suspended;
            return Expiry::Harmless;
        }
        self.release();
        Expiry::Lapsed
    }

    /// Notes that work was waiting when the lease ran out.
    pub(crate) fn lapsed(&mut self) {
        self.unpaid_lapse = true;
    }

    #[cold]
    fn pay_for_lapse(&mut self, now: Instant) {
        let cost = match self.last_lapse {
            Some((at, cost)) if now < at + FORGIVEN_AFTER => (2 * cost).min(-MIN_CREDIT),
            _ => nanoseconds(TERM),
        };
        self.last_lapse = Some((now, cost));
        self.credit = (self.credit - cost).max(MIN_CREDIT);
    }

    /// Ends the lease, at no cost.
    pub(crate) fn release(&mut self) {
        (self.lease, self.streak) = (Lease::None, 0);
    }
}

#[inline]
fn nanoseconds(time: Duration) -> i64 {
    time.min(Duration::from_secs(1)).as_nanos() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    struct Application(Progress, Instant);

    impl Application {
        fn new() -> Self {
            Self(Progress::new(), Instant::now())
        }

        /// Comes back after `micros`, and gives whether it leaves with a lease.
        fn polls_after(&mut self, micros: u32, found_work: bool) -> bool {
            let absence = micros * MICROSECOND;
            self.1 += absence + MICROSECOND;
            self.0.visited(Visit { absence, found_work, presence: MICROSECOND }, self.1);
            self.0.is_leased()
        }

        fn spins_for(&mut self, micros: u32) -> bool {
            (0..micros / 2).fold(false, |_, _| self.polls_after(1, false))
        }

        fn walks_away_from_work(&mut self) {
            assert_eq!(self.0.expire(self.1 + TERM, false), Expiry::Lapsed);
            self.0.lapsed();
            self.polls_after(TERM.as_micros() as u32, false);
        }
    }

    #[test]
    fn one_that_polls_now_and_then_gets_no_lease() {
        let mut application = Application::new();
        assert!((0..100).all(|_| !application.polls_after(150, false)));
        assert!(application.spins_for(10));
    }

    #[test]
    fn short_absences_cost_the_lease_only_if_work_waits() {
        let mut application = Application::new();
        assert!((0..100).all(|_| application.spins_for(20) && application.polls_after(300, false)));
        let mut round = || (application.spins_for(20), application.polls_after(300, true)).0;
        assert!((0..100).filter(|_| round()).count() < 15);
    }

    #[test]
    fn a_rare_absence_is_forgiven() {
        let mut application = Application::new();
        assert!(
            (0..10).all(|_| application.spins_for(20_000) && application.polls_after(1000, true))
        );
    }

    #[test]
    fn each_lapse_takes_longer_to_make_up_for() {
        let mut application = Application::new();
        let mut waits = Vec::new();
        for _ in 0..6 {
            waits.push((0..).find(|_| application.spins_for(1000)).unwrap());
            application.walks_away_from_work();
        }
        assert!(waits[0] == 0 && waits.is_sorted() && waits[5] > 900, "{waits:?}");
    }

    #[test]
    fn a_lapse_while_it_was_preempted_costs_nothing() {
        let mut application = Application::new();
        assert!(application.spins_for(10));
        assert_eq!(application.0.expire(application.1 + TERM, false), Expiry::Lapsed);
        application.0.lapsed();
        assert!(application.spins_for(10));
    }

    #[test]
    fn a_lease_outlasts_a_long_call() {
        let mut application = Application::new();
        assert!(application.spins_for(10));
        assert!(matches!(application.0.expire(application.1, false), Expiry::Early(_)));
        assert_eq!(application.0.expire(application.1 + TERM, true), Expiry::Harmless);
        let visit = Visit { absence: MICROSECOND, found_work: true, presence: TERM };
        assert_eq!(application.0.visited(visit, application.1 + TERM), Some(TERM));
    }
}
