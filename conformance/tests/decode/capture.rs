//! Makes captures. FPDUs come from the scripted peer's codec, which the decoder does not use.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::{IpHeaders, IpNumber, Ipv4Header, Ipv6Header, PacketBuilder, TcpHeader};
use iwarp_conformance::decode::{Crc, Decoder, Event, Gap, Kind, Reason, Summary};
use iwarp_conformance::peer::{self, Codec, Flaws, Frame, Framing, Segment};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use proptest::prelude::*;

pub(crate) const INITIATOR: usize = 0;
pub(crate) const RESPONDER: usize = 1;

/// One TCP connection, as a list of packets that a test may rearrange.
#[derive(Clone, Debug)]
pub(crate) struct Capture {
    pub(crate) ends: [SocketAddr; 2],
    pub(crate) packets: Vec<Packet>,
    next: [u32; 2],
    codecs: [Codec; 2],
    msns: [[u32; 4]; 2],
}

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub(crate) side: usize,
    pub(crate) tcp: TcpHeader,
    pub(crate) payload: Vec<u8>,
    /// How much of the payload is captured.
    pub(crate) snap: usize,
}

impl Capture {
    /// A TCP handshake. The initiator's sequence numbers wrap within its first kilobyte.
    pub(crate) fn tcp() -> Self {
        let mut capture = Self {
            ends: ["192.0.2.9:40000", "192.0.2.1:7174"].map(|it| it.parse().unwrap()),
            packets: Vec::new(),
            next: [u32::MAX - 700, 0x7fff_ff00],
            codecs: Default::default(),
            msns: [[1; 4]; 2],
        };
        capture.packet(INITIATOR, &[]).tcp.syn = true;
        capture.packets[0].tcp.ack = false;
        capture.next[INITIATOR] += 1;
        capture.packet(RESPONDER, &[]).tcp.syn = true;
        capture.next[RESPONDER] += 1;
        capture
    }

    /// A lawful startup that settles on `framing` both ways.
    pub(crate) fn open(framing: Framing) -> Self {
        let Framing { markers, crc } = framing;
        let with = |frame| Frame { markers, crc, ..frame };
        let request = with(peer::request());
        Self::startup(&request, &with(peer::reply_to(&request)))
    }

    /// A lawful startup with CRCs and no markers.
    pub(crate) fn plain() -> Self {
        Self::open(Framing { markers: false, crc: true })
    }

    /// A short lawful connection of nine packets.
    pub(crate) fn sample() -> Self {
        let mut capture = Self::plain();
        capture.send(INITIATOR, Segment::send(b"ping"));
        capture.send(RESPONDER, Segment::send(noise(700)));
        capture.close();
        capture
    }

    pub(crate) fn startup(request: &Frame, reply: &Frame) -> Self {
        let mut capture = Self::tcp();
        capture.frames(request, reply);
        capture
    }

    pub(crate) fn frames(&mut self, request: &Frame, reply: &Frame) {
        self.packet(INITIATOR, &bytes_of(request));
        self.packet(RESPONDER, &bytes_of(reply));
        let crc = request.crc || reply.crc;
        self.codecs =
            [reply.markers, request.markers].map(|markers| Codec::new(Framing { markers, crc }));
    }

    /// One packet that acknowledges all that the other side has sent.
    pub(crate) fn packet(&mut self, side: usize, payload: &[u8]) -> &mut Packet {
        let ports = (self.ends[side].port(), self.ends[1 - side].port());
        let mut tcp = TcpHeader::new(ports.0, ports.1, self.next[side], u16::MAX);
        (tcp.ack, tcp.acknowledgment_number) = (true, self.next[1 - side]);
        self.next[side] = self.next[side].wrapping_add(payload.len() as u32);
        self.packets.push(Packet { side, tcp, payload: payload.to_vec(), snap: usize::MAX });
        self.packets.last_mut().unwrap()
    }

    /// The bytes of the next FPDU of `side`.
    pub(crate) fn encode(&mut self, side: usize, mut segment: Segment, flaws: Flaws) -> Vec<u8> {
        if !segment.tagged {
            let next = &mut self.msns[side][segment.queue as usize % 4];
            *next = segment.msn.get_or_insert(*next).wrapping_add(segment.last.into());
        }
        self.codecs[side].frame(&segment.emit(), flaws)
    }

    /// The MSN that `side` would give an untagged `segment`.
    pub(crate) fn msn(&self, side: usize, segment: &Segment) -> u32 {
        self.msns[side][segment.queue as usize]
    }

    /// One FPDU in one packet.
    pub(crate) fn send(&mut self, side: usize, segment: Segment) -> &mut Packet {
        self.send_flawed(side, segment, Flaws::default())
    }

    pub(crate) fn send_flawed(
        &mut self,
        side: usize,
        segment: Segment,
        flaws: Flaws,
    ) -> &mut Packet {
        let wire = self.encode(side, segment, flaws);
        self.packet(side, &wire)
    }

