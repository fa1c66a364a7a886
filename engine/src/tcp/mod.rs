//! The software link: the RDMAP state machine over a byte stream.

mod dial;
mod link;
mod verdict;
mod wire;

pub use self::link::{Origin, Receive, Step, TcpLink};
