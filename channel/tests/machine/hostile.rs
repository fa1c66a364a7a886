//! One machine, against a peer that breaks the rules or takes advantage of them.

use std::time::Instant;

use bytes::Bytes;
use iwarp::{RemoteBuffer, Stag};
use iwarp_channel::{
    Cause, Error, Violation,
    machine::Stop,
    wire::{Body, Failure, Frame, Limits},
};

use crate::net::{self, CLOSE_TIMEOUT, End, Port, Wire};

const LIMITS: Limits =
    Limits { receives: 4, receive_size: 256, calls: 2, streams: 2, ..Limits::MINIMUM };

const SMALL: Body<'_> = Body::Inline(b"small");

#[test]
fn each_breach_is_named_and_ends_the_connection() {
    use Frame::*;
    let half = Message(1, &[0; 20]);
    let cases: [(&[Frame<'_>], _); 12] = [
        (&[half, half, Message(1, b"")], Violation::Window(1)),
        (&[Message(2, b"")], Violation::Stream(2)),
        (&[Ask(2)], Violation::Stream(2)),
        (&[Taken(0, 1, 0)], Violation::Taken(0)),
        (&[Taken(0, 0, 1)], Violation::Taken(0)),
        (&[Call(7, 0, SMALL), Call(7, 0, SMALL)], Violation::Call(7)),
        (&[1, 2, 3].map(|id| Call(id, 0, SMALL)), Violation::TooManyCalls),
        (&[Call(1, 0, large(257))], Violation::Body(257)),
        (&[Response(1, SMALL)], Violation::Call(1)),
        (&[Response(0, large(11))], Violation::Body(11)),
        (&[Response(0, SMALL); 2], Violation::Call(0)),
        (&[Close, Ask(0)], Violation::AfterClose),
    ];
    for (frames, expected) in cases {
        let mut victim = Victim::new(LIMITS);
        victim.end.call(Bytes::new(), 10, None).unwrap();
        victim.transmit();
        victim.feed(frames, 0);
        assert_eq!(victim.violation(), Some(expected));
        assert!(victim.port.aborted && victim.reads() == 0);
    }
}

#[test]
fn a_send_beyond_the_credits_is_a_breach() {
    let mut victim = Victim::new(LIMITS);
    // Its own credits run out, as none comes back, and then it can grant no more.
    let mut fed = 0;
    while victim.violation().is_none() {
        victim.feed(&[Frame::Grant], 0);
        fed += 1;
    }
    assert_eq!(victim.violation(), Some(Violation::NoCredit));
    assert_eq!(fed, 4 + 4 * 2 + 1);
}

#[test]
fn credits_beyond_the_receives_are_a_breach() {
    let mut victim = Victim::new(LIMITS);
    victim.feed(&[Frame::Grant], 1);
    assert_eq!(victim.violation(), Some(Violation::ExcessCredit));
}

#[test]
fn without_credits_nothing_is_granted_and_the_window_still_binds() {
    let mut victim = Victim::new(Limits { credits: false, ..LIMITS });
    let half = Frame::Message(0, &[0; 20]);
    for _ in 0..100 {
        victim.feed(&[half, half], 0);
        victim.end.receive(0).unwrap().unwrap();
        victim.end.receive(0).unwrap().unwrap();
        victim.transmit();
    }
    assert!(victim.port.wire.is_empty());
    victim.feed(&[half; 3], 0);
    assert_eq!(victim.violation(), Some(Violation::Window(0)));
}

#[test]
fn large_requests_are_read_only_as_the_application_takes_them() {
    let mut victim = Victim::new(LIMITS);
    victim.feed(&[1, 2].map(|id| Frame::Call(id, 0, large(200))), 0);
    assert_eq!(victim.reads(), 1);
    assert!(matches!(victim.end.request(), Err(Stop::Wait(_))));
    let Some(Wire::Read(id, sink, _)) = victim.port.wire.pop_front() else {
        panic!("no Read");
    };
    victim.end.handle_read(id, sink);
    victim.transmit();
    assert_eq!(victim.reads(), 0);
    victim.end.request().unwrap().unwrap();
    victim.transmit();
    assert_eq!(victim.reads(), 1);
}

#[test]
fn few_responses_are_read_at_once_and_a_cancelled_one_never() {
    let mut victim = Victim::new(Limits { calls: 4, max_body: 3 << 20, ..LIMITS });
    let calls = [(); 4].map(|()| victim.end.call(Bytes::new(), !0, None).unwrap());
    victim.transmit();
    victim.feed(&[0, 1, 2, 3].map(|id| Frame::Response(id, large(3 << 20))), 0);
    assert_eq!(victim.reads(), 2);
    victim.end.cancel(calls[2]);
    victim.transmit();
    assert_eq!(Frame::parse(&mut &victim.last_send()[..]).unwrap().0, Frame::Forget(2));
    let Some(Wire::Read(id, sink, _)) = victim.port.wire.pop_back() else {
        panic!("no Read");
    };
    victim.end.handle_read(id, sink);
    victim.transmit();
    victim.last_send();
    assert!(matches!(victim.port.wire.back(), Some(Wire::Read(3, ..))));
}

#[test]
fn a_cancelled_call_counts_until_the_application_lets_go() {
    let mut victim = Victim::new(LIMITS);
    victim.feed(&[1, 2].map(|id| Frame::Call(id, 9, SMALL)), 0);
    let [first, _] = [(); 2].map(|()| victim.end.request().unwrap().unwrap().0);
    assert!(!victim.end.is_cancelled(first));
    victim.feed(&[1, 2].map(Frame::Forget), 0);
    assert!(victim.end.is_cancelled(first));
    victim.end.respond(first, Some("late".into())).unwrap();
    victim.transmit();
    let answer = victim.last_send();
    let (answer, _) = Frame::parse(&mut &answer[..]).unwrap();
    assert_eq!(answer, Frame::Failure(1, Failure::Unanswered));
    victim.feed(&[Frame::Call(3, 0, SMALL)], 0);
    assert_eq!(victim.violation(), None);
    victim.feed(&[Frame::Call(4, 0, SMALL)], 0);
    assert_eq!(victim.violation(), Some(Violation::TooManyCalls));
}

#[test]
fn a_close_that_the_peer_ignores_times_out() {
    let (mut victim, now) = (Victim::new(LIMITS), Instant::now());
    victim.end.close(now);
    victim.transmit();
    let moved = now + CLOSE_TIMEOUT / 2;
    victim.end.handle_progress(moved);
    victim.end.handle_timeout(now + CLOSE_TIMEOUT);
    assert!(!victim.end.is_over());
    let now = moved;
    assert!(victim.end.poll_timeout().unwrap() <= now + CLOSE_TIMEOUT);
    victim.end.handle_timeout(now + CLOSE_TIMEOUT);
    let Err(Error::Lost { cause, .. }) = victim.end.check_open() else {
        panic!("still closing");
    };
    assert!(matches!(cause, Cause::CloseTimedOut));
}

struct Victim {
    end: End,
    port: Port,
}

impl Victim {
    fn new(limits: Limits) -> Self {
        let [_, end] = net::pair([limits; 2]);
        let port = Port::default();
        Self { end, port }
    }

    /// One Send, whose every frame grants `credits`.
    fn feed(&mut self, frames: &[Frame<'_>], credits: u16) {
        let mut packet = Vec::new();
        frames.iter().for_each(|it| it.emit(credits, &mut packet));
        self.end.handle_packet(&packet, Instant::now);
        self.transmit();
    }

    fn transmit(&mut self) {
        self.end.transmit(&mut self.port);
        self.end.flush();
        self.end.transmit(&mut self.port);
        for packet in self.port.unfinished.drain(..) {
            self.end.handle_sent(packet);
        }
    }

    fn last_send(&mut self) -> Vec<u8> {
        match self.port.wire.pop_back() {
            Some(Wire::Send(packet)) => packet,
            other => panic!("{other:?} is no Send"),
        }
    }

    fn reads(&self) -> usize {
        let wire = self.port.wire.iter();
        wire.filter(|it| matches!(it, Wire::Read(..))).count()
    }

    fn violation(&self) -> Option<Violation> {
        match self.end.check_open() {
            Err(Error::Lost { cause: Cause::Violation(violation), .. }) => Some(violation),
            _ => None,
        }
    }
}

fn large(len: u64) -> Body<'static> {
    Body::Remote(RemoteBuffer { stag: Stag(1), offset: 0, len })
}
