use std::{fmt, sync::Arc};

use super::{buffer::Buffer, view::Allocation};

/// A fixed number of equal buffers, cut from one allocation.
///
/// A buffer goes back to the pool when it, and every part split or frozen from it, is dropped.
///
/// ```
/// let pool = iwarp::Pool::new(1, 4096);
/// let buffer = pool.take().unwrap();
/// assert!(pool.take().is_none());
/// drop(buffer);
/// assert_eq!(pool.available(), 1);
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Allocation>);

impl Pool {
    /// A pool of `count` buffers of `size` bytes.
    pub fn new(count: usize, size: usize) -> Self {
        Self(Allocation::pool(count, size))
    }

    /// A zeroed buffer, unless all are in use.
    pub fn take(&self) -> Option<Buffer> {
        let mut buffer = self.take_dirty()?;
        buffer.fill(0);
        Some(buffer)
    }

    /// A buffer that still holds its last user's bytes: for one that is about to be overwritten.
    pub fn take_dirty(&self) -> Option<Buffer> {
        self.0.take_slot().map(Buffer::whole)
    }

    /// How many buffers are not in use.
    pub fn available(&self) -> usize {
        self.0.free_slots()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("available", &self.available()).finish_non_exhaustive()
    }
}
