//! The thread that drives a reactor while the application does not.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};
use parking_lot::MutexGuard;

use super::{Driven, Locked, Reactor};

/// The helper takes over once the application has not driven for this long, in milliseconds.
const TICK: u8 = 1;

pub(super) struct Signals {
    /// The application's turns. The helper looks here rather than take the lock from it.
    turns: AtomicU64,
    wake: EventFd,
}

impl Signals {
    pub(super) fn new() -> io::Result<Self> {
        let wake = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Self { turns: AtomicU64::new(0), wake })
    }

    /// Sleeps until woken, `also` is readable or `timeout` passes. Gives whether it was woken.
    fn sleep(&self, also: Option<BorrowedFd<'_>>, timeout: PollTimeout) -> bool {
        let fds = [self.wake.as_fd(), also.unwrap_or(self.wake.as_fd())];
        let mut fds = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // A signal only cuts the sleep short.
        _ = poll(&mut fds, timeout);
        fds[0].any() == Some(true) && self.wake.read().is_ok()
    }
}

/// Starts the helper, if the reactor was made to have one.
pub(crate) fn spawn_helper<S: Driven>(reactor: &Arc<Reactor<S>>) -> io::Result<()> {
    if reactor.helper.is_some() {
        let reactor = reactor.clone();
        std::thread::Builder::new().name("iwarp-helper".into()).spawn(move || {
            reactor.helper.as_ref().inspect(|signals| reactor.help(signals));
        })?;
    }
    Ok(())
}

impl<S: Driven> Reactor<S> {
    /// Notes that the application has no handle left. The helper ends once the state is drained.
    pub(crate) fn abandon(&self) {
        let mut locked = self.lock();
        locked.abandoned = true;
        locked.wake_helper();
    }

    fn help(&self, signals: &Signals) {
        loop {
            let turns = signals.turns.load(Ordering::Relaxed);
            signals.sleep(None, TICK.into());
            while signals.turns.load(Ordering::Relaxed) == turns {
                let mut locked = self.lock();
                locked.helper_asleep = false;
                // With an application thread asleep in epoll, there is nothing to do until it wakes.
                let in_charge = locked.poller.is_some();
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
                locked.helper_asleep = true;
                drop(locked);
                if signals.sleep(in_charge.then(|| self.epoll.as_fd()), PollTimeout::NONE) {
                    break;
                }
            }
        }
    }
}

impl<S: Driven> Locked<'_, S> {
    /// Tells the helper that the application is driving.
    #[inline]
    pub(super) fn note_application(&mut self) {
        if let Some(Signals { turns, .. }) = &self.reactor.helper {
            // The lock makes this the only writer.
            turns.store(turns.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            self.wake_helper();
        }
    }

    #[inline]
    pub(super) fn wake_helper(&mut self) {
        if std::mem::take(&mut self.helper_asleep)
            && let Some(signals) = &self.reactor.helper
        {
            _ = signals.wake.write(1);
        }
    }
}
