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

// Bytes pass through file, packet, connections, tcp, session, scanner and rules, in that order.
mod connections;
mod event;
mod file;
mod json;
mod packet;
mod rules;
mod scanner;
mod session;
mod startup;
mod tcp;
mod text;

use std::io::{self, Read};

use connections::Connections;
pub use event::{Body, Crc, Event, Flow, Fpdu, Gap, Kind, Segment, Summary, Violation};
use event::{Output, Stamp};

/// Why a capture could not be decoded to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input does not start as a capture does.
    #[error("not a pcap or pcapng capture")]
    Format,
    /// The input is a gzip stream.
    #[error("the capture is compressed: pipe it through zcat")]
    Compressed,
    /// A record makes no sense, so the next cannot be found.
    #[error("the capture is damaged after packet {packet}: {reason}")]
    Damaged {
        /// The number of the last good packet.
        packet: u64,
        /// What is wrong.
        reason: String,
    },
    /// No packet has a link layer that the decoder knows.
    #[error("unsupported link type {0}")]
    Link(u32),
    /// Reading failed.
    #[error("cannot read the capture: {0}")]
    Read(io::Error),
    /// The caller's function failed.
    #[error("cannot write the output: {0}")]
    Write(io::Error),
}

/// Reads a capture to its end, and calls `report` for each thing found.
///
/// Memory use is bounded, whatever the input. A capture that is cut off is not an error, but a
/// [`Gap`]. On any error but [`Error::Write`], all that came before it has been reported.
pub fn decode(
    input: impl Read,
    mut report: impl FnMut(&Event) -> io::Result<()>,
) -> Result<Summary, Error> {
    let mut output = Output::new(&mut report);
    let mut connections = Connections::default();
    let mut unknown_link = None;
    let mut known_link = false;
    let mut last = Stamp::default();

    let end = file::read(input, |record| {
        last = record.stamp;
        output.count_packet(record.stamp, record.missing > 0);
        match packet::parse(record) {
            Ok(segment) => {
                known_link = true;
                if let Some(segment) = segment {
                    connections.handle(&segment, &mut output);
                }
            }
            Err(link) => unknown_link = Some(link),
        }
        output.check()
    });
    connections.finish(&mut output);
    if let Ok(file::End::CutOff) = end {
        output.report(last, None, Kind::Gap(Gap::CutOff));
    }
    end?;
    output.check()?;
    match unknown_link {
        Some(link) if !known_link => Err(Error::Link(link.into())),
        _ => Ok(output.summary()),
    }
}
