//! The kinds of memory that can be exposed.
#![allow(unsafe_code)]

use std::{fmt, ops, ptr::NonNull, sync::Arc};

use iwarp_engine::{rdmap::ddp, read_racy, write_racy};

use super::buffer::{Buffer, SharedBuffer};
use crate::error::{Error, Result};

/// Memory that [`Connection::expose`](crate::Connection::expose) takes: a [`Buffer`], a
/// [`SharedBuffer`] (for reading only) or a [`SharedRegion`].
pub trait Exposable: sealed::Locate {}

/// Writable memory that several connections can expose at once.
///
/// Each gets an STag of its own, so no peer can invalidate another's access. Atomics are atomic
/// across all of them that are on TCP, or on one device.
///
/// It has no lock. A copy that overlaps another's, or a peer's Write, may see or leave a mixture of the
/// two, but for one aligned word of 2, 4 or 8 bytes.
///
/// It is never lent as a slice. It can be the source or sink of any operation, at the cost of a copy.
#[derive(Clone)]
pub struct SharedRegion {
    buffer: Arc<Buffer>,
    part: ops::Range<usize>,
}

/// Where the bytes for a region gather, since a work queue needs a slice.
#[derive(Debug)]
#[allow(unreachable_pub, reason = "a hidden variant of `Memory` holds it")]
pub struct Staged {
    pub(super) buffer: Buffer,
    region: SharedRegion,
}

impl SharedRegion {
    /// Makes `buffer` shareable.
    pub fn new(buffer: Buffer) -> Self {
        Self { part: 0..buffer.len(), buffer: Arc::new(buffer) }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.part.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.part.is_empty()
    }

    /// A part of the same memory, which can be exposed alone.
    ///
    /// # Panics
    ///
    /// If `range` reaches beyond the region.
    #[must_use]
    pub fn slice(&self, range: ops::Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len(),
            "{range:?} of {} bytes",
            self.len()
        );
        let part = self.part.start + range.start..self.part.start + range.end;
        Self { buffer: self.buffer.clone(), part }
    }

    /// Copies the bytes at `offset` into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        // SAFETY: the region is alive.
        unsafe { self.range().read_at(offset, out) }
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the region is alive, and is never lent.
        unsafe { self.range().write_at(offset, bytes) }
    }

    /// The whole buffer, if this is the last handle to any part of it and it is exposed nowhere.
    pub fn try_into_buffer(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.buffer).map_err(|buffer| Self { buffer, part: self.part })
    }

    pub(super) fn snapshot(&self) -> Buffer {
        let mut copy = Buffer::zeroed(self.len());
        self.read_at(0, &mut copy).expect("the two are as long");
        copy
    }
}

impl Staged {
    pub(super) fn new(region: SharedRegion) -> Self {
        Self { buffer: Buffer::zeroed(region.len()), region }
    }

    /// Copies the first `len` bytes, at most, to the region.
    pub(crate) fn deliver(&self, len: usize) {
        self.region
            .write_at(0, &self.buffer[..len.min(self.buffer.len())])
            .expect("the two are as long");
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").finish_non_exhaustive()
    }
}

use sealed::Locate;
pub(crate) use sealed::Range;

mod sealed {
    use super::*;

    /// Where exposable memory is. It gives code outside this crate no way to the bytes.
    #[derive(Clone, Copy, Debug)]
    pub struct Range {
        pub(crate) bytes: NonNull<[u8]>,
        pub(super) writers: Writers,
    }

    pub trait Locate {
        /// It stays the same wherever `self` moves.
        fn range(&self) -> Range;
    }
}

/// Who may change the bytes, besides a peer that is granted that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Writers {
    Nobody,
    Owner,
    Anyone,
}

// SAFETY: it is only an address, which each use vouches for.
unsafe impl Send for Range {}

impl Exposable for Buffer {}
impl Exposable for SharedBuffer {}
impl Exposable for SharedRegion {}

impl Locate for Buffer {
    fn range(&self) -> Range {
        Range { bytes: self.span().bytes(), writers: Writers::Owner }
    }
}

impl Locate for SharedBuffer {
    fn range(&self) -> Range {
        Range { bytes: self.span().bytes(), writers: Writers::Nobody }
    }
}

impl Locate for SharedRegion {
    fn range(&self) -> Range {
        // SAFETY: the part lies within the buffer.
        let start = unsafe { self.buffer.span().bytes().cast::<u8>().add(self.part.start) };
        Range { bytes: NonNull::slice_from_raw_parts(start, self.len()), writers: Writers::Anyone }
    }
}

impl Range {
    pub(crate) fn is_read_only(self) -> bool {
        self.writers == Writers::Nobody
    }

    /// Whether others may change it at any moment.
    pub(crate) fn is_shared(self) -> bool {
        self.writers == Writers::Anyone
    }

    /// # Safety
    ///
    /// The memory must be alive.
    pub(crate) unsafe fn read_at(self, offset: usize, out: &mut [u8]) -> Result<()> {
        // SAFETY: the range is in bounds, and `out` is borrowed so that it cannot overlap.
        unsafe { read_racy(self.at(offset, out.len())?, out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// The memory must be alive, and lent to nobody.
    pub(crate) unsafe fn write_at(self, offset: usize, bytes: &[u8]) -> Result<()> {
        if self.is_read_only() {
            return Err(Error::Invalid("a SharedBuffer cannot be written"));
        }
        // SAFETY: the range is in bounds and writable, and the caller vouches for the rest.
        unsafe { write_racy(self.at(offset, bytes.len())?, bytes) };
        Ok(())
    }

    /// # Safety
    ///
    /// The memory must be alive.
    unsafe fn at(self, offset: usize, len: usize) -> Result<NonNull<u8>> {
        let range = ddp::locate((0, self.bytes.len()), offset as u64, len)
            .map_err(|_| Error::Invalid("the range lies outside the region"))?;
        // SAFETY: it was just checked.
        Ok(unsafe { self.bytes.cast().add(range.start) })
    }
}
