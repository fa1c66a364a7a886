#![doc = include_str!("../README.md")]

mod call;
mod channel;
mod config;
mod connect;
pub mod datagram;
mod driver;
mod error;
mod listener;
pub mod machine;
mod owner;
mod request;
mod wakers;
pub mod wire;

pub use bytes::Bytes;
pub use call::{Call, Response};
pub use channel::Channel;
pub use config::Config;
pub use error::{Cause, Entry, Error, HelloError, Ledger, Result, Violation};
pub use listener::Listener;
pub use machine::Ticket;
pub use request::{Request, Unread};
