//! What the decoder reports.

use std::net::SocketAddr;
use std::time::Duration;

use arrayvec::ArrayVec;
use iwarp_rdmap::Fault;
use iwarp_rdmap::ddp::Header;
use iwarp_rdmap::mpa::Frame;
use iwarp_rdmap::wire::{AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate};

/// One finding. It displays as one line of text, and serializes as one flat object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// The packet that completed it, counted from 1 as Wireshark does.
    pub packet: u64,
    /// That packet's time since the first of the capture.
    pub time: Duration,
    /// Who sent it. `None` for what concerns the whole file.
    pub flow: Option<Flow>,
    /// What it is.
    pub kind: Kind,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// The number of the iWARP connection, from 1 in the order found.
    pub connection: u64,
    /// The sender.
    pub source: SocketAddr,
    /// The receiver.
    pub destination: SocketAddr,
}

/// The kinds of [`Event`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An MPA Request or Reply.
    Frame(Frame),
    /// An FPDU.
    Fpdu(Fpdu),
    /// Something that the decoder cannot show.
    Gap(Gap),
    /// A broken rule.
    Violation(Violation),
}

/// An FPDU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fpdu {
    /// Its ULPDU_Length field.
    pub ulpdu_len: u16,
    /// The markers in it.
    pub markers: usize,
    /// The verdict on its CRC.
    pub crc: Crc,
    /// What it carries, if that opens with a valid DDP header.
    pub segment: Option<Segment>,
}

/// The verdict on a CRC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crc {
    /// It matches.
    Good,
    /// It does not match.
    Bad,
    /// The connection runs without CRCs.
    Off,
    /// The capture holds only the start of the FPDU.
    Unchecked,
}

/// A DDP segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its header.
    pub header: Header,
    /// Its RDMAP opcode, if that is valid and goes with the header.
    pub opcode: Option<Opcode>,
    /// The length of its payload.
    pub len: usize,
    /// The first bytes of its payload.
    pub head: ArrayVec<u8, 32>,
    /// The message that it completes, where RDMAP defines the content.
    pub body: Option<Body>,
}

/// The content of an RDMAP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// A Read Request.
    Read(ReadRequest),
    /// An Atomic Request.
    Atomic(AtomicRequest),
    /// An Atomic Response.
    AtomicResponse(AtomicResponse),
    /// A Terminate.
    Terminate(Terminate),
}

/// Something that the decoder cannot show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gap {
    /// So many bytes of the stream are not in the capture.
    Missing(u64),
    /// So many bytes of a packet lie beyond the snap length.
    SnapLength(u64),
    /// So many bytes were passed over in search of an FPDU.
    Skipped(u64),
    /// The stream ends after so many bytes of a frame or an FPDU.
    Unfinished(u64),
    /// The startup is not in the capture, so the framing is inferred.
    NoStartup,
    /// The decoder forgot the connection, to stay within its memory.
    Forgotten,
    /// The file ends inside a packet.
    CutOff,
}

/// A broken rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Where the rule stands, such as "RFC 5044 section 7.1.2".
    pub section: &'static str,
    /// What happened.
    pub detail: String,
}

impl Gap {
    /// The bytes of the stream that it spans, where that is known.
    pub fn bytes(self) -> Option<u64> {
        match self {
            Self::Missing(n) | Self::SnapLength(n) | Self::Skipped(n) | Self::Unfinished(n) => {
                Some(n)
            }
            Self::NoStartup | Self::Forgotten | Self::CutOff => None,
        }
    }
}

impl Violation {
    pub(super) fn new(section: &'static str, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self { section, detail }
    }

    pub(super) fn of(fault: impl Into<Fault>) -> Self {
        let fault = fault.into();
        Self::new(fault.section(), fault.to_string())
    }
}

/// The number and the absolute time of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stamp {
    pub(super) packet: u64,
    pub(super) time: Duration,
}
