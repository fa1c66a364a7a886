//! However TCP carries a stream, the same FPDUs come out.

use iwarp_conformance::decode::{Crc, Kind};
use iwarp_conformance::peer::{self, Segment};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::capture::*;

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn any_split_order_and_retransmission(
        framing in any_framing(),
        lengths in vec(0..1500usize, 1..12),
        mss in 7..2000usize,
        swaps in vec(any::<(Index, Index)>(), 0..20),
        repeats in vec(any::<(Index, Index, Index)>(), 0..10),
    ) {
        let mut capture = Capture::open(framing);
        let startup = capture.packets.len();
        capture.stream(&lengths, mss);
        let mut data = capture.packets.split_off(startup);
        let (stream, first) = (Vec::from_iter(data.iter().flat_map(|it| it.payload.clone())), data[0].clone());
        for (start, len, at) in repeats {
            // A retransmission need not keep the first one's boundaries.
            let start = start.index(stream.len());
            let mut repeat = first.clone();
            repeat.payload = stream[start..][..=len.index(stream.len() - start)].to_vec();
            repeat.tcp.sequence_number = repeat.tcp.sequence_number.wrapping_add(start as u32);
            data.insert(at.index(data.len()), repeat);
        }
        for (a, b) in swaps {
            let len = data.len();
            data.swap(a.index(len), b.index(len));
        }
        capture.packets.extend(data);
        capture.close();

        let events = capture.events();
        prop_assert_eq!(fpdus(&events), intact(&lengths, framing));
        prop_assert_eq!(events.len(), 2 + lengths.len());
    }
}

#[test]
fn startup_frames_may_come_a_byte_at_a_time() {
    let request = peer::Frame { private_data: "hello".into(), ..peer::request() };
    let reply = peer::reply_to(&request);
    let mut capture = Capture::tcp();
    for (side, frame) in [(INITIATOR, &request), (RESPONDER, &reply)] {
        for byte in bytes_of(frame) {
            capture.packet(side, &[byte]);
        }
    }
    let kinds = Vec::from_iter(capture.events().into_iter().map(|it| it.kind));
    assert_eq!(kinds, [Kind::Frame(request), Kind::Frame(reply)]);
}

#[test]
fn a_keep_alive_adds_nothing() {
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::send(b"one"));
    let probe = capture.packet(INITIATOR, &[]);
    probe.tcp.sequence_number -= 1;
    probe.payload = vec![0xee];
    capture.send(INITIATOR, Segment::send(b"four"));
    let events = capture.events();
    assert_eq!(fpdus(&events), [(3, Crc::Good), (4, Crc::Good)]);
    assert_eq!(events.len(), 4);
}

#[test]
fn a_segment_may_be_captured_after_its_acknowledgment() {
    let mut capture = Capture::plain();
    capture.stream(&[10, 20], 36);
    capture.packet(RESPONDER, &[]);
    capture.packets[4..].rotate_left(1);
    let events = capture.events();
    assert_eq!(fpdus(&events), [(10, Crc::Good), (20, Crc::Good)]);
    assert_eq!(events.len(), 4);
}

#[test]
fn the_reply_may_be_captured_before_the_request() {
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::send(b"one"));
    capture.packets.swap(2, 3);
    let events = capture.events();
    assert_eq!((fpdus(&events), events.len()), (vec![(3, Crc::Good)], 3));
}

#[test]
fn a_retransmission_after_the_close_is_not_new() {
    let mut capture = Capture::plain();
    let repeat = capture.send(INITIATOR, Segment::send(b"one")).clone();
    capture.close();
    capture.packets.push(repeat);
    assert_eq!(capture.events().len(), 3);
}

#[test]
fn reused_ports_make_a_new_connection() {
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::send(b"one"));
    let mut second = capture.packets.clone();
    for packet in &mut second {
        packet.tcp.sequence_number = packet.tcp.sequence_number.wrapping_add(99_999);
        packet.tcp.acknowledgment_number = packet.tcp.acknowledgment_number.wrapping_add(99_999);
    }
    capture.packets.extend(second);
    let numbers = capture.events().into_iter().map(|it| it.flow.unwrap().connection);
    assert_eq!(Vec::from_iter(numbers), [1, 1, 1, 2, 2, 2]);
}

#[test]
fn mpa_may_begin_on_a_stream_in_use_and_from_the_tcp_server() {
    let mut capture = Capture::tcp();
    capture.packets[0].tcp.ack = true;
    capture.packets.swap(0, 1);
    capture.packets[0].tcp.ack = false;
    capture.packet(RESPONDER, b"LOGIN\r\n");
    capture.packet(INITIATOR, b"OK\r\n");
    capture.frames(&peer::request(), &peer::reply_to(&peer::request()));
    capture.send(INITIATOR, Segment::send(b"one"));
    capture.send(RESPONDER, Segment::send(b"four"));
    let events = capture.events();
    assert_eq!(fpdus(&events), [(3, Crc::Good), (4, Crc::Good)]);
    assert_eq!(events.len(), 4);
}

#[test]
fn other_protocols_and_what_follows_a_reject_are_left_alone() {
    let mut capture = Capture::tcp();
    capture.packet(INITIATOR, b"MPA is not spoken here");
    capture.packet(RESPONDER, &noise(1400));
    capture.packet(RESPONDER, &noise(1400));
    capture.packets.remove(3);
    capture.close();
    assert_eq!(capture.events(), []);

    let mut reject = peer::reply_to(&peer::request());
    reject.reject = true;
    let mut capture = Capture::startup(&peer::request(), &reject);
    capture.packet(RESPONDER, b"plain TCP again");
    capture.close();
    assert_eq!(capture.events().len(), 2);
}
