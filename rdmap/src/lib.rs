#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod config;
mod connection;
mod error;
mod reception;
mod scratch;
mod status;
mod stream;
pub mod wire;
mod work;

pub use config::{Config, Nudge};
pub use connection::Connection;
pub use error::{Error, Refusal, Refused, Wait};
pub use iwarp_ddp as ddp;
pub use iwarp_mpa as mpa;
pub use reception::{ImmediateUse, Reception};
pub use scratch::Scratch;
pub use status::{Counters, State};
pub use stream::{AfterReply, BatchLimits, Delivery, Rest, Stream, Taken};
pub use wire::Fault;
pub use work::{Completion, Kind, Operation, Outcome, ReceiveSource, Received, Work};
