//! RFC 5044 section 7.1 and RFC 6581.

use std::{mem::take, sync::Arc};

use iwarp_rdmap::{
    Error, Nudge, Operation, Refusal, State, Wait,
    mpa::{
        Framing, Revision, Rtr, RtrSet, StartupPolicy,
        policy::{Early, FirstSend, Peer, Strict, Tolerant},
    },
};
use iwarp_testkit::Pair;

use super::*;

const READ_REPLY: &str = "50 02 0004 8020 4020";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Policy {
    Strict,
    Tolerant,
    Early,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The client's and the server's, like `markers` and `crc`.
    policy: [Policy; 2],
    markers: [bool; 2],
    crc: [bool; 2],
    revision: Revision,
    rtr: Option<Rtr>,
    server_first: bool,
}

impl Case {
    fn all(revision: Revision) -> impl Iterator<Item = Self> {
        (0..9 * 4 * 32).map(move |n: usize| {
            let policy = |n: usize| [Policy::Strict, Policy::Tolerant, Policy::Early][n % 3];
            Self {
                policy: [policy(n / 128), policy(n / 384)],
                markers: [n & 1 != 0, n & 2 != 0],
                crc: [n & 4 != 0, n & 8 != 0],
                revision,
                rtr: [None, Some(Rtr::Send), Some(Rtr::Write), Some(Rtr::Read)][n / 32 % 4],
                server_first: n & 16 != 0,
            }
        })
    }

    fn config(&self, side: usize) -> Config {
        config(|it| {
            it.policy = match self.policy[side] {
                Policy::Strict => Arc::new(Strict),
                Policy::Tolerant => Arc::new(Tolerant),
                Policy::Early => Arc::new(Early),
            };
            (it.mpa.markers, it.mpa.crc) = (self.markers[side], self.crc[side]);
            if side == 0 {
                (it.mpa.revision, it.mpa.rtr) =
                    (self.revision, self.rtr.map_or(RtrSet::empty(), RtrSet::from));
            }
        })
    }

    /// Runs one exchange, with the first flight of each side cut after `cut` bytes. Gives whether
    /// that cut either.
    fn run(&self, cut: usize) -> bool {
        let mut client = End::initiator(self.config(0));
        client.conn.connect(b"q", false).unwrap();
        let mut pair = Pair::requested(client, self.config(1));
        let [first, second] = self.in_order(&mut pair);
        first.post(1, Operation::SEND, *b"ping");
        first.receive(2, 4);
        second.receive(3, 4);

        let Pair { client, server } = &mut pair;
        server.conn.accept(b"a").unwrap();
        server.drive();
        let early = self.server_first && self.policy[1] == Policy::Early;
        assert_eq!(server.wire.len() > server.startup.len(), early, "{self:?}");
        let reply_len = server.startup.len();
        let was_cut = fly(server, client, cut) | fly(client, server, cut);
        pair.run();

        let Pair { client, server } = &mut pair;
        let crc = self.crc[0] || self.crc[1];
        let framing = self.markers.map(|markers| Framing { markers, crc });
        let rtr = self.rtr.filter(|_| self.revision == Revision::Two);
        for (side, end) in [&client, &server].into_iter().enumerate() {
            let it = end.conn.negotiated().unwrap();
            assert_eq!(
                (it.revision, it.rtr, it.receive, it.transmit),
                (self.revision, rtr, framing[side], framing[1 - side])
            );
            assert_eq!(end.conn.peer_frame().unwrap().private_data[..], [b"aq"[side]]);
        }
        // Once the client has answered the bare Reply, nothing is provably early.
        if early && self.policy[0] == Policy::Strict && (cut != reply_len || self.rtr.is_none()) {
            assert!(cause(client).starts_with("early FPDU"), "{self:?}");
            assert_eq!(client.outcomes(), [(3, Outcome::Flushed)]);
            // An RTR goes first, and only a Read's response lets the Terminate follow at once.
            client.wait(SECOND);
            pair.run();
            assert!(cause(&pair.server).contains("Terminate 2/0/05"), "{self:?}");
            return was_cut;
        }
        if self.server_first && !early && self.rtr.is_none() {
            assert!(server.conn.state() == State::AwaitingFirstFpdu && server.sent.is_empty());
            return was_cut;
        }
        let opener = match rtr.or(self.rtr.and(Some(Rtr::Write))) {
            Some(Rtr::Read) => Segment::read(1, at(1, 0), 0, at(1, 0)),
            Some(Rtr::Write) => Segment::tagged(op::WRITE, at(1, 0), b""),
            Some(Rtr::Send) => send(1, b""),
            None if self.server_first => send(1, b"pong"),
            None => send(1, b"ping"),
        };
        self.in_order(&mut pair)[1].post(4, Operation::SEND, *b"pong");
        pair.run();
        assert_eq!(pair.client.sent[0], opener, "{self:?}");
        let [first, second] = self.in_order(&mut pair);
        assert_eq!(first.completions[1].buffer.bytes, b"pong", "{self:?}");
        assert_eq!(second.completions[0].buffer.bytes, b"ping", "{self:?}");
        assert_eq!(first.outcomes(), [(1, Outcome::Done), (2, received(4))]);
        assert_eq!(second.outcomes(), [(3, received(4)), (4, Outcome::Done)]);
        was_cut
    }

