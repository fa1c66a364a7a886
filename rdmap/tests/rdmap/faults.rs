//! The Terminate for each fault (RFC 5040 sections 4.8 and 7, RFC 5041 section 7, RFC 7306
//! section 8).

use iwarp_rdmap::{Error, Operation, Refusal, ddp::Access, wire::Atomic};
use iwarp_testkit::{Buffer, Pair, STALE};

use super::*;

/// An end with a receive of 8 bytes, a Read of 8 and an atomic outstanding, and regions of 16.
struct Victim {
    end: Script,
    open: Address,
    /// Allows nothing.
    closed: Address,
    /// Where the response to the Read belongs.
    sink: Address,
}

impl Victim {
    fn new() -> Self {
        let mut end = established(config(|it| it.receive_timeout = Duration::ZERO));
        let [open, closed] =
            [Access::all(), Access::empty()].map(|it| end.expose(Buffer::stale(16), it));
        end.post(1, Operation::Read(REMOTE), Buffer::stale(8));
        end.post(2, Operation::Atomic(REMOTE, Atomic::fetch_add(1)), []);
        end.receive(3, 8);
        end.drive();
        let sink = end.sent[0].address(0);
        end.sent.clear();
        Self { end, open, closed, sink }
    }

    /// Checks that `bytes` draw `expected` and nothing else, and that a Write behind them is dropped.
    #[track_caller]
    fn suffers(mut self, what: &str, bytes: Vec<u8>, expected: &[u8]) {
        let behind = self.end.frame(&write(self.open, 1).emit());
        self.end.send_bytes(&[bytes, behind].concat());
        assert_eq!((self.end.sent.len(), terminate(&self.end)), (1, expected), "{what}");
        for region in [self.open, self.closed] {
            assert_eq!(self.end.memory(region), [STALE; 16], "{what}");
        }
        assert_eq!(self.end.completions.len(), 3, "{what}");
        assert_eq!(refusal(&mut self.end, Operation::SEND, 0), Refusal::Closed);
        let Some(Error::Fault(fault)) = self.end.conn.error() else {
            panic!("{what}: {:?}", self.end.conn.error());
        };
        assert!(fault.code().meaning().is_some() && fault.section().starts_with("RFC "), "{what}");
        // Closing with input unread would reset TCP, and the Terminate could be lost.
        assert!(self.end.conn.wants_input());
        self.end.send_fin();
        assert!(self.end.conn.is_finished());
    }
}

fn write(at: Address, len: usize) -> Segment {
    Segment::tagged(op::WRITE, at, &vec![1; len])
}

fn response(at: Address, len: usize) -> Segment {
    Segment::tagged(op::READ_RESPONSE, at, &vec![1; len])
}

fn read(source: Address, len: u32) -> Segment {
    Segment::read(1, REMOTE, len, source)
}

fn atomic(at: Address) -> Segment {
    Segment::atomic(1, 9, at, Atomic::fetch_add(1))
}

fn untagged(opcode: u8, len: usize) -> Segment {
    Segment::untagged(opcode, 1, &vec![0; len])
}

