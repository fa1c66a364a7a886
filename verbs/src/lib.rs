#![doc = include_str!("../README.md")]

pub mod datagram;
pub mod infiniband;
pub mod variables;

mod abi;
mod cm;
mod device;
mod events;
mod exit;
mod report;
mod settings;
mod stats;
