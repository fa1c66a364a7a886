//! Events as lines of text. Bytes from the capture appear only in hex or escaped.

use std::fmt::{self, Display, Formatter};

use iwarp_rdmap::ddp::{Header, Stag, Target};
use iwarp_rdmap::mpa::{Enhanced, Frame, FrameKind, NO_NEGOTIATION, RtrSet};
use iwarp_rdmap::wire::{Address, Atomic, Opcode, ReadRequest, Terminate};

use super::event::{Body, Crc, Event, Fpdu, Gap, Kind, Segment};
use super::summary::{Reason, Summary};

impl Display for Event {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (seconds, micros) = (self.time.as_secs(), self.time.subsec_micros());
        write!(f, "{:>6} {seconds}.{micros:06} ", self.packet)?;
        if let Some(flow) = self.flow {
            let (source, destination) = (flow.source, flow.destination);
            write!(f, "#{} {source} > {destination} ", flow.connection)?;
        }
        self.kind.fmt(f)
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frame(frame) => write_frame(f, frame),
            Self::Fpdu(fpdu) => fpdu.fmt(f),
            Self::Gap(gap) => write!(f, "GAP: {gap}"),
            Self::Violation(it) => write!(f, "VIOLATION of {}: {}", it.section, it.detail),
        }
    }
}

impl Display for Fpdu {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.segment {
            Some(segment) => segment.fmt(f)?,
            None => write!(f, "FPDU, {} bytes, no DDP header", self.ulpdu_len)?,
        }
        if self.markers > 0 {
            write!(f, ", {}", Count(self.markers as u64, "marker"))?;
        }
        match self.crc {
            Crc::Good => f.write_str(", CRC good"),
            Crc::Bad => f.write_str(", CRC BAD"),
            Crc::Off => Ok(()),
            Crc::Unchecked => f.write_str(", not all captured"),
        }
    }
}

impl Display for Segment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_header(f, &self.header)?;
        match &self.body {
            Some(body) => return write!(f, ": {body}"),
            None => write!(f, ", {}", Count(self.len as u64, "byte"))?,
        }
        if matches!(self.header.target, Target::Untagged { .. }) && !self.head.is_empty() {
            let more = if self.head.len() < self.len { ".." } else { "" };
            write!(f, " {}{more}", Data(&self.head))?;
        }
        Ok(())
    }
}

impl Display for Body {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(request) => write_read(f, request),
            Self::Atomic(request) => {
                match request.atomic {
                    Atomic::FetchAdd { add, mask } => write!(f, "FetchAdd {add:#x}/{mask:#x}"),
                    Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => write!(
                        f,
                        "CmpSwap {compare:#x}/{compare_mask:#x} for {swap:#x}/{swap_mask:#x}"
                    ),
                }?;
                write!(f, " at {}, id {}", At(request.target), request.id)
            }
            Self::AtomicResponse(it) => write!(f, "was {:#x}, id {}", it.original, it.id),
            Self::Terminate(terminate) => write_terminate(f, terminate),
        }
    }
}

impl Display for Gap {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bytes = Count(self.bytes().unwrap_or(0), "byte");
        match self {
            Self::Missing(_) => write!(f, "{bytes} missing from the capture"),
            Self::SnapLength(_) => write!(f, "{bytes} beyond the snap length"),
            Self::Skipped(_) => write!(f, "{bytes} skipped in search of an FPDU"),
            Self::Unfinished(_) => write!(f, "the stream ends {bytes} into a frame or an FPDU"),
            Self::NoStartup => f.write_str("no whole startup seen; the framing is inferred"),
            Self::Forgotten => f.write_str("too much to hold; the connection is forgotten"),
            Self::CutOff => f.write_str("the file is cut off after this packet"),
        }
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Count(self.packets, "packet"))?;
        if self.short_packets > 0 {
            write!(f, " ({} cut short by the snap length)", self.short_packets)?;
        }
        write!(
            f,
            ", {}, {}, {}, {}",
            Count(self.connections, "iWARP connection"),
            Count(self.fpdus, "FPDU"),
            Count(self.gaps, "gap"),
            Count(self.violations, "violation"),
        )?;
        for (reason, packets) in self.undecoded() {
            write!(f, "\nnot decoded: {} {reason}", Count(packets, "packet"))?;
        }
        let gaps = [
            Gap::Missing(self.missing_bytes),
            Gap::SnapLength(self.snapped_bytes),
            Gap::Skipped(self.skipped_bytes),
        ];
        for gap in gaps.into_iter().filter(|gap| gap.bytes() != Some(0)) {
            write!(f, "\nnot decoded: {gap}")?;
        }
        if self.cut_off > 0 {
            write!(f, "\nnot decoded: the end of {}, cut off", Count(self.cut_off, "file"))?;
        }
        Ok(())
    }
}

