//! What a connection tells of itself.

use std::fmt;

/// Where a connection stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// This end's startup frame has not been sent. Work can be posted.
    Idle,
    /// The Request is out, and the Reply is due.
    AwaitingReply,
    /// The Reply is in, and whatever follows it is held until the ULP confirms.
    Replied,
    /// This responder has accepted, and holds its FPDUs while waiting for the first FPDU.
    AwaitingFirstFpdu,
    /// Full operation.
    Established,
    /// The peer has closed its half. This end can still send.
    PeerClosed,
    /// This end is closing, and the peer has yet to.
    Closing,
    /// Both halves were closed cleanly.
    Closed,
    /// An error ended the connection.
    Failed,
}

/// What has crossed one connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes handed to TCP, framing included.
    pub bytes_sent: u64,
    /// Bytes taken from TCP, framing included.
    pub bytes_received: u64,
    /// FPDUs framed.
    pub fpdus_sent: u64,
    /// FPDUs validated.
    pub fpdus_received: u64,
    /// Posted operations that were sent whole.
    pub operations_sent: u64,
    /// Sends and Immediate Data delivered.
    pub messages_received: u64,
    /// The peer's Writes that placed something.
    pub writes_received: u64,
    /// The peer's Reads and atomics that were answered, a Read RTR among them.
    pub requests_served: u64,
    /// Attempts to hand bytes to TCP: one system call each.
    pub transmits: u64,
    /// Sends that found no receive posted.
    pub receiver_not_ready: u64,
    /// Zero-length Writes sent to a silent responder.
    pub nudges: u64,
    /// Whether the responder's first bytes came before this initiator had sent an FPDU.
    pub early_fpdu: bool,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Idle => "not started",
            Self::AwaitingReply => "waiting for the MPA Reply",
            Self::Replied => "waiting for the application to confirm",
            Self::AwaitingFirstFpdu => "waiting for the first FPDU",
            Self::Established => "established",
            Self::PeerClosed => "closed by the peer",
            Self::Closing => "closing",
            Self::Closed => "closed",
            Self::Failed => "failed",
        })
    }
}
