//! A thousand connections with a completion queue each.

use std::{sync::Barrier, thread};

use iwarp::{Buffer, Completion, CompletionQueue, Connection, Work};
use mio::{Events, Interest, Token};
use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};

use crate::support::*;

const COUNT: usize = 1000;

#[test]
fn they_take_a_descriptor_each_no_more_threads_than_cores_and_no_cpu() {
    isolate!();
    let cpus = sched_getaffinity(Pid::this()).unwrap();
    let cores = (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu).unwrap()).count();
    let before = (descriptors(), threads().len());
    let (near, far) = connect();
    // Each has both its ends here. A shard takes four descriptors, and a worker two.
    assert!(descriptors() <= before.0 + 2 * COUNT + 4 * cores.max(8) + 2 * cores);
    assert!(threads().len() <= before.1 + cores);
    greet(&far);
    near.iter().for_each(|end| end.check(next(&end.queue)));
    await_rest(0);
    drop((near, far));
    until("all is given back", || (descriptors(), threads().len()) == before);
}

#[test]
fn each_is_waited_on_by_a_thread_of_its_own() {
    isolate!();
    let ((near, far), started) = (connect(), Barrier::new(COUNT + 1));
    thread::scope(|scope| {
        for end in &near {
            let wait = || {
                started.wait();
                end.check(next(&end.queue));
            };
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, wait).unwrap();
        }
        started.wait();
        greet(&far);
    });
}

#[test]
fn each_is_waited_on_by_a_task_of_its_own() {
    isolate!();
    let (near, far) = connect();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(2).enable_all().build().unwrap();
    let wait = |end: End| async move { end.check(end.queue.wait_async().await.unwrap()) };
    let tasks = Vec::from_iter(near.into_iter().map(|end| runtime.spawn(wait(end))));
    greet(&far);
    tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
}

#[test]
fn all_are_waited_on_in_one_mio_loop() {
    isolate!();
    let (mut near, far) = connect();
    let (mut poll, mut events) = (mio::Poll::new().unwrap(), Events::with_capacity(64));
    for end in &mut near {
        poll.registry().register(&mut end.queue, Token(end.index), Interest::READABLE).unwrap();
        assert!(end.queue.poll().is_none());
    }
    let mut left = COUNT;
    thread::scope(|scope| {
        scope.spawn(|| greet(&far));
        while left > 0 {
            // Stopping and continuing the process interrupts it.
            while poll.poll(&mut events, Some(PATIENCE)).is_err() {}
            assert!(!events.is_empty(), "{left} were never heard of");
            for end in events.iter().map(|event| &near[event.token().0]) {
                left -= std::iter::from_fn(|| end.queue.poll()).map(|it| end.check(it)).count();
            }
        }
    });
}

/// A connection that waits for one message.
struct End {
    index: usize,
    queue: CompletionQueue,
    connection: Connection,
}

impl End {
    fn check(&self, completion: Completion) {
        assert_eq!(completion.connection, self.connection.id());
        assert_eq!(completion.message(), Some(&self.index.to_be_bytes()[..]));
    }
}

/// The ends under test, and their peers, which share a queue.
fn connect() -> (Vec<End>, Vec<Connection>) {
    // Each thread that does I/O has working memory.
    HEAP.set_limit(1 << 30).unwrap();
    let (listener, shared) = (listener(), CompletionQueue::new().unwrap());
    let connect = |index| {
        let queue = CompletionQueue::new().unwrap();
        let (connection, peer) = pair(&listener, [&queue, &shared]);
        connection.receive(0, Buffer::zeroed(size_of::<usize>())).unwrap();
        (End { index, queue, connection }, peer)
    };
    (0..COUNT).map(connect).unzip()
}

fn greet(peers: &[Connection]) {
    for (index, peer) in peers.iter().enumerate() {
        peer.post(Work::send(0, &index.to_be_bytes()).unsignalled()).unwrap();
    }
}
