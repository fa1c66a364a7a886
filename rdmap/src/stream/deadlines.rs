//! The deadline of each wait on the peer.

use std::time::{Duration, Instant};

use iwarp_ddp::{self as ddp, Sink, Source, TaggedBuffers};
use iwarp_mpa::Rtr;

use super::{
    machine::{Phase, Role, Stream},
    timers::{TIMERS, Timer},
};
use crate::{Error, Scratch, Wait};

/// Keeps every wait finite, and the sum with an `Instant` in range.
const LONGEST: Duration = Duration::from_secs(3600);

/// The nudges that a Terminate waits out behind an RTR that has no response.
const PARTING_NUDGES: u8 = 2;

impl<B: Source + Sink + Default> Stream<B> {
    /// When to call [`handle_timeout`](Self::handle_timeout). A wait that has just begun is timed
    /// from `now`, which is called only then. No wait is longer than an hour.
    #[inline]
    pub fn poll_timeout(&mut self, now: impl Fn() -> Instant) -> Option<Instant> {
        if self.inbound.opened && !self.closing && self.inbound.hold.is_none() && !self.has_aside()
        {
            match self.timers.deadlines {
                [None, None, None, None, due] if due.is_some() == self.awaits_delivery() => {
                    return due;
                }
                _ => {}
            }
        }
        self.set_deadlines(&now)
    }

    #[inline(never)]
    fn set_deadlines(&mut self, now: &dyn Fn() -> Instant) -> Option<Instant> {
        self.note_movement();
        for timer in TIMERS {
            let limit = self.limit(timer);
            let deadline = &mut self.timers.deadlines[timer as usize];
            *deadline = limit.map(|limit| deadline.unwrap_or_else(|| now() + limit.min(LONGEST)));
        }
        self.timers.deadlines.into_iter().flatten().min()
    }

    /// Acts on the deadlines that have passed by `now`.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        scratch: &mut Scratch,
        memory: &mut impl TaggedBuffers,
    ) {
        self.note_movement();
        for timer in TIMERS {
            let expired =
                self.timers.deadlines[timer as usize].take_if(|deadline| *deadline <= now);
            if expired.is_none() || self.limit(timer).is_none() {
                continue;
            }
            match (timer, self.role) {
                (Timer::Startup, Role::Initiator) => self.fail(Error::TimedOut(Wait::Reply)),
                (Timer::Startup, Role::Responder) => self.fail(Error::TimedOut(Wait::FirstFpdu)),
                (Timer::Receive, _) => {
                    // One last try, in which a missing receive is a fault like any other.
                    let patience = std::mem::take(&mut self.config.receive_timeout);
                    self.handle_input(&[], scratch, memory);
                    self.config.receive_timeout = patience;
                }
                (Timer::Close, _) => {
                    self.fail(Error::TimedOut(Wait::Close));
                    self.finish();
                }
                (Timer::Nudge, _) if self.timers.nudges >= self.max_nudges() => {
                    self.rtr_pending = false;
                }
                (Timer::Nudge, _) => {
                    self.counters.nudges += 1;
                    self.timers.nudges += 1;
                    self.outbound.opener = Some(Rtr::Write);
                }
                (Timer::Delivery, _) => {}
            }
        }
    }

    /// How long a message may wait for a receive, or `None` for ever.
    pub fn receive_patience(&self) -> Option<Duration> {
        match &self.aside {
            Some(aside) => aside.reception.patience(),
            None => Some(self.config.receive_timeout),
        }
    }

    /// Whether input pauses for `error` rather than failing.
    pub(super) fn waits_out(&self, error: ddp::Error) -> bool {
        error == ddp::Error::NoBuffer && !self.config.receive_timeout.is_zero()
    }

    /// Restarts the waits that measure silence, if the stream has moved.
    fn note_movement(&mut self) {
        if !std::mem::take(&mut self.timers.moved) {
            return;
        }
        self.timers.deadlines[Timer::Close as usize] = None;
        // A startup frame or an RTR fits one segment. Any other first FPDU may take many.
        if self.negotiated.is_some_and(|agreed| agreed.rtr.is_none()) {
            self.timers.deadlines[Timer::Startup as usize] = None;
        }
    }

    fn max_nudges(&self) -> u8 {
        let count = self.config.nudge.count;
        let answered = self.negotiated.is_some_and(|agreed| agreed.rtr == Some(Rtr::Read));
        if self.is_parting() && !answered { PARTING_NUDGES.min(count) } else { count }
    }

    /// How long `timer` runs, if its wait is under way.
    fn limit(&self, timer: Timer) -> Option<Duration> {
        let config = &self.config;
        let open = self.phase == Phase::Open;
        let silent = open && !self.inbound.opened && !self.inbound.ended;
        let silent = silent && self.error.is_none() && self.inbound.hold.is_none();
        match timer {
            Timer::Startup => {
                // A client-server initiator may lawfully stay silent, which harms nothing until
                // there is work to hold.
                let owed = self.negotiated.is_some_and(|agreed| agreed.rtr.is_some())
                    || self.outbound.held && !self.sends.is_idle();
                let waiting = matches!(self.phase, Phase::AwaitingReply { .. })
                    || self.role == Role::Responder && silent && owed;
                waiting.then_some(config.startup_timeout)
            }
            Timer::Receive => self.awaits_receive().then(|| self.receive_patience()).flatten(),
            Timer::Close => (open && self.closing).then(|| self.patience(config.close_timeout)),
            Timer::Delivery => self.delivery_interval(),
            Timer::Nudge => {
                let sent = self.timers.nudges;
                let due = self.role == Role::Initiator
                    && silent
                    && self.outbound.opened
                    && !self.outbound.shut
                    && sent < self.max_nudges();
                let parting = self.is_parting() && self.outbound.opened;
                (due || parting).then(|| config.nudge.delay.saturating_mul(1 << sent.min(31)))
            }
        }
    }
}
