use std::{io::IoSlice, ops::Range};

use arrayvec::ArrayVec;

use crate::{crc, framing::CRC_LEN};

/// The bytes of one gathered write: framing copied into a buffer, and large payloads borrowed.
#[derive(Debug)]
pub struct Batch<'a> {
    pub(crate) copied: &'a mut Vec<u8>,
    /// Each payload with the offset in `copied` at which it belongs.
    borrowed: ArrayVec<(usize, &'a [u8]), MAX_BORROWED>,
    borrowed_len: usize,
    /// What the CRCs that are still blank cover, in `copied`.
    unsealed: ArrayVec<Range<usize>, MAX_UNSEALED>,
    /// Where a payload that cannot be lent waits for its markers.
    pub(crate) unmarked: Vec<u8>,
}

impl<'a> Batch<'a> {
    /// A batch that starts with what `buffer` holds, and appends to it. The bytes there are final
    /// once the batch is dropped.
    #[inline(always)]
    pub fn new(buffer: &'a mut Vec<u8>) -> Self {
        Self {
            copied: buffer,
            borrowed: ArrayVec::new(),
            borrowed_len: 0,
            unsealed: ArrayVec::new(),
            unmarked: Vec::new(),
        }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.copied.len() + self.borrowed_len
    }

    /// How many of them are copies.
    #[inline]
    pub fn copied_len(&self) -> usize {
        self.copied.len()
    }

    /// Whether there is nothing to write.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether further payloads would be copied, however large.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.borrowed.is_full()
    }

    /// Calls `f` with the bytes in stream order.
    #[inline]
    pub fn with_slices<T>(&mut self, f: impl FnOnce(&[IoSlice<'_>]) -> T) -> T {
        self.seal();
        if self.borrowed.is_empty() {
            return f(&[IoSlice::new(self.copied)]);
        }
        let mut slices = ArrayVec::<_, { 2 * MAX_BORROWED + 1 }>::new();
        let mut start = 0;
        for &(end, payload) in &self.borrowed {
            slices.push(IoSlice::new(&self.copied[start..end]));
            slices.push(IoSlice::new(payload));
            start = end;
        }
        slices.push(IoSlice::new(&self.copied[start..]));
        f(&slices)
    }

    /// Has the CRC of `covered` put behind it. Bytes that were written a moment ago are slow to read
    /// back, so short FPDUs wait for a few more.
    #[inline]
    pub(crate) fn seal_later(&mut self, covered: Range<usize>) {
        let long = covered.len() >= BORROW_FROM;
        self.unsealed.push(covered);
        if long || self.unsealed.is_full() {
            self.seal();
        }
    }

    #[inline]
    fn seal(&mut self) {
        let copied = &mut self.copied[..];
        for covered in &self.unsealed {
            let crc = crc::checksum(&copied[covered.clone()]);
            copied[covered.end..][..CRC_LEN].copy_from_slice(&crc.to_le_bytes());
        }
        self.unsealed.clear();
    }

    /// Adds `bytes`, by reference where that is the cheaper way.
    #[inline]
    pub(crate) fn push(&mut self, bytes: &'a [u8]) {
        if bytes.len() < BORROW_FROM || self.is_full() {
            return self.copied.extend_from_slice(bytes);
        }
        self.borrowed.push((self.copied.len(), bytes));
        self.borrowed_len += bytes.len();
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.seal();
    }
}

const MAX_UNSEALED: usize = 16;

/// Below this, a copy costs less than two more `iovec`s and a CRC taken in pieces.
pub(crate) const BORROW_FROM: usize = 2048;
const MAX_BORROWED: usize = 128;
