//! What a ULP's author is likely to write first must work.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Listener, Outgoing, RemoteBuffer, Sink,
    Work,
};

const DEADLINE: Duration = Duration::from_secs(60);

#[test]
fn a_receive_uses_the_spare_capacity_of_a_vector() {
    let (sender, receiver, queue) = pair(&Config::default());
    let sinks: [Sink; 2] = [Vec::<u8>::with_capacity(8).into(), BytesMut::with_capacity(8).into()];
    for sink in sinks {
        receiver.receive(0, sink).unwrap();
        sender.send(0, b"hello").unwrap();
        let done = queue.wait(DEADLINE).unwrap();
        assert_eq!(done.message(), Some(&b"hello"[..]), "{done:?}");
    }
}

#[test]
fn a_receive_tells_what_it_invalidated() {
    let (sender, receiver, queue) = pair(&Config::default());
    let exposed = receiver.expose(Buffer::zeroed(1), Access::READ).unwrap();
    let stag = exposed.remote().stag;
    receiver.receive(0, Buffer::zeroed(0)).unwrap();
    sender.post(Work::send(0, b"").invalidate(stag)).unwrap();
    let received = queue.wait(DEADLINE).unwrap().received();
    assert_eq!(received.unwrap().invalidated, Some(stag));
}

#[test]
fn unsignalled_posts_are_taken_while_tcp_has_room() {
    let (sender, _receiver, _) = pair(&Config::default().queue_depths(8, 8));
    for id in 0..100 {
        let write = Work::write(id, b"", RemoteBuffer::EMPTY);
        sender.post(write.unsignalled()).unwrap();
    }
}

#[test]
fn poll_all_appends_in_order() {
    let (sender, receiver, queue) = pair(&Config::default());
    for id in 0..50 {
        receiver.receive(id, Buffer::zeroed(1)).unwrap();
        sender.send(id, &[id as u8]).unwrap();
    }
    let (start, mut all) = (Instant::now(), Vec::new());
    while all.len() < 50 {
        assert!(start.elapsed() < DEADLINE, "only {} came", all.len());
        let before = all.len();
        assert_eq!(queue.poll_all(&mut all) + before, all.len());
    }
    let seen: Vec<_> = all.iter().map(|done| (done.id, done.message().unwrap()[0])).collect();
    assert_eq!(seen, (0..50).map(|id| (id, id as u8)).collect::<Vec<_>>());
}

/// Spinning takes the socket out of epoll, and it must be back before anyone sleeps.
#[test]
fn a_wait_after_spinning_is_woken() {
    let (sender, receiver, queue) = pair(&Config::default());
    for round in 0..20 {
        receiver.receive(round, Buffer::zeroed(0)).unwrap();
        assert!((0..1000).all(|_| queue.poll().is_none()));
        assert!(queue.wait(Duration::from_millis(1)).unwrap_err().is_elapsed());
        sender.send(round, b"").unwrap();
        assert_eq!(queue.wait(DEADLINE).unwrap().id, round);
    }
}

/// An initiator, a responder and the responder's queue.
fn pair(config: &Config) -> (Connection, Connection, CompletionQueue) {
    let listener = Listener::bind("127.0.0.1:0", config).unwrap();
    let [ours, theirs] = [(); 2].map(|()| CompletionQueue::new().unwrap());
    let outgoing = Outgoing::new(listener.local_addr(), &ours, config).unwrap();
    let initiator = outgoing.start(&[]).unwrap();
    let responder = listener.accept().unwrap().accept(&theirs, &[]).unwrap();
    responder.established(DEADLINE).unwrap();
    (initiator, responder, theirs)
}
