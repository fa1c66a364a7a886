//! Flow-controlled streams, datagrams and large calls over iWARP.

mod error;
pub mod machine;
pub mod wire;

pub use error::{Cause, Entry, Error, HelloError, Ledger, Result, Violation};
