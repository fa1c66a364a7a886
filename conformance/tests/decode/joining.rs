//! Captures that start in mid-connection, and traffic that only looks as if it did.

use iwarp_conformance::decode::{Crc, Gap, Reason};
use iwarp_conformance::peer::{Address, Flaws, Framing, Segment, Stag};
use proptest::prelude::*;

use crate::capture::*;

const AT: Address = Address { stag: Stag(0x5044_5041), offset: 0 };

/// The packets of a TCP handshake and an MPA startup.
const STARTUP: usize = 4;

/// A stream of `bytes` whose start is not captured.
fn mid_stream(bytes: &[u8], mss: usize) -> Capture {
    let mut capture = Capture::tcp();
    bytes.chunks(mss).for_each(|chunk| _ = capture.packet(INITIATOR, chunk));
    capture.packets.drain(..2);
    capture
}

#[test]
fn fpdus_that_never_open_a_segment_are_found_in_every_framing() {
    for (markers, crc) in [(false, false), (false, true), (true, false), (true, true)] {
        let framing = Framing { markers, crc };
        let mut capture = Capture::open(framing);
        let ends = capture.stream(&[1400; 30], 1447);
        capture.packets.drain(..=STARTUP);
        let events = capture.events();
        assert_eq!(fpdus(&events), intact(&[1400; 28], framing));
        assert_eq!(gaps(&events), [Gap::NoStartup, Gap::Skipped(ends[1] as u64 - 1447)]);
        assert_eq!(violations(&events), [""; 0]);
    }
}

#[test]
fn headers_alone_show_a_connection_under_a_short_snap_length() {
    for markers in [false, true] {
        let mut capture = Capture::open(Framing { markers, crc: true });
        for segment in Segment::write(AT, noise(14_000)).split(1400) {
            capture.send(INITIATOR, segment).snap = 30;
        }
        capture.packets.drain(..=STARTUP);
        assert_eq!(fpdus(&capture.events()), [(1400, Crc::Unchecked); 9]);
    }
}

#[test]
fn a_marker_in_an_fpdu_that_lacks_only_its_crc_is_no_bad_crc() {
    let mut capture = Capture::open(Framing { markers: true, crc: true });
    for _ in 0..12 {
        capture.send(INITIATOR, Segment::send(noise(28))).snap = 52;
    }
    capture.packets.drain(..=STARTUP);
    let events = capture.events();
    let mut expected = [(28, Crc::Good); 11];
    expected[8].1 = Crc::Unchecked;
    assert_eq!((fpdus(&events), violations(&events)), (expected.to_vec(), vec![]));
}

#[test]
fn losing_only_the_reply_loses_no_fpdu() {
    for markers in [false, true] {
        let framing = Framing { markers, crc: false };
        let mut capture = Capture::open(framing);
        capture.stream(&[3000, 10, 700], 1448);
        capture.packets.remove(STARTUP - 1);
        assert_eq!(fpdus(&capture.events()), intact(&[3000, 10, 700], framing));
    }
}

#[test]
fn violations_are_still_found_once_the_place_is_proven() {
    type Spoil = fn(&mut Segment, &mut Flaws);
    let faults: [(bool, Spoil, &str); 4] = [
        (true, |_, flaws| flaws.crc = 1, "bad CRC"),
        (false, |_, flaws| flaws.marker = 4, "the marker"),
        (false, |segment, _| segment.ddp_version = 2, "DDP version 2"),
        (false, |segment, _| segment.msn = Some(900), "MSN 900"),
    ];
    // Either FPDUs fill segments, or they go on for longer than any payload.
    for (count, mss) in [(5, usize::MAX), (220, 1447)] {
        for (crc, spoil, words) in faults {
            let mut capture = Capture::open(Framing { markers: true, crc });
            let mut wires = Vec::new();
            for index in 0..count {
                let (mut segment, mut flaws) = (Segment::send(noise(700)), Flaws::default());
                if index == count - 2 {
                    spoil(&mut segment, &mut flaws);
                }
                wires.push(capture.encode(INITIATOR, segment, flaws));
            }
            if mss < usize::MAX {
                wires = wires.concat().chunks(mss).map(<[u8]>::to_vec).collect();
            }
            wires.iter().for_each(|wire| _ = capture.packet(INITIATOR, wire));
            capture.packets.drain(..=STARTUP);
            let found = violations(&capture.events());
            assert!(found.len() == 1 && found[0].contains(words), "{words}: {found:?}");
        }
    }
}

