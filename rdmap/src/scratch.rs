//! Working memory that connections share, so that an idle one holds none.

use std::io::IoSlice;

/// Buffers that a driver lends to whichever connection it is driving.
#[derive(Debug, Default)]
pub struct Scratch {
    /// The copied part of an outgoing batch.
    pub(crate) batch: Vec<u8>,
    /// An incoming ULPDU without its markers.
    pub(crate) ulpdu: Vec<u8>,
    pub(crate) spares: Spares,
}

/// Emptied buffers of [`Spool`]s.
#[derive(Debug, Default)]
pub(crate) struct Spares(Vec<Vec<u8>>);

/// Stream bytes that one connection must keep between calls.
#[derive(Debug, Default)]
pub(crate) struct Spool {
    bytes: Vec<u8>,
    start: usize,
}

impl Spool {
    #[inline]
    pub(crate) fn as_slice(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub(crate) fn extend(&mut self, bytes: &[u8], spares: &mut Spares) {
        if bytes.is_empty() {
            return;
        }
        if self.is_empty() {
            self.bytes = spares.0.pop().unwrap_or_default();
        }
        self.bytes.drain(..std::mem::take(&mut self.start));
        self.bytes.extend_from_slice(bytes);
    }

    /// Adds what lies beyond the first `skip` bytes of `slices`.
    pub(crate) fn extend_skipping(
        &mut self,
        slices: &[IoSlice<'_>],
        mut skip: usize,
        spares: &mut Spares,
    ) {
        for slice in slices {
            self.extend(slice.get(skip..).unwrap_or_default(), spares);
            skip = skip.saturating_sub(slice.len());
        }
    }

    pub(crate) fn consume(&mut self, len: usize, spares: &mut Spares) {
        self.start += len;
        if self.start == self.bytes.len() {
            let mut bytes = std::mem::take(self).bytes;
            if spares.0.len() < MAX_SPARES {
                bytes.clear();
                spares.0.push(bytes);
            }
        }
    }
}

const MAX_SPARES: usize = 16;
