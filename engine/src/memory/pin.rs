//! Waiting out the accesses to a range that are under way.

use crate::sync::{Arc, Condvar, Mutex, atomic::AtomicBool};

/// A key holds one reference, and each access that has passed its check another.
#[derive(Debug, Default)]
pub(super) struct Pin {
    /// A Write or an atomic has come since the owner last asked.
    pub(super) changed: AtomicBool,
    /// Opened when the last reference goes.
    revoker: Mutex<Option<Arc<Latch>>>,
}

#[derive(Debug, Default)]
struct Latch {
    open: Mutex<bool>,
    opened: Condvar,
}

/// Gives up the key's reference, and returns once there is no other. No more may be being made.
pub(super) fn outwait(pin: Arc<Pin>) {
    let latch = Arc::new(Latch::default());
    *pin.revoker.lock() = Some(latch.clone());
    drop(pin);
    let mut open = latch.open.lock();
    while !*open {
        open = latch.opened.wait(open, None);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(latch) = self.revoker.get_mut().take() {
            *latch.open.lock() = true;
            latch.opened.notify_all();
        }
    }
}
