//! The packets of a pcap or pcapng file.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, INTERFACE_DESCRIPTION_BLOCK, PACKET_BLOCK, SECTION_HEADER_BLOCK,
    SIMPLE_PACKET_BLOCK,
};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};

use super::{Error, Stamp};

/// One captured packet.
pub(super) struct Record<'a> {
    pub(super) stamp: Stamp,
    pub(super) link: DataLink,
    pub(super) data: &'a [u8],
    /// The bytes beyond the snap length.
    pub(super) missing: usize,
}

/// How a readable file ends.
pub(super) enum End {
    Whole,
    CutOff,
}

/// Calls `each` for every packet of `input`.
pub(super) fn read(
    mut input: impl Read,
    each: impl FnMut(&Record<'_>) -> Result<(), Error>,
) -> Result<End, Error> {
    let mut magic = [0; 4];
    input.read_exact(&mut magic).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => Error::Format,
        _ => Error::Read(error),
    })?;
    let mut input = Watched { inner: magic.chain(input), ended: false };
    let mut packets = Packets { each, last: Stamp::default() };
    let result = match u32::from_be_bytes(magic) {
        SECTION_HEADER_BLOCK => read_pcapng(&mut input, &mut packets),
        0xa1b2_c3d4 | 0xd4c3_b2a1 | 0xa1b2_3c4d | 0x4d3c_b2a1 => {
            read_pcap(&mut input, &mut packets)
        }
        magic if magic >> 16 == 0x1f8b => return Err(Error::Compressed),
        _ => return Err(Error::Format),
    };
    let reason = match result {
        Ok(()) => return Ok(End::Whole),
        Err(Stop::Caller(error)) => return Err(error),
        Err(Stop::Io(error)) if error.kind() != ErrorKind::UnexpectedEof => {
            return Err(Error::Read(error));
        }
        Err(Stop::Io(_)) if input.ended => return Ok(End::CutOff),
        Err(Stop::Io(_)) => format!("a record is longer than {MAX_RECORD} bytes"),
        Err(Stop::Invalid(reason)) => reason,
    };
    let packet = packets.last.packet;
    Err(Error::Damaged { packet, reason })
}

/// Four times the largest packet that Linux builds.
const MAX_RECORD: usize = 2 << 20;

/// The reader keeps every interface description of a section.
const MAX_INTERFACE_BYTES: usize = 1 << 20;

fn read_pcap(input: impl Read, packets: &mut Packets<impl Each>) -> Result<(), Stop> {
    let mut reader = PcapReader::with_capacity(input, MAX_RECORD)?;
    let header = reader.header();
    // Raw packets, since some writers exceed the snap length that they declare.
    while let Some(packet) = reader.next_raw_packet().transpose()? {
        let fraction = match header.ts_resolution {
            PcapTsResolution::MicroSecond => Duration::from_micros(packet.ts_frac.into()),
            PcapTsResolution::NanoSecond => Duration::from_nanos(packet.ts_frac.into()),
        };
        let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
        packets.push(time, header.datalink, &packet.data, packet.orig_len)?;
    }
    Ok(())
}

fn read_pcapng(input: impl Read, packets: &mut Packets<impl Each>) -> Result<(), Stop> {
    let mut reader = PcapNgReader::with_capacity(input, MAX_RECORD)?;
    let mut interface_bytes = 0;
    while let Some((block, state)) = reader.next_raw_block().transpose()? {
        match block.type_ {
            SECTION_HEADER_BLOCK => interface_bytes = 0,
            INTERFACE_DESCRIPTION_BLOCK => interface_bytes += block.body.len(),
            ENHANCED_PACKET_BLOCK | PACKET_BLOCK | SIMPLE_PACKET_BLOCK => {
                let (interface, time, data, len) = match block.try_into_block(state) {
                    Ok(Block::EnhancedPacket(it)) => {
                        (it.interface_id, it.timestamp, it.data, it.original_len)
                    }
                    Ok(Block::Packet(it)) => {
                        let interface = it.interface_id.into();
                        (interface, it.timestamp, it.data, it.original_len)
                    }
                    Ok(Block::SimplePacket(it)) => (0, packets.last.time, it.data, it.original_len),
                    // The next block is still known. TCP shows the loss, if it matters.
                    _ => (0, packets.last.time, Default::default(), 0),
                };
                let Some(interface) = state.interfaces().get(interface as usize) else {
                    return Err(Stop::Invalid("a packet names no interface".into()));
                };
                packets.push(time, interface.linktype, &data, len)?;
            }
            _ => {}
        }
        if interface_bytes > MAX_INTERFACE_BYTES {
            return Err(Stop::Invalid("too many interfaces".into()));
        }
    }
    Ok(())
}

trait Each: FnMut(&Record<'_>) -> Result<(), Error> {}
impl<F: FnMut(&Record<'_>) -> Result<(), Error>> Each for F {}

/// Numbers packets on their way to the caller.
struct Packets<F> {
    each: F,
    last: Stamp,
}

impl<F: Each> Packets<F> {
    fn push(&mut self, time: Duration, link: DataLink, data: &[u8], len: u32) -> Result<(), Stop> {
        let packet = self.last.packet + 1;
        self.last = Stamp { packet, time };
        (self.each)(&Record {
            stamp: self.last,
            link,
            data,
            missing: (len as usize).saturating_sub(data.len()),
        })
        .map_err(Stop::Caller)
    }
}

enum Stop {
    Caller(Error),
    Io(io::Error),
    Invalid(String),
}

impl From<PcapReadError> for Stop {
    fn from(error: PcapReadError) -> Self {
        match error {
            PcapReadError::Io(error) => Self::Io(error),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl From<PcapNgReadError> for Stop {
    fn from(error: PcapNgReadError) -> Self {
        match error {
            PcapNgReadError::Io(error) => Self::Io(error),
            other => Self::Invalid(other.to_string()),
        }
    }
}

/// Notes the end of the input, which the readers do not tell from a record that is too long.
struct Watched<R> {
    inner: R,
    ended: bool,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.inner.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => {
                    self.ended = matches!(result, Ok(0));
                    return result;
                }
            }
        }
    }
}
