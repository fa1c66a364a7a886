//! The state of a stream's input.

use iwarp_ddp::{self as ddp, Stag};
use iwarp_mpa::{Deframer, Framing};

use crate::wire::Opcode;

pub(super) struct Inbound {
    pub(super) deframer: Deframer,
    /// A byte has come, and an FPDU has been dealt with.
    pub(super) heard: bool,
    pub(super) opened: bool,
    /// The driver has seen the peer's FIN.
    pub(super) eof: bool,
    /// All input before that FIN is dealt with, and it was a clean close.
    pub(super) ended: bool,
    pub(super) hold: Option<Hold>,
    /// The policy has accepted an early FPDU.
    pub(super) early_accepted: bool,
    /// The STag of a Write that has placed something and not ended.
    pub(super) writing: Option<Stag>,
    /// The opcode of the last segment on each untagged queue.
    pub(super) opcodes: [Opcode; 4],
    /// Queues 1 to 3, whose messages RDMAP takes itself. They too may come in several segments.
    pub(super) control: [(ddp::Queue, [u8; CONTROL_ROOM]); 3],
}

/// Why input waits for the ULP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hold {
    /// The next FPDU is a Send that has no receive.
    ReceiverNotReady,
    /// It came early, and the startup policy has yet to judge that.
    EarlyFpdu,
}

/// Enough for a Terminate that quotes an Atomic Request, the longest such message.
const CONTROL_ROOM: usize = 96;

impl Inbound {
    pub(super) fn new(first_msn: u32) -> Self {
        Self {
            deframer: Deframer::new(Framing::default()),
            heard: false,
            opened: false,
            eof: false,
            ended: false,
            hold: None,
            early_accepted: false,
            writing: None,
            opcodes: [Opcode::Send; 4],
            control: [(ddp::Queue::new(first_msn), [0; CONTROL_ROOM]); 3],
        }
    }

    pub(super) fn is_mid_message(&self) -> bool {
        self.writing.is_some() || self.control.iter().any(|(queue, _)| queue.is_mid_message())
    }
}
