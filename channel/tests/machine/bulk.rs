//! Large bodies: pieces, sinks, the budget, and what a peer of version 1 is sent.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Arena, Buffer};
use iwarp_channel::{
    Error, Violation,
    machine::{Landed, Stop, Topic, Window},
    wire::{Body, Failure, Frame, Limits},
};

use crate::{
    net::Wire,
    victim::{LIMITS, SMALL, Victim, large},
};

const MIB: usize = 1 << 20;
const BULK: Limits = Limits { receives: 64, calls: 32, max_body: 8 << 20, ..LIMITS };

#[test]
fn bodies_are_read_in_pieces_and_take_turns() {
    let mut victim = Victim::new(BULK);
    let [long, short] = [(); 2].map(|()| victim.end.call(Bytes::new(), !0, None).unwrap());
    victim.transmit();
    victim.feed(&[Frame::Response(0, large(8 << 20))], 0);
    victim.feed(&[Frame::Response(1, large(300))], 0);
    assert_eq!(victim.reads(), 4);
    let order: Vec<_> = std::iter::from_fn(|| victim.complete_read()).collect();
    assert_eq!(order, [0, 0, 0, 0, 0, 1, 0, 0, 0]);
    assert_eq!(victim.end.response(short).unwrap().len(), 300);
    let body = victim.end.response(long).unwrap();
    let marks: Vec<_> = body.chunks(MIB).map(|it| (it[0], it[MIB - 1])).collect();
    assert_eq!(marks, (0..8).map(|it| (it, it)).collect::<Vec<_>>());
}

#[test]
fn a_cancelled_response_is_read_no_further_and_its_sink_is_kept_until_then() {
    let (mut victim, arena) = (Victim::new(BULK), Arena::new(8 * MIB));
    let sink = Window::Sink(arena.take_dirty(8 * MIB).unwrap());
    let call = victim.end.call_with_header(b"get", Bytes::new(), sink, None).unwrap();
    victim.transmit();
    victim.feed(&[Frame::Response(0, large(8 << 20))], 0);
    victim.sent();
    victim.end.cancel(call);
    victim.transmit();
    for _ in 0..4 {
        assert_eq!((arena.available(), victim.sent()), (0, vec![]));
        victim.complete_read().unwrap();
    }
    assert_eq!((victim.reads(), arena.available()), (0, 8 * MIB));
    assert_eq!(victim.sent(), ["Forget(0)"]);
}

#[test]
fn an_answer_waits_for_the_reads_of_its_request() {
    let mut victim = Victim::new(BULK);
    victim.feed(&[Frame::Call(5, 9, large(8 << 20))], 0);
    let (request, _, len) = victim.end.unread_request().unwrap().unwrap();
    let short = victim.end.read_request(request, Buffer::zeroed(len - 1));
    assert!(matches!(short, Err(Error::TooLong { .. })));
    victim.end.read_request(request, Buffer::zeroed(len)).unwrap();
    victim.transmit();
    victim.end.respond(request, None).unwrap();
    victim.transmit();
    for _ in 0..4 {
        assert!(victim.sent().is_empty());
        victim.complete_read().unwrap();
    }
    assert_eq!((victim.reads(), victim.sent()), (0, vec!["Failure(5, Unanswered)".into()]));
}

#[test]
fn calls_that_time_out_at_a_stalled_server_hold_only_the_budget() {
    let (mut victim, now) = (Victim::new(BULK), Instant::now());
    victim.end.set_budget(16 << 20);
    let memory: Arc<[u8]> = vec![0; 8 * MIB].into();
    let request = || Bytes::from_owner(memory.clone());
    victim.end.ready().unwrap();
    let calls = [(); 20].map(|()| victim.end.call(request(), 0, Some(now)).unwrap());
    victim.end.call("small".into(), 0, None).unwrap();
    victim.transmit();
    assert_eq!(victim.sent().len(), 2 + 1);
    victim.end.handle_timeout(now);
    for call in calls {
        assert!(matches!(victim.end.response(call), Err(Stop::Failed(Error::Deadline))));
    }
    victim.transmit();
    assert_eq!(Arc::strong_count(&memory), 1 + 2);
    assert!(matches!(victim.end.ready(), Err(Stop::Wait(Topic::Budget))));
    victim.feed(&[Frame::Release(0)], 0);
    assert!(victim.topics().contains(&Topic::Budget) && victim.end.ready().is_ok());
    assert_eq!(Arc::strong_count(&memory), 1 + 1);
}

#[test]
fn requests_are_read_only_as_the_application_answers_them() {
    let mut victim = Victim::new(LIMITS);
    victim.end.set_budget(0);
    victim.feed(&[1, 2].map(|id| Frame::Call(id, 0, large(200))), 0);
    assert_eq!(victim.reads(), 0);
    assert!(matches!(victim.end.request(), Err(Stop::Wait(_))));
    victim.transmit();
    victim.complete_read().unwrap();
    assert_eq!(victim.sent(), ["Release(1)"]);
    let (request, _) = victim.end.request().unwrap().unwrap();
    victim.transmit();
    assert_eq!(victim.reads(), 0);
    victim.end.respond(request, None).unwrap();
    victim.transmit();
    assert_eq!(victim.reads(), 1);
}

#[test]
fn responses_beyond_the_budget_wait_and_a_cancelled_one_is_never_read() {
    let mut victim = Victim::new(Limits { max_body: 1000, ..BULK });
    victim.end.set_budget(2000);
    let calls = [(); 4].map(|()| victim.end.call(Bytes::new(), !0, None).unwrap());
    victim.transmit();
    victim.feed(&[0, 1, 2, 3].map(|id| Frame::Response(id, large(1000))), 0);
    assert_eq!(victim.reads(), 2);
    victim.end.cancel(calls[2]);
    let order: Vec<_> = std::iter::from_fn(|| victim.complete_read()).collect();
    assert_eq!(order, [0, 1, 3]);
}

