//! What the tests of the protocol crates and the fuzz targets share.
//!
//! [`naive`] and [`Segment`] restate the wire formats from the RFCs with none of the stack's code,
//! and so supply expected values. [`End`] drives one connection under a virtual clock, [`Pair`]
//! joins two, and [`Script`] plays the peer of one.

mod buffer;
mod end;
mod pair;
mod script;

pub use buffer::{Buffer, STALE, pattern};
pub use end::{Connection, End};
pub use iwarp_naive::{self as naive, Segment, op};
pub use pair::Pair;
pub use script::Script;

/// The bytes that `text` spells in hexadecimal, with any spacing.
pub fn hex(text: &str) -> Vec<u8> {
    hex::decode(text.split_whitespace().collect::<String>()).expect("hexadecimal")
}
