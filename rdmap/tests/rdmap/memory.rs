//! Revocation, invalidation and watches (RFC 5040 sections 5.3 and 8.1.1, RFC 5042 section 6.2.2).

use iwarp_rdmap::{ddp::Access, wire::Atomic};
use iwarp_testkit::{Buffer, Pair, pattern};

use super::*;

#[test]
fn revocation_stops_a_write_in_mid_message() {
    let mut end = established(Config::default());
    let region = end.expose([0; 4], Access::WRITE);
    let [head, tail] = Segment::tagged(op::WRITE, region, b"abcd").split(2);
    end.send([&head]);
    let tail = end.frame(&tail.emit());
    end.send_bytes(&tail[..18]);
    assert_eq!(end.conn.revoke(region.stag).unwrap().bytes, b"ab\0\0");
    end.send_bytes(&tail[18..]);
    assert_eq!(terminate(&end)[..2], [0x11, 0]);
}

/// RFC 5040 section 4.8: the quoted request is advanced by what was sent.
#[test]
fn revocation_or_invalidation_stops_a_read_response_in_mid_message() {
    const LEN: usize = 1 << 20;
    for revoke in [true, false] {
        let mut end = established(Config::default());
        let region = end.expose(pattern(1, LEN), Access::READ);
        let fpdu = end.frame(&Segment::read(1, REMOTE, LEN as u32, region).emit());
        end.input(&fpdu);
        end.transmit(1000);
        let done: usize = end.sent.iter().map(|it| it.payload.len()).sum();
        assert!((1000..LEN).contains(&done));
        if revoke {
            end.conn.revoke(region.stag).unwrap();
            end.drive();
        } else {
            end.receive(1, 0);
            end.send([
                &Segment::untagged(op::SEND_INVALIDATE, 1, b"").with(|it| it.stag = region.stag.0)
            ]);
        }
        let rest = Segment::read(
            1,
            plus(REMOTE, done as u64),
            (LEN - done) as u32,
            plus(region, done as u64),
        );
        assert_eq!(terminate(&end), [hex("0100e000 002e"), rest.emit()].concat());
        end.sent.pop();
        assert!(end.sent.drain(..).flat_map(|it| it.payload).eq(pattern(1, done)));
    }
}

#[test]
fn revocation_stops_requests_that_are_queued() {
    for atomic in [false, true] {
        let mut end = established(Config::default());
        let [kept, revoked] = [(); 2].map(|()| end.expose([0; 8], Access::all()));
        let second = match atomic {
            true => Segment::atomic(2, 0, revoked, Atomic::fetch_add(1)),
            false => Segment::read(2, REMOTE, 8, revoked),
        };
        for request in [Segment::read(1, REMOTE, 8, kept), second] {
            let fpdu = end.frame(&request.emit());
            end.input(&fpdu);
        }
        assert_eq!(end.conn.revoke(revoked.stag).unwrap().bytes, [0; 8]);
        end.drive();
        assert_eq!(terminate(&end)[..2], [0x01, 0]);
        assert_eq!(end.opcodes(), [op::READ_RESPONSE, op::TERMINATE]);
    }
}

#[test]
fn a_read_into_a_region_stops_when_that_is_revoked() {
    let mut end = established(Config::default());
    let sink = end.expose([0; 4], Access::WRITE);
    end.post(1, Operation::ReadInto { source: REMOTE, sink: plus(sink, 1), len: 3 }, []);
    end.drive();
    assert_eq!(end.sent, [Segment::read(1, plus(sink, 1), 3, REMOTE)]);
    let [head, tail] = answer(&end.sent[0], b"abc").split(2);
    end.send([&head]);
    assert_eq!(end.conn.revoke(sink.stag).unwrap().bytes, b"\0ab\0");
    end.send([&tail]);
    assert_eq!(terminate(&end)[..2], [0x11, 0]);
    assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);
}

#[test]
fn a_send_invalidates_once_and_only_when_it_is_whole() {
    let mut end = established(Config::default());
    let region = end.expose([0], Access::WRITE);
    let message =
        |msn| Segment::untagged(op::SEND_INVALIDATE, msn, b"ab").with(|it| it.stag = region.stag.0);
    let [head, tail] = message(1).split(1);
    (1..=2).for_each(|id| end.receive(id, 2));
    end.send([&head, &Segment::tagged(op::WRITE, region, b"x"), &tail, &message(2)]);
    let first = Received { len: 2, invalidated: Some(region.stag), ..Received::default() };
    assert_eq!(end.outcomes(), [(1, Outcome::Received(first)), (2, Outcome::Flushed)]);
    assert_eq!(terminate(&end)[..2], [0x01, 9]);
    assert_eq!(end.conn.revoke(region.stag).unwrap().bytes, b"x");
}

#[test]
fn a_source_that_changes_under_a_stalled_response_keeps_its_crc() {
    let mut pair = Pair::open(Config::default());
    pair.server.conn.set_emss(9000);
    let region = pair.server.expose([1; 5000], Access::READ);
    pair.client.post(1, Operation::Read(region), Buffer::stale(5000));
    pair.client.drive();
    pair.server.input(&std::mem::take(&mut pair.client.wire));
    pair.server.transmit(100);
    pair.server.conn.region_mut(region.stag).unwrap().bytes.fill(2);
    pair.run();
    assert_eq!(pair.client.completions[0].buffer.bytes, [1; 5000]);
}

#[test]
fn a_watch_ends_once_for_whole_messages() {
    let mut end = established(Config::default());
    let region = end.expose([0; 8], Access::all());
    let [head, empty_tail] = Segment::tagged(op::WRITE, region, b"ab").split(2);
    end.conn.watch(region.stag, 1).unwrap();
    end.send([
        &Segment::tagged(op::WRITE, region, b""),
        &Segment::read(1, REMOTE, 8, region),
        &head,
    ]);
    assert_eq!(end.outcomes(), []);
    end.send([&empty_tail]);
    assert_eq!(end.outcomes(), [(1, Outcome::Done)]);

    // A change that nobody watched is kept for the next watch.
    end.send([&Segment::atomic(2, 0, region, Atomic::fetch_add(1))]);
    (2..=4).for_each(|id| end.conn.watch(region.stag, id).unwrap());
    end.conn.revoke(region.stag);
    end.drive();
    assert_eq!(end.outcomes(), [(2, Outcome::Done), (3, Outcome::Closed), (4, Outcome::Closed)]);
    assert!(end.conn.watch(region.stag, 5).is_err());
}
