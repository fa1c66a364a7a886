//! What a ULP posts, and what it gets back.

use iwarp_ddp::Stag;

use crate::wire::{Address, Atomic};

/// An entry for the send queue.
#[derive(Clone, Debug)]
pub struct Work<B> {
    /// Returned in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The payload of a Send or Write, or the sink of a Read. Other operations only hand it back.
    pub buffer: B,
    /// Start only when all earlier Reads and atomics have been answered.
    pub fence: bool,
    /// Copied to the completion, for a driver that reports only some.
    pub signalled: bool,
}

/// An operation of the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A tag of a whole word is the quickest to match on and to move.
#[repr(u64)]
pub enum Operation {
    /// Any of the four Sends.
    Send {
        /// Ask for a solicited event.
        solicited: bool,
        /// An STag of the peer's to invalidate.
        invalidate: Option<Stag>,
    },
    /// An RDMA Write to this address.
    Write(Address),
    /// An RDMA Read from this address, of as many bytes as the buffer would send.
    Read(Address),
    /// An RDMA Read into an exposed, writable region.
    ReadInto {
        /// In the peer's memory.
        source: Address,
        /// In this end's.
        sink: Address,
        /// How many bytes.
        len: u32,
    },
    /// An atomic at this address.
    Atomic(Address, Atomic),
    /// Immediate Data.
    Immediate {
        /// Sent in big-endian order.
        data: u64,
        /// Ask for a solicited event.
        solicited: bool,
    },
}

/// The end of one posted operation.
#[derive(Clone, Debug)]
pub struct Completion<B> {
    /// As posted.
    pub id: u64,
    /// What was posted.
    pub kind: Kind,
    /// How it ended.
    pub outcome: Outcome,
    /// As posted.
    pub buffer: B,
    /// As posted. Always set for receives and watches.
    pub signalled: bool,
}

/// The kinds of posted operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Any Send.
    Send,
    /// An RDMA Write.
    Write,
    /// An RDMA Read.
    Read,
    /// FetchAdd or CmpSwap.
    Atomic,
    /// Immediate Data.
    Immediate,
    /// A receive.
    Receive,
    /// A request to be told of an event.
    Watch,
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A Send, Write or Immediate Data was handed to TCP, a Read was answered, or what a watch
    /// waited for happened.
    Done,
    /// An atomic ran, and this was the value before it.
    Fetched(u64),
    /// A receive took a message.
    Received(Received),
    /// A receive or a watch was still waiting when the peer closed cleanly.
    Closed,
    /// The connection failed first. [`Stream::error`](crate::Stream::error) says why.
    Flushed,
}

/// What a receive took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Received {
    /// The length of the message: zero for Immediate Data.
    pub len: u32,
    /// The sender asked for a solicited event.
    pub solicited: bool,
    /// The local STag that the message invalidated.
    pub invalidated: Option<Stag>,
    /// The value, if the message was Immediate Data or had it as a [prefix](crate::ImmediateUse).
    pub immediate: Option<u64>,
}

/// Receives that several connections draw on.
pub trait ReceiveSource<B>: Send {
    /// The id and buffer of the next one.
    fn take(&mut self) -> Option<(u64, B)>;
}

impl<B> Work<B> {
    /// Signalled work with no fence.
    pub fn new(id: u64, operation: Operation, buffer: B) -> Self {
        Self { id, operation, buffer, fence: false, signalled: true }
    }

    /// Whether its fence or `ord` holds it back while so many Reads and atomics are `unanswered`.
    #[inline]
    pub fn must_wait(&self, unanswered: usize, ord: usize) -> bool {
        self.fence && unanswered > 0 || self.operation.is_request() && unanswered >= ord
    }

    #[inline]
    pub(crate) fn complete(&mut self, outcome: Outcome) -> Completion<&mut B> {
        let Self { id, operation, signalled, .. } = *self;
        Completion { id, kind: operation.kind(), outcome, buffer: &mut self.buffer, signalled }
    }
}

impl Operation {
    /// A plain Send.
    pub const SEND: Self = Self::Send { solicited: false, invalidate: None };

    /// The kind that its completion reports.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self {
            Self::Send { .. } => Kind::Send,
            Self::Write(_) => Kind::Write,
            Self::Read(_) | Self::ReadInto { .. } => Kind::Read,
            Self::Atomic(..) => Kind::Atomic,
            Self::Immediate { .. } => Kind::Immediate,
        }
    }

    /// Whether the peer answers it, so that it counts against ORD.
    #[inline]
    pub fn is_request(&self) -> bool {
        matches!(self.kind(), Kind::Read | Kind::Atomic)
    }
}
