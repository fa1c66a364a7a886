//! Completions between the link that makes them and the application that takes them.

use std::collections::VecDeque;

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

    /// Queues `completion`, unless it is the success of unsignalled work.
    #[inline(always)]
    pub(crate) fn push(&mut self, mut completion: Completion, signalled: bool) {
        self.reclaim(&mut completion.memory);
        if signalled || completion.result.is_err() {
            self.urgent += usize::from(completion.is_urgent());
            self.queue.push_back(completion);
        }
    }

    /// Queues a successful completion with no memory, for `fill` to change in place. Moving a struct
    /// that was just written field by field stalls the processor.
    #[inline(always)]
    pub(crate) fn emplace(&mut self, fill: impl FnOnce(&mut Completion)) {
        let slot = self.queue.push_back_mut(Completion::BLANK);
        fill(slot);
        self.urgent += usize::from(slot.is_urgent());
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
        memory.set_len(0);
        let (connection, kind) = (ConnectionId::NONE, Kind::Receive);
        self.push(Completion { id, connection, kind, result, memory }, true);
    }

    pub(crate) fn push_watch(
        &mut self,
        id: u64,
        connection: ConnectionId,
        result: Result<Outcome>,
    ) {
        let (kind, memory) = (Kind::Watch, Memory::None);
        self.push(Completion { id, connection, kind, result, memory }, true);
    }

    pub(crate) fn take_all(&mut self, out: &mut Vec<Completion>) -> usize {
        (self.urgent, self.taken) = (0, self.queue.len());
        if out.is_empty() {
            // The two trade allocations, and no completion moves.
            *out = std::mem::replace(&mut self.queue, std::mem::take(out).into()).into();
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
                self.spares.push(std::mem::take(copy));
            }
            *memory = Memory::None;
        }
    }
}
