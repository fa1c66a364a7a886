//! Decodes the iWARP connections in a pcap or pcapng capture, and checks them against the RFCs.
//!
//! ```no_run
//! use iwarp_conformance::decode::decode;
//!
//! let summary = decode(std::fs::File::open("traffic.pcap")?, |event| {
//!     println!("{event}");
//!     Ok(())
//! })?;
//! println!("{summary}");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Bytes pass through input, file, packet, connections, tcp, session, scanner and rules, in that
// order. The scanner finds its place with search, trial and chain, over extent and window.
mod blame;
mod chain;
mod connections;
mod coverage;
mod decoder;
mod encapsulation;
mod error;
mod event;
mod extent;
mod file;
mod foreign;
mod input;
mod json;
mod output;
mod packet;
mod rules;
mod scanner;
mod search;
mod session;
mod startup;
mod summary;
mod tcp;
mod text;
mod trial;
mod window;

pub use decoder::{Decoder, decode};
pub use error::Error;
pub use event::{Body, Crc, Event, Flow, Fpdu, Gap, Kind, Segment, Violation};
pub use summary::{Reason, Summary};
