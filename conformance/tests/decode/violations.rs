//! Each rule that the decoder checks, broken once.

use iwarp_conformance::decode::{Body, Crc, Kind};
use iwarp_conformance::peer::*;

use crate::capture::*;

const AT: Address = Address { stag: Stag(7), offset: 0x1000 };

/// Asserts that there is one violation, in that section and with those words.
#[track_caller]
fn assert_breaks(capture: &Capture, section: &str, words: &str) {
    let found = violations(&capture.events());
    let is_it = |it: &String| it.starts_with(&format!("RFC {section}: ")) && it.contains(words);
    assert!(found.len() == 1 && is_it(&found[0]), "{found:?}");
}

/// A capture in which the initiator sends these after a lawful startup.
fn sending(segments: impl IntoIterator<Item = Segment>) -> Capture {
    let mut capture = Capture::plain();
    for segment in segments {
        capture.send(INITIATOR, segment);
    }
    capture
}

/// A startup in which `change` has altered the Request and the Reply.
fn starting(change: impl FnOnce(&mut Frame, &mut Frame)) -> Capture {
    let (mut asked, mut answer) = (request(), reply_to(&request()));
    change(&mut asked, &mut answer);
    Capture::startup(&asked, &answer)
}

fn word(frame: &mut Frame) -> &mut Enhanced {
    frame.enhanced.as_mut().unwrap()
}

fn peer_to_peer(rtr: RtrSet) -> Capture {
    starting(|asked, answer| {
        for frame in [asked, answer] {
            (word(frame).peer_to_peer, word(frame).rtr) = (true, rtr);
        }
    })
}

fn read(len: u32) -> Segment {
    let (sink, source) = (AT, AT);
    Segment::read_request(ReadRequest { sink, len, source })
}

fn fetch_add(id: u32) -> Segment {
    let (target, atomic) = (AT, Atomic::fetch_add(1));
    Segment::atomic_request(AtomicRequest { id, target, atomic })
}

fn send_with(change: impl FnOnce(&mut Segment)) -> Segment {
    let mut segment = Segment::send(b"x");
    change(&mut segment);
    segment
}

#[test]
fn every_message_type_passes_whole_or_in_segments() {
    for piece in [5, 1000] {
        let mut capture = peer_to_peer(RtrSet::READ);
        let original = 9;
        for (side, message) in [
            (INITIATOR, read(0)),
            (RESPONDER, Segment::read_response(AT, b"")),
            (RESPONDER, Segment::send(b"the server speaks")),
            (INITIATOR, Segment::send_invalidate(Stag(7), b"give it back")),
            (INITIATOR, Segment::write(AT, noise(40))),
            (INITIATOR, Segment::new(Opcode::Immediate, b"8 bytes!")),
            (INITIATOR, read(12)),
            (INITIATOR, fetch_add(3)),
            (RESPONDER, Segment::read_response(AT, noise(12))),
            (RESPONDER, Segment::atomic_response(AtomicResponse { id: 3, original })),
            (RESPONDER, Segment::terminate(Terminate::new(TerminateCode::new(1, 2, 5)))),
        ] {
            for segment in message.split(piece) {
                capture.send(side, segment);
            }
        }
        capture.close();
        let events = capture.events();
        assert_eq!((violations(&events), gaps(&events)), (vec![], vec![]));
        let bodies = events.iter().filter_map(|event| match &event.kind {
            Kind::Fpdu(fpdu) => fpdu.segment.as_ref()?.body.map(|body: Body| body.to_string()),
            _ => None,
        });
        assert_eq!(
            Vec::from_iter(bodies),
            [
                "0 bytes from 0x00000007:0x1000 to 0x00000007:0x1000",
                "12 bytes from 0x00000007:0x1000 to 0x00000007:0x1000",
                "FetchAdd 0x1/0x0 at 0x00000007:0x1000, id 3",
                "was 0x9, id 3",
                "message too long for the buffer (Terminate 1/2/05, RFC 5041 section 7.2)",
            ]
        );
    }
}

#[test]
fn an_early_fpdu_in_its_own_packet_or_behind_the_reply() {
    let mut capture = Capture::plain();
    capture.send(RESPONDER, Segment::send(b"first"));
    capture.send(RESPONDER, Segment::send(b"second"));
    assert_breaks(&capture, "5044 section 7.1.2", "early FPDU");

    let fpdu = capture.packets.remove(4).payload;
    capture.packets[3].payload.extend(fpdu);
    assert_breaks(&capture, "5044 section 7.1.2", "early FPDU");
    assert_eq!(fpdus(&capture.events()), [(5, Crc::Good), (6, Crc::Good)]);
}

