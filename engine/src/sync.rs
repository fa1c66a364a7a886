//! Locks that hold no state outside themselves, so that a forked child can trust new ones.
//!
//! The model checker puts its own in their place, and its own threads.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::TryLockError,
    time::Duration,
};

use self::atomic::{AtomicBool, Ordering};
pub(crate) use self::{
    imp::{Arc, MutexGuard, atomic},
    root::{thread, thread_local},
};

use self::root::sync as imp;
#[cfg(all(test, loom))]
use loom as root;
#[cfg(not(all(test, loom)))]
use std as root;

/// A mutex without poisoning. No code of the application's runs under one.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

#[derive(Debug, Default)]
pub(crate) struct Condvar(imp::Condvar);

/// A mutex that a thread cannot take again and again while another waits for it.
#[derive(Debug)]
pub(crate) struct FairMutex<T> {
    value: Mutex<T>,
    /// Held by the thread whose turn is next.
    turnstile: Mutex<()>,
    contended: AtomicBool,
}

/// Runs code of the application's, such as a destructor or a waker. A panic there has been reported
/// by the panic hook, and must not take the work of other connections with it.
pub fn contain(code: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(code)).is_err() {
        tracing::error!("a destructor, waker or other callback of the application panicked");
    }
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(|poison| poison.into_inner())
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(|poison| poison.into_inner())
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poison)) => Some(poison.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl Condvar {
    /// Waits once: until notified, until `limit` has passed, or for no reason.
    pub(crate) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        limit: Option<Duration>,
    ) -> MutexGuard<'a, T> {
        match limit {
            Some(limit) => self.0.wait_timeout(guard, limit).unwrap_or_else(|it| it.into_inner()).0,
            None => self.0.wait(guard).unwrap_or_else(|it| it.into_inner()),
        }
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

impl<T> FairMutex<T> {
    pub(crate) fn new(value: T) -> Self {
        let (turnstile, contended) = (Mutex::new(()), AtomicBool::new(false));
        Self { value: Mutex::new(value), turnstile, contended }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if !self.contended.load(Ordering::Relaxed)
            && let Some(guard) = self.value.try_lock()
        {
            return guard;
        }
        self.wait_in_turn()
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.value.try_lock()
    }

    #[cold]
    fn wait_in_turn(&self) -> MutexGuard<'_, T> {
        let _next = self.turnstile.lock();
        self.contended.store(true, Ordering::Relaxed);
        let guard = self.value.lock();
        self.contended.store(false, Ordering::Relaxed);
        guard
    }
}
