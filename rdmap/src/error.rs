use iwarp_ddp::AccessError;
use iwarp_mpa as mpa;

use crate::wire::{Fault, Terminate};

/// Why a connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// This end found a breach of the protocol, and sent a Terminate if it was allowed to.
    #[error("{0}")]
    Fault(Fault),
    /// The peer sent a Terminate.
    #[error("terminated by the peer: {0}")]
    Terminated(Terminate),
    /// The responder refused the Request.
    #[error("rejected by the peer")]
    Rejected,
    /// A deadline passed.
    #[error("timed out waiting for {0}")]
    TimedOut(Wait),
    /// The peer closed TCP while something was due from it.
    #[error("the peer closed the connection while this end was waiting for {0}")]
    Cut(Wait),
    /// The driver reported that TCP failed.
    #[error("the TCP connection was lost")]
    Transport,
    /// The ULP gave the connection up.
    #[error("aborted locally")]
    Aborted,
    /// Work that was posted earlier cannot be carried out on the connection as it now is.
    #[error("{0}")]
    Refused(Refusal),
}

/// Something that is due from the peer or the ULP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Wait {
    /// The initiator's Request.
    #[error("the MPA Request")]
    Request,
    /// The responder's Reply.
    #[error("the MPA Reply")]
    Reply,
    /// The FPDU that releases a responder.
    #[error("the first FPDU from the initiator (RFC 5044 section 7.1.2)")]
    FirstFpdu,
    /// The end of an FPDU or a message that has begun.
    #[error("the rest of a message")]
    Message,
    /// The response to a Read or an atomic.
    #[error("the response to a Read or an atomic")]
    Response,
    /// The peer's half of a graceful close.
    #[error("the peer to close")]
    Close,
}

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The connection is closing, closed or failed.
    #[error("the connection is closed")]
    Closed,
    /// The message is longer than 2^32-1 bytes.
    #[error("a message is limited to 2^32-1 bytes")]
    TooLong,
    /// The end of the range does not fit in a tagged offset.
    #[error("the tagged offset wraps")]
    Wrap,
    /// ORD is zero.
    #[error("ORD is 0 on this connection, so it carries no Reads or atomics")]
    NoReads,
    /// The local region does not exist, or cannot take the Read.
    #[error("the sink {0}")]
    Sink(AccessError),
    /// The startup frame cannot be made.
    #[error(transparent)]
    Startup(#[from] mpa::Error),
    /// The call does not belong to this role or this stage of startup.
    #[error("not possible at this stage of startup")]
    Stage,
}

/// A refused post, with its buffer.
#[derive(Debug)]
pub struct Refused<B> {
    /// Why.
    pub reason: Refusal,
    /// What was posted.
    pub buffer: B,
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}
