//! Recording connections as a pcap file, with no privileges.

use std::{
    fmt,
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use etherparse::PacketBuilder;
use iwarp_rdmap::mpa::{Deframer, Frame, FrameKind, Framing};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

use crate::{
    fork::Process,
    sync::{Mutex, contain},
};

/// A pcap file that connections write their traffic to.
///
/// The bytes are those of the stream. The Ethernet, IP and TCP headers around them are made up,
/// with one startup frame or FPDU to a packet, which is how Wireshark decodes iWARP best.
#[derive(Clone)]
pub struct Tap(Arc<Mutex<Result<Writer, Arc<io::Error>>>>);

/// One TCP conversation in a [`Tap`].
pub struct Flow {
    tap: Tap,
    /// By [`Direction`].
    halves: [Half; 2],
    process: Process,
}

/// Which way bytes went, as the local end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the local end.
    Sent,
    /// To the local end.
    Received,
}

type Writer = PcapWriter<Box<dyn Write + Send>>;

struct Half {
    source: SocketAddr,
    sequence: u32,
    /// The start of a frame or FPDU that is not yet whole.
    pending: Vec<u8>,
    opens_with: FrameKind,
    /// The M bit of this half's startup frame, once that has passed.
    asks_markers: Option<bool>,
    /// The stream offset since that frame.
    position: usize,
    finished: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flag {
    Syn,
    Data,
    Fin,
}

/// The most that an IP packet holds, with room for the headers.
const MAX_SEGMENT: usize = 65400;

impl Tap {
    /// Writes to `out`, a packet at a time.
    pub fn new(out: impl Write + Send + 'static) -> io::Result<Self> {
        let header = PcapHeader { snaplen: 1 << 18, ..PcapHeader::default() };
        let writer = PcapWriter::with_header(Box::new(out) as Box<dyn Write + Send>, header);
        Ok(Self(Arc::new(Mutex::new(Ok(writer.map_err(io::Error::other)?)))))
    }

    /// The error that stopped the recording, if one did. It never disturbs a connection.
    pub fn check(&self) -> Result<(), Arc<io::Error>> {
        self.0.lock().as_ref().map(drop).map_err(Arc::clone)
    }

    /// Starts a conversation, for a caller that carries the bytes itself. `initiator` says whether
    /// the local end sends the Request.
    pub fn flow(&self, local: SocketAddr, peer: SocketAddr, initiator: bool) -> Flow {
        let half = |source, initiator| Half {
            source,
            sequence: 0,
            pending: Vec::new(),
            opens_with: if initiator { FrameKind::Request } else { FrameKind::Reply },
            asks_markers: None,
            position: 0,
            finished: false,
        };
        let halves = [half(local, initiator), half(peer, !initiator)];
        let mut flow = Flow { tap: self.clone(), halves, process: Process::current() };
        let first = usize::from(!initiator);
        flow.packet(first, Flag::Syn, &[]);
        flow.packet(1 - first, Flag::Syn, &[]);
        flow.packet(first, Flag::Data, &[]);
        flow
    }
}

impl Flow {
    /// Adds the next bytes of one direction, split anywhere.
    pub fn record(&mut self, direction: Direction, bytes: &[u8]) {
        let index = direction as usize;
        let mut pending = std::mem::take(&mut self.halves[index].pending);
        pending.extend_from_slice(bytes);
        let mut rest = &pending[..];
        while let Some(len) = self.next_unit(index, rest) {
            self.data(index, &rest[..len]);
            rest = &rest[len..];
        }
        self.halves[index].pending = rest.to_vec();
    }

    /// Adds the FIN of one direction.
    pub fn finish(&mut self, direction: Direction) {
        let index = direction as usize;
        self.flush(index);
        if !std::mem::replace(&mut self.halves[index].finished, true) {
            self.packet(index, Flag::Fin, &[]);
        }
    }

    /// Moves past the whole frame or FPDU that `bytes` starts with, and gives its length.
    fn next_unit(&mut self, index: usize, bytes: &[u8]) -> Option<usize> {
        let markers = self.halves[1 - index].asks_markers == Some(true);
        let half = &mut self.halves[index];
        if half.asks_markers.is_none() {
            return match Frame::parse(half.opens_with, bytes) {
                Ok(parsed) => parsed.map(|(frame, len)| {
                    half.asks_markers = Some(frame.markers);
                    len
                }),
                // Not MPA: record it as it comes.
                Err(_) => Some(bytes.len()),
            };
        }
        let mut deframer = Deframer::new(Framing { markers, crc: false });
        deframer.advance(half.position);
        let len = Some(deframer.needed(bytes)).filter(|&len| len <= bytes.len())?;
        half.position = half.position.wrapping_add(len);
        Some(len)
    }

    fn flush(&mut self, index: usize) {
        let pending = std::mem::take(&mut self.halves[index].pending);
        self.data(index, &pending);
    }

    fn data(&mut self, index: usize, bytes: &[u8]) {
        bytes.chunks(MAX_SEGMENT).for_each(|segment| self.packet(index, Flag::Data, segment));
    }

    fn packet(&mut self, index: usize, flag: Flag, payload: &[u8]) {
        let (from, to) = (&self.halves[index], &self.halves[1 - index]);
        let mac = |index: usize| [2, 0, 0, 0, 0, 1 + index as u8];
        let ethernet = PacketBuilder::ethernet2(mac(index), mac(1 - index));
        let v6 = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let ip = match (from.source.ip(), to.source.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (from, to) => ethernet.ipv6(v6(from), v6(to), 64),
        };
        let mut tcp = ip.tcp(from.source.port(), to.source.port(), from.sequence, u16::MAX);
        if flag != Flag::Syn || to.sequence != 0 {
            tcp = tcp.ack(to.sequence);
        }
        tcp = match flag {
            Flag::Syn => tcp.syn(),
            Flag::Data => tcp,
            Flag::Fin => tcp.fin(),
        };
        let mut packet = Vec::with_capacity(tcp.size(payload.len()));
        tcp.write(&mut packet, payload).expect("a segment fits an IP packet");
        let sequence = &mut self.halves[index].sequence;
        *sequence = sequence.wrapping_add(payload.len() as u32 + u32::from(flag != Flag::Data));

        let mut tap = self.tap.0.lock();
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Ok(writer) = &mut *tap {
            let packet =
                PcapPacket::new(time, packet.len() as u32, packet).expect("the lengths agree");
            // The connection is in mid-write, and must not be unwound.
            let mut written = None;
            contain(|| written = Some(writer.write_packet(&packet).map_err(io::Error::other)));
            if let Err(error) =
                written.unwrap_or_else(|| Err(io::Error::other("the writer panicked")))
            {
                let writer = std::mem::replace(&mut *tap, Err(Arc::new(error)));
                drop(tap);
                contain(|| drop(writer));
            }
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        if self.process.is_ancestor() {
            // The file is the parent's, and so is whatever the writer has buffered.
            return std::mem::forget(self.tap.clone());
        }
        self.flush(0);
        self.flush(1);
    }
}

impl fmt::Debug for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tap").finish_non_exhaustive()
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Flow").field(&self.halves[0].source).field(&self.halves[1].source).finish()
    }
}