impl Display for Reason {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Link => "of an unsupported link type",
            Self::Malformed => "with malformed or incomplete headers",
            Self::Fragment => "of fragmented IP",
            Self::NotTcp => "with no TCP",
            Self::NotIwarp => "of TCP with no iWARP found",
            Self::Repeated => "with repeated or late payload",
        })
    }
}

pub(super) fn rtr_names(set: RtrSet) -> Vec<String> {
    let names = set.iter_names().map(|(name, _)| name.to_lowercase());
    names.collect()
}

fn write_frame(f: &mut Formatter<'_>, frame: &Frame) -> fmt::Result {
    let name = match (frame.kind, frame.reject) {
        (FrameKind::Request, _) => "Request",
        (FrameKind::Reply, false) => "Reply",
        (FrameKind::Reply, true) => "Reply, REJECTED",
    };
    write!(f, "{name}, revision {}", frame.revision)?;
    for (set, name) in [(frame.crc, "CRC"), (frame.markers, "markers")] {
        if set {
            write!(f, ", wants {name}")?;
        }
    }
    if let Some(enhanced) = frame.enhanced {
        write_enhanced(f, enhanced)?;
    }
    match frame.private_data.len() as u64 {
        0 => Ok(()),
        len => {
            let (len, data) = (Count(len, "byte"), Data(&frame.private_data));
            write!(f, ", {len} of private data {data}")
        }
    }
}

fn write_enhanced(f: &mut Formatter<'_>, enhanced: Enhanced) -> fmt::Result {
    for (name, depth) in [("IRD", enhanced.ird), ("ORD", enhanced.ord)] {
        match depth {
            NO_NEGOTIATION => write!(f, ", {name} not negotiated"),
            depth => write!(f, ", {name} {depth}"),
        }?;
    }
    if enhanced.peer_to_peer {
        let rtr = rtr_names(enhanced.rtr).join(" or ");
        write!(f, ", peer-to-peer with RTR [{rtr}]")?;
    }
    Ok(())
}

fn write_header(f: &mut Formatter<'_>, header: &Header) -> fmt::Result {
    let opcode = Opcode::of(header).ok();
    match opcode {
        Some(opcode) => opcode.fmt(f)?,
        None => write!(f, "RDMAP control {:#04x}", header.ulp_control)?,
    }
    match header.target {
        Target::Tagged { stag, offset } => write!(f, " to {}", At(Address { stag, offset }))?,
        Target::Untagged { ulp_data, queue, msn, offset } => {
            match opcode {
                Some(opcode) if opcode.invalidates() => write!(f, " of {}", Stag(ulp_data))?,
                Some(_) => {}
                None => write!(f, ", queue {queue}")?,
            }
            write!(f, ", MSN {msn}")?;
            if offset != 0 {
                write!(f, ", offset {offset}")?;
            }
        }
    }
    f.write_str(if header.last { "" } else { ", more follows" })
}

fn write_read(f: &mut Formatter<'_>, request: &ReadRequest) -> fmt::Result {
    let len = Count(request.len.into(), "byte");
    write!(f, "{len} from {} to {}", At(request.source), At(request.sink))
}

fn write_terminate(f: &mut Formatter<'_>, terminate: &Terminate) -> fmt::Result {
    terminate.fmt(f)?;
    if let Some(quoted) = terminate.ddp_header {
        f.write_str(", about [")?;
        match Header::parse(&quoted) {
            Ok((header, _)) => write_header(f, &header)?,
            Err(_) => write!(f, "header {}", hex::encode(&*quoted))?,
        }
        if let Some(len) = terminate.segment_len {
            write!(f, ", segment length {len}")?;
        }
        f.write_str("]")?;
    }
    if let Some(request) = &terminate.read_request {
        f.write_str(", a Read of ")?;
        write_read(f, request)?;
    }
    Ok(())
}

struct At(Address);

impl Display for At {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{:#x}", self.0.stag, self.0.offset)
    }
}

struct Count(u64, &'static str);

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plural = if self.0 == 1 { "" } else { "s" };
        write!(f, "{} {}{plural}", self.0, self.1)
    }
}

/// Bytes as a quoted string if they read as one, or else in hex.
struct Data<'a>(&'a [u8]);

impl Display for Data<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let text = self.0.strip_suffix(b"\0").unwrap_or(self.0);
        if !text.is_empty() && text.iter().all(|byte| matches!(byte, b' '..=b'~')) {
            write!(f, "\"{}\"", self.0.escape_ascii())
        } else {
            f.write_str(&hex::encode(self.0))
        }
    }
}
