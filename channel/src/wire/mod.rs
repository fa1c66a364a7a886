//! What crosses the connection: a [`Hello`] in the private data, and then [`Frame`]s in Sends.

mod frame;
mod hello;

pub use frame::{Body, Failure, Frame};
pub use hello::{Hello, Limits};