    fn in_order<'a>(&self, Pair { client, server }: &'a mut Pair) -> [&'a mut End; 2] {
        if self.server_first { [server, client] } else { [client, server] }
    }
}

/// Delivers what `from` has sent in two reads, and gives whether both had bytes.
fn fly(from: &mut End, to: &mut End, cut: usize) -> bool {
    let flight = take(&mut from.wire);
    let (head, tail) = flight.split_at(cut.min(flight.len()));
    for bytes in [head, tail] {
        to.input(bytes);
        to.drive();
    }
    !tail.is_empty()
}

fn at_every_cut(revision: Revision) {
    for case in Case::all(revision) {
        assert!((1..).find(|&cut| !case.run(cut)) > Some(20));
    }
}

#[test]
fn every_combination_in_revision_1() {
    at_every_cut(Revision::One);
}

#[test]
fn every_combination_in_revision_2() {
    at_every_cut(Revision::Two);
}

#[test]
fn a_policy_sees_the_address_and_the_private_data() {
    #[derive(Debug)]
    struct OnRequest;
    impl StartupPolicy for OnRequest {
        fn responder(&self, initiator: Peer<'_>) -> FirstSend {
            assert_eq!(initiator.address, End::PEER);
            if initiator.frame.private_data[..] == [1] { FirstSend::Early } else { FirstSend::Hold }
        }
    }
    for (text, sent) in [("40 01 0001 01", 1), ("40 01 0001 00", 0)] {
        let mut end = End::responder(config(|it| it.policy = Arc::new(OnRequest)), &request(text));
        end.post(1, Operation::SEND, *b"x");
        end.conn.accept(b"").unwrap();
        end.transmit(usize::MAX);
        assert_eq!(end.sent.len(), sent, "in the same write as the Reply");
    }
}

#[test]
fn a_failed_negotiation_draws_its_terminate() {
    for (text, code) in [("d0 02 0004 8020 4081", 6), ("d0 02 0004 8020 8020", 7)] {
        let mut end = Script::connecting(Config::default(), false);
        end.post(1, Operation::SEND, *b"x");
        end.send_bytes(&reply(text));
        assert_eq!((end.sent.len(), terminate(&end)), (1, &[0x20, code, 0, 0][..]));
        assert_eq!(end.wire[24..28], [0; 4], "the marker that the Reply asked for");
        assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);
    }
}

#[test]
fn a_bad_reply_closes_with_no_fpdu() {
    for (bytes, expected) in [
        (b"HTTP/1.1 400".to_vec(), "not an iWARP peer"),
        (request("40 01 0000"), "same MPA role"),
        (reply("40 03 0000"), "revision 3"),
        (reply("40 01 0201"), "513 bytes of private data"),
    ] {
        let mut end = Script::connecting(Config::default(), false);
        end.send_bytes(&bytes);
        assert!(cause(&end).contains(expected) && end.conn.is_finished() && end.sent.is_empty());
    }
}

#[test]
fn a_rejection_leaves_the_stream_to_the_ulp() {
    let bytes = [reply("70 02 0006 0001 0009 6e6f"), b"bye".to_vec()].concat();
    for cut in 0..bytes.len() {
        let mut end = Script::connecting(Config::default(), false);
        end.send_bytes(&bytes[..cut]);
        end.send_bytes(&bytes[cut..]);
        let frame = end.conn.peer_frame().unwrap();
        assert_eq!((&frame.private_data[..], frame.enhanced.unwrap().ord), (&b"no"[..], 9));
        assert_eq!(end.conn.error(), Some(&Error::Rejected));
        assert_eq!(end.conn.take_unread(), b"bye");
        assert_eq!(end.wire, end.startup);
    }
}

#[test]
fn the_deadline_covers_a_reply_that_trickles() {
    let mut end = Script::connecting(Config::default(), false);
    for &byte in &reply(READ_REPLY)[..10] {
        assert_eq!(end.conn.state().to_string(), "waiting for the MPA Reply");
        end.send_bytes(&[byte]);
        end.wait(SECOND);
    }
    assert_eq!(end.conn.error(), Some(&Error::TimedOut(Wait::Reply)));
}

