//! When an established connection reads and writes its socket, and what it tells of that.

use std::{
    fs,
    sync::Mutex,
    time::{Duration, Instant},
};

use iwarp::{Access, Buffer, CompletionQueue, Error, Kind, State, Work};
use iwarp_conformance::peer::{Peer, Segment};
use tracing_subscriber::filter::LevelFilter;

use crate::support::*;

#[test]
fn a_send_waits_for_its_receive_and_is_counted() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    peer.send_all([Segment::send(b"one"), Segment::send(b"two")]).unwrap();
    for (count, expected) in [(1, b"one"), (2, b"two")] {
        until("it waits", || connection.counters().receiver_not_ready == count);
        host.healthy.round();
        await_rest(0);
        connection.receive(0, Buffer::zeroed(8)).unwrap();
        assert_eq!(host.next().message(), Some(&expected[..]));
    }
    assert_eq!(connection.counters().receiver_not_ready, 2);
    assert_eq!(connection.state(), State::Established);
}

#[test]
fn a_send_that_gets_no_receive_in_time_is_terminated() {
    isolate!();
    let host = Host::new(&patient());
    for timeout in [Duration::ZERO, BRIEF] {
        let (connection, mut peer) = host.admit(patient().receive_timeout(timeout));
        let start = Instant::now();
        peer.send(Segment::send(b"unwanted")).unwrap();
        assert_eq!(terminate_code(&mut peer), (1, 2, 2));
        assert!(start.elapsed() >= timeout);
        assert_eq!(connection.counters().receiver_not_ready, 1);
        assert_matches!(connection.error(), Some(Error::Protocol(_)));
    }
}

#[test]
fn a_lone_post_leaves_at_once() {
    isolate!();
    // With no helper and no poll, only the post itself can send.
    let queue = CompletionQueue::without_helper().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    for _ in 0..100 {
        let before = connection.counters().transmits;
        connection.send(0, b"now").unwrap();
        assert_eq!(connection.counters().transmits, before + 1);
        assert_eq!(peer.receive().unwrap().payload, b"now");
        next(&queue).result.unwrap();
    }
}

#[test]
fn a_list_shares_one_system_call() {
    isolate!();
    let queue = CompletionQueue::without_helper().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    let write = |id| Work::write(id, &[7; 64], ANYWHERE);
    let before = connection.counters().transmits;
    connection.post_all((0..128).map(write)).unwrap();
    assert_eq!(connection.counters().transmits, before + 1);
    for id in 0..128 {
        assert_eq!((next(&queue).id, &peer.receive().unwrap().payload[..]), (id, &[7; 64][..]));
    }
}

#[test]
fn gathered_posts_leave_while_the_application_sleeps() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    await_rest(0);
    for byte in 0..100 {
        connection.send(0, &[byte]).unwrap();
    }
    for byte in 0..100 {
        assert_eq!(peer.receive().unwrap().payload, [byte]);
    }
}

#[test]
fn reads_and_writes_are_served_while_the_application_sleeps() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    let region = connection.expose(Buffer::zeroed(8), Access::all()).unwrap();
    let at = start_of(region.remote());
    // The helper must take over however the application last drove the queue.
    let last_acts: [&dyn Fn(); 3] =
        [&|| await_rest(0), &|| assert!(queue.poll().is_none()), &|| {
            assert!(queue.wait(BRIEF).is_err())
        }];
    for (byte, act) in (1..).zip(last_acts) {
        act();
        peer.send_all([Segment::write(at, [byte; 8]), read_request(at, 8)]).unwrap();
        assert_eq!(peer.receive().unwrap().payload, [byte; 8]);
    }
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn the_longest_message_has_no_second_copy() {
    isolate!();
    const LEN: usize = u32::MAX as usize;
    let queue = CompletionQueue::new().unwrap();
    let (near, far) = pair(&listener(), [&queue; 2]);
    assert_matches!(
        near.send(0, sparse(LEN + 1)).unwrap_err().error,
        Error::Refused(iwarp::Refusal::TooLong)
    );
    // Both ends lie outside the heap, whose cap is a sixty-fourth of the message.
    let mut source = sparse(LEN);
    let marks = || (0..LEN).step_by(16_000_057).chain([LEN - 1]);
    marks().for_each(|at| source[at] = (at % 251) as u8 + 1);
    let source = source.freeze();
    let wait = || queue.wait(3 * PATIENCE).unwrap();
    let check = |mut sink: Buffer| {
        assert!(*sink == *source);
        marks().for_each(|at| sink[at] = 0);
        sink
    };

    far.receive(0, sparse(LEN)).unwrap();
    near.send(0, source.clone()).unwrap();
    let mut done = [wait(), wait()].into_iter();
    let received = done.find(|done| done.kind == Kind::Receive).unwrap();
    let sink = check(received.into_buffer().unwrap());

    let region = far.expose(source.clone(), Access::READ).unwrap();
    near.read(0, sink, region.remote()).unwrap();
    let sink = check(wait().into_buffer().unwrap());

    let region = far.expose(sink, Access::WRITE).unwrap();
    let write = Work::write(0, source.clone(), region.remote()).unsignalled();
    near.post_all([write, Work::confirm(0)]).unwrap();
    wait().result.unwrap();
    check(region.revoke());
}

#[test]
fn tracing_tells_of_states_failures_and_dropped_clients() {
    isolate!();
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::DEBUG)
        .with_writer(Mutex::new(log.reopen().unwrap()))
        .init();
    let host = Host::new(&patient());
    let name = |peer: &Peer| format!("peer={}", peer.stream().local_addr().unwrap());

    let mut stranger = host.knock();
    stranger.write(&[b'x'; 20]).unwrap();
    assert_dropped(&mut stranger);
    let (connection, mut peer) = host.admit(patient());
    peer.send(Segment::write(start_of(ANYWHERE), [0])).unwrap();
    let error = connection.closed(PATIENCE).unwrap_err().to_string();
    let id = format!("connection={}", connection.id());

    let log = fs::read_to_string(log.path()).unwrap();
    for words in [
        ["INFO", "not an iWARP peer", &name(&stranger)],
        [&id, "waiting for the first FPDU", &name(&peer)],
        [&id, "established", &name(&peer)],
        [&id, "failed", &error],
    ] {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        assert!(log.lines().any(has_all), "no {words:?} in:\n{log}");
    }
}
