//! An application that polls, and then turns to something else. The peer is played on the same thread, so
//! only the worker can be serving it.

use std::time::{Duration, Instant};

use iwarp::{Access, Buffer, CompletionQueue, Connection, SharedRegion, Work};
use iwarp_conformance::peer::{Peer, Segment};

use crate::support::*;

#[test]
fn a_write_lands_while_it_spins_on_memory() {
    isolate!();
    after_each_way_of_polling(|connection, peer| {
        let region = SharedRegion::new(Buffer::zeroed(1));
        let exposed = connection.expose(region.clone(), Access::WRITE).unwrap();
        peer.send(Segment::write(start_of(exposed.remote()), [1])).unwrap();
        let (start, mut flag) = (Instant::now(), [0]);
        while flag == [0] {
            assert!(start.elapsed() < PATIENCE, "the Write never landed");
            region.read_at(0, &mut flag).unwrap();
        }
    });
}

#[test]
fn a_read_is_answered_while_it_sleeps() {
    isolate!();
    after_each_way_of_polling(|connection, peer| {
        let exposed = connection.expose(Buffer::from(pattern(100)), Access::READ).unwrap();
        peer.send(read_request(start_of(exposed.remote()), 100)).unwrap();
        assert_eq!(peer.receive().unwrap().payload, pattern(100));
    });
}

#[test]
fn a_burst_leaves_while_it_sleeps() {
    isolate!();
    after_each_way_of_polling(|connection, peer| {
        (0..50).for_each(|n| connection.post(Work::send(0, &[n]).unsignalled()).unwrap());
        (0..50).for_each(|n| assert_eq!(peer.receive().unwrap().payload, [n][..]));
    });
}

/// Polls too little for a lease, enough for one, and enough to take the socket out of epoll. Each is tried
/// on a new queue, and again on one that has learnt from it.
fn after_each_way_of_polling(absence: impl Fn(&Connection, &mut Peer)) {
    let ways: [fn(&CompletionQueue); 2] = [
        |queue| assert!(queue.poll().is_none()),
        |queue| assert!(queue.wait(Duration::ZERO).unwrap_err().is_elapsed()),
    ];
    for (poll, count) in itertools::iproduct!(ways, [1, 20, 500]) {
        let queue = CompletionQueue::new().unwrap();
        let (connection, mut peer) = with_peer(&queue, &patient());
        for _ in 0..3 {
            (0..count).for_each(|_| poll(&queue));
            absence(&connection, &mut peer);
        }
    }
}
