//! Events as flat objects. Values of 64 bits are hex strings, which no JSON reader rounds.

use iwarp_rdmap::ddp::Target;
use iwarp_rdmap::mpa::{Frame, FrameKind};
use iwarp_rdmap::wire::{Atomic, Opcode};
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::event::{Body, Crc, Event, Fpdu, Gap, Kind};
use super::text::rtr_names;

/// Adds `key: value` pairs to a map.
macro_rules! put {
    ($map:expr, $($key:ident: $value:expr),+ $(,)?) => {{
        $($map.serialize_entry(stringify!($key), &$value)?;)+
    }};
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let kind = match &self.kind {
            Kind::Frame(frame) if frame.kind == FrameKind::Request => "request",
            Kind::Frame(_) => "reply",
            Kind::Fpdu(_) => "fpdu",
            Kind::Gap(_) => "gap",
            Kind::Violation(_) => "violation",
        };
        put!(map, kind: kind, packet: self.packet, time: self.time.as_nanos() as f64 / 1e9);
        if let Some(flow) = self.flow {
            put!(map, connection: flow.connection);
            put!(map, source: flow.source, destination: flow.destination);
        }
        match &self.kind {
            Kind::Frame(frame) => put_frame(&mut map, frame)?,
            Kind::Fpdu(fpdu) => put_fpdu(&mut map, fpdu)?,
            Kind::Gap(gap) => put_gap(&mut map, *gap)?,
            Kind::Violation(it) => put!(map, section: it.section, detail: it.detail),
        }
        map.end()
    }
}

fn put_frame<M: SerializeMap>(map: &mut M, frame: &Frame) -> Result<(), M::Error> {
    put!(map, revision: frame.revision, markers: frame.markers, crc: frame.crc);
    put!(map, reject: frame.reject, private_data: hex::encode(&frame.private_data));
    if let Some(it) = frame.enhanced {
        put!(map, ird: it.ird, ord: it.ord, peer_to_peer: it.peer_to_peer, rtr: rtr_names(it.rtr));
    }
    Ok(())
}

fn put_fpdu<M: SerializeMap>(map: &mut M, fpdu: &Fpdu) -> Result<(), M::Error> {
    let crc = match fpdu.crc {
        Crc::Good => "good",
        Crc::Bad => "bad",
        Crc::Off => "off",
        Crc::Unchecked => "unchecked",
    };
    put!(map, ulpdu_length: fpdu.ulpdu_len, markers: fpdu.markers, crc: crc);
    let Some(segment) = &fpdu.segment else {
        return Ok(());
    };
    put!(map, opcode: segment.header.ulp_control & 0xf);
    if let Some(opcode) = segment.opcode {
        put!(map, message: format_args!("{opcode}"));
    }
    put!(map, last: segment.header.last, length: segment.len);
    match segment.header.target {
        Target::Tagged { stag, offset } => put!(map, stag: stag.0, tagged_offset: Wide(offset)),
        Target::Untagged { ulp_data, queue, msn, offset } => {
            put!(map, queue: queue, msn: msn, message_offset: offset);
            if segment.opcode.is_some_and(Opcode::invalidates) {
                put!(map, invalidate_stag: ulp_data);
            }
        }
    }
    match segment.body {
        Some(body) => put_body(map, body)?,
        None => put!(map, head: hex::encode(&segment.head)),
    }
    Ok(())
}

fn put_body<M: SerializeMap>(map: &mut M, body: Body) -> Result<(), M::Error> {
    match body {
        Body::Read(it) => {
            put!(map, read_length: it.len);
            put!(map, source_stag: it.source.stag.0, source_offset: Wide(it.source.offset));
            put!(map, sink_stag: it.sink.stag.0, sink_offset: Wide(it.sink.offset));
        }
        Body::Atomic(it) => {
            put!(map, id: it.id, stag: it.target.stag.0, tagged_offset: Wide(it.target.offset));
            match it.atomic {
                Atomic::FetchAdd { add, mask } => put!(map, add: Wide(add), add_mask: Wide(mask)),
                Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                    put!(map, compare: Wide(compare), compare_mask: Wide(compare_mask));
                    put!(map, swap: Wide(swap), swap_mask: Wide(swap_mask));
                }
            }
        }
        Body::AtomicResponse(it) => put!(map, id: it.id, original: Wide(it.original)),
        Body::Terminate(it) => {
            put!(map, layer: it.code.layer, error_type: it.code.error_type, code: it.code.code);
            put!(map, mirrored: it.mirrored, detail: format_args!("{body}"));
        }
    }
    Ok(())
}

fn put_gap<M: SerializeMap>(map: &mut M, gap: Gap) -> Result<(), M::Error> {
    let cause = match gap {
        Gap::Missing(_) => "missing",
        Gap::SnapLength(_) => "snap_length",
        Gap::Skipped(_) => "skipped",
        Gap::Unfinished(_) => "unfinished",
        Gap::NoStartup => "no_startup",
        Gap::Forgotten => "forgotten",
        Gap::CutOff => "cut_off",
    };
    put!(map, cause: cause);
    if let Some(bytes) = gap.bytes() {
        put!(map, bytes: bytes);
    }
    put!(map, detail: format_args!("{gap}"));
    Ok(())
}

struct Wide(u64);

impl Serialize for Wide {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}
