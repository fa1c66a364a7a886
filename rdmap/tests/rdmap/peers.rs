//! Scripts that act out other stacks' startups, as their Linux drivers and public captures show
//! them. No card was involved.

use iwarp_rdmap::{Error, Operation, State, wire::TerminateCode};

use super::*;

/// Each opens with an empty Read whether or not that was agreed, and may put a Send behind it.
#[test]
fn cards_as_initiators() {
    let chelsio = (at(1, 1), at(1, 1));
    let intel = (at(0xabcd, 0), at(0x1234, 0));
    for (name, asks, must_get, (sink, source)) in [
        // It fails a Reply with anything but A and D alone.
        ("Chelsio", "50 02 0004 8020 4020", "50 02 0004 8020 4020", chelsio),
        ("Chelsio in revision 1", "40 01 0000", "40 01 0000", chelsio),
        // It resets on A clear, on D with IRD 0, and on an ORD above its IRD.
        ("Intel E810", "50 02 0004 807f c0ff", "50 02 0004 8020 4020", intel),
        ("Intel with low limits", "50 02 0004 8001 c001", "50 02 0004 8001 4001", intel),
        ("Intel in revision 1", "40 01 0000", "40 01 0000", intel),
        // SMB Direct puts IRD and ORD in the private data.
        ("Windows", "40 01 0008 00000010 00000000", "40 01 0000", chelsio),
    ] {
        let mut end = End::responder(Config::default(), &request(asks));
        end.receive(1, 5);
        end.post(2, Operation::SEND, *b"server first");
        end.conn.accept(b"").unwrap();
        let mut end = Script::new(end);
        end.transmit(usize::MAX);
        assert_eq!(end.wire, reply(must_get), "{name}: the whole Reply and no more in one write");
        end.wait(SECOND);
        assert_eq!(end.sent, []);
        end.send([&Segment::read(1, sink, 0, source), &send(1, b"hello")]);
        let expected = [Segment::tagged(op::READ_RESPONSE, sink, b""), send(1, b"server first")];
        assert_eq!(end.sent, expected, "{name}");
        assert_eq!(end.outcomes(), [(2, Outcome::Done), (1, received(5))], "{name}");
    }
}

#[test]
fn the_unannounced_read_is_answered_even_with_ird_0() {
    let mut end = Script::accepting(config(|it| it.mpa.ird = 0), &request("40 01 0000"));
    end.send([&Segment::read(1, at(1, 1), 0, at(1, 1))]);
    assert_eq!(end.sent, [Segment::tagged(op::READ_RESPONSE, at(1, 1), b"")]);
}

#[test]
fn intel_opens_with_a_write_to_stag_0_if_that_is_chosen() {
    let config = config(|it| it.mpa.rtr = iwarp_rdmap::mpa::RtrSet::WRITE);
    let mut end = Script::accepting(config, &request("50 02 0004 807f c0ff"));
    assert_eq!(end.wire, reply("50 02 0004 8020 8020"));
    end.send([&Segment::tagged(op::WRITE, at(0, 0), b"")]);
    assert_eq!(end.conn.state(), State::Established);
}

#[test]
fn cards_as_responders() {
    for (name, answers, opener, ord) in [
        ("Chelsio", "50 02 0004 8020 4020", op::READ, 32),
        ("Chelsio in revision 1", "40 01 0000", op::WRITE, 1),
        ("Intel X722", "50 02 0004 803f 4020", op::READ, 32),
        ("Intel not negotiating", "50 02 0004 bfff 7fff", op::READ, 1),
        ("Windows on a T520", "50 02 0004 8010 4000", op::READ, 16),
        ("Windows on a T404", "40 01 0008 00000010 00000000", op::WRITE, 1),
    ] {
        let mut end = End::initiator(Config::default());
        end.post(1, Operation::SEND, *b"hello");
        end.receive(2, 2);
        end.conn.connect(b"", false).unwrap();
        let mut end = Script::new(end);
        end.transmit(usize::MAX);
        end.wait(SECOND);
        // Intel resets without A, and Windows needs CRC and no offer of the Write RTR.
        assert_eq!(end.wire, request("50 02 0004 8020 4020"), "{name}: one write, and no more");
        end.send_bytes(&reply(answers));
        assert_eq!(end.conn.negotiated().unwrap().ord, ord, "{name}");
        let first = end.sent[0].clone();
        assert_eq!(end.opcodes(), [opener, op::SEND], "{name}");
        // Chelsio refuses STag 0 even in an empty message.
        if opener == op::READ {
            assert!(first.address(0).stag.0 != 0 && first.address(16).stag.0 != 0);
            end.send([&answer(&first, b"")]);
        } else {
            assert_ne!(first.stag, 0);
        }
        end.send([&send(1, b"hi")]);
        assert_eq!(end.outcomes(), [(1, Outcome::Done), (2, received(2))], "{name}");
    }
}

#[test]
fn a_chelsio_rejection_has_c_clear_and_a_and_d_set() {
    let mut end =
        Script::connecting(config(|it| it.mpa.rtr = iwarp_rdmap::mpa::RtrSet::empty()), false);
    end.send_bytes(&reply("30 02 0005 8020 4020 07"));
    assert_eq!(end.conn.error(), Some(&Error::Rejected));
    assert_eq!(end.conn.peer_frame().unwrap().private_data[..], [7]);
}

#[test]
fn terminates_are_read_as_their_senders_meant_them() {
    let quote = "0005 4143 00000000 00000000 00000001 00000000";
    for (name, opening, payload, (layer, error_type, code), mirrored) in [
        ("siw, no buffer", false, format!("21020300 {quote}"), (1, 2, 2), true),
        ("siw, bad opcode", false, format!("20060300 {quote}"), (0, 2, 6), true),
        (
            "siw, unknown STag",
            false,
            format!("10000700 {quote} {}", "00".repeat(28)),
            (0, 1, 0),
            true,
        ),
        ("siw, bad CRC", false, "02020000".into(), (2, 0, 2), true),
        ("siw, insufficient IRD", true, "02060000".into(), (2, 0, 6), true),
        ("siw, no RTR", true, "02070000".into(), (2, 0, 7), true),
        ("Chelsio, no RTR", true, "20070000".into(), (2, 0, 7), false),
        ("Chelsio, bare", false, "00000000".into(), (0, 0, 0), false),
        ("Intel, bad key", false, format!("0200c000 {quote}"), (0, 2, 0), false),
        ("lawful, no buffer", false, format!("1202c000 {quote}"), (1, 2, 2), false),
        ("lawful, bare", false, "02070000".into(), (0, 2, 7), false),
        ("zeroed headers", false, format!("20020000 {}", "00".repeat(48)), (2, 0, 2), false),
    ] {
        let mut end = match opening {
            true => Script::accepting(Config::default(), &request("50 02 0004 8001 4001")),
            false => established(Config::default()),
        };
        end.send([&Segment::untagged(op::TERMINATE, 1, &hex(&payload))]);
        let Some(Error::Terminated(it)) = end.conn.error() else {
            panic!("{name}: {:?}", end.conn.error());
        };
        assert_eq!(
            (it.code, it.mirrored),
            (TerminateCode::new(layer, error_type, code), mirrored),
            "{name}"
        );
        assert_eq!(it.ddp_header.is_some(), payload.contains(quote), "{name}");
        assert_eq!(cause(&end).contains("mirrored"), mirrored, "{name}");
        assert!(end.sent.is_empty() && end.conn.is_finished(), "{name}");
    }
}