    /// Sends of these lengths from the initiator, in packets of `mss` bytes whatever the FPDUs.
    /// Gives the stream offset at which each FPDU ends.
    pub(crate) fn stream(&mut self, lengths: &[usize], mss: usize) -> Vec<usize> {
        let (mut wire, mut ends) = (Vec::new(), Vec::new());
        for &len in lengths {
            wire.extend(self.encode(INITIATOR, Segment::send(noise(len)), Flaws::default()));
            ends.push(wire.len());
        }
        for chunk in wire.chunks(mss) {
            self.packet(INITIATOR, chunk);
        }
        ends
    }

    pub(crate) fn close(&mut self) {
        for side in [INITIATOR, RESPONDER] {
            self.packet(side, &[]).tcp.fin = true;
            self.next[side] = self.next[side].wrapping_add(1);
        }
        self.packet(INITIATOR, &[]);
    }

    /// Each packet from its IP header on, and how many of its bytes are not captured.
    pub(crate) fn datagrams(&self) -> impl Iterator<Item = (Vec<u8>, usize)> {
        self.packets.iter().map(|packet| {
            let ip = match (self.ends[packet.side].ip(), self.ends[1 - packet.side].ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    let header = Ipv4Header::new(0, 64, IpNumber::TCP, from.octets(), to.octets());
                    IpHeaders::Ipv4(header.unwrap(), Default::default())
                }
                (IpAddr::V6(from), IpAddr::V6(to)) => {
                    let header = Ipv6Header {
                        source: from.octets(),
                        destination: to.octets(),
                        ..Ipv6Header::default()
                    };
                    IpHeaders::Ipv6(header, Default::default())
                }
                _ => unreachable!("one family"),
            };
            let mut bytes = Vec::new();
            let builder = PacketBuilder::ip(ip).tcp_header(packet.tcp.clone());
            builder.write(&mut bytes, &packet.payload).unwrap();
            (bytes, packet.payload.len().saturating_sub(packet.snap))
        })
    }

    pub(crate) fn pcap(&self) -> Vec<u8> {
        pcap(DataLink::RAW, self.datagrams())
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        events(&self.pcap())
    }
}

/// A pcap file of packets that are a millisecond apart.
pub(crate) fn pcap(datalink: DataLink, packets: impl Iterator<Item = (Vec<u8>, usize)>) -> Vec<u8> {
    let header = PcapHeader { datalink, snaplen: 1 << 18, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for (index, (bytes, missing)) in packets.enumerate() {
        let captured = &bytes[..bytes.len() - missing];
        let packet = PcapPacket::new(time_of(index), bytes.len() as u32, captured);
        writer.write_packet(&packet.unwrap()).unwrap();
    }
    writer.into_inner()
}

pub(crate) fn time_of(index: usize) -> Duration {
    Duration::from_secs(1_700_000_000) + Duration::from_millis(index as u64)
}

pub(crate) fn events(file: &[u8]) -> Vec<Event> {
    decode_files(&[file]).0
}

pub(crate) fn decode_files(files: &[impl AsRef<[u8]>]) -> (Vec<Event>, Summary) {
    let mut events = Vec::new();
    let mut decoder = Decoder::new(|event| {
        events.push(event.clone());
        Ok(())
    });
    files.iter().for_each(|file| decoder.read(file.as_ref()).unwrap());
    let summary = decoder.finish().unwrap();
    (events, summary)
}

pub(crate) fn undecoded(file: &[u8]) -> Vec<(Reason, u64)> {
    decode_files(&[file]).1.undecoded().collect()
}

/// The payload length and the CRC verdict of each FPDU.
pub(crate) fn fpdus(events: &[Event]) -> Vec<(usize, Crc)> {
    let of = |event: &Event| match &event.kind {
        Kind::Fpdu(fpdu) => Some((fpdu.segment.as_ref().map_or(0, |it| it.len), fpdu.crc)),
        _ => None,
    };
    events.iter().filter_map(of).collect()
}

/// What [`fpdus`] gives for intact FPDUs of these lengths.
pub(crate) fn intact(lengths: &[usize], framing: Framing) -> Vec<(usize, Crc)> {
    let crc = if framing.crc { Crc::Good } else { Crc::Off };
    lengths.iter().map(|&len| (len, crc)).collect()
}

pub(crate) fn gaps(events: &[Event]) -> Vec<Gap> {
    let of = |event: &Event| match event.kind {
        Kind::Gap(gap) => Some(gap),
        _ => None,
    };
    events.iter().filter_map(of).collect()
}

/// Each violation, as "section: detail".
pub(crate) fn violations(events: &[Event]) -> Vec<String> {
    let of = |event: &Event| match &event.kind {
        Kind::Violation(it) => Some(format!("{}: {}", it.section, it.detail)),
        _ => None,
    };
    events.iter().filter_map(of).collect()
}

pub(crate) fn bytes_of(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.emit(&mut bytes);
    bytes
}

/// Bytes without a pattern that could pass for a header.
pub(crate) fn noise(len: usize) -> Vec<u8> {
    let byte = |index: usize| crc32c::crc32c(&(index ^ len << 16).to_le_bytes()) as u8;
    (0..len).map(byte).collect()
}

pub(crate) fn any_framing() -> impl Strategy<Value = Framing> {
    any::<(bool, bool)>().prop_map(|(markers, crc)| Framing { markers, crc })
}
