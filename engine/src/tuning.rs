//! The optimisations of [`progress`](crate::progress), [`lingering`](crate::lingering) and
//! [`gathering`](crate::gathering), by name, so that a benchmark can show what each one gains.

use std::sync::atomic::{AtomicU8, Ordering};

/// Something that the engine does only because it is faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "bench-tuning"), expect(unreachable_pub))]
pub enum Optimisation {
    /// The worker stands back for an application that keeps polling.
    Lease = 1,
    /// An application that spins on a shard's only connection reads its socket without asking epoll.
    DirectRead,
    /// That socket then leaves epoll.
    LeavingEpoll,
    /// A worker that has served a peer spins for a moment.
    Lingering,
    /// Posts share a system call.
    Gathering,
    /// Gathered posts share a TCP segment.
    Corking,
    /// Writes grow while TCP keeps up.
    LongBatches,
}

static OFF: AtomicU8 = AtomicU8::new(0);

impl Optimisation {
    /// Runs `code` with this one turned off in the whole process.
    #[cfg(feature = "bench-tuning")]
    pub fn without<T>(self, code: impl FnOnce() -> T) -> T {
        OFF.store(self as u8, Ordering::Relaxed);
        let value = code();
        OFF.store(0, Ordering::Relaxed);
        value
    }

    #[inline(always)]
    pub(crate) fn is_on(self) -> bool {
        !cfg!(feature = "bench-tuning") || OFF.load(Ordering::Relaxed) != self as u8
    }
}
