//! Telling those who wait that something has changed.

use std::{collections::VecDeque, sync::atomic::AtomicU64, task::Waker};

use crate::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
    contain,
};

/// The wakers of those who wait for a change to some state under a mutex.
///
/// A waiter [registers](Self::register) and then looks at the state. Whoever changes the state
/// [notifies](Self::notify) after unlocking it. That mutex orders the two, so no change is missed.
#[derive(Debug, Default)]
pub struct Signal {
    armed: AtomicBool,
    waiters: Mutex<VecDeque<(WaiterId, Waker)>>,
}

/// Tells one waiter's registration from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaiterId(u64);

impl Signal {
    /// Has the next notification wake `waker`, in place of any other of `id`.
    pub fn register(&self, id: WaiterId, waker: &Waker) {
        let waker = waker.clone();
        let mut waiters = self.waiters.lock();
        let replaced = take(&mut waiters, id);
        waiters.push_back((id, waker));
        self.armed.store(true, Ordering::Relaxed);
        drop(waiters);
        drop(replaced);
    }

    /// Forgets the waker of `id`.
    pub fn unregister(&self, id: WaiterId) {
        if self.armed.load(Ordering::Relaxed) {
            let mut waiters = self.waiters.lock();
            let removed = take(&mut waiters, id);
            self.armed.store(!waiters.is_empty(), Ordering::Relaxed);
            drop(waiters);
            drop(removed);
        }
    }

    /// Wakes, and forgets, all who are registered. The caller must hold no lock.
    #[inline]
    pub fn notify(&self) {
        if self.armed.load(Ordering::Relaxed) {
            self.wake_all();
        }
    }

    #[inline(never)]
    fn wake_all(&self) {
        let mut waiters = self.waiters.lock();
        // Those who register again meanwhile wait for the next change.
        for left in (0..waiters.len()).rev() {
            let Some((_, waker)) = waiters.pop_front() else { return };
            self.armed.store(!waiters.is_empty(), Ordering::Relaxed);
            drop(waiters);
            contain(|| waker.wake());
            if left == 0 {
                return;
            }
            waiters = self.waiters.lock();
        }
    }
}

impl WaiterId {
    /// One that nobody else has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
    }
}

fn take(waiters: &mut VecDeque<(WaiterId, Waker)>, id: WaiterId) -> Option<(WaiterId, Waker)> {
    waiters.remove(waiters.iter().position(|waiter| waiter.0 == id)?)
}
