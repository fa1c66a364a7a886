//! How a stream reaches tagged buffers: by STag and range, and never as a whole.

use std::ops::Range;

use crate::{Access, AccessError, Stag};

/// The tagged buffers that one stream's peer may name. Each call checks the STag, the rights and the
/// bounds before it touches a byte (RFC 5041 section 7.1).
pub trait TaggedBuffers {
    /// What [`read`](Self::read) gives.
    type Source<'a>: ReadSource<'a>
    where
        Self: 'a;

    /// Checks an access, and does no more.
    fn check(
        &mut self,
        stag: Stag,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<(), AccessError>;

    /// Stores `payload`, which is not empty. Its last byte is the last to change.
    fn place(&mut self, stag: Stag, offset: u64, payload: &[u8]) -> Result<(), AccessError>;

    /// The `len` bytes at `offset`, for a Read Response.
    fn read(&self, stag: Stag, offset: u64, len: usize) -> Result<Self::Source<'_>, AccessError>;

    /// Replaces the 64-bit word at `offset` with what `update` makes of it, atomically. Gives the
    /// value before.
    fn update(
        &mut self,
        stag: Stag,
        offset: u64,
        update: impl Fn(u64) -> u64,
    ) -> Result<u64, AccessError>;

    /// Ends all access through `stag`, if the peer may ask for that (RFC 5040 section 8.1.1).
    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError>;

    /// Notes that a whole Write or an atomic has changed the buffer, while nobody was watching.
    fn note_change(&mut self, stag: Stag);
}

/// Bytes that a Read may have.
pub trait ReadSource<'a> {
    /// All of them, if nothing can change them meanwhile. Only those are sent without a copy.
    fn stable(&self) -> Option<&'a [u8]>;

    /// Appends a part of them to `out`.
    fn copy(&self, range: Range<usize>, out: &mut Vec<u8>);
}
