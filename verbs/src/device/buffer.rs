//! The program's memory, as one work request names it.
#![allow(unsafe_code)]

use std::{ffi::c_uint, ptr::NonNull, slice};

use iwarp_rdmap::ddp::{Sink, Source};

#[derive(Default)]
pub(crate) struct Buffer {
    memory: Memory,
    len: u32,
    /// The `ibv_wc_opcode` of its completion, or `None` if the next entry ends the same work request.
    pub(crate) opcode: Option<u8>,
}

/// A range that was checked against a region.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    start: NonNull<u8>,
    len: u32,
    region: RegionId,
}

/// Tells regions apart, even of different domains.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RegionId(pub(super) u32);

#[derive(Default)]
enum Memory {
    #[default]
    None,
    One(Piece),
    Many(Box<[Piece]>),
    Inline(Box<[u8]>),
    /// It may not be touched, for this reason.
    Invalid(Box<str>),
}

// SAFETY: a piece points to plain bytes, which any thread may use while their region is registered.
unsafe impl Send for Piece {}

impl Piece {
    /// # Safety
    ///
    /// The range must stay mapped, with the rights that its use needs, until the buffer that holds it
    /// is dropped or has [forgotten](Buffer::forget) `region`.
    #[inline]
    pub(super) unsafe fn new(start: NonNull<u8>, len: u32, region: RegionId) -> Self {
        Self { start, len, region }
    }
}

impl Buffer {
    #[inline]
    pub(super) fn one(piece: Piece) -> Self {
        Self { len: piece.len, memory: Memory::One(piece), opcode: None }
    }

    /// Their lengths must add up to no more than a `u32` holds.
    pub(super) fn many(pieces: Box<[Piece]>) -> Self {
        Self {
            len: pieces.iter().map(|it| it.len).sum(),
            memory: Memory::Many(pieces),
            opcode: None,
        }
    }

    pub(crate) fn inline(bytes: Box<[u8]>) -> Self {
        Self { len: bytes.len() as u32, memory: Memory::Inline(bytes), opcode: None }
    }

    pub(super) fn invalid(cause: String) -> Self {
        Self { len: 0, memory: Memory::Invalid(cause.into()), opcode: None }
    }

    #[inline]
    pub(crate) fn completing_as(self, opcode: c_uint) -> Self {
        Self { opcode: Some(opcode as u8), ..self }
    }

    /// Why it may not be used, if it may not.
    #[inline]
    pub(crate) fn fault(&self) -> Option<&str> {
        match &self.memory {
            Memory::Invalid(cause) => Some(cause),
            _ => None,
        }
    }

    /// Becomes invalid if any of it lies in `region`. From then on it has no room, and must not be sent.
    pub(crate) fn forget(&mut self, region: RegionId) {
        if let Some(piece) = self.parts().iter().find(|piece| piece.region == region) {
            let Piece { start, len, .. } = piece;
            let cause =
                format!("{len} bytes at {start:p}: the region was deregistered while posted");
            self.memory = Memory::Invalid(cause.into());
        }
    }

    #[inline]
    fn parts(&self) -> &[Piece] {
        match &self.memory {
            Memory::One(piece) => slice::from_ref(piece),
            Memory::Many(pieces) => pieces,
            Memory::None | Memory::Inline(_) | Memory::Invalid(_) => &[],
        }
    }

    #[inline]
    fn locate(&self, mut offset: usize) -> NonNull<[u8]> {
        for &Piece { start, len, .. } in self.parts() {
            match (len as usize).checked_sub(offset) {
                Some(left @ 1..) => {
                    // SAFETY: the offset lies within the piece.
                    return NonNull::slice_from_raw_parts(unsafe { start.add(offset) }, left);
                }
                _ => offset -= len as usize,
            }
        }
        panic!("an offset beyond its buffer");
    }
}

impl Source for Buffer {
    #[inline]
    fn size(&self) -> usize {
        self.len as usize
    }

    #[inline]
    fn piece(&self, offset: usize) -> &[u8] {
        match &self.memory {
            Memory::Inline(bytes) => &bytes[offset..],
            // SAFETY: the piece is mapped. Its bytes are only copied out, so it matters to nothing
            // but their value if the program changes them meanwhile.
            _ => unsafe { self.locate(offset).as_ref() },
        }
    }

    /// A card sends whatever it reads, and so programs do change posted memory: a migrating guest does.
    #[inline]
    fn is_stable(&self) -> bool {
        matches!(self.memory, Memory::Inline(_))
    }
}

impl Sink for Buffer {
    #[inline]
    fn room(&self) -> usize {
        match self.memory {
            Memory::One(_) | Memory::Many(_) => self.len as usize,
            Memory::None | Memory::Inline(_) | Memory::Invalid(_) => 0,
        }
    }

    #[inline]
    fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        // SAFETY: only receives, Reads and atomics are filled, and their pieces were checked for the
        // right to write. The program has given them up until they complete.
        unsafe { self.locate(offset).as_mut() }
    }
}
