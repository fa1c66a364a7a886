//! The memory of an operation while a work queue holds it.

use iwarp_engine::rdmap::ddp::{Sink, Source};

use super::posted::Memory;

#[derive(Debug)]
pub(crate) enum Posted {
    /// The application's, which its completion gives back.
    Owned(Memory),
    /// The library's own copy of a borrowed payload.
    Copied(Vec<u8>),
}

impl Posted {
    /// What goes back to the application.
    pub(crate) fn into_memory(self) -> Memory {
        match self {
            Self::Owned(memory) => memory,
            Self::Copied(_) => Memory::None,
        }
    }
}

impl Default for Posted {
    #[inline(always)]
    fn default() -> Self {
        Self::Owned(Memory::None)
    }
}

impl From<Memory> for Posted {
    #[inline(always)]
    fn from(memory: Memory) -> Self {
        Self::Owned(memory)
    }
}

impl Source for Posted {
    #[inline(always)]
    fn size(&self) -> usize {
        match self {
            Self::Owned(memory) => memory.len(),
            Self::Copied(bytes) => bytes.len(),
        }
    }

    #[inline(always)]
    fn piece(&self, offset: usize) -> &[u8] {
        match self {
            Self::Owned(memory) => memory.piece(offset),
            Self::Copied(bytes) => &bytes[offset..],
        }
    }
}

impl Sink for Posted {
    #[inline(always)]
    fn room(&self) -> usize {
        match self {
            Self::Owned(memory) => memory.room(),
            Self::Copied(_) => 0,
        }
    }

    #[inline(always)]
    fn piece_mut(&mut self, offset: usize) -> &mut [u8] {
        match self {
            Self::Owned(memory) => memory.piece_mut(offset),
            Self::Copied(_) => &mut [],
        }
    }
}
