//! Posted receives, and the messages of queue 0 that fill them (RFC 5040 section 5.3).

use std::collections::VecDeque;

use iwarp_ddp::{self as ddp, Sink};

use crate::{Completion, Kind, Outcome, ReceiveSource, Received, wire::Opcode};

pub(super) struct ReceiveQueue<B> {
    /// The first `delivered.len()` hold a message.
    entries: VecDeque<(u64, B)>,
    delivered: VecDeque<Received>,
    queue: ddp::Queue,
    /// Immediate Data takes a receive, of any size, and leaves its buffer alone.
    immediate: [u8; IMMEDIATE_ROOM],
    pub(super) source: Option<Box<dyn ReceiveSource<B>>>,
}

/// More than the 8 bytes allowed, so that a slightly wrong length is RDMAP's fault to report.
const IMMEDIATE_ROOM: usize = 32;

impl<B: Sink> ReceiveQueue<B> {
    pub(super) fn new(first_msn: u32) -> Self {
        Self {
            entries: VecDeque::new(),
            delivered: VecDeque::new(),
            queue: ddp::Queue::new(first_msn),
            immediate: [0; IMMEDIATE_ROOM],
            source: None,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn is_mid_message(&self) -> bool {
        self.queue.is_mid_message()
    }

    #[inline]
    pub(super) fn push(&mut self, id: u64, buffer: B) {
        self.entries.push_back((id, buffer));
    }

    pub(super) fn unfilled(&mut self) -> impl Iterator<Item = &mut B> {
        self.entries.range_mut(self.delivered.len()..).map(|(_, buffer)| buffer)
    }

    pub(super) fn shrink_to(&mut self, room: usize) {
        self.entries.shrink_to(room);
        self.delivered.shrink_to(room);
    }

    /// Takes a message that uses up an MSN and no receive, as a Send RTR does (RFC 6581 section 9.2).
    pub(super) fn skip(&mut self, position: (u32, u32)) -> Result<(), ddp::Error> {
        self.queue.place(Some(&mut [][..]), position, true, &[]).map(drop)
    }

    /// Places a segment in the receive that is due, and gives the message's length if it is whole.
    #[inline]
    pub(super) fn place(
        &mut self,
        opcode: Opcode,
        position: (u32, u32),
        last: bool,
        payload: &[u8],
    ) -> Result<Option<u32>, ddp::Error> {
        if self.entries.len() == self.delivered.len()
            && let Some(source) = &mut self.source
        {
            self.entries.extend(source.take());
        }
        let buffer = self.entries.get_mut(self.delivered.len()).map(|(_, buffer)| buffer);
        match opcode.is_immediate() {
            true => {
                self.queue.place(buffer.map(|_| &mut self.immediate[..]), position, last, payload)
            }
            false => self.queue.place(buffer, position, last, payload),
        }
    }

    /// The Immediate Data just placed, if `len` is the length it must have.
    pub(super) fn immediate(&self, len: u32) -> Option<u64> {
        Some(u64::from_be_bytes(self.immediate[..len as usize].try_into().ok()?))
    }

    #[inline]
    pub(super) fn deliver(&mut self, received: Received) {
        self.delivered.push_back(received);
    }

    /// Lends `f` each receive that holds a message, up to `limit`, and drops them. If there is an
    /// `end`, it is the outcome of the others. Gives how many.
    #[inline(always)]
    pub(super) fn retire(
        &mut self,
        limit: usize,
        end: Option<Outcome>,
        f: &mut impl FnMut(Completion<&mut B>),
    ) -> usize {
        let mut count = 0;
        while count < limit
            && let Some((id, buffer)) = self.entries.get_mut(count)
            && let Some(outcome) = self.delivered.pop_front().map(Outcome::Received).or(end)
        {
            f(Completion { id: *id, kind: Kind::Receive, outcome, buffer, signalled: true });
            count += 1;
        }
        if count > 0 {
            self.entries.drain(..count);
        }
        count
    }
}
