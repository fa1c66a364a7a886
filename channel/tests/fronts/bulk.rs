//! Calls as a cache or storage service makes them.

use std::{sync::Arc, time::Duration};

use iwarp::{Arena, Buffer};
use iwarp_channel::{Bytes, Error};

use crate::{
    common::{PATIENCE, pattern},
    join, pair, usual,
};

#[test]
fn bodies_land_in_the_ranges_that_each_end_gives() {
    let ((near, far), arena) = (pair(&usual()), Arena::new(16 << 20));
    for len in [0, 100, 100_000, (3 << 20) + 1] {
        let [there, back] = [(); 2].map(|()| arena.take(len + 7).unwrap());
        let places = [there.as_ptr(), back.as_ptr()];
        let call = near.call_into(b"swap", pattern(1, len), back, PATIENCE).unwrap();
        let request = far.unread_request(PATIENCE).unwrap().unwrap();
        assert_eq!((&request.header()[..], request.body_len()), (&b"swap"[..], len));
        assert_eq!(request.window(), len + 7);
        let (request, body) = request.read_into(there).unwrap();
        assert!(body.as_ptr() == places[0] && *body == pattern(1, len));
        request.respond_with_header(b"done", body).unwrap();
        let response = call.wait().unwrap();
        assert!(response.header == "done" && response.body.as_ptr() == places[1]);
        assert!(*response.body == pattern(1, len));
    }
}

#[test]
fn a_request_can_be_answered_unread() {
    let (near, far) = pair(&usual());
    let call = near.call_with_header(b"put", pattern(0, 1 << 20), PATIENCE).unwrap();
    far.unread_request(PATIENCE).unwrap().unwrap().respond_with_header(b"full", "").unwrap();
    assert_eq!(call.wait().unwrap().header, "full");
    assert!(far.counters().bytes_received < 1000);
}

#[test]
fn a_client_waits_for_the_budget_until_the_server_reads() {
    let (near, far) = pair(&usual().max_body(1 << 20).budget(2 << 20));
    let memory: Arc<[u8]> = vec![7; 1 << 20].into();
    let mut calls = Vec::new();
    while near.ready(Duration::ZERO).is_ok() {
        calls.push(near.call(Bytes::from_owner(memory.clone()), None).unwrap());
    }
    assert_eq!(calls.len(), 2);
    let _unanswered = [(); 2].map(|()| far.request(PATIENCE).unwrap().unwrap());
    near.ready(PATIENCE).unwrap();
}

#[test]
fn a_handler_waits_for_its_cancellation() {
    let (near, far) = pair(&usual());
    let call = near.call(pattern(0, 100_000), None).unwrap();
    let request = far.unread_request(PATIENCE).unwrap().unwrap();
    assert!(matches!(request.cancelled(Duration::ZERO), Err(Error::Elapsed)));
    join(|| request.cancelled(PATIENCE).unwrap(), || drop(call));
    assert!(matches!(request.read_into(Buffer::zeroed(100_000)), Err(Error::Cancelled)));
}

#[test]
fn a_graceful_shutdown_answers_what_has_arrived_and_refuses_the_rest() {
    let (near, far) = pair(&usual());
    let calls = [10, 3 << 20].map(|len| near.call(pattern(0, len), PATIENCE).unwrap());
    near.send(0, b"behind both", PATIENCE).unwrap();
    far.receive(0, PATIENCE).unwrap();
    far.graceful_shutdown();
    assert!(matches!(near.call("late", PATIENCE).unwrap().wait(), Err(Error::Refused)));
    assert!(matches!(far.call("", None), Err(Error::Closed)));
    let requests: Vec<_> = std::iter::from_fn(|| far.request(PATIENCE).unwrap()).collect();
    assert!(matches!(far.closed(Duration::ZERO), Err(Error::Elapsed)));
    for request in requests {
        let body = request.body().clone();
        request.respond(body).unwrap();
    }
    far.closed(PATIENCE).unwrap();
    assert!(calls.map(|it| it.wait().unwrap()) == [10, 3 << 20].map(|len| pattern(0, len)));
}
