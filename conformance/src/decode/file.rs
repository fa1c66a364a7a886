//! The packets of a pcap or pcapng file, or of several that are joined.

use std::io::Read;
use std::time::Duration;

use pcap_parser::nom::{self, IResult, Needed};
use pcap_parser::traits::PcapNGPacketBlock;
use pcap_parser::{Block, InterfaceDescriptionBlock, Linktype, PcapError, PcapHeader, pcapng};

use super::error::Error;
use super::foreign;
use super::input::Input;

/// What a file holds, in order.
pub(super) enum Item<'a> {
    /// The header of a pcap file or of a pcapng section.
    Start,
    Packet(Record<'a>),
    /// A packet block that cannot be read, though the next block can be found.
    Malformed,
    /// The file ends inside a record.
    CutOff,
}

/// One captured packet.
pub(super) struct Record<'a> {
    /// Some records have no time.
    pub(super) time: Option<Duration>,
    pub(super) link: Linktype,
    pub(super) data: &'a [u8],
    /// The bytes beyond the snap length.
    pub(super) missing: usize,
}

/// Calls `each` for every item of `input`. So many `packets` came before it.
pub(super) fn read(
    input: impl Read,
    mut packets: u64,
    mut each: impl FnMut(Item<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut input = Input::open(input)?;
    let start = input.fill(MIN_RECORD)?;
    if !has_magic(start) {
        return Err(foreign::name(start).map_or(Error::Format, Error::Foreign));
    }
    let (mut section, mut needed) = (None, MIN_RECORD);
    loop {
        let bytes = input.fill(needed)?;
        if bytes.len() < needed {
            let is_whole = bytes.is_empty() && !input.is_cut_off;
            return if is_whole { Ok(()) } else { each(Item::CutOff) };
        }
        let reason = match next(&mut section, bytes) {
            Ok((rest, item)) => {
                packets += u64::from(matches!(item, Some(Item::Packet(_) | Item::Malformed)));
                item.map_or(Ok(()), &mut each)?;
                let len = bytes.len() - rest.len();
                input.consume(len);
                needed = MIN_RECORD;
                continue;
            }
            Err(Stop::Needs(more)) if bytes.len().saturating_add(more) <= MAX_RECORD => {
                needed = bytes.len() + more;
                continue;
            }
            Err(Stop::Needs(_)) => format!("a record is longer than {MAX_RECORD} bytes"),
            Err(Stop::Invalid(reason)) => reason.into(),
        };
        return Err(Error::Damaged { packet: packets, reason });
    }
}

/// An empty pcapng block. It is also enough to tell a header from a record.
const MIN_RECORD: usize = 12;

/// Four times the largest packet that Linux builds.
const MAX_RECORD: usize = 2 << 20;

const MAX_INTERFACES: usize = 1 << 16;

/// The block that the enhanced packet block replaced.
const OBSOLETE_PACKET: u32 = 2;

/// What the latest header says about the records after it.
enum Section {
    Pcap(PcapHeader),
    Pcapng { is_big_endian: bool, interfaces: Vec<Interface> },
}

struct Interface {
    link: Linktype,
    snap_length: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
}

enum Stop {
    Needs(usize),
    Invalid(&'static str),
}

/// The bytes after a record, and what it holds for the caller.
type Parsed<'a> = Result<(&'a [u8], Option<Item<'a>>), Stop>;

fn next<'a>(section: &mut Option<Section>, bytes: &'a [u8]) -> Parsed<'a> {
    match section {
        Some(Section::Pcap(header)) if !is_header(bytes) => pcap_record(header, bytes),
        Some(Section::Pcapng { is_big_endian, interfaces }) if !is_header(bytes) => {
            pcapng_block(*is_big_endian, interfaces, bytes)
        }
        _ => {
            let (rest, new) = header(bytes)?;
            *section = Some(new);
            Ok((rest, Some(Item::Start)))
        }
    }
}

fn has_magic(bytes: &[u8]) -> bool {
    bytes.first_chunk::<4>().is_some_and(|magic| {
        *magic == pcapng::SHB_MAGIC.to_be_bytes()
            || matches!(pcap_parser::parse_pcap_header(magic), Err(nom::Err::Incomplete(_)))
    })
}

/// Whether another file starts here. Any magic number alone is also a time that a record can have.
fn is_header(bytes: &[u8]) -> bool {
    let is_pcap_2_4 = matches!(bytes[4..8], [2, 0, 4, 0] | [0, 2, 0, 4]);
    let has_byte_order =
        matches!(bytes[8..12], [0x1a, 0x2b, 0x3c, 0x4d] | [0x4d, 0x3c, 0x2b, 0x1a]);
    (is_pcap_2_4 || has_byte_order) && has_magic(bytes)
}

fn header(bytes: &[u8]) -> Result<(&[u8], Section), Stop> {
    const INVALID: &str = "a file header is malformed";
    if !bytes.starts_with(&pcapng::SHB_MAGIC.to_be_bytes()) {
        let (rest, header) = parsed(pcap_parser::parse_pcap_header(bytes), INVALID)?;
        return Ok((rest, Section::Pcap(header)));
    }
    let (rest, header) = parsed(pcapng::parse_sectionheaderblock(bytes), INVALID)?;
    Ok((rest, Section::Pcapng { is_big_endian: header.big_endian(), interfaces: Vec::new() }))
}

