//! Requests to be told when a peer has changed a tagged buffer.

use std::collections::{BTreeMap, VecDeque};

use iwarp_ddp::{Stag, TaggedBuffers};

use crate::Outcome;

#[derive(Default)]
pub(super) struct Watches {
    waiting: BTreeMap<Stag, u64>,
    ended: VecDeque<(u64, Outcome)>,
}

impl Watches {
    pub(super) fn add(&mut self, stag: Stag, id: u64) {
        self.end(stag, Outcome::Closed);
        self.waiting.insert(stag, id);
    }

    /// Notes that a whole message has changed the buffer.
    #[inline]
    pub(super) fn changed(&mut self, stag: Stag, memory: &mut impl TaggedBuffers) {
        if self.waiting.is_empty() || self.end(stag, Outcome::Done).is_none() {
            memory.note_change(stag);
        }
    }

    /// Gives the id of the watch, if there was one.
    pub(super) fn end(&mut self, stag: Stag, outcome: Outcome) -> Option<u64> {
        self.waiting.remove(&stag).inspect(|&id| self.ended.push_back((id, outcome)))
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// The next watch that has ended. If there is an `end`, all have.
    pub(super) fn pop(&mut self, end: Option<Outcome>) -> Option<(u64, Outcome)> {
        self.ended.pop_front().or_else(|| {
            let end = end?;
            Some((self.waiting.pop_first()?.1, end))
        })
    }
}
