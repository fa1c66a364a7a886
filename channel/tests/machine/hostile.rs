//! One machine, against a peer that breaks the rules or takes advantage of them.

use std::time::Instant;

use bytes::Bytes;
use iwarp_channel::{
    Cause, Error, Violation,
    wire::{Failure, Frame, Limits},
};

use crate::{
    net::CLOSE_TIMEOUT,
    victim::{LIMITS, SMALL, Victim, large},
};

#[test]
fn each_breach_is_named_and_ends_the_connection() {
    use Frame::*;
    let half = Message(1, &[0; 20]);
    let cases: [(&[Frame<'_>], _); 17] = [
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
        (&[Header(1, b"a")], Violation::Truncated),
        (&[Header(1, b"a"), Call(2, 0, SMALL)], Violation::Call(1)),
        (&[Header(0, b"a"); 2], Violation::Call(0)),
        (&[Release(0)], Violation::Call(0)),
        (&[Release(1)], Violation::Call(1)),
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