#[test]
fn an_early_fpdu_that_crosses_the_initiators_first() {
    let mut capture = Capture::plain();
    capture.send(INITIATOR, Segment::send(noise(100)));
    capture.send(RESPONDER, Segment::send(b"crossing"));
    assert_eq!(violations(&capture.events()), [""; 0]);
    capture.packets[5].tcp.acknowledgment_number -= 1;
    assert_breaks(&capture, "5044 section 7.1.2", "early FPDU");
}

#[test]
fn without_acknowledgments_the_order_of_packets_shows_an_early_fpdu() {
    let mut capture = sending([Segment::send(b"ping")]);
    capture.send(RESPONDER, Segment::send(b"pong"));
    capture.packets.iter_mut().for_each(|it| it.tcp.ack = false);
    assert_eq!(violations(&capture.events()), [""; 0]);
    capture.packets.swap(4, 5);
    assert_breaks(&capture, "5044 section 7.1.2", "early FPDU");
}

#[test]
fn an_fpdu_before_the_reply() {
    let mut capture = sending([Segment::send(b"eager")]);
    capture.packets[4].tcp.acknowledgment_number -= 24;
    capture.packets.swap(3, 4);
    assert_breaks(&capture, "5044 section 7.1.2", "before it had the Reply");
    assert_eq!(fpdus(&capture.events()), [(5, Crc::Good)]);
}

#[test]
fn malformed_frames() {
    let format = "5044 section 7.1.1";
    assert_breaks(&starting(|_, it| it.reserved = 8), format, "0x08");
    assert_breaks(&starting(|it, _| it.reject = true), format, "R bit");
    assert_breaks(&starting(|it, _| it.revision = 3), format, "revision 3");
    let long = starting(|_, it| it.private_data = vec![0; 509].into());
    assert_breaks(&long, format, "513 bytes");
    let twins = starting(|_, it| it.kind = FrameKind::Request);
    assert_breaks(&twins, "5044 section 7.1.2", "same MPA role");

    let mut capture = Capture::tcp();
    capture.packet(INITIATOR, &bytes_of(&request()));
    capture.packet(RESPONDER, b"HTTP/1.1 400 Bad Request\r\n");
    capture.packet(RESPONDER, b"\r\n");
    assert_breaks(&capture, format, "no MPA key");
}

#[test]
fn bad_negotiation() {
    let (depths, model) = ("6581 section 9.1", "6581 section 9.2");
    assert_breaks(&starting(|_, it| it.enhanced = None), "6581 section 10", "an unenhanced Reply");
    assert_breaks(&starting(|it, _| it.enhanced = None), "6581 section 10", "an enhanced Reply");
    assert_breaks(&starting(|_, it| word(it).ord = 9), depths, "ORD 9");
    assert_breaks(&starting(|it, _| word(it).ord = 0x3fff), depths, "with IRD 0x3FFF");
    assert_breaks(&starting(|it, _| word(it).ird = 0x3fff), depths, "with ORD 0x3FFF");
    assert_breaks(&starting(|it, _| word(it).rtr = RtrSet::SEND), model, "without flag A");
    let ask = |it: &mut Frame| (word(it).peer_to_peer, word(it).rtr) = (true, RtrSet::SEND);
    assert_breaks(&starting(|it, _| ask(it)), model, "flag A of the Reply");
    let no_rtr = starting(|asked, answer| {
        ask(asked);
        word(answer).peer_to_peer = true;
    });
    assert_breaks(&no_rtr, model, "without an RTR type");

    let mut capture = peer_to_peer(RtrSet::READ | RtrSet::SEND);
    capture.send(INITIATOR, Segment::write(AT, b""));
    assert_breaks(&capture, model, "not an RTR");
}

