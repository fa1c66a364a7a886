//! What an STag allows (RFC 5041 sections 5.1.1 and 7.1).

use std::ops::Range;

use crate::AccessError;

bitflags::bitflags! {
    /// What the peer may do with a region. No right implies another.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Be the source of an RDMA Read.
        const READ = 1;
        /// Be the target of an RDMA Write.
        const WRITE = 2;
        /// Be the target of FetchAdd and CmpSwap.
        const ATOMIC = 4;
    }
}

/// A range of tagged offsets, and the rights to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The tagged offset of the first byte.
    pub base: u64,
    /// The length in bytes.
    pub len: usize,
    /// The rights.
    pub access: Access,
}

impl Grant {
    /// Checks an access to `len` bytes at tagged offset `offset`, and gives their place in the range.
    #[inline]
    pub fn check(
        &self,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<Range<usize>, AccessError> {
        if !self.access.contains(needs) {
            return Err(AccessError::Rights);
        }
        locate((self.base, self.len), offset, len)
    }

    /// Whether the end of the range does not fit in a tagged offset.
    pub fn wraps(&self) -> bool {
        self.base.checked_add(self.len as u64).is_none()
    }
}

/// Where `len` bytes at tagged offset `offset` lie within `size` bytes that start at `base`.
#[inline]
pub fn locate(
    (base, size): (u64, usize),
    offset: u64,
    len: usize,
) -> Result<Range<usize>, AccessError> {
    let end = offset.checked_add(len as u64).ok_or(AccessError::Wrap)?;
    if offset < base || end - base > size as u64 {
        return Err(AccessError::Bounds);
    }
    Ok((offset - base) as usize..(end - base) as usize)
}
