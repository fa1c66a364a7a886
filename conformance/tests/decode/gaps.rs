//! Captures that lack something.

use iwarp_conformance::decode::{Crc, Gap, Kind};
use iwarp_conformance::peer::{Address, Flaws, Framing, ReadRequest, Segment, Stag};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::capture::*;

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn every_fpdu_that_a_lost_packet_does_not_touch_is_found(
        framing in any_framing(),
        lengths in vec(0..1200usize, 2..12),
        mss in 31..1500usize,
        lost in any::<Index>(),
    ) {
        let mut capture = Capture::open(framing);
        let startup = capture.packets.len();
        let ends = capture.stream(&lengths, mss);
        let lost = lost.index(capture.packets.len() - startup);
        let hole = lost * mss..lost * mss + capture.packets.remove(startup + lost).payload.len();
        capture.close();

        let is_untouched = |&index: &usize| {
            ends[index] <= hole.start || index > 0 && ends[index - 1] >= hole.end
        };
        let untouched = (0..lengths.len()).filter(is_untouched).map(|index| lengths[index]);
        let events = capture.events();
        let mut found = fpdus(&events);
        found.retain(|&(_, crc)| crc != Crc::Unchecked);
        prop_assert_eq!(found, intact(&Vec::from_iter(untouched), framing));
        prop_assert!(gaps(&events).contains(&Gap::Missing(hole.len() as u64)));
        prop_assert_eq!(violations(&events), [""; 0]);
    }

    #[test]
    fn a_short_snap_length_still_shows_each_header(
        framing in any_framing(),
        lengths in vec(0..1200usize, 1..12),
        snap in 28..200usize,
    ) {
        let mut capture = Capture::open(framing);
        let (mut expected, mut cuts) = (intact(&lengths, framing), Vec::new());
        for (len, crc) in &mut expected {
            let packet = capture.send(INITIATOR, Segment::send(noise(*len)));
            packet.snap = snap;
            if packet.payload.len() > snap {
                *crc = Crc::Unchecked;
                cuts.push(Gap::SnapLength((packet.payload.len() - snap) as u64));
            }
        }
        let events = capture.events();
        prop_assert_eq!((fpdus(&events), gaps(&events)), (expected, cuts));
        prop_assert_eq!(violations(&events), [""; 0]);
    }

    #[test]
    fn a_capture_may_start_after_the_startup(
        framing in any_framing(),
        lengths in vec(0..1200usize, 2..12),
        missed in any::<Index>(),
    ) {
        let mut capture = Capture::open(framing);
        let startup = capture.packets.len();
        for &len in &lengths {
            capture.send(INITIATOR, Segment::send(noise(len)));
        }
        let missed = missed.index(lengths.len());
        capture.packets.drain(..startup + missed);
        let events = capture.events();
        prop_assert_eq!(fpdus(&events), intact(&lengths[missed..], framing));
        prop_assert_eq!(gaps(&events), [Gap::NoStartup]);
        prop_assert_eq!(violations(&events), [""; 0]);
    }
}

#[test]
fn a_short_snap_length_shows_the_first_of_several_fpdus_in_a_packet() {
    let mut capture = Capture::plain();
    capture.stream(&[100; 6], 2 * 124);
    capture.packets.iter_mut().for_each(|it| it.snap = 60);
    assert_eq!(fpdus(&capture.events()), [(100, Crc::Unchecked); 3]);
}

#[test]
fn a_hole_that_was_acknowledged_is_reported_before_the_end() {
    let mut capture = Capture::plain();
    for _ in 0..40 {
        capture.send(INITIATOR, Segment::send(b"ping"));
        capture.send(RESPONDER, Segment::send(b"pong"));
    }
    capture.packets.remove(6);
    let events = capture.events();
    let at = events.iter().position(|it| it.kind == Kind::Gap(Gap::Missing(28)));
    assert!(at.unwrap() < 20, "{at:?}");
    assert_eq!(events.len(), 2 + 79 + 1);
}

