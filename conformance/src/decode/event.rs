//! What the decoder reports.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use arrayvec::ArrayVec;
use iwarp_rdmap::Fault;
use iwarp_rdmap::ddp::Header;
use iwarp_rdmap::mpa::Frame;
use iwarp_rdmap::wire::{AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate};

use super::Error;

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

/// The counts of a whole capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Packets of every kind.
    pub packets: u64,
    /// Packets that the snap length cut short.
    pub short_packets: u64,
    /// iWARP connections.
    pub connections: u64,
    /// FPDUs.
    pub fpdus: u64,
    /// Gaps.
    pub gaps: u64,
    /// Violations.
    pub violations: u64,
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

/// Counts events and hands them to the caller, until the caller fails.
pub(super) struct Output<'a> {
    report: &'a mut dyn FnMut(&Event) -> io::Result<()>,
    failure: Option<io::Error>,
    failed: bool,
    start: Option<Duration>,
    summary: Summary,
}

impl<'a> Output<'a> {
    pub(super) fn new(report: &'a mut dyn FnMut(&Event) -> io::Result<()>) -> Self {
        Self { report, failure: None, failed: false, start: None, summary: Summary::default() }
    }

    pub(super) fn count_packet(&mut self, stamp: Stamp, short: bool) {
        self.start.get_or_insert(stamp.time);
        self.summary.packets = stamp.packet;
        self.summary.short_packets += u64::from(short);
    }

    /// Gives a new connection its number.
    pub(super) fn count_connection(&mut self) -> u64 {
        self.summary.connections += 1;
        self.summary.connections
    }

    pub(super) fn report(&mut self, stamp: Stamp, flow: Option<Flow>, kind: Kind) {
        match kind {
            Kind::Frame(_) => {}
            Kind::Fpdu(_) => self.summary.fpdus += 1,
            Kind::Gap(_) => self.summary.gaps += 1,
            Kind::Violation(_) => self.summary.violations += 1,
        }
        if self.failed {
            return;
        }
        let event = Event {
            packet: stamp.packet,
            time: stamp.time.saturating_sub(self.start.unwrap_or_default()),
            flow,
            kind,
        };
        self.failure = (self.report)(&event).err();
        self.failed = self.failure.is_some();
    }

    /// Gives the caller's failure, once.
    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map(Error::Write).map_or(Ok(()), Err)
    }

    pub(super) fn summary(&self) -> Summary {
        self.summary
    }
}