#[test]
fn each_bad_segment_is_quoted() {
    // STags are drawn from a fixed key, so each victim has the same.
    let Victim { open, closed, sink, .. } = Victim::new();
    let (unknown, top) = (at(7, 0x1000), at(open.stag.0, u64::MAX - 7));
    let whole_response = response(sink, 8);
    #[rustfmt::skip]
    let cases = [
        ("Write, unknown STag",        0x1100, vec![write(unknown, 1)]),
        ("Write, no right",            0x1100, vec![write(closed, 1)]),
        ("Write to a Read's sink",     0x1100, vec![write(sink, 1)]),
        ("Write, before",              0x1101, vec![write(plus(open, !0), 2)]),
        ("Write, beyond",              0x1101, vec![write(open, 17)]),
        ("Write, wraps",               0x1103, vec![write(top, 9)]),
        ("tagged DDP version",         0x1104, vec![write(open, 1).with(|it| it.ddp_version = 2)]),
        ("response, other STag",       0x1100, vec![response(open, 8)]),
        ("response, too long",         0x1101, vec![response(sink, 9)]),
        ("response, shifted",          0x1101, vec![response(plus(sink, 1), 8)]),
        ("response, repeated",         0x1100, vec![whole_response.clone(), response(sink, 8)]),
        ("response, too short",        0x0207, vec![response(sink, 7)]),
        ("response to an atomic",      0x0206, vec![whole_response.clone(), response(sink, 0)]),
        ("queue",                      0x1201, vec![send(1, b"").with(|it| it.queue = Some(4))]),
        ("no receive",                 0x1202, vec![send(1, b""), send(2, b"")]),
        ("no receive for immediate",   0x1202, vec![send(1, b""), Segment::untagged(op::IMMEDIATE, 2, &[0; 8])]),
        ("beyond IRD",                 0x1202, (1..=3).map(|msn| Segment::read(msn, REMOTE, 1, open)).collect()),
        ("Send's MSN",                 0x1203, vec![send(2, b"")]),
        ("Read's MSN",                 0x1203, vec![Segment::read(0, REMOTE, 1, open)]),
        ("MO",                         0x1204, vec![send(1, b"").with(|it| it.offset = 9)]),
        ("too long",                   0x1205, vec![untagged(op::SEND, 9)]),
        ("too long in the end",        0x1205, untagged(op::SEND, 9).split(5).into()),
        ("untagged DDP version",       0x1206, vec![send(1, b"").with(|it| it.ddp_version = 0)]),
        ("Read, unknown STag",         0x0100, vec![read(unknown, 1)]),
        ("Read, beyond",               0x0101, vec![read(open, 17)]),
        ("Read of 4 GiB",              0x0101, vec![read(open, u32::MAX)]),
        ("Read, no right",             0x0102, vec![read(closed, 1)]),
        ("Read, wraps",                0x0104, vec![read(top, 9)]),
        ("atomic, unknown STag",       0x0100, vec![atomic(unknown)]),
        ("atomic, beyond",             0x0101, vec![atomic(plus(open, 16))]),
        ("atomic, no right",           0x0102, vec![atomic(closed)]),
        ("atomic, wraps",              0x0104, vec![atomic(top)]),
        ("atomic, misaligned",         0x0207, vec![atomic(plus(open, 4))]),
        ("atomic, unknown operation",  0x0206, vec![atomic(open).with(|it| it.payload[3] = 1)]),
        ("invalidate, unknown STag",   0x0109, vec![untagged(op::SEND_INVALIDATE, 1)]),
        ("RDMAP version",              0x0205, vec![send(1, b"").with(|it| it.rdmap_version = 2)]),
        ("unknown opcode",             0x0206, vec![untagged(12, 0)]),
        ("untagged Write",             0x0206, vec![untagged(op::WRITE, 1)]),
        ("tagged Send",                0x0206, vec![Segment::tagged(op::SEND, open, b"x")]),
        ("Read on the Send queue",     0x0206, vec![read(open, 1).with(|it| it.queue = Some(0))]),
        ("opcode changes midway",      0x0206, vec![send(1, b"x").with(|it| it.last = false), untagged(op::IMMEDIATE, 8)]),
        ("atomic response to a Read",  0x0206, vec![Segment::atomic_response(1, 2, 0)]),
        ("atomic response, other id",  0x0206, vec![whole_response, Segment::atomic_response(1, 77, 0)]),
        ("short Read Request",         0x0207, vec![untagged(op::READ, 27)]),
        ("long Atomic Request",        0x0207, vec![untagged(op::ATOMIC, 53)]),
        ("short Atomic Response",      0x0207, vec![untagged(op::ATOMIC_RESPONSE, 11)]),
        ("short Immediate Data",       0x0207, vec![untagged(op::IMMEDIATE, 7)]),
        ("short Terminate",            0x0207, vec![untagged(op::TERMINATE, 3)]),
    ];
    for (what, code, segments) in cases {
        let bad = segments.last().unwrap();
        let (flags, quote) = match (bad.opcode, code >> 8) {
            (op::READ, 0x01) => (0xe0, bad.emit()),
            _ => (0xc0, bad.header()),
        };
        let len = (bad.emit().len() as u16).to_be_bytes();
        let expected = [&u16::to_be_bytes(code)[..], &[flags, 0], &len, &quote].concat();
        let mut victim = Victim::new();
        let bytes = segments.iter().flat_map(|it| victim.end.frame(&it.emit())).collect();
        victim.suffers(what, bytes, &expected);
    }
}

