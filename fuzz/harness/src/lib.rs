#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod host;
mod network;
mod ports;
mod runtime;
mod socket;
mod world;

pub use host::Host;
pub use network::{Network, explore};
