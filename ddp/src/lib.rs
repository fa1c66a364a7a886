#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod error;
mod grant;
mod header;
mod keys;
mod memory;
mod queue;
mod segmenter;
mod table;
mod tagged;

pub use error::{AccessError, Error};
pub use grant::{Access, Grant, locate};
pub use header::{Header, HeaderBytes, Stag, Target};
pub use keys::{Key, Keys};
pub use memory::{Fill, Region, Sink, Source};
pub use queue::Queue;
pub use segmenter::{Segment, Segmenter};
pub use table::Table;
pub use tagged::{ReadSource, TaggedBuffers};