#[test]
fn a_late_segment_is_not_given_up_with_an_older_hole() {
    let mut capture = Capture::plain();
    capture.stream(&[4; 20], 28);
    capture.packets.remove(4);
    let ack = capture.packet(RESPONDER, &[]).clone();
    capture.packets.insert(5, ack);
    // The wait for the first hole ends just as the second opens.
    capture.packets.swap(21, 22);
    assert_eq!(gaps(&capture.events()), [Gap::Missing(28)]);
}

#[test]
fn a_response_whose_request_lacks_one_byte_breaks_no_rule() {
    let sink = Address { stag: Stag(1), offset: 0 };
    let request = Segment::read_request(ReadRequest { sink, len: 4, source: sink });
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::send(b"first"));
    capture.send(INITIATOR, request).payload.pop();
    capture.send(RESPONDER, Segment::read_response(sink, b"data"));
    assert_eq!(violations(&capture.events()), [""; 0]);
}

#[test]
fn the_response_to_a_lost_read_request_breaks_no_rule() {
    let sink = Address { stag: Stag(1), offset: 0 };
    let (len, source) = (4, sink);
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::read_request(ReadRequest { sink, len, source }));
    capture.packets.pop();
    capture.send(RESPONDER, Segment::read_response(sink, b"data"));
    let events = capture.events();
    assert_eq!(gaps(&events), [Gap::Missing(52)]);
    assert_eq!(violations(&events), [""; 0]);
}

#[test]
fn either_startup_frame_may_be_lost() {
    for lost in [2, 3] {
        let mut capture = Capture::plain();
        capture.send(INITIATOR, Segment::send(b"one"));
        capture.send(RESPONDER, Segment::send(b"four"));
        capture.close();
        capture.packets.remove(lost);
        let events = capture.events();
        let mut found = fpdus(&events);
        found.sort_by_key(|&(len, _)| len);
        assert_eq!(found, [(3, Crc::Good), (4, Crc::Good)]);
        assert!(gaps(&events).contains(&Gap::Missing(24)));
        assert_eq!(violations(&events), [""; 0]);
    }
}

#[test]
fn a_reply_that_is_lost_at_the_start_of_a_capture_was_still_sent() {
    let mut capture = Capture::plain();
    capture.packet(RESPONDER, &[]);
    capture.send(INITIATOR, Segment::send(b"one"));
    capture.packets.remove(3);
    capture.packets.drain(..2);
    let events = capture.events();
    assert_eq!((fpdus(&events), violations(&events)), (vec![(3, Crc::Good)], vec![]));
}

#[test]
fn one_direction_alone_is_decoded() {
    for side in [INITIATOR, RESPONDER] {
        let mut capture = Capture::plain();
        capture.send(INITIATOR, Segment::send(b"ping"));
        capture.send(RESPONDER, Segment::send(b"pong"));
        capture.packets.retain(|it| it.side == side);
        let events = capture.events();
        assert_eq!(fpdus(&events), [(4, Crc::Good)]);
        assert_eq!((gaps(&events), events.len()), (vec![Gap::NoStartup], 3));
    }
}

#[test]
fn a_stream_may_end_inside_an_fpdu() {
    let mut capture = Capture::plain();
    let wire = capture.encode(INITIATOR, Segment::send(noise(500)), Flaws::default());
    capture.packet(INITIATOR, &wire[..100]);
    capture.close();
    let events = capture.events();
    assert_eq!(fpdus(&events), [(500, Crc::Unchecked)]);
    assert_eq!(gaps(&events), [Gap::Unfinished(100)]);
}

#[test]
fn fpdus_are_found_again_after_a_corrupt_length() {
    for markers in [false, true] {
        let mut capture = Capture::open(Framing { markers, crc: true });
        capture.send(INITIATOR, Segment::send(b"one"));
        capture.send(INITIATOR, Segment::send(noise(300))).payload[0] = 0;
        capture.stream(&[700, 30], 1400);
        let events = capture.events();
        let bad = ((318 & 0xff) - 18, Crc::Bad);
        let good = [3, 700, 30].map(|len| (len, Crc::Good));
        assert_eq!(fpdus(&events), [good[0], bad, good[1], good[2]]);
        assert_eq!(gaps(&events), [Gap::Skipped(256)]);
    }
}
