//! The work that the peer has not confirmed, and which of it a failure is due to.

use std::collections::{VecDeque, vec_deque::Drain};

use iwarp_rdmap::{
    Kind, Operation, Work,
    ddp::{Header, Source, Target},
    wire::{Address, Queue, Terminate},
};

use super::wire::Control;

/// One entry for each piece of work that the stream was given, in order.
#[derive(Default)]
pub(crate) struct Ledger {
    entries: VecDeque<Entry>,
    /// How many of them the stream has finished with.
    sent: usize,
    /// The last MSNs of the Send queue and of the Request queue.
    msns: [u32; 2],
    /// How many messages that complete a receive there have been.
    messages: u32,
}

pub(crate) struct Entry {
    pub(crate) id: u64,
    /// That of its completion, or `None` if it has none.
    pub(crate) opcode: Option<u8>,
    pub(crate) len: u32,
    pub(crate) signalled: bool,
    pub(crate) kind: Kind,
    name: Name,
}

/// How the peer refers to a piece of work.
#[derive(Clone, Copy)]
enum Name {
    Tagged(Address),
    Untagged {
        queue: Queue,
        msn: u32,
        /// Its place among the messages that complete a receive.
        ordinal: Option<u32>,
    },
}

impl Entry {
    #[inline]
    pub(crate) fn is_request(&self) -> bool {
        matches!(self.kind, Kind::Read | Kind::Atomic)
    }
}

impl Ledger {
    #[inline]
    pub(crate) fn push<B: Source>(&mut self, work: &Work<B>, opcode: Option<u8>) {
        let mut untagged = |queue: Queue, completes: bool| {
            let msn = &mut self.msns[queue as usize];
            *msn = msn.wrapping_add(1);
            self.messages = self.messages.wrapping_add(completes.into());
            Name::Untagged { queue, msn: *msn, ordinal: completes.then_some(self.messages) }
        };
        let name = match work.operation {
            Operation::Write(at) => Name::Tagged(at),
            Operation::Send { .. } => untagged(Queue::Send, true),
            Operation::Immediate { data, .. } => {
                untagged(Queue::Send, Control::parse(data).is_none())
            }
            _ => untagged(Queue::Request, false),
        };
        let Work { id, signalled, operation, .. } = *work;
        let (len, kind) = (work.buffer.size() as u32, operation.kind());
        self.entries.push_back(Entry { id, opcode, len, signalled, kind, name });
    }

    /// Undoes [`push`](Self::push), for work that a closed stream has refused.
    pub(crate) fn retract(&mut self) {
        self.entries.pop_back();
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Notes that TCP has taken the next Send or Write.
    #[inline]
    pub(crate) fn note_sent(&mut self) {
        self.sent += 1;
    }

    /// Notes that the next request has been answered, and gives the work that this confirms.
    #[inline]
    pub(crate) fn note_answered(&mut self) -> Drain<'_, Entry> {
        self.entries.remove(self.sent);
        self.entries.drain(..std::mem::take(&mut self.sent))
    }

    /// The position of the work that `terminate` quotes, and its kind.
    pub(crate) fn find(&self, terminate: &Terminate) -> Option<(usize, Kind)> {
        let (Header { target, .. }, _) = Header::parse(&terminate.ddp_header?).ok()?;
        let position = self.entries.iter().position(|entry| match (entry.name, target) {
            (Name::Tagged(at), Target::Tagged { stag, offset }) => {
                // One that ends short of the refused segment's end was not refused for that.
                let len = terminate.segment_len.map_or(0, u64::from);
                let end = offset.wrapping_sub(at.offset).checked_add(len.saturating_sub(TAGGED));
                at.stag == stag && end.is_some_and(|end| end <= entry.len.into())
            }
            (
                Name::Untagged { queue, msn, .. },
                Target::Untagged { queue: theirs, msn: it, .. },
            ) => (queue as u32, msn) == (theirs, it),
            _ => false,
        })?;
        Some((position, self.entries[position].kind))
    }

    /// How many entries have been placed if the peer has received so many `messages`.
    pub(crate) fn covered_by(&self, messages: u32) -> usize {
        let is_last = |entry: &Entry| matches!(entry.name, Name::Untagged { ordinal, .. } if ordinal == Some(messages));
        self.entries.iter().position(is_last).map_or(0, |last| last + 1)
    }

    /// Takes out as many of the first `count` entries as have succeeded by being placed.
    pub(crate) fn take_placed(&mut self, count: usize) -> Drain<'_, Entry> {
        let unanswered = |entry: &Entry| entry.is_request() && entry.opcode.is_some();
        let count = self.entries.iter().take(count).position(unanswered).unwrap_or(count);
        self.sent = self.sent.saturating_sub(count);
        self.entries.drain(..count)
    }

    /// Whether the program waits for any of it, or any of it has yet to leave.
    pub(crate) fn is_awaited(&self) -> bool {
        let mut entries = self.entries.iter().enumerate();
        entries.any(|(at, entry)| entry.opcode.is_some() && (entry.signalled || at >= self.sent))
    }

    pub(crate) fn take_all(&mut self) -> Drain<'_, Entry> {
        self.sent = 0;
        self.entries.drain(..)
    }

    pub(crate) fn trim(&mut self) {
        self.entries.shrink_to_fit();
    }
}

const TAGGED: u64 = Header::TAGGED_LEN as u64;
