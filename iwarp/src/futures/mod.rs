//! A future for each operation.

mod connection;
mod operation;

pub use connection::AsyncConnection;
pub use operation::{Holding, Operation};
