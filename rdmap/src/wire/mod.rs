//! The formats of RDMAP messages.

mod atomic;
mod code;
mod fault;
mod opcode;
mod read;
mod terminate;

pub use atomic::{Atomic, AtomicRequest, AtomicResponse};
pub use code::TerminateCode;
pub use fault::Fault;
pub use opcode::{Opcode, Queue};
pub use read::{Address, ReadRequest};
pub use terminate::Terminate;
