//! What a stream keeps for its [`Reception`].

use std::{collections::VecDeque, sync::Arc};

use iwarp_ddp::Header;

use crate::{Reception, wire::Opcode};

pub(super) struct Aside {
    pub(super) reception: Arc<dyn Reception>,
    /// Segments whose CRC was good, from one that found no receive.
    segments: VecDeque<Box<[u8]>>,
    size: usize,
    /// Immediate Data that waits for its Send.
    pub(super) prefix: Option<u64>,
}

/// About what a segment takes beyond its bytes.
const OVERHEAD: usize = 48;

impl Aside {
    pub(super) fn new(reception: Arc<dyn Reception>) -> Self {
        Self { reception, segments: VecDeque::new(), size: 0, prefix: None }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Whether `segment` must wait behind those that are aside.
    #[inline]
    pub(super) fn blocks(&self, segment: &[u8]) -> bool {
        use Opcode::*;
        let opcode = || Opcode::of(&Header::parse(segment).ok()?.0).ok();
        !self.is_empty() && !matches!(opcode(), Some(ReadResponse | AtomicResponse | Terminate))
    }

    /// Keeps a copy of `segment`, if there is room.
    pub(super) fn push(&mut self, segment: &[u8]) -> bool {
        let size = self.size + segment.len() + OVERHEAD;
        let fits = size <= self.reception.room();
        if fits {
            self.segments.push_back(segment.into());
            self.size = size;
        }
        fits
    }

    pub(super) fn pop(&mut self) -> Option<Box<[u8]>> {
        self.segments.pop_front().inspect(|segment| self.size -= segment.len() + OVERHEAD)
    }

    /// Undoes [`pop`](Self::pop).
    pub(super) fn restore(&mut self, segment: Box<[u8]>) {
        self.size += segment.len() + OVERHEAD;
        self.segments.push_front(segment);
    }

    pub(super) fn clear(&mut self) {
        (self.segments, self.size) = Default::default();
    }
}
