//! Lawful traffic, cut at random: nobody is accused, and each FPDU that can be proven is found.

use std::ops::Range;

use fastrand::Rng;
use iwarp_conformance::decode::{Crc, Event, Kind};
use iwarp_conformance::peer::*;
use iwarp_rdmap::ddp::Target;
use proptest::prelude::*;

use crate::capture::*;

proptest! {
    #![proptest_config(crate::seeded(600))]

    #[test]
    fn no_violation_and_every_provable_fpdu(traffic in any_traffic(), cuts in any_cuts()) {
        check(traffic, cuts)?;
    }
}

/// Each of these takes tens of thousands of random cases to come up.
#[test]
fn rare_coincidences() {
    use CrcField::Zero;
    use Payload::{Floats, Fpdus, Noise, Zeros};
    const ALL: usize = usize::MAX;
    const NONE: u32 = u32::MAX;
    #[rustfmt::skip]
    let cases = [
        // CRCs in a payload, when the connection has none.
        (5934912240777838577, [false, false], Zero, Fpdus, 1892, 9, false, (6577177164187075982, 5, 0, ALL, NONE, NONE)),
        // An FPDU in a payload is exactly one TCP segment.
        (7351461859784525406, [true, false], Zero, Fpdus, 1390, 32, false, (114793927741163149, 5, 4, 47, 18, NONE)),
        // A false header leads to a zero word, which passes for a marker.
        (15111438794275314677, [true, false], Zero, Floats, 1077, 52, true, (112545309089116382, 6, 4, ALL, NONE, 13)),
        (10356654716117205571, [true, true], CrcField::Noise, Fpdus, 592, 257, true, (2303585363537309056, 27, 1, 1320, 10, NONE)),
        // Without its marker, an FPDU would be exactly one TCP segment.
        (14066355569176386652, [true, false], Zero, Floats, 44, 64, false, (48742640455714, 3, 3, ALL, NONE, 22)),
        // A marker passes for the message offset of a header that is cut short.
        (7598216142533384664, [false, true], CrcField::Noise, Floats, 251, 295, true, (9798985208854082549, 0, 4, 21, NONE, 3)),
        // Message offsets and lengths pass for markers.
        (11823174681732285505, [true, false], Zero, Noise, 16, 40, true, (17406970807796356, 21, 7, ALL, 23, 28)),
        (127133844475401269, [true, false], Zero, Zeros, 20, 488, false, (2944589761209, 33, 0, ALL, NONE, NONE)),
        (17731169468216257081, [false, false], Zero, Noise, 38, 1448, false, (758883625021368714, 4, 0, 935, NONE, NONE)),
        // Without its marker, an FPDU would end just where a hole starts.
        (3021958682443860948, [false, true], CrcField::Noise, Zeros, 35, 26, false, (12790542423534121672, 13, 1, 325, 5, 29)),
    ];
    for (seed, markers, crc, payload, longest, mss, is_aligned, cuts) in cases {
        let traffic = Traffic { seed, markers, crc, payload, longest, mss, is_aligned };
        let (seed, start, end, snap, loss, disorder) = cuts;
        let result = check(traffic, Cuts { seed, start, end, snap, loss, disorder });
        assert!(result.is_ok(), "{traffic:?}: {result:?}");
    }
}

