//! The thread that drives a reactor while the application does not.
//!
//! The application holds a lease, and renews it by moving a timer on. The helper sleeps on that
//! timer, so it leaves the processor and the lock to an application that keeps driving.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::MutexGuard;

use super::{Driven, Locked, Reactor, timer::Timer};

/// The application's claim to drive the reactor.
#[derive(Default)]
pub(super) struct Lease {
    /// Absent once it has run out.
    term: Option<Term>,
    /// The turns to go before the clock is read again.
    unclocked: u32,
    /// The helper is not at work, and must be told if work appears.
    helper_asleep: bool,
}

struct Term {
    start: Instant,
    end: Instant,
    /// When the clock was last read, and how many turns go between two readings.
    clocked: Instant,
    stride: u32,
}

const TERM: Duration = Duration::from_millis(2);
const RENEW_AFTER: Duration = Duration::from_millis(1);

/// For an application that drives without pause. Moving a timer costs a tenth as much if the kernel's
/// own tick is due before it.
const LONG_TERM: Duration = Duration::from_millis(5);

/// Quick turns share a reading of the clock for about this long, and in at most this number.
const GLANCE: Duration = Duration::from_micros(200);
const MAX_STRIDE: u32 = 63;

/// Starts the helper, if the reactor was made to have one.
pub(crate) fn spawn_helper<S: Driven>(reactor: &Arc<Reactor<S>>) -> io::Result<()> {
    if reactor.lease_timer.is_some() {
        let reactor = reactor.clone();
        std::thread::Builder::new().name("iwarp-helper".into()).spawn(move || {
            reactor.lease_timer.as_ref().inspect(|timer| reactor.help(timer));
        })?;
    }
    Ok(())
}

impl<S: Driven> Reactor<S> {
    /// Notes that the application has no handle left. The helper ends once the state is drained.
    pub(crate) fn abandon(&self) {
        let mut locked = self.lock();
        (locked.abandoned, locked.lease.term) = (true, None);
        self.lease_timer.as_ref().inspect(|timer| timer.set(Duration::ZERO));
    }

    fn help(&self, timer: &Timer) {
        loop {
            let mut locked = self.lock();
            locked.lease.helper_asleep = false;
            // With an application thread asleep in epoll, there is nothing to do until it wakes.
            let in_charge = locked.lease.lapse() && locked.poller.is_some();
            if in_charge {
                locked.take_events();
                locked.run();
            }
            if locked.abandoned && locked.state.is_drained() {
                return;
            }
            if in_charge && locked.is_busy() {
                MutexGuard::bump(&mut locked.inner);
                continue;
            }
            locked.announce();
            (locked.lease.helper_asleep, locked.awaited) = (true, true);
            drop(locked);
            sleep([timer.as_fd(), if in_charge { self.epoll.as_fd() } else { timer.as_fd() }]);
            timer.silence();
        }
    }
}

impl<S: Driven> Locked<'_, S> {
    /// Tells the helper that the application is driving.
    #[inline]
    pub(super) fn note_application(&mut self) {
        match self.lease.unclocked.checked_sub(1) {
            Some(left) => self.lease.unclocked = left,
            None => self.renew_lease(),
        }
    }

    /// Sees to it that the helper comes, unless the application does first.
    #[inline]
    pub(super) fn wake_helper(&mut self) {
        if self.lease.is_helper_idle() {
            self.renew_lease();
        }
    }

    #[cold]
    fn renew_lease(&mut self) {
        match &self.reactor.lease_timer {
            Some(timer) => self.lease.renew(timer),
            None => self.lease.unclocked = u32::MAX,
        }
    }
}

impl Lease {
    /// Whether the helper sleeps with no timer set.
    #[inline]
    pub(super) fn is_helper_idle(&self) -> bool {
        self.helper_asleep && self.term.is_none()
    }

    fn renew(&mut self, timer: &Timer) {
        let now = Instant::now();
        let Some(term) = &mut self.term else {
            self.term = Some(Term { start: now, end: now + TERM, clocked: now, stride: 0 });
            return timer.set(TERM);
        };
        let gap = now - std::mem::replace(&mut term.clocked, now);
        term.stride = match gap < GLANCE {
            true => (2 * term.stride + 1).min(MAX_STRIDE),
            false => term.stride / 4,
        };
        self.unclocked = term.stride;
        if now - term.start >= RENEW_AFTER {
            let length = if gap < RENEW_AFTER { LONG_TERM } else { TERM };
            (term.start, term.end) = (now, now + length);
            timer.set(length);
        }
    }

    /// Ends the lease if its time is up. Gives whether there is none.
    fn lapse(&mut self) -> bool {
        if self.term.as_ref().is_some_and(|term| Instant::now() < term.end) {
            return false;
        }
        (self.term, self.unclocked) = (None, 0);
        true
    }
}

fn sleep(until: [BorrowedFd<'_>; 2]) {
    // A signal only cuts the sleep short.
    _ = poll(&mut until.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), PollTimeout::NONE);
}
