//! What can be wrong with a message, and the checks that every message gets.

use iwarp_ddp::{self as ddp, AccessError, Header, Stag, Target};
use iwarp_mpa as mpa;

use super::{
    code::TerminateCode,
    opcode::{Opcode, TABLE, VERSION},
};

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

impl Opcode {
    /// The opcode of a segment, checked against its version, T flag and queue.
    #[inline]
    pub fn of(header: &Header) -> Result<Self, Fault> {
        let queue = match header.target {
            Target::Tagged { .. } => None,
            Target::Untagged { queue: queue @ 0..=3, .. } => Some(queue),
            Target::Untagged { queue, .. } => return Err(ddp::Error::Queue(queue).into()),
        };
        let (version, number) = (header.ulp_control >> 6, header.ulp_control & 0xf);
        if version != VERSION {
            return Err(Fault::Version(version));
        }
        TABLE
            .get(usize::from(number))
            .map(|&(opcode, _)| opcode)
            .filter(|opcode| opcode.queue().map(|queue| queue as u32) == queue)
            .ok_or(Fault::Opcode(number))
    }
}

/// `payload`, if it has the one length that `opcode` allows.
pub(super) fn exactly(len: usize, opcode: Opcode, payload: &[u8]) -> Result<&[u8], Fault> {
    (payload.len() == len).then_some(payload).ok_or(Fault::Length(opcode))
}
