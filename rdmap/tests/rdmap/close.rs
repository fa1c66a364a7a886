//! Graceful and abortive teardown (RFC 5040 section 6.2, RFC 5041 section 6.2).

use iwarp_rdmap::{Error, State, Wait, ddp::Access};
use iwarp_testkit::Pair;

use super::*;

#[test]
fn a_close_finishes_posted_work_and_leaves_the_other_half_open() {
    let mut pair = Pair::open(Config::default());
    let region = pair.server.expose([7], Access::READ);
    (1..=2).for_each(|id| pair.server.receive(id, 1));
    (3..=4).for_each(|id| pair.client.receive(id, 1));
    pair.client.post(5, Operation::Read(region), [0]);
    pair.client.post(6, Operation::SEND, [1]);
    pair.client.conn.close();
    assert_eq!(refusal(&mut pair.client, Operation::SEND, 1), Refusal::Closed);
    pair.run();
    let states = |pair: &Pair| [pair.client.conn.state(), pair.server.conn.state()];
    assert_eq!(states(&pair), [State::Closing, State::PeerClosed]);
    assert_eq!(pair.client.outcomes(), [(5, Outcome::Done), (6, Outcome::Done)]);
    assert_eq!(pair.server.outcomes(), [(1, received(1)), (2, Outcome::Closed)]);

    assert_eq!(refusal(&mut pair.server, Operation::Read(REMOTE), 1), Refusal::Closed);
    pair.server.receive(7, 1);
    pair.server.post(8, Operation::SEND, [2]);
    pair.server.conn.close();
    pair.run();
    assert_eq!(states(&pair), [State::Closed; 2]);
    assert_eq!(pair.server.outcomes(), [(8, Outcome::Done), (7, Outcome::Closed)]);
    assert_eq!(pair.client.outcomes(), [(3, received(1)), (4, Outcome::Closed)]);
    pair.client.conn.abort();
    assert_eq!(pair.client.conn.error(), None);
}

#[test]
fn an_abandoned_connection_places_nothing_more_and_closes_cleanly() {
    let mut pair = Pair::open(Config::default());
    pair.client.receive(1, 1);
    pair.client.conn.abandon();
    pair.server.post(2, Operation::SEND, [1]);
    pair.run();
    assert_eq!(pair.client.outcomes(), [(1, Outcome::Flushed)]);
    assert_eq!(pair.server.conn.state(), State::PeerClosed);
}

#[test]
fn a_close_during_startup_still_sends_what_was_posted() {
    let mut client = End::initiator(Config::default());
    client.conn.connect(b"", false).unwrap();
    client.post(1, Operation::SEND, [1]);
    client.conn.close();
    let mut pair = Pair::requested(client, Config::default());
    pair.server.receive(2, 1);
    pair.server.post(3, Operation::Write(at(1, 0)), []);
    pair.server.conn.accept(b"").unwrap();
    pair.server.conn.close();
    pair.run();
    assert_eq!(pair.server.outcomes(), [(3, Outcome::Done), (2, received(1))]);
    assert_eq!([pair.client.conn.state(), pair.server.conn.state()], [State::Closed; 2]);
}

#[test]
fn a_fin_is_clean_only_between_messages() {
    let region = established(Config::default()).expose([0; 2], Access::all());
    for message in [
        send(1, b"ab"),
        Segment::tagged(op::WRITE, region, b"ab"),
        Segment::read(1, REMOTE, 2, region),
    ] {
        for cut in 0.. {
            let mut end = established(Config::default());
            end.expose([0; 2], Access::all());
            end.receive(1, 2);
            let bytes = message.clone().split(1).map(|it| end.frame(&it.emit())).concat();
            let Some(head) = bytes.get(..cut) else { break };
            end.send_bytes(head);
            end.send_fin();
            let expected = (1..bytes.len()).contains(&cut).then_some(Error::Cut(Wait::Message));
            assert_eq!(end.conn.error().copied(), expected, "{cut} bytes of {message:?}");
            assert_eq!(end.outcomes()[0].1 == Outcome::Flushed, expected.is_some());
        }
    }
}

