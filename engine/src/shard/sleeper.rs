//! A thread that waits, and how to wake it wherever it sleeps.

use std::{
    sync::Arc,
    task::{Wake, Waker},
    time::Duration,
};

use super::poller::Poller;
use crate::{
    signal::WaiterId,
    sync::{Condvar, Mutex},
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
    pub(super) fn new() -> Self {
        let sleeper = Arc::new(Sleeper::default());
        Self { id: WaiterId::unique(), waker: sleeper.clone().into(), sleeper }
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