fn check(traffic: Traffic, cuts: Cuts) -> Result<(), TestCaseError> {
    let (mut capture, mut sent) = converse(traffic);
    let captured = cut(&mut capture, &mut sent, cuts);
    let events = capture.events();
    prop_assert_eq!(violations(&events), [""; 0]);
    if matches!(traffic.payload, Payload::Floats | Payload::Fpdus) {
        // Data that is made to look like FPDUs can hide them, or pass for them.
        return Ok(());
    }
    for side in [INITIATOR, RESPONDER] {
        let mut found = whole_fpdus(&events, &capture, side).peekable();
        let provable = provable(&sent[side], &captured[side], traffic);
        for (fpdu, is_provable) in sent[side].iter().zip(provable) {
            let is_found = found.next_if(|it| *it == (fpdu.label, fpdu.packet)).is_some();
            prop_assert!(is_found || !is_provable, "{fpdu:?} from side {side} is not found");
        }
        prop_assert_eq!(found.next(), None, "was never sent");
    }
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct Traffic {
    seed: u64,
    /// Whether each side sends markers.
    markers: [bool; 2],
    crc: CrcField,
    payload: Payload,
    /// The longest payload of a DDP segment.
    longest: usize,
    mss: usize,
    /// Each FPDU opens a TCP segment, as a card sends them.
    is_aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum CrcField {
    On,
    Zero,
    /// RFC 5044 section 7.1.1 allows any content when CRC is off.
    Noise,
}

#[derive(Clone, Copy, Debug)]
enum Payload {
    Noise,
    Zeros,
    /// Multiples of four, which look like markers.
    Counters,
    /// Each word looks like the start of a Write.
    Floats,
    /// Another iWARP stream.
    Fpdus,
}

#[derive(Clone, Copy, Debug)]
struct Cuts {
    seed: u64,
    /// The number of packets missed at the start.
    start: usize,
    /// The number of packets missed at the end.
    end: usize,
    snap: usize,
    /// One packet in so many is lost.
    loss: u32,
    /// One packet in so many changes places with the next.
    disorder: u32,
}

/// An FPDU that was sent.
#[derive(Debug)]
struct Sent {
    label: Label,
    /// Where it lies after the start of its sender's frame.
    range: Range<usize>,
    /// The number of the captured packet that holds its last byte.
    packet: u64,
}

/// Where it is placed, the payload length and the verdict on the CRC.
type Label = (u64, usize, Crc);

/// Whether each byte of a stream is captured.
type Captured = Vec<bool>;

/// An enhanced Request or Reply with no private data.
const FRAME_LEN: usize = 24;

fn any_traffic() -> impl Strategy<Value = Traffic> {
    use Payload::*;
    let crc = prop::sample::select(&[CrcField::On, CrcField::Zero, CrcField::Noise]);
    let payload = prop::sample::select(&[Noise, Noise, Zeros, Counters, Floats, Fpdus]);
    let longest = prop_oneof![10..60usize, 60..1500usize, 1500..6000usize];
    let mss = prop_oneof![9..100usize, 100..1500usize, Just(1448), 1500..20_000usize];
    (any::<(u64, [bool; 2], bool)>(), crc, payload, longest, mss).prop_map(
        |((seed, markers, is_aligned), crc, payload, longest, mss)| Traffic {
            seed,
            markers,
            crc,
            payload,
            longest,
            mss,
            is_aligned,
        },
    )
}

fn any_cuts() -> impl Strategy<Value = Cuts> {
    let start = prop_oneof![Just(0), 0..6usize, 0..40usize];
    let snap = prop_oneof![3 => Just(usize::MAX), 1 => 0..130usize, 1 => 130..1500usize];
    let rarely = || prop_oneof![Just(u32::MAX), 3..30u32];
    (any::<u64>(), start, 0..8usize, snap, rarely(), rarely()).prop_map(
        |(seed, start, end, snap, loss, disorder)| Cuts { seed, start, end, snap, loss, disorder },
    )
}

/// A whole connection, and the FPDUs of each side.
fn converse(traffic: Traffic) -> (Capture, [Vec<Sent>; 2]) {
    let rng = &mut Rng::with_seed(traffic.seed);
    let crc = traffic.crc == CrcField::On;
    let asked = Frame { markers: traffic.markers[RESPONDER], crc: crc && rng.bool(), ..request() };
    let answer = Frame { markers: traffic.markers[INITIATOR], crc, ..reply_to(&asked) };
    let mut capture = Capture::startup(&asked, &answer);
    let mut sent = [Vec::new(), Vec::new()];
    let mut owed = [Vec::new(), Vec::new()];

    for turn in 0..rng.usize(2..9) {
        let side = turn % 2;
        let mut messages = std::mem::take(&mut owed[side]);
        // Eight requests fill the IRD.
        for _ in 0..rng.usize(1..=8) {
            let (message, response) = message(rng, traffic);
            messages.push(message);
            owed[1 - side].extend(response);
        }
        let mut writes = vec![Vec::new()];
        for segment in messages.into_iter().flat_map(|it| it.split(traffic.longest)) {
            let place = match segment.tagged {
                true => segment.offset,
                false => {
                    untagged(segment.queue, capture.msn(side, &segment), segment.offset as u32)
                }
            };
            let label = (place, segment.payload.len(), if crc { Crc::Good } else { Crc::Off });
            let noise = if traffic.crc == CrcField::Noise { rng.u32(1..) } else { 0 };
            let wire = capture.encode(side, segment, Flaws { crc: noise, ..Flaws::default() });
            let start = sent[side].last().map_or(FRAME_LEN, |it: &Sent| it.range.end);
            sent[side].push(Sent { label, range: start..start + wire.len(), packet: 0 });
            match traffic.is_aligned {
                true => writes.push(wire),
                false => writes[0].extend(wire),
            }
        }
        for payload in writes.iter().flat_map(|it| it.chunks(traffic.mss)) {
            capture.packet(side, payload);
            if rng.u8(..4) == 0 {
                capture.packet(1 - side, &[]);
            }
        }
    }
    capture.close();
    (capture, sent)
}

/// A message, and the response that it asks for.
fn message(rng: &mut Rng, traffic: Traffic) -> (Segment, Option<Segment>) {
    let at = Address { stag: Stag(rng.u32(..)), offset: rng.u64(..1 << 48) };
    let data = payload(rng, traffic);
    match rng.u8(..8) {
        0..3 => (Segment::write(at, data), None),
        3..5 => (Segment::send(data), None),
        5 => (Segment::new(Opcode::Immediate, b"8 bytes!"), None),
        6 => {
            let request = ReadRequest { sink: at, len: data.len() as u32, source: at };
            (Segment::read_request(request), Some(Segment::read_response(at, data)))
        }
        _ => {
            let (id, target) = (rng.u32(..), Address { offset: at.offset & !7, ..at });
            let request = AtomicRequest { id, target, atomic: Atomic::fetch_add(1) };
            let response = Segment::atomic_response(AtomicResponse { id, original: 0 });
            (Segment::atomic_request(request), Some(response))
        }
    }
}

fn payload(rng: &mut Rng, traffic: Traffic) -> Vec<u8> {
    let len = rng.usize(..2 * traffic.longest);
    let mut inner = Capture::open(Framing { markers: false, crc: rng.bool() });
    let mut bytes = Vec::new();
    while bytes.len() < len {
        match traffic.payload {
            Payload::Noise => bytes.extend(rng.u64(..).to_le_bytes()),
            Payload::Zeros => bytes.resize(len, 0),
            Payload::Counters => bytes.extend((bytes.len() as u32).to_be_bytes()),
            Payload::Floats => bytes.extend([rng.u8(..2), rng.u8(..), 0xc1, 0x40, 0, 0, 0, 0]),
            Payload::Fpdus => {
                let send = Segment::send(noise(rng.usize(..90)));
                bytes.extend(inner.encode(INITIATOR, send, Flaws::default()));
            }
        }
    }
    bytes.truncate(len);
    bytes
}

/// Spoils the capture, and notes in `sent` where each FPDU now ends.
fn cut(capture: &mut Capture, sent: &mut [Vec<Sent>; 2], cuts: Cuts) -> [Captured; 2] {
    let rng = &mut Rng::with_seed(cuts.seed);
    let syns = [0, 1].map(|side| capture.packets[side].tcp.sequence_number);
    let packets = &mut capture.packets;
    packets.drain(..cuts.start.min(packets.len() / 2));
    packets.truncate(packets.len().saturating_sub(cuts.end));
    packets.retain(|_| rng.u32(..cuts.loss) != 0);
    for index in 1..packets.len() {
        if rng.u32(..cuts.disorder) == 0 && !packets[index - 1].tcp.syn && !packets[index].tcp.fin {
            packets.swap(index - 1, index);
        }
    }

    let mut captured = sent.each_ref().map(|it| vec![false; it.last().unwrap().range.end]);
    let mut origins = [None; 2];
    for (packet, number) in packets.iter_mut().zip(1..) {
        packet.snap = cuts.snap;
        let side = packet.side;
        let start = packet.tcp.sequence_number.wrapping_sub(syns[side]).saturating_sub(1) as usize;
        // A stream is read from its first packet in the capture on.
        if start < *origins[side].get_or_insert(start) || packet.payload.is_empty() {
            continue;
        }
        captured[side][start..][..packet.payload.len().min(cuts.snap)].fill(true);
        let ends = start + 1..=start + packet.payload.len();
        for fpdu in sent[side].iter_mut().filter(|it| ends.contains(&it.range.end)) {
            fpdu.packet = number;
        }
    }
    let has_startup = captured.iter().all(|it| !it[..FRAME_LEN].contains(&false));
    captured.iter_mut().for_each(|it| it[..FRAME_LEN].fill(has_startup));
    captured
}

/// Whether each FPDU is whole, and is proven by the startup, its CRC, its markers or a chain.
fn provable(sent: &[Sent], captured: &Captured, traffic: Traffic) -> Vec<bool> {
    let has = |range: Range<usize>| !captured[range].contains(&false);
    let chain = if traffic.crc == CrcField::Zero { 3 } else { 6 };
    let mut is_anchored = has(0..FRAME_LEN);
    let mut provable = Vec::new();
    for run in sent.chunk_by(|a, b| has(a.range.start..b.range.end)) {
        let span = run[run.len() - 1].range.end - run[0].range.start;
        let has_markers = traffic.markers == [true; 2] && span > 4 * 512;
        for fpdu in run {
            let has_proof =
                is_anchored || traffic.crc == CrcField::On || has_markers || run.len() >= chain;
            provable.push(has_proof && has(fpdu.range.clone()));
            // The length field may follow a marker.
            is_anchored &= has(fpdu.range.start..fpdu.range.start + 6);
        }
    }
    provable
}

/// One number for a place in a queue.
fn untagged(queue: u32, msn: u32, offset: u32) -> u64 {
    u64::from(queue) << 56 | u64::from(msn) << 32 | u64::from(offset)
}

/// The label and the packet of each FPDU from `side` that is shown as whole.
fn whole_fpdus(
    events: &[Event],
    capture: &Capture,
    side: usize,
) -> impl Iterator<Item = (Label, u64)> {
    events.iter().filter_map(move |event| {
        let Kind::Fpdu(fpdu) = &event.kind else { return None };
        let segment = fpdu.segment.as_ref()?;
        let place = match segment.header.target {
            Target::Tagged { offset, .. } => offset,
            Target::Untagged { queue, msn, offset, .. } => untagged(queue, msn, offset),
        };
        let is_shown = event.flow?.source == capture.ends[side] && fpdu.crc != Crc::Unchecked;
        is_shown.then_some(((place, segment.len, fpdu.crc), event.packet))
    })
}