#[test]
fn a_short_header_is_not_quoted() {
    for len in 0..18 {
        let mut victim = Victim::new();
        let bytes = victim.end.frame(&send(1, b"").emit()[..len]);
        victim.suffers("short header", bytes, &[0x10, 0, 0, 0]);
    }
}

/// RFC 5044 section 6.
#[test]
fn nothing_of_an_fpdu_with_a_bad_crc_is_placed() {
    let mut victim = Victim::new();
    let mut bytes = victim.end.frame(&write(victim.open, 16).emit());
    bytes[20] ^= 1;
    victim.suffers("bad CRC", bytes, &[0x20, 2, 0, 0]);
}

#[test]
fn a_bad_marker() {
    let mut end = established(config(|it| it.mpa.markers = true));
    let mut fpdu = end.frame(&send(1, &[0; 600]).emit());
    fpdu[512 - 24 + 3] ^= 4;
    naive::seal(&mut fpdu);
    end.send_bytes(&fpdu);
    assert_eq!(terminate(&end), [0x20, 3, 0, 0]);
}

/// RFC 5040 sections 5.4 and 7.1.
#[test]
fn the_terminate_follows_the_fpdu_in_flight_and_reports_the_first_fault() {
    let mut end = established(Config::default());
    end.post(1, Operation::SEND, *b"in flight");
    end.transmit(3);
    end.post(2, Operation::SEND, *b"never");
    end.send([&send(9, b""), &write(at(7, 0), 1)]);
    assert_eq!(terminate(&end)[..2], [0x12, 3]);
    assert_eq!(end.opcodes(), [op::SEND, op::TERMINATE]);
    assert_eq!(end.outcomes(), [(1, Outcome::Flushed), (2, Outcome::Flushed)]);
    // A peer that never closes is not waited for for ever.
    end.wait(10 * SECOND);
    assert!(end.conn.is_finished() && cause(&end).contains("MSN 9"));
}

#[test]
fn the_peer_learns_the_cause() {
    let mut pair = Pair::open(Config::default());
    let source = pair.server.expose([0; 8], Access::WRITE);
    pair.client.post(1, Operation::Read(source), [0; 8]);
    pair.client.post(2, Operation::SEND, []);
    pair.run_split(1);
    assert_eq!(cause(&pair.server), "a Read Request lacks the access right");
    assert_eq!(
        cause(&pair.client),
        "terminated by the peer: access rights violation (Terminate 0/1/02, RFC 5040 section 4.8)"
    );
    let Some(Error::Terminated(it)) = pair.client.conn.error() else { unreachable!() };
    assert_eq!((it.segment_len, it.read_request.unwrap().source), (Some(46), source));
    assert_eq!(pair.client.outcomes(), [(1, Outcome::Flushed), (2, Outcome::Flushed)]);
    assert!(pair.client.conn.is_finished() && pair.server.conn.is_finished());
}

#[test]
fn a_send_waits_for_a_late_receive_and_so_does_all_behind_it() {
    let mut end = established(Config::default());
    let region = end.expose([0], Access::WRITE);
    end.send([&send(1, b"a"), &write(region, 1), &send(2, b"b")]);
    for id in [1, 2] {
        end.wait(SECOND - MS);
        assert!(!end.conn.wants_input() && end.conn.awaits_receive());
        assert_eq!(
            (end.memory(region)[0], end.conn.counters().receiver_not_ready),
            (id - 1, id.into())
        );
        end.receive(id.into(), 1);
        end.drive();
        assert_eq!(end.outcomes(), [(id.into(), received(1))]);
    }
    assert!(end.conn.wants_input() && end.drive().is_none());
}

#[test]
fn the_wait_for_a_receive_always_ends() {
    for (timeout, limit) in [(SECOND, SECOND), (Duration::MAX, 3600 * SECOND)] {
        let mut end = established(config(|it| it.receive_timeout = timeout));
        end.send([&send(1, b"a")]);
        end.wait(limit - MS);
        assert_eq!(end.conn.error(), None);
        end.wait(MS);
        assert_eq!(terminate(&end)[..3], [0x12, 2, 0xc0]);
        assert_eq!(end.conn.counters().receiver_not_ready, 1);
    }
}