fn pcap_record<'a>(header: &PcapHeader, bytes: &'a [u8]) -> Parsed<'a> {
    let parse = match header {
        _ if header.is_modified_format() => pcap_parser::parse_pcap_frame_modified,
        _ if header.is_bigendian() => pcap_parser::parse_pcap_frame_be,
        _ => pcap_parser::parse_pcap_frame,
    };
    let (rest, packet) = parsed(parse(bytes), "a record is malformed")?;
    let fraction = match header.is_nanosecond_precision() {
        true => Duration::from_nanos(packet.ts_usec.into()),
        false => Duration::from_micros(packet.ts_usec.into()),
    };
    let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
    // The upper bits tell of a frame check sequence, which the IP length leaves out anyway.
    let link = Linktype(header.network.0 & 0xffff);
    Ok((rest, Some(packet_item(Some(time), link, packet.data, packet.origlen))))
}

fn pcapng_block<'a>(
    is_big_endian: bool,
    interfaces: &mut Vec<Interface>,
    bytes: &'a [u8],
) -> Parsed<'a> {
    const INVALID: &str = "the length of a block is wrong";
    let (rest, outline) = match is_big_endian {
        true => parsed(pcapng::parse_unknownblock_be(bytes), INVALID),
        false => parsed(pcapng::parse_unknownblock_le(bytes), INVALID),
    }?;
    if outline.block_len1 != outline.block_len2 {
        return Err(Stop::Invalid(INVALID));
    }
    let parse = if is_big_endian { pcapng::parse_block_be } else { pcapng::parse_block_le };
    let block = || parse(&bytes[..bytes.len() - rest.len()]).ok().map(|(_, block)| block);
    let word = |word: u32| if is_big_endian { word.swap_bytes() } else { word };

    let (interface, ticks, data, len) = match word(outline.block_type) {
        pcapng::IDB_MAGIC => {
            let Some(Block::InterfaceDescription(description)) = block() else {
                return Err(Stop::Invalid("an interface description is malformed"));
            };
            if interfaces.len() == MAX_INTERFACES {
                return Err(Stop::Invalid("too many interfaces"));
            }
            interfaces.push(Interface::new(&description, is_big_endian));
            return Ok((rest, None));
        }
        pcapng::EPB_MAGIC | pcapng::SPB_MAGIC => match block() {
            Some(Block::EnhancedPacket(it)) => {
                let data = &it.data[..it.packet_data().len()];
                (it.if_id, Some([it.ts_high, it.ts_low]), data, it.origlen)
            }
            Some(Block::SimplePacket(it)) => {
                (0, None, &it.data[..it.packet_data().len()], it.origlen)
            }
            _ => return Ok((rest, Some(Item::Malformed))),
        },
        OBSOLETE_PACKET => {
            let Some((head, data)) = outline.data.split_first_chunk::<20>() else {
                return Ok((rest, Some(Item::Malformed)));
            };
            let field = |index: usize| word(u32::from_le_bytes(head.as_chunks().0[index]));
            let interface = if is_big_endian { field(0) >> 16 } else { field(0) & 0xffff };
            let data = &data[..data.len().min(field(3) as usize)];
            (interface, Some([field(1), field(2)]), data, field(4))
        }
        _ => return Ok((rest, None)),
    };
    let interface = interfaces.get(interface as usize);
    let interface = interface.ok_or(Stop::Invalid("a packet names no interface"))?;
    // A simple packet block has no captured length to tell data from pad.
    let data = match (ticks, interface.snap_length as usize) {
        (None, snap_length @ 1..) => &data[..data.len().min(snap_length)],
        _ => data,
    };
    let time = ticks.map(|ticks| interface.time(ticks));
    Ok((rest, Some(packet_item(time, interface.link, data, len))))
}

impl Interface {
    fn new(description: &InterfaceDescriptionBlock<'_>, is_big_endian: bool) -> Self {
        let (resolution, offset) = (description.if_tsresol, description.if_tsoffset);
        let base: u128 = if resolution & 0x80 == 0 { 10 } else { 2 };
        Self {
            link: description.linktype,
            snap_length: description.snaplen,
            ticks_per_second: base.saturating_pow((resolution & 0x7f).into()),
            // The parser reads every option as little-endian.
            offset_seconds: if is_big_endian { offset.swap_bytes() } else { offset },
        }
    }

    fn time(&self, [high, low]: [u32; 2]) -> Duration {
        let ticks = u128::from(high) << 32 | u128::from(low);
        let time = Duration::from_nanos_u128(ticks * 1_000_000_000 / self.ticks_per_second);
        let seconds = time.as_secs().saturating_add_signed(self.offset_seconds);
        Duration::new(seconds, time.subsec_nanos())
    }
}

fn packet_item(time: Option<Duration>, link: Linktype, data: &[u8], len: u32) -> Item<'_> {
    Item::Packet(Record { time, link, data, missing: (len as usize).saturating_sub(data.len()) })
}

fn parsed<'a, T>(
    result: IResult<&'a [u8], T, PcapError<&'a [u8]>>,
    invalid: &'static str,
) -> Result<(&'a [u8], T), Stop> {
    result.map_err(|error| match error {
        nom::Err::Incomplete(Needed::Size(more)) => Stop::Needs(more.get()),
        nom::Err::Incomplete(Needed::Unknown) => Stop::Needs(1),
        nom::Err::Error(_) | nom::Err::Failure(_) => Stop::Invalid(invalid),
    })
}
