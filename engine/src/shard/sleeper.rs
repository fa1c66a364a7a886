//! A thread that waits, and how to wake it wherever it sleeps.

use std::{
    cell::Cell,
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use super::poller::Poller;
use crate::{
    fork::Process,
    signal::WaiterId,
    sync::{Condvar, Mutex, thread_local},
};

#[derive(Debug, Default)]
pub(super) struct Sleeper {
    state: Mutex<State>,
    parked: Condvar,
}

/// A thread's sleeper, in the form that a signal takes.
#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) id: WaiterId,
    pub(super) waker: Waker,
    pub(super) sleeper: Arc<Sleeper>,
    process: Process,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Awake,
    /// It was woken since it was last reset, and so does not go to sleep.
    Woken,
    Parked,
    InEpoll(Arc<Poller>),
}

impl Waiter {
    /// Lends `f` this thread's.
    #[inline]
    pub(super) fn with<T>(f: impl FnOnce(&Self) -> T) -> T {
        thread_local!(static WAITER: Cell<Option<Waiter>> = Cell::default());
        // A thread's own is gone by the time that some of its destructors run. One from before a fork may
        // be locked for good, by a thread that was waking it.
        let own = WAITER.try_with(Cell::take).ok().flatten();
        let waiter = own.filter(|it| !it.process.is_ancestor()).unwrap_or_else(Self::new);
        let value = f(&waiter);
        _ = WAITER.try_with(|slot| slot.set(Some(waiter)));
        value
    }

    fn new() -> Self {
        let (sleeper, process) = (Arc::new(Sleeper::default()), Process::current());
        Self { id: WaiterId::unique(), waker: sleeper.clone().into(), sleeper, process }
    }
}

impl Sleeper {
    /// Forgets earlier wake-ups, and ends a sleep in epoll.
    pub(super) fn reset(&self) {
        *self.state.lock() = State::Awake;
    }

    pub(super) fn park(&self, limit: Option<Duration>) {
        let mut state = self.state.lock();
        if let State::Awake = *state {
            *state = State::Parked;
            *self.parked.wait(state, limit) = State::Awake;
        }
    }

    /// Has a wake-up ring the doorbell of `poller`. Gives whether the thread may sleep there.
    pub(super) fn enter(&self, poller: &Arc<Poller>) -> bool {
        let mut state = self.state.lock();
        let awake = matches!(*state, State::Awake);
        if awake {
            *state = State::InEpoll(poller.clone());
        }
        awake
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let former = std::mem::replace(&mut *self.state.lock(), State::Woken);
        match former {
            State::Parked => self.parked.notify_all(),
            State::InEpoll(poller) => poller.ring(),
            State::Awake | State::Woken => {}
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use nix::{
        libc::_exit,
        sys::wait::{WaitStatus, waitpid},
        unistd::{ForkResult, fork},
    };

    use super::*;

    #[test]
    fn a_child_can_wait_though_its_thread_was_being_woken_at_the_fork() {
        let sleeper = Waiter::with(|waiter| waiter.sleeper.clone());
        let _being_woken = sleeper.state.lock();
        // SAFETY: the child only allocates, which the C library makes safe, and then exits.
        match unsafe { fork() }.unwrap() {
            ForkResult::Child => {
                let stuck = Waiter::with(|waiter| waiter.sleeper.state.try_lock().is_none());
                // SAFETY: it runs nothing more.
                unsafe { _exit(stuck.into()) }
            }
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
            }
        }
    }
}