#[test]
fn an_fpdu_is_found_after_a_payload_of_lookalikes() {
    let floats = Vec::from_iter((0..16_000).flat_map(|it| (6.04 + it as f32 * 1e-6).to_le_bytes()));
    let mut capture = Capture::plain();
    let wires =
        [(); 4].map(|()| capture.encode(INITIATOR, Segment::write(AT, &floats), Flaws::default()));
    let events = mid_stream(&wires.concat()[1000..], 1448).events();
    assert_eq!(fpdus(&events), [(64_000, Crc::Good); 3]);
}

#[test]
fn a_capture_file_in_transit_is_not_iwarp() {
    let mut inner = Capture::plain();
    inner.stream(&[100; 300], 1448);
    let capture = mid_stream(&inner.pcap()[..30_000], 9000);
    assert_eq!(undecoded(&capture.pcap()), [(Reason::NotIwarp, 4)]);
}

#[test]
fn mpa_is_found_after_much_foreign_traffic_even_if_its_startup_is_lost() {
    let mut capture = Capture::tcp();
    noise(300_000).chunks(9000).for_each(|chunk| _ = capture.packet(INITIATOR, chunk));
    let request = iwarp_conformance::peer::request();
    capture.frames(&request, &iwarp_conformance::peer::reply_to(&request));
    capture.packets.truncate(capture.packets.len() - 2);
    capture.packets.drain(..2);
    capture.send(INITIATOR, Segment::send(b"one"));
    let events = capture.events();
    assert_eq!(fpdus(&events), [(3, Crc::Good)]);
    assert_eq!(gaps(&events), [Gap::NoStartup, Gap::Skipped(300_000)]);
}

#[test]
fn headers_that_each_promise_a_long_fpdu_are_passed_over() {
    let record = [&b"\xf0\x00\xc1\x40\x01\x01\x01\x01"[..], &[0; 24]].concat();
    let mut capture = mid_stream(&record.repeat(10_000), 32);
    capture.packets.iter_mut().for_each(|it| it.snap = 24);
    assert_eq!(undecoded(&capture.pcap()), [(Reason::NotIwarp, 10_000)]);
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn arrays_text_and_noise_are_not_iwarp(
        seed in any::<u64>(),
        kind in 0..6,
        stride in 1..40usize,
        mss in 100..9000usize,
        snap in prop_oneof![Just(usize::MAX), 20..200usize],
    ) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (constant, mut bytes) = (rng.u16(..2000).to_be_bytes(), Vec::new());
        while bytes.len() < 40_000 {
            match kind {
                0 => bytes.extend(rng.u64(..).to_le_bytes()),
                1 => bytes.extend([constant[0], constant[1], 0xc1, 0x40]),
                2 => bytes.extend((4.0 + rng.f32() / 10.0).to_le_bytes()),
                3 => bytes.extend([0, rng.u8(..), b'A', b'C']),
                4 => bytes.extend((bytes.len() as u32).to_be_bytes()),
                _ => bytes.push(*rng.choice(b"\0\0\0\0\x01\x04@AC\x81\xc1").unwrap()),
            }
            bytes.resize(bytes.len() + 4 * (stride / 2) * usize::from(kind < 4), 0);
        }
        let mut capture = mid_stream(&bytes, mss);
        capture.packets.iter_mut().for_each(|it| it.snap = snap);
        prop_assert_eq!(capture.events().first().map(ToString::to_string), None);
    }
}
