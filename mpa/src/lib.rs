#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod batch;
mod crc;
mod deframer;
mod error;
mod frame;
mod framer;
mod framing;
mod negotiation;
pub mod policy;

pub use batch::Batch;
pub use deframer::{Deframer, Fpdu};
pub use error::Error;
pub use frame::{
    Enhanced, Frame, FrameKind, MAX_PRIVATE_DATA, NO_NEGOTIATION, PORTABLE_PRIVATE_DATA, Rtr,
    RtrSet,
};
pub use framer::Framer;
pub use framing::{Framing, MARKER_INTERVAL, MAX_ULPDU};
pub use negotiation::{Negotiated, Revision, Settings};
pub use policy::StartupPolicy;
