//! Why decoding stops.

use std::io;

/// Why a capture could not be decoded to its end.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input does not start as a capture does.
    #[error(
        "not a pcap or pcapng capture; if Wireshark reads it, convert it with \
         `editcap -F pcapng FILE OUT`"
    )]
    Format,
    /// The input is a capture in another format, which this names.
    #[error("{0} is not supported: convert it with `editcap -F pcapng FILE OUT`")]
    Foreign(&'static str),
    /// The input is compressed with bzip2 or xz.
    #[error("the capture is compressed with bzip2 or xz: pipe it through bzcat or xzcat")]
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
    /// Reading or decompressing failed.
    #[error("cannot read the capture: {0}")]
    Read(io::Error),
    /// The caller's function failed.
    #[error("cannot write the output: {0}")]
    Write(io::Error),
}