#[test]
fn a_client_that_reads_no_responses_is_served_no_more() {
    let mut victim = Victim::new(Limits { max_body: 1000, ..BULK });
    victim.end.set_budget(1000);
    victim.feed(&[1, 2, 3].map(|id| Frame::Call(id, 1000, SMALL)), 0);
    for _ in 0..2 {
        let (request, _) = victim.end.request().unwrap().unwrap();
        victim.end.respond(request, Some(vec![0; 1000].into())).unwrap();
    }
    victim.transmit();
    victim.topics();
    assert!(matches!(victim.end.request(), Err(Stop::Wait(Topic::Request))));
    victim.feed(&[Frame::Forget(1)], 0);
    assert_eq!(victim.topics(), [Topic::Request]);
    victim.end.request().unwrap().unwrap();
}

#[test]
fn memory_is_reused_while_bodies_come_and_freed_once_they_stop() {
    let mut victim = Victim::new(BULK);
    let fetch = |victim: &mut Victim| {
        let call = victim.end.call(Bytes::new(), !0, None).unwrap();
        victim.transmit();
        victim.feed(&[Frame::Response(0, large(2 << 20))], 0);
        let is_dirty = |it: &Wire| matches!(it, Wire::Read(_, sink, _) if sink[0] != 0);
        let reused = victim.port.wire.iter().any(is_dirty);
        while victim.complete_read().is_some() {}
        victim.end.response(call).unwrap();
        reused
    };
    assert_eq!([(); 2].map(|()| fetch(&mut victim)), [false, true]);
    let began = victim.end.poll_timeout().unwrap();
    while let Some(alarm) = victim.end.poll_timeout() {
        assert!(alarm < began + Duration::from_secs(1));
        victim.end.handle_timeout(alarm);
    }
    assert!(!fetch(&mut victim));
}

/// At the former cost, this would outlast any patience in a debug build.
#[test]
fn many_queued_calls_are_cancelled_newest_first_or_expire_one_by_one() {
    let (mut victim, now) = (Victim::new(LIMITS), Instant::now());
    let deadline = |number| now + Duration::from_micros(number);
    let call = |number| victim.end.call(Bytes::new(), 0, Some(deadline(number))).unwrap();
    let mut calls: Vec<_> = (0..200_000).map(call).collect();
    calls.drain(100_000..).rev().for_each(|call| victim.end.cancel(call));
    for (number, call) in (0..).zip(calls) {
        assert!(matches!(victim.end.response(call), Err(Stop::Wait(_))));
        victim.end.handle_timeout(deadline(number));
        assert!(matches!(victim.end.response(call), Err(Stop::Failed(Error::Deadline))));
    }
    victim.transmit();
    assert!(victim.sent().is_empty() && victim.end.poll_timeout().is_none());
}

#[test]
fn the_frames_of_version_2_match_their_bytes_and_break_version_1() {
    for (frame, kind, bytes) in [
        (Frame::Header(7, b"hi"), 11, "0b00000000000007000000026869"),
        (Frame::Release(7), 12, "0c0000000000000700000000"),
        (Frame::Failure(7, Failure::Refused), 13, "0d0000000000000700000000"),
    ] {
        let mut emitted = Vec::new();
        frame.emit(0, &mut emitted);
        assert_eq!(hex::encode(&emitted), bytes);
        assert_eq!(Frame::parse(&mut &emitted[..]), Ok((frame, 0)));
        let mut victim = Victim::of_version(1, LIMITS);
        victim.feed(&[frame], 0);
        assert_eq!(victim.violation(), Some(Violation::Malformed(kind)));
    }
}

#[test]
fn a_peer_of_version_1_is_sent_only_what_it_knows() {
    let (mut victim, joined) = (Victim::of_version(1, BULK), Body::Inline(b"ab"));
    victim.end.call_with_header(b"a", "b".into(), Window::Limit(9), None).unwrap();
    victim.end.request().unwrap_err();
    victim.feed(&[Frame::Call(1, 9, large(300))], 0);
    victim.complete_read().unwrap();
    victim.end.close_gracefully(Instant::now());
    victim.feed(&[Frame::Call(2, 9, SMALL)], 0);
    let (request, _) = victim.end.request().unwrap().unwrap();
    victim.end.respond_with_header(request, b"a", "b".into()).unwrap();
    victim.transmit();
    let expected = [Frame::Call(0, 9, joined), Frame::Response(1, joined)];
    assert_eq!(victim.sent(), expected.map(|it| format!("{it:?}")));
}

#[test]
fn the_longest_header_fits_beside_any_body() {
    let mut victim = Victim::new(LIMITS);
    let header = vec![1; victim.end.max_header() + 1];
    let mut call = |header| {
        let sink = Window::Sink(Buffer::zeroed(9));
        victim.end.call_with_header(header, vec![0; 256].into(), sink, None)
    };
    assert!(matches!(call(&header), Err(Error::TooLong { .. })));
    let call = call(&header[1..]).unwrap();
    victim.transmit();
    assert_eq!(victim.last_send().len(), 256);
    victim.feed(&[Frame::Header(0, b"ok"), Frame::Response(0, SMALL)], 0);
    let (header, body) = victim.end.response_with_header(call).unwrap();
    assert!(header == "ok" && matches!(body, Landed::Sink(it) if *it == *b"small"));
}
