//! Each operation, and their order (RFC 5040 sections 5 and 6.1, RFC 7306).

use std::{
    mem::take,
    sync::{Arc, Mutex},
};

use iwarp_rdmap::{BatchLimits, Rest, Scratch, Stream, Taken, ddp::Table};
use iwarp_rdmap::{
    Connection, Error, ReceiveSource,
    ddp::{Access, AccessError, Sink, Source},
    wire::Atomic,
};
use iwarp_testkit::{Buffer, Pair, STALE, pattern};

use super::*;

#[test]
fn messages_of_every_size_cross_with_every_framing() {
    for (markers, crc, piece) in
        [(false, true, 0), (true, true, 1000), (true, false, 0), (false, false, 3000)]
    {
        let mut pair = Pair::open(config(|it| (it.mpa.markers, it.mpa.crc) = (markers, crc)));
        for (emss, len) in [
            (1448, 0),
            (1448, 1),
            (128, 109),
            (128, 110),
            (128, 111),
            (128, 115),
            (1448, 5000),
            (65535, 600_000),
        ] {
            let Pair { client, server } = &mut pair;
            client.conn.set_emss(emss);
            server.conn.set_emss(emss);
            let data = Buffer { bytes: pattern(len as u64, len), piece };
            let room = Buffer { piece, ..Buffer::stale(len) };
            let region = server.expose(room.clone(), Access::all());
            server.conn.post_receive(4, room.clone()).unwrap();
            client.post(1, Operation::Write(region), data.clone());
            client.post(2, Operation::Read(region), room);
            client.post(3, Operation::SEND, data.clone());
            pair.run_split(len / 7 + 1);
            let Pair { client, server } = &mut pair;
            assert!(client.completions[1].buffer == data && server.completions[0].buffer == data);
            assert_eq!(client.outcomes(), [1, 2, 3].map(|id| (id, Outcome::Done)));
            assert_eq!(server.outcomes(), [(4, received(len as u32))]);
            let sent = client.sent.drain(..).chain(server.sent.drain(..));
            assert!(sent.map(|it| it.emit().len() + 6).all(|len| len <= emss.max(134)));
        }
    }
}

#[test]
fn the_four_sends_and_immediate_data() {
    let mut pair = Pair::open(Config::default());
    for (opcode, solicited, invalidates) in
        [(3, false, false), (4, false, true), (5, true, false), (6, true, true)]
    {
        let stag = pair.server.expose([0], Access::WRITE).stag;
        let invalidate = invalidates.then_some(stag);
        pair.server.receive(1, 9);
        pair.client.post(1, Operation::Send { solicited, invalidate }, *b"abc");
        pair.run();
        let expected = Received { len: 3, solicited, invalidated: invalidate, immediate: None };
        assert_eq!(pair.server.outcomes(), [(1, Outcome::Received(expected))]);
        assert_eq!(pair.client.sent[0].stag, invalidate.map_or(0, |it| it.0));
        assert_eq!(pair.client.opcodes(), [opcode]);
    }
    // Immediate Data takes a receive and an MSN of queue 0, and leaves the buffer alone.
    for (opcode, solicited, msn, room) in [(8, false, 5, 0), (9, true, 6, 8)] {
        let data = 0x0102_0304_0506_0708;
        pair.server.receive(1, room);
        pair.client.post(1, Operation::Immediate { data, solicited }, []);
        pair.run();
        assert_eq!(
            take(&mut pair.client.sent),
            [Segment::untagged(opcode, msn, &[1, 2, 3, 4, 5, 6, 7, 8])]
        );
        assert_eq!(pair.server.completions[0].buffer, Buffer::stale(room));
        let expected = Received { solicited, immediate: Some(data), ..Received::default() };
        assert_eq!(pair.server.outcomes(), [(1, Outcome::Received(expected))]);
    }
}

/// RFC 5040 sections 4.1 and 5.2.1, RFC 5041 sections 4.1 and 5.2.
#[test]
fn oddities_that_are_lawful() {
    let mut end = established(Config::default());
    let region = end.expose(*b"12345678", Access::all());
    end.receive(1, 4);
    let mut ulpdu = send(1, b"ab").with(|it| it.stag = region.stag.0).emit();
    (ulpdu[0], ulpdu[1]) = (ulpdu[0] | 0x3c, ulpdu[1] | 0x30);
    let reserved_bits = end.frame(&ulpdu);
    end.send_bytes(&reserved_bits);
    assert_eq!(end.outcomes(), [(1, received(2))]);

    let nowhere = at(0, u64::MAX);
    end.send([&Segment::tagged(op::WRITE, nowhere, b""), &Segment::read(1, REMOTE, 0, nowhere)]);
    end.send(&Segment::tagged(op::WRITE, region, b"ab").split(2));
    end.send(&Segment::read(2, REMOTE, 3, region).split(13));
    assert_eq!(
        end.sent,
        [&b""[..], b"ab3"].map(|it| Segment::tagged(op::READ_RESPONSE, REMOTE, it))
    );
}