#[test]
fn a_fin_fails_work_that_can_no_longer_finish() {
    let held = Script::accepting(Config::default(), &request("40 01 0000"));
    for (mut end, wait) in
        [(established(Config::default()), Wait::Response), (held, Wait::FirstFpdu)]
    {
        end.post(1, Operation::Read(REMOTE), [0]);
        end.drive();
        end.send_fin();
        assert_eq!(end.conn.error(), Some(&Error::Cut(wait)));
        assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);
    }
}

#[test]
fn a_message_before_the_fin_still_waits_for_its_receive() {
    let mut end = established(Config::default());
    end.send([&send(1, b"a")]);
    end.send_fin();
    (1..=2).for_each(|id| end.receive(id, 1));
    end.drive();
    assert_eq!(end.outcomes(), [(1, received(1)), (2, Outcome::Closed)]);
}

#[test]
fn a_request_before_the_peers_fin_is_answered_and_one_that_crosses_ours_is_not() {
    let read = Segment::read(1, REMOTE, 0, REMOTE);
    let mut end = established(Config::default());
    let fpdu = end.frame(&read.emit());
    end.input(&fpdu);
    end.conn.close();
    end.send_fin();
    assert_eq!((end.opcodes(), end.conn.state()), (vec![op::READ_RESPONSE], State::Closed));

    let mut end = established(Config::default());
    end.conn.close();
    end.drive();
    end.send([&read]);
    end.send_fin();
    assert_eq!((end.opcodes(), end.conn.state()), (vec![], State::Closed));
}

#[test]
fn a_close_times_out_only_when_it_stops_making_progress() {
    let mut end = established(Config::default());
    end.post(1, Operation::Read(REMOTE), [0; 2]);
    end.conn.close();
    for room in [1, 1, 1, usize::MAX] {
        end.transmit(room);
        end.poll();
        let later = end.now + 9 * SECOND;
        end.set_time(later);
    }
    for segment in answer(&end.sent[0], b"ab").split(1) {
        end.send([&segment]);
        end.wait(9 * SECOND);
    }
    assert_eq!((end.outcomes(), end.fin), (vec![(1, Outcome::Done)], true));
    // The peer's own traffic counts too, byte by byte.
    for byte in end.frame(&Segment::tagged(op::WRITE, REMOTE, b"").emit()) {
        end.send_bytes(&[byte]);
        end.wait(9 * SECOND);
    }
    assert_eq!(end.conn.error(), None);
    end.wait(SECOND);
    assert_eq!(end.conn.error(), Some(&Error::TimedOut(Wait::Close)));
    assert!(end.conn.is_finished());
}

#[test]
fn an_abort_flushes_all_but_what_was_delivered() {
    let mut end = established(Config::default());
    let region = end.expose([0], Access::WRITE);
    (1..=2).for_each(|id| end.receive(id, 1));
    let fpdu = end.frame(&send(1, b"a").emit());
    end.input(&fpdu);
    end.post(3, Operation::SEND, []);
    end.transmit(usize::MAX);
    end.post(4, Operation::SEND, []);
    end.conn.watch(region.stag, 5).unwrap();
    end.conn.abort();
    end.drive();
    assert_eq!(terminate(&end), [0; 4]);
    let mut outcomes = end.outcomes();
    outcomes.sort_by_key(|it| it.0);
    let flushed = Outcome::Flushed;
    assert_eq!(
        outcomes,
        [(1, received(1)), (2, flushed), (3, Outcome::Done), (4, flushed), (5, flushed)]
    );
    assert!(end.conn.post_receive(6, [0].into()).is_err());
}

#[test]
fn a_lost_transport_ends_all_at_once() {
    let mut end = established(Config::default());
    end.post(1, Operation::SEND, []);
    end.transmit(1);
    end.conn.handle_transport_error();
    assert!(end.conn.is_finished() && !end.conn.wants_transmit() && !end.conn.wants_input());
    assert_eq!((end.drive(), end.outcomes()), (None, vec![(1, Outcome::Flushed)]));
}
