//! The RDMAP control field (RFC 5040 section 4.1, RFC 7306 section 4.1).

use std::fmt;

/// The type of an RDMAP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    /// RDMA Write.
    Write = 0,
    /// RDMA Read Request.
    ReadRequest = 1,
    /// RDMA Read Response.
    ReadResponse = 2,
    /// Send.
    Send = 3,
    /// Send with Invalidate.
    SendInvalidate = 4,
    /// Send with Solicited Event.
    SendSolicited = 5,
    /// Send with Solicited Event and Invalidate.
    SendSolicitedInvalidate = 6,
    /// Terminate.
    Terminate = 7,
    /// Immediate Data.
    Immediate = 8,
    /// Immediate Data with Solicited Event.
    ImmediateSolicited = 9,
    /// Atomic Request.
    AtomicRequest = 10,
    /// Atomic Response.
    AtomicResponse = 11,
}

/// RDMAP's untagged queues, by their QN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Sends and Immediate Data.
    Send = 0,
    /// Read Requests and Atomic Requests.
    Request = 1,
    /// The Terminate.
    Terminate = 2,
    /// Atomic Responses.
    AtomicResponse = 3,
}

impl Opcode {
    /// The control field for this opcode.
    #[inline]
    pub fn control(self) -> u8 {
        VERSION << 6 | self as u8
    }

    /// The queue that such a message travels on, or `None` if it is tagged.
    #[inline]
    pub fn queue(self) -> Option<Queue> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::ReadRequest | Self::AtomicRequest => Some(Queue::Request),
            Self::Terminate => Some(Queue::Terminate),
            Self::AtomicResponse => Some(Queue::AtomicResponse),
            _ => Some(Queue::Send),
        }
    }

    /// Whether the message asks for a solicited event.
    #[inline]
    pub fn solicits(self) -> bool {
        matches!(
            self,
            Self::SendSolicited | Self::SendSolicitedInvalidate | Self::ImmediateSolicited
        )
    }

    /// Whether the message names an STag to invalidate.
    #[inline]
    pub fn invalidates(self) -> bool {
        matches!(self, Self::SendInvalidate | Self::SendSolicitedInvalidate)
    }

    /// Whether the message is Immediate Data.
    #[inline]
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Immediate | Self::ImmediateSolicited)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(TABLE[*self as usize].1)
    }
}

pub(super) const VERSION: u8 = 1;

pub(super) const TABLE: [(Opcode, &str); 12] = [
    (Opcode::Write, "Write"),
    (Opcode::ReadRequest, "Read Request"),
    (Opcode::ReadResponse, "Read Response"),
    (Opcode::Send, "Send"),
    (Opcode::SendInvalidate, "Send with Invalidate"),
    (Opcode::SendSolicited, "Send with SE"),
    (Opcode::SendSolicitedInvalidate, "Send with SE and Invalidate"),
    (Opcode::Terminate, "Terminate"),
    (Opcode::Immediate, "Immediate Data"),
    (Opcode::ImmediateSolicited, "Immediate Data with SE"),
    (Opcode::AtomicRequest, "Atomic Request"),
    (Opcode::AtomicResponse, "Atomic Response"),
];