#[test]
fn bad_framing() {
    let flawed = |change: fn(&mut Flaws)| {
        let mut flaws = Flaws::default();
        change(&mut flaws);
        let (markers, crc) = (true, true);
        let mut capture = Capture::open(Framing { markers, crc });
        capture.send(INITIATOR, Segment::send(b"1"));
        capture.send_flawed(INITIATOR, Segment::send(noise(601)), flaws);
        capture.send(INITIATOR, Segment::send(b"1"));
        assert_eq!(fpdus(&capture.events()).len(), 3);
        capture
    };
    assert_breaks(&flawed(|it| it.crc = 1), "5044 section 4.4", "bad CRC");
    assert_breaks(&flawed(|it| it.pad = 1), "5044 section 4.1", "pad");
    let words = "offset 512 reads 0x000001e4, not 0x000001e0";
    assert_breaks(&flawed(|it| it.marker = 4), "5044 section 4.3", words);

    let mut capture = Capture::plain();
    capture.stream(&[64768 - 18, 64769 - 18], 9000);
    assert_breaks(&capture, "5044 section 3", "64769");
}

#[test]
fn a_sender_whose_every_crc_is_wrong_is_still_followed() {
    let mut capture = Capture::plain();
    for len in 1..4 {
        let packet = capture.send(INITIATOR, Segment::send(noise(len)));
        packet.payload.last_chunk_mut::<4>().unwrap().reverse();
    }
    assert_eq!(fpdus(&capture.events()), [1, 2, 3].map(|len| (len, Crc::Bad)));
}

#[test]
fn bad_headers() {
    let (ddp, rdmap) = ("5041 section 7.1", "5040 section 7.2");
    let breaks = |change: fn(&mut Segment), section, words| {
        let capture = sending([send_with(change), Segment::send(b"next")]);
        assert_breaks(&capture, section, words);
        assert_eq!(fpdus(&capture.events())[1], (4, Crc::Good));
    };
    breaks(|it| it.ddp_version = 2, ddp, "DDP version 2");
    breaks(|it| it.queue = 4, ddp, "no queue 4");
    breaks(|it| it.msn = Some(2), ddp, "MSN 2 came where 1");
    breaks(|it| it.rdmap_version = 2, rdmap, "RDMAP version 2");
    breaks(|it| it.opcode = 15, rdmap, "opcode 0xf");
    breaks(|it| it.tagged = true, rdmap, "opcode 0x3");
    breaks(|it| (it.opcode, it.last) = (5, false), rdmap, "opcode 0x3");
    breaks(|it| it.ddp_reserved = 1, "5041 section 4.1", "reserved");
    breaks(|it| it.rdmap_reserved = 1, "5040 section 4.1", "reserved");
    breaks(|it| it.stag = Stag(1), "5040 section 4.1", "Invalidate STag");
    breaks(|it| it.opcode = 8, "7306 section 6.3", "wrong length");
    breaks(|it| (it.opcode, it.queue) = (1, 1), "5040 section 4", "wrong length");
    let offset = u64::MAX;
    let wraps = Segment::write(Address { offset, ..AT }, b"ab");
    assert_breaks(&sending([wraps]), ddp, "wraps");
}

#[test]
fn responses_must_match_requests() {
    let answered = |request, response| {
        let mut capture = sending([request]);
        capture.send(RESPONDER, response);
        capture
    };
    let section = "5040 section 5.2.2";
    let response = |at, len| Segment::read_response(at, noise(len));
    let stag = Stag(8);
    assert_breaks(&answered(Segment::send(b""), response(AT, 4)), section, "no request");
    assert_breaks(&answered(read(4), response(Address { stag, ..AT }, 4)), section, "no request");
    assert_breaks(&answered(read(4), response(AT, 5)), section, "no request");
    assert_breaks(&answered(read(4), response(AT, 3)), section, "shorter");
    let other = Segment::atomic_response(AtomicResponse { id: 2, original: 0 });
    assert_breaks(&answered(fetch_add(1), other), "7306 section 5.2", "no request");
}

#[test]
fn more_reads_than_ird() {
    let mut capture = sending(vec![read(1); 8]);
    capture.send(RESPONDER, Segment::read_response(AT, b"x"));
    capture.send(INITIATOR, read(1));
    assert_eq!(violations(&capture.events()), [""; 0]);
    capture.send(INITIATOR, fetch_add(1));
    assert_breaks(&capture, "5040 section 6.1", "IRD of 8");
}

#[test]
fn an_fpdu_after_a_terminate() {
    let terminate = Segment::terminate(Terminate::new(TerminateCode::new(0, 0, 0)));
    let capture = sending([terminate, Segment::send(b"late")]);
    assert_breaks(&capture, "5040 section 5.4", "follows");
}
