//! The formats of RDMAP messages.

mod atomic;
mod opcode;
mod read;
mod terminate;

pub use atomic::{Atomic, AtomicRequest, AtomicResponse};
pub use opcode::{Opcode, Queue};
pub use read::{Address, ReadRequest};
pub use terminate::{Terminate, TerminateCode};

use crate::Fault;

/// `payload`, if it has the one length that `opcode` allows.
fn exactly(len: usize, opcode: Opcode, payload: &[u8]) -> Result<&[u8], Fault> {
    (payload.len() == len).then_some(payload).ok_or(Fault::Length(opcode))
}
