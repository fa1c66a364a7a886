#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod host;
mod link;
mod network;
mod ports;
mod running;
mod runtime;
mod socket;
mod world;

pub use host::Host;
pub use network::{Network, explore};
