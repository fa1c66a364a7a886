//! The software back end: the RDMAP state machine over a kernel TCP socket.

mod acceptor;
mod dial;
mod greeting;
mod info;
mod link;
mod open;
mod stream;
mod transfer;

pub(crate) use acceptor::Acceptor;
pub(crate) use greeting::{Greeted, Greeting};
pub(crate) use open::{Origin, open, take_over};
pub use stream::Reclaimed;
pub(crate) use stream::Stream;
pub(crate) use transfer::Workspace;