#[test]
fn a_dropped_request_is_tried_once_more_in_revision_1() {
    let mut end = End::initiator(config(|it| it.reconnect = Some(true)));
    end.post(1, Operation::SEND, *b"x");
    end.conn.connect(b"hi", false).unwrap();
    end.transmit(5);
    assert!(end.conn.fall_back());
    let mut end = Script::new(End::new(end.conn));
    end.drive();
    assert_eq!(end.wire, request("40 01 0002 6869"));
    assert!(!end.conn.fall_back());
    end.send_bytes(&reply("40 01 0000"));
    assert_eq!(end.opcodes(), [op::WRITE, op::SEND]);
    assert!(!end.conn.fall_back());

    let mut answered = Script::connecting(Config::default(), false);
    answered.send_bytes(b"M");
    assert!(!answered.conn.fall_back());
    answered.send_fin();
    assert_eq!(answered.conn.error(), Some(&Error::Cut(Wait::Reply)));
}

#[test]
fn a_held_responder_says_what_it_waits_for() {
    let mut end = Script::accepting(Config::default(), &request("c0 01 0000"));
    // A client-server initiator may be silent for as long as nothing is held.
    end.wait(100 * SECOND);
    end.post(1, Operation::SEND, *b"x");
    let fpdu = end.frame(&send(1, b"x").emit());
    end.send_bytes(&fpdu[..fpdu.len() - 1]);
    end.wait(10 * SECOND - MS);
    assert_eq!(end.conn.state().to_string(), "waiting for the first FPDU");
    end.wait(MS);
    assert!(cause(&end).starts_with("timed out waiting for the first FPDU"));
    assert_eq!(end.wire, end.startup, "not even a marker");
    assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);

    let mut owed_an_rtr = Script::accepting(Config::default(), &request(READ_REPLY));
    owed_an_rtr.wait(10 * SECOND);
    assert_eq!(owed_an_rtr.conn.error(), Some(&Error::TimedOut(Wait::FirstFpdu)));
}

#[test]
fn an_fpdu_with_a_bad_crc_releases_nothing() {
    let mut end = Script::accepting(Config::default(), &request("40 01 0000"));
    end.post(1, Operation::SEND, *b"x");
    end.send_bytes(&hex("000e c140 00000001 0000000000000000 00000000"));
    assert!(cause(&end).contains("bad CRC") && end.fin && end.sent.is_empty());
}

#[test]
fn a_paused_initiator_holds_early_fpdus_within_a_bound_and_loses_none() {
    let mut end = Script::connecting(config(|it| it.mpa.markers = true), true);
    end.send_bytes(&reply("40 01 0002 6869"));
    assert_eq!(end.conn.peer_frame().unwrap().private_data, b"hi"[..]);
    let mut count = 0;
    while end.conn.wants_input() {
        count += 1;
        end.send([&send(count, &[count as u8; 1000])]);
        assert!(count < 100);
    }
    end.wait(100 * SECOND);
    assert!(end.conn.state() == State::Replied && end.sent.is_empty());
    (1..=count).for_each(|id| end.receive(id.into(), 1000));
    end.conn.set_read_limits(1, 2);
    end.conn.confirm().unwrap();
    end.drive();
    assert_eq!(end.completions.len(), count as usize);
    assert!(end.completions.iter().all(|it| it.buffer.bytes == [it.id as u8; 1000]));
    assert_eq!(end.conn.negotiated().map(|it| (it.ird, it.ord)), Some((1, 2)));
    assert!(end.conn.counters().early_fpdu && end.conn.counters().receiver_not_ready == 0);
}

#[test]
fn a_terminate_waits_behind_an_unanswered_rtr_until_the_nudges_are_spent() {
    let offers = [(RtrSet::READ, "4020", op::READ, 8), (RtrSet::WRITE, "8020", op::WRITE, 2)];
    for (rtr, word, opcode, nudges) in offers {
        let mut end = Script::connecting(config(|it| it.mpa.rtr = rtr), true);
        end.send_bytes(&reply(&format!("50 02 0004 8020 {word}")));
        end.conn.close();
        end.drive();
        assert_eq!((end.opcodes(), end.fin), (vec![opcode], false));
        end.wait(11 * SECOND);
        assert_eq!(end.opcodes(), [vec![op::WRITE; nudges], vec![op::TERMINATE]].concat());
        assert!(end.fin);
    }
}