#[test]
fn reads_wait_behind_ord_and_hold_up_later_work() {
    let mut end = established(Config::default());
    end.post(1, Operation::Read(REMOTE), [0]);
    end.post(2, Operation::SEND, []);
    end.post(3, Operation::Atomic(REMOTE, Atomic::fetch_add(1)), []);
    end.post(4, Operation::Read(REMOTE), [0]);
    end.post(5, Operation::Write(REMOTE), [0]);
    end.drive();
    let first = end.sent[0].clone();
    assert_eq!(end.opcodes(), [op::READ, op::SEND, op::ATOMIC]);
    assert_eq!(end.outcomes(), [], "a finished Send waits behind an unfinished Read");
    end.send([&answer(&first, b"x")]);
    assert_eq!(end.sent[0].msn, 3, "Reads and atomics share a queue");
    assert_eq!(end.opcodes(), [op::READ, op::WRITE]);
    assert_eq!(end.outcomes(), [(1, Outcome::Done), (2, Outcome::Done)]);
}

#[test]
fn a_fence_waits_for_earlier_reads() {
    for (fence, seen) in [(false, b"new"), (true, b"old")] {
        let mut pair = Pair::open(Config::default());
        let region = pair.server.expose(*b"old", Access::all());
        pair.client.post(1, Operation::Read(region), [0; 3]);
        let write = Work::new(2, Operation::Write(region), b"new".into());
        pair.client.conn.post(Work { fence, ..write }).unwrap();
        pair.run();
        assert_eq!(pair.client.completions[0].buffer.bytes, seen);
        assert_eq!(pair.server.memory(region), b"new");
    }
}

#[test]
fn a_send_completes_only_when_tcp_has_all_of_it() {
    let mut end = established(Config::default());
    end.post(1, Operation::SEND, [0; 4]);
    for _ in 0..28 {
        assert_eq!(end.outcomes(), []);
        end.transmit(1);
        end.poll();
    }
    assert_eq!(end.outcomes(), [(1, Outcome::Done)]);
}

/// RFC 5041 section 5.3.
#[test]
fn messages_and_responses_take_turns_and_never_interleave() {
    let mut end = established(Config::default());
    let region = end.expose(vec![0; 300_000], Access::READ);
    (1..=2).for_each(|id| end.post(id, Operation::Write(REMOTE), vec![0; 300_000]));
    end.transmit(usize::MAX);
    end.send(&[1, 2].map(|msn| Segment::read(msn, REMOTE, 300_000, region)));
    let messages: Vec<_> = end.sent.split_inclusive(|it| it.last).collect();
    assert!(messages.iter().all(|all| all.iter().all(|it| it.opcode == all[0].opcode)));
    assert_eq!(messages.iter().map(|it| it[0].opcode).collect::<Vec<_>>(), [0, 2, 0, 2]);
}

#[test]
fn msns_wrap_on_every_queue() {
    let mut pair = Pair::open(config(|it| it.first_msn = u32::MAX));
    let region = pair.client.expose([0; 8], Access::ATOMIC);
    for id in 0..3 {
        pair.client.receive(id, 0);
        pair.server.post(id, Operation::SEND, []);
        pair.server.post(id, Operation::Atomic(region, Atomic::fetch_add(1)), []);
    }
    pair.run();
    for (end, queue) in [(&pair.server, 0), (&pair.server, 1), (&pair.client, 3)] {
        let msns = end.sent.iter().filter(|it| it.queue == Some(queue)).map(|it| it.msn);
        assert_eq!(msns.collect::<Vec<_>>(), [u32::MAX, 0, 1]);
    }
    assert_eq!(pair.server.outcomes()[5], (2, Outcome::Fetched(2)));
    assert_eq!(pair.client.completions.len(), 3);
}

#[test]
fn a_full_ird_of_reads_is_served_without_end() {
    let mut pair = Pair::open(config(|it| (it.mpa.ird, it.mpa.ord) = (2, 2)));
    let region = pair.server.expose([7], Access::READ);
    (0..50).for_each(|id| pair.client.post(id, Operation::Read(region), [0]));
    pair.run_split(5);
    assert!(pair.client.outcomes().into_iter().eq((0..50).map(|id| (id, Outcome::Done))));
}

/// RFC 7306 sections 5.1.1 and 7.
#[test]
fn an_atomic_runs_in_host_order_after_the_reads_before_it() {
    let mut end = established(Config::default());
    let region = end.expose(0x1ff_u64.to_ne_bytes(), Access::all());
    end.send([
        &Segment::read(1, REMOTE, 8, region),
        &Segment::atomic(2, 77, region, Atomic::fetch_add(1)),
    ]);
    end.send([&Segment::atomic(3, 78, region, Atomic::compare_swap(0x1ff, 5))]);
    end.send([&Segment::atomic(4, 79, region, Atomic::compare_swap(0x200, 6))]);
    let expected = [
        Segment::tagged(op::READ_RESPONSE, REMOTE, &0x1ff_u64.to_ne_bytes()),
        Segment::atomic_response(1, 77, 0x1ff),
        Segment::atomic_response(2, 78, 0x200),
        Segment::atomic_response(3, 79, 0x200),
    ];
    assert_eq!(end.sent, expected);
    assert_eq!(end.memory(region), 6u64.to_ne_bytes());
}

