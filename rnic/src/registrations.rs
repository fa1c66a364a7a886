//! A domain's registrations of whole allocations.

use std::fmt;

use iwarp_engine::Process;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::verbs::Mr;

/// Whole allocations, with local rights only, from their first post until they are freed.
pub struct Registrations {
    by_key: Mutex<FxHashMap<usize, (Mr, LocalKey)>>,
    process: Process,
}

#[derive(Clone, Copy)]
pub(crate) struct LocalKey {
    pub(crate) lkey: u32,
    /// The device may write the allocation, as well as read it.
    pub(crate) writable: bool,
}

impl Registrations {
    /// Deregisters the allocation that has this [key](crate::Span::key), which is about to be freed.
    pub fn forget(&self, key: usize) {
        // In a forked child, the lock may be held for good.
        if !self.process.is_ancestor() {
            let registration = self.by_key.lock().remove(&key);
            drop(registration);
        }
    }

    pub(crate) fn new() -> Self {
        Self { by_key: Mutex::default(), process: Process::current() }
    }

    #[inline]
    pub(crate) fn get(&self, key: usize) -> Option<LocalKey> {
        self.by_key.lock().get(&key).map(|it| it.1)
    }

    pub(crate) fn insert(&self, key: usize, registration: Mr, local: LocalKey) {
        self.by_key.lock().insert(key, (registration, local));
    }
}

impl fmt::Debug for Registrations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registrations").finish_non_exhaustive()
    }
}
