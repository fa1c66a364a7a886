//! Letting go of handles with work in flight, and the ownership of memory.

use std::{any::Any, ptr::NonNull, sync::Barrier, thread, time::Duration};

use itertools::Itertools;
use iwarp::{Access, Buffer, CompletionQueue, Listener, Pool, ReceiveQueue, Work};
use iwarp_conformance::peer;

use crate::support::*;

const HANDLES: usize = 6;
const BUFFERS: usize = 8;

#[test]
fn handles_are_dropped_in_every_order() {
    isolate!();
    leaving_nothing((0..HANDLES).permutations(HANDLES), |order, handles| {
        let mut handles = handles.map(Some);
        for index in order {
            let handle = handles[index].take();
            thread::spawn(|| drop(handle)).join().unwrap();
        }
    });
}

#[test]
fn handles_are_dropped_by_several_threads_at_once() {
    isolate!();
    leaving_nothing(0..100, |_, handles| {
        let barrier = &Barrier::new(HANDLES);
        thread::scope(|scope| {
            for handle in handles {
                scope.spawn(move || {
                    barrier.wait();
                    drop(handle);
                });
            }
        });
    });
}

#[test]
fn a_dropped_connection_and_queue_still_send_what_was_posted() {
    isolate!();
    let before = (descriptors(), threads().len());
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    // More than TCP holds.
    let data = pattern(6 << 20);
    connection.write(0, data.clone(), ANYWHERE).unwrap();
    drop((connection, queue));
    let mut received = Vec::new();
    while received.len() < data.len() {
        received.extend(peer.receive().unwrap().payload);
    }
    assert!(received == data);
    assert_matches!(peer.receive(), Err(peer::Error::Closed));
    drop(peer);
    until("all is freed", || (descriptors(), threads().len()) == before);
}

#[test]
#[allow(unsafe_code)]
fn a_foreign_buffer_inside_a_vector_keeps_its_own_bytes() {
    let mut owner = pattern(64);
    let bytes = NonNull::from(&mut owner[16..48]);
    // SAFETY: a vector's bytes stay in place when it moves, and it is not touched again.
    let buffer = unsafe { Buffer::from_foreign(bytes, owner) };
    assert_eq!(buffer.into_vec(), pattern(64)[16..48]);
}

/// For each case, has `drop_all` drop the handles of a busy connection. Every buffer, descriptor and
/// thread must then come free.
fn leaving_nothing<T>(cases: impl Iterator<Item = T>, drop_all: impl Fn(T, Handles)) {
    let host = Host::new(&patient());
    let before = (descriptors(), threads().len());
    let pool = Pool::new(BUFFERS, 16 << 10);
    for case in cases {
        drop_all(case, busy_connection(&host, &pool));
        // Only the shared queue outlives the case, and its thread hands over what was on it.
        until("all is freed", || {
            host.discard();
            pool.available() == BUFFERS && (descriptors(), threads().len()) == before
        });
    }
}

type Handles = [Box<dyn Any + Send>; HANDLES];

fn busy_connection(host: &Host, pool: &Pool) -> Handles {
    let queue = CompletionQueue::new().unwrap();
    let receives = ReceiveQueue::new(&queue, 2);
    let config = patient().receive_queue(&receives).receive_timeout(Duration::ZERO);
    let listener = Listener::bind(ANY_PORT, &config).unwrap();
    let (near, far) = pair(&listener, [&host.queue, &queue]);
    let take = || pool.take_dirty().unwrap();
    let region = far.expose(take(), Access::all()).unwrap();
    region.watch(0).unwrap();
    for id in 0..2 {
        receives.receive(id, take()).unwrap();
    }
    near.receive(0, take()).unwrap();
    far.send(0, take().freeze()).unwrap();
    let work = [
        Work::write(0, take(), region.remote()).unsignalled(),
        Work::read(0, take(), region.remote()),
        Work::send(0, take()).fence(),
    ];
    near.post_all(work).unwrap();
    [
        Box::new(queue),
        Box::new(receives),
        Box::new(listener),
        Box::new(near),
        Box::new(far),
        Box::new(region),
    ]
}