#[test]
fn a_paused_initiator_that_owes_no_rtr_just_walks_away() {
    let mut end = Script::connecting(Config::default(), true);
    end.receive(1, 8);
    end.send_bytes(&reply("50 02 0004 0020 0020"));
    end.send([&send(1, b"early")]);
    end.conn.close();
    end.drive();
    assert!(end.sent.is_empty() && end.conn.is_finished());
    assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);
}

#[test]
fn read_limits_yield_to_what_the_peer_stated() {
    for (text, expected) in [
        ("50 02 0004 0004 0004", (4, 4)),
        ("50 02 0004 3fff 3fff", (1, 99)),
        ("40 01 0000", (1, 99)),
    ] {
        let mut end = Script::accepting(Config::default(), &request(text));
        end.conn.set_read_limits(1, 99);
        assert_eq!(end.conn.negotiated().map(|it| (it.ird, it.ord)), Some(expected));
    }
    let mut end = End::responder(Config::default(), &request("50 02 0004 0040 0040"));
    end.conn.set_read_limits(1, 50);
    end.conn.accept(b"").unwrap();
    end.drive();
    assert_eq!(end.wire, reply("50 02 0004 0001 0032"));
}

#[test]
fn startup_calls_out_of_turn_are_refused() {
    let Pair { client, server } = Pair::open(Config::default());
    for mut conn in [client.conn, server.conn] {
        assert_eq!(
            [conn.connect(b"", false), conn.accept(b""), conn.confirm()],
            [Err(Refusal::Stage); 3]
        );
    }
    assert_eq!(End::initiator(Config::default()).conn.accept(b""), Err(Refusal::Stage));
}

#[test]
fn a_send_rtr_takes_an_msn_and_no_receive() {
    let mut end = Script::accepting(Config::default(), &request("50 02 0004 c001 0001"));
    end.receive(1, 0);
    end.send([&send(1, b"")]);
    assert_eq!((end.conn.state(), end.outcomes()), (State::Established, vec![]));
    end.send([&send(2, b"")]);
    assert_eq!(end.outcomes(), [(1, received(0))]);
}

#[test]
fn an_empty_send_is_not_lost_to_a_responder_that_closed_before_the_rtr() {
    let mut client = End::initiator(config(|it| it.mpa.rtr = RtrSet::SEND));
    client.post(1, Operation::SEND, []);
    client.conn.connect(b"", false).unwrap();
    let mut pair = Pair::requested(client, Config::default());
    pair.server.receive(2, 0);
    pair.server.conn.accept(b"").unwrap();
    pair.server.conn.close();
    pair.server.drive();
    pair.client.input(&take(&mut pair.server.wire));
    pair.client.conn.handle_eof();
    pair.run();
    assert_eq!(pair.client.outcomes(), [(1, Outcome::Done)]);
    assert_eq!(pair.server.outcomes(), [(2, received(0))]);
}

#[test]
fn a_silent_responder_is_nudged_a_bounded_number_of_times() {
    let mut end = Script::connecting(Config::default(), false);
    end.send_bytes(&reply(READ_REPLY));
    assert_eq!(end.opcodes(), [op::READ]);
    for doubling in 0..8 {
        end.wait(MS * (20 << doubling) - MS);
        assert_eq!(end.sent, []);
        end.wait(MS);
        assert_eq!(take(&mut end.sent), [Segment::tagged(op::WRITE, at(1, 0), b"")]);
    }
    assert_eq!((end.drive(), end.conn.counters().nudges), (None, 8));
}

#[test]
fn no_nudge_once_answered_or_if_off_or_before_the_first_fpdu() {
    let mut answered = Script::connecting(Config::default(), false);
    answered.send_bytes(&reply(READ_REPLY));
    answered.send([&Segment::tagged(op::READ_RESPONSE, at(1, 0), b"")]);
    let mut off = Script::connecting(config(|it| it.nudge = Nudge::OFF), false);
    off.send_bytes(&reply(READ_REPLY));
    let mut quiet = Script::connecting(config(|it| it.mpa.rtr = RtrSet::empty()), false);
    quiet.send_bytes(&reply("50 02 0004 0001 0001"));
    for mut end in [answered, off, quiet] {
        end.wait(100 * SECOND);
        assert!(!end.opcodes().contains(&op::WRITE) && end.conn.state() == State::Established);
    }
}

#[test]
fn a_nudge_does_not_split_a_message() {
    let mut end = Script::connecting(Config::default(), false);
    end.post(1, Operation::Write(REMOTE), vec![0; 400_000]);
    end.input(&reply(READ_REPLY));
    end.transmit(usize::MAX);
    let due = end.poll().unwrap();
    end.set_time(due);
    end.drive();
    assert_eq!(end.sent.iter().rposition(|it| it.stag == 1), Some(end.sent.len() - 1));
}
