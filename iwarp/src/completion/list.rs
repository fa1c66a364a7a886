//! Completions between the link that makes them and the application that takes them.

use std::{collections::VecDeque, mem};

use crate::{Completion, ConnectionId, Kind, Memory, Outcome, Result};

/// The completions that the application has yet to take.
#[derive(Default)]
pub(crate) struct Completions {
    queue: VecDeque<Completion>,
    urgent: usize,
    /// How many the application took the last time.
    taken: usize,
    /// Emptied copies of borrowed payloads.
    spares: Vec<Vec<u8>>,
}

const MAX_SPARES: usize = 4096;

impl Completions {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn has_urgent(&self) -> bool {
        self.urgent > 0
    }

    /// Queues a completion, and takes `memory` for it. It is built in place, since moving a struct
    /// that was just written field by field stalls the processor.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        (id, connection, kind): (u64, ConnectionId, Kind),
        memory: &mut Memory,
        result: impl FnOnce() -> Result<Outcome>,
    ) {
        self.reclaim(memory);
        let slot = self.queue.push_back_mut(Completion::BLANK);
        (slot.id, slot.connection, slot.kind) = (id, connection, kind);
        // What is replaced owns nothing, which the compiler cannot always see.
        mem::forget(mem::replace(&mut slot.result, result()));
        mem::forget(mem::replace(&mut slot.memory, mem::take(memory)));
        self.urgent += usize::from(slot.is_urgent());
        if kind == Kind::Receive {
            slot.memory.set_len(slot.received().map_or(0, |it| it.len as usize));
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Completion> {
        if self.urgent > 0 {
            self.urgent -= usize::from(self.queue.front()?.is_urgent());
        }
        self.taken = 1;
        self.queue.pop_front()
    }

    /// Hands back a receive that a shared queue still held at its end.
    pub(crate) fn push_unused(&mut self, id: u64, memory: Memory) {
        self.push_unclaimed(id, Ok(Outcome::Closed), memory);
    }

    /// Hands back, empty, a shared receive that no connection has taken.
    pub(crate) fn push_unclaimed(&mut self, id: u64, result: Result<Outcome>, mut memory: Memory) {
        self.push((id, ConnectionId::NONE, Kind::Receive), &mut memory, || result);
    }

    pub(crate) fn push_watch(
        &mut self,
        id: u64,
        connection: ConnectionId,
        result: Result<Outcome>,
    ) {
        self.push((id, connection, Kind::Watch), &mut Memory::None, || result);
    }

    pub(crate) fn take_all(&mut self, out: &mut Vec<Completion>) -> usize {
        (self.urgent, self.taken) = (0, self.queue.len());
        if out.is_empty() {
            // The two trade allocations, and no completion moves.
            *out = mem::replace(&mut self.queue, mem::take(out).into()).into();
        } else {
            out.extend(self.queue.drain(..));
        }
        self.taken
    }

    /// Whether the application has no completion to look at, but for one that it took last.
    #[inline]
    pub(crate) fn is_caught_up(&self) -> bool {
        self.queue.is_empty() && self.taken <= 1
    }

    #[inline]
    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut copy = self.spares.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(bytes);
        copy
    }

    /// Takes back the library's copy of a payload, if `memory` is one.
    #[inline]
    pub(crate) fn reclaim(&mut self, memory: &mut Memory) {
        if let Memory::Copied(copy) = memory {
            if self.spares.len() < MAX_SPARES {
                self.spares.push(mem::take(copy));
            }
            *memory = Memory::None;
        }
    }
}
