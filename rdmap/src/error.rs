use iwarp_ddp::{self as ddp, AccessError, Stag};
use iwarp_mpa as mpa;

use crate::wire::{Opcode, Terminate, TerminateCode};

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

/// A breach of the protocol in what the peer sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Found by MPA.
    #[error(transparent)]
    Mpa(#[from] mpa::Error),
    /// Found by DDP.
    #[error(transparent)]
    Ddp(#[from] ddp::Error),
    /// The RDMAP version is not 1.
    #[error("RDMAP version {0}")]
    Version(u8),
    /// The opcode is unknown, or does not go with the T flag, the queue or the message under way.
    #[error("unexpected opcode {0:#x}")]
    Opcode(u8),
    /// A message of fixed length has another.
    #[error("a {0} message of the wrong length")]
    Length(Opcode),
    /// A Read or an atomic aims at memory that it may not use.
    #[error("a {0} {1}")]
    Protection(Opcode, AccessError),
    /// A Send with Invalidate names no valid STag of this stream.
    #[error("STag {0} cannot be invalidated")]
    Invalidate(Stag),
    /// More Reads and atomics are outstanding than IRD allows.
    #[error("more Read Requests than the IRD of {0}")]
    Ird(u16),
    /// A response answers nothing that was asked.
    #[error("a {0} that matches no request")]
    Unrequested(Opcode),
    /// A Read Response ended before all that was asked for had come.
    #[error("a Read Response shorter than its request")]
    ShortResponse,
    /// The atomic operation is neither FetchAdd nor CmpSwap.
    #[error("unknown atomic operation {0}")]
    AtomicCode(u8),
    /// The target of an atomic is not a multiple of 8.
    #[error("a misaligned atomic")]
    Misaligned,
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

impl Fault {
    /// The code of the Terminate that reports this fault.
    pub fn code(self) -> TerminateCode {
        let (layer, (error_type, code)) = match self {
            Self::Mpa(error) => (2, (0, error.code())),
            Self::Ddp(error) => (1, error.type_and_code()),
            // Each request takes a buffer of queue 1, and there are IRD of those.
            Self::Ird(_) => (1, ddp::Error::NoBuffer.type_and_code()),
            Self::Protection(_, AccessError::InvalidStag) => (0, (1, 0)),
            Self::Protection(_, AccessError::Bounds) => (0, (1, 1)),
            Self::Protection(_, AccessError::Rights) => (0, (1, 2)),
            Self::Protection(_, AccessError::Wrap) => (0, (1, 4)),
            Self::Invalidate(_) => (0, (1, 9)),
            Self::Version(_) => (0, (2, 5)),
            Self::Opcode(_) | Self::Unrequested(_) | Self::AtomicCode(_) => (0, (2, 6)),
            Self::Length(_) | Self::ShortResponse | Self::Misaligned => (0, (2, 7)),
        };
        TerminateCode::new(layer, error_type, code)
    }

    /// Where the broken rule stands.
    pub fn section(self) -> &'static str {
        match self {
            Self::Mpa(error) => error.section(),
            Self::Ddp(_) => "RFC 5041 section 7.1",
            Self::Ird(_) => "RFC 5040 section 6.1",
            Self::Length(opcode) if opcode.is_immediate() => "RFC 7306 section 6.3",
            Self::Length(Opcode::ReadRequest | Opcode::Terminate) => "RFC 5040 section 4",
            Self::Unrequested(Opcode::ReadResponse) | Self::ShortResponse => {
                "RFC 5040 section 5.2.2"
            }
            Self::Length(_) | Self::Unrequested(_) | Self::AtomicCode(_) => "RFC 7306 section 5.2",
            Self::Misaligned => "RFC 7306 section 8.2",
            Self::Version(_) | Self::Opcode(_) | Self::Protection(..) | Self::Invalidate(_) => {
                "RFC 5040 section 7.2"
            }
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}
