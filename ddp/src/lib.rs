#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod error;
mod header;
mod memory;
mod queue;
mod segmenter;
mod table;

pub use error::{AccessError, Error};
pub use header::{Header, HeaderBytes, Stag, Target};
pub use memory::{Fill, Region, Sink, Source};
pub use queue::Queue;
pub use segmenter::{Segment, Segmenter};
pub use table::{Access, Table, locate};