#[test]
fn a_response_with_holes_shows_nothing_stale() {
    let mut end = established(Config::default());
    end.post(1, Operation::Read(REMOTE), [STALE; 4]);
    end.drive();
    let half = answer(&end.sent[0], b"ab");
    end.send([&half.clone().with(|it| it.last = false), &half]);
    assert_eq!(end.completions[0].buffer.bytes, b"ab\0\0");
}

#[test]
fn impossible_work_is_refused_with_its_buffer() {
    let mut end = established(Config::default());
    let (top, sink) = (at(1, u64::MAX), end.expose([0; 4], Access::WRITE));
    let read_into = |source, len| Operation::ReadInto { source, sink, len };
    for (operation, reason) in [
        (Operation::Write(top), Refusal::Wrap),
        (Operation::Read(top), Refusal::Wrap),
        (read_into(top, 1), Refusal::Wrap),
        (read_into(REMOTE, 5), Refusal::Sink(AccessError::Bounds)),
    ] {
        assert_eq!(refusal(&mut end, operation, 1), reason);
    }
    end.conn.set_read_limits(0, 0);
    assert_eq!(refusal(&mut end, Operation::Read(REMOTE), 1), Refusal::NoReads);
}

#[test]
fn a_message_is_limited_to_32_bits_and_a_read_to_its_room() {
    #[derive(Debug, Default)]
    struct Claim(usize);
    impl Source for Claim {
        fn size(&self) -> usize {
            self.0
        }
        fn piece(&self, _: usize) -> &[u8] {
            &[0]
        }
    }
    impl Sink for Claim {
        fn room(&self) -> usize {
            0
        }
        fn piece_mut(&mut self, _: usize) -> &mut [u8] {
            &mut []
        }
    }
    let mut conn = Connection::<Claim, Buffer>::initiator(Config::default(), End::PEER, [0; 16]);
    let mut post =
        |operation, len| conn.post(Work::new(0, operation, Claim(len))).map_err(|it| it.reason);
    assert_eq!(post(Operation::SEND, (1 << 32) - 1), Ok(()));
    assert_eq!(post(Operation::SEND, 1 << 32), Err(Refusal::TooLong));
    assert_eq!(post(Operation::Read(REMOTE), 1), Err(Refusal::TooLong));
}

#[test]
fn a_read_posted_before_ord_turns_out_zero_fails_rather_than_hangs() {
    let mut end = Script::connecting(Config::default(), false);
    end.post(1, Operation::Read(REMOTE), [0]);
    end.send_bytes(&reply("50 02 0004 0000 0000"));
    assert_eq!(end.conn.error(), Some(&Error::Refused(Refusal::NoReads)));
    assert_eq!(end.outcomes(), [(1, Outcome::Flushed)]);
}

#[test]
fn shared_receives_are_taken_one_for_each_message_that_needs_one() {
    struct Shared(Arc<Mutex<Vec<u64>>>);
    impl ReceiveSource<Buffer> for Shared {
        fn take(&mut self) -> Option<(u64, Buffer)> {
            Some((self.0.lock().unwrap().pop()?, Buffer::stale(2)))
        }
    }
    let pool = Arc::new(Mutex::new(vec![9, 8]));
    let mut end = established(Config::default());
    end.conn.set_receive_source(Box::new(Shared(pool.clone())));
    end.receive(1, 2);
    for msn in [1, 2] {
        end.send(&send(msn, b"ab").split(1));
    }
    assert_eq!(end.outcomes(), [(1, received(2)), (8, received(2))]);
    assert_eq!(*pool.lock().unwrap(), [9]);
}

#[test]
fn a_write_ends_at_its_limit_and_says_what_follows() {
    const KIB: usize = 1024;
    let mut end = established(Config::default());
    end.conn.set_emss(32 * KIB);
    end.post(1, Operation::Write(REMOTE), vec![0; 2 * KIB * KIB]);
    let (mut scratch, mut table) = (Scratch::default(), Table::<Vec<u8>>::new([0; 16]));
    // Each offer in whole units of 256 KiB.
    let mut offer = |total: usize, room: usize| {
        let (limits, mut offered) =
            (BatchLimits { total: total * 256 * KIB, copied: KIB * KIB }, None);
        let taken = Stream::poll_transmit(
            &mut end.conn,
            limits,
            &mut scratch,
            &mut table,
            |slices, rest| {
                let len: usize = slices.iter().map(|slice| slice.len()).sum();
                offered = Some((len / (256 * KIB), rest));
                len.min(room)
            },
        );
        (offered.unwrap(), taken)
    };
    assert_eq!(offer(1, usize::MAX), ((1, Rest::Ready), Taken::All));
    assert_eq!(offer(4, 1), ((4, Rest::Ready), Taken::Part));
    // What TCP left goes whole, whatever the limit.
    assert_eq!(offer(1, usize::MAX), ((3, Rest::Ready), Taken::All));
    assert_eq!(offer(4, usize::MAX), ((3, Rest::Nothing), Taken::All));
    assert!(!end.conn.wants_transmit());
}
