//! The three ways to wait: none misses a wake-up, and none wakes for nothing.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use iwarp::{Access, Buffer, Completion, CompletionQueue, Error, Outgoing, State};
use iwarp_conformance::peer::{self, Peer, Segment};
use mio::{Events, Interest, Token};
use tokio::{runtime, time::timeout};

use crate::support::*;

#[test]
fn an_idle_process_uses_no_cpu() {
    isolate!();
    // Threads wait on a listener and on a queue, a second one on that queue, and a task on another.
    // The healthy client's queue has only its helper.
    let host = Host::new(&patient());
    let (connection, _peer) = host.admit(patient());
    thread::spawn(move || connection.closed(None));
    let queue = CompletionQueue::new().unwrap();
    let _ends = with_peer(&queue, &patient());
    thread::spawn(move || tokio().block_on(queue.wait_async()));
    host.healthy.round();
    await_rest(0);
}

#[test]
fn several_threads_share_the_completions_of_one_queue() {
    isolate!();
    let queue = CompletionQueue::without_helper().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    for round in 0..200 {
        // Each waiter leaves with its completion, and another must take over the socket.
        let mut ids = thread::scope(|scope| {
            let waiters = [(); 3].map(|()| scope.spawn(|| queue.wait(None).unwrap().id));
            for id in 0..3 {
                connection.receive(id, Buffer::zeroed(1)).unwrap();
                peer.send(Segment::send([round])).unwrap();
                thread::yield_now();
            }
            waiters.map(|waiter| waiter.join().unwrap())
        });
        ids.sort();
        assert_eq!(ids, [0, 1, 2]);
    }
}

#[test]
fn a_mio_loop_needs_no_thread_of_ours() {
    isolate!();
    let before = threads();
    let (mut queue, mut listener) = (CompletionQueue::without_helper().unwrap(), listener());
    let mut events = Loop::new(&mut queue);
    events.add(&mut listener);
    let outgoing = Outgoing::new(listener.local_addr(), &queue, &patient()).unwrap();
    let initiator = outgoing.start(&[]).unwrap();
    let incoming = events.until(|| {
        assert!(queue.poll().is_none());
        listener.try_accept()
    });
    let responder = incoming.accept(&queue, &[]).unwrap();
    // Enough for TCP to run out of room.
    let data = pattern(8 << 20);
    let region = responder.expose(Buffer::from(data.clone()), Access::READ);
    let region = region.unwrap();
    let sink = Buffer::zeroed(data.len());
    initiator.read(0, sink, region.remote()).unwrap();
    assert!(*events.until(|| queue.poll()).into_buffer().unwrap() == data);
    assert_eq!(threads(), before);
}

#[test]
fn a_mio_loop_hears_of_a_deadline_after_an_earlier_one_lapsed() {
    isolate!();
    let mut queue = CompletionQueue::without_helper().unwrap();
    let mut events = Loop::new(&mut queue);
    let (connection, mut peer) = with_peer(&queue, &patient().receive_timeout(BRIEF));
    peer.send(Segment::send([])).unwrap();
    events.until(|| {
        assert!(queue.poll().is_none());
        (connection.counters().receiver_not_ready == 1).then_some(())
    });
    connection.receive(0, Buffer::zeroed(0)).unwrap();
    next(&queue).result.unwrap();
    // The alarm of that wait rings with nothing left to do.
    let lapsed = Instant::now() + 2 * BRIEF;
    while let Some(left) = lapsed.checked_duration_since(Instant::now()) {
        events.sleep(left);
        assert!(queue.poll().is_none());
    }
    peer.send(Segment::send([])).unwrap();
    assert!(events.sleep(PATIENCE));
    events.until(|| {
        assert!(queue.poll().is_none());
        connection.error()
    });
    assert_eq!(terminate_code(&mut peer), (1, 2, 2));
}

#[test]
fn a_mio_loop_hears_of_a_crowd_that_is_ready_at_once() {
    isolate!();
    let mut queue = CompletionQueue::without_helper().unwrap();
    let mut events = Loop::new(&mut queue);
    let mut crowd = Vec::from_iter((0..400).map(|_| with_peer(&queue, &patient())));
    while events.sleep(Duration::ZERO) {
        assert!(queue.poll().is_none());
    }
    // Only the last has anything for the application.
    for (_, peer) in &mut crowd {
        peer.send(empty_write()).unwrap();
    }
    let (connection, peer) = crowd.last_mut().unwrap();
    connection.receive(0, Buffer::zeroed(8)).unwrap();
    peer.send(Segment::send(b"last")).unwrap();
    assert!(events.sleep(PATIENCE));
    let done = events.until(|| queue.poll());
    assert_eq!(done.message(), Some(&b"last"[..]));
}

#[test]
fn a_dropped_wait_loses_no_completion() {
    isolate!();
    const COUNT: u64 = 500;
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    tokio().block_on(async {
        for id in 0..COUNT {
            connection.receive(id, Buffer::zeroed(8)).unwrap();
            // The message comes while a future is pending, which is then dropped.
            let mut abandoned = Box::pin(queue.wait_async());
            assert!(poll_once(&mut abandoned).await.is_none());
            assert!(poll_once(queue.wait_solicited_async()).await.is_none());
            assert!(poll_once(connection.closed_async()).await.is_none());
            peer.send(Segment::send(id.to_be_bytes())).unwrap();
            if id % 2 == 0 {
                tokio::task::yield_now().await;
            }
            drop(abandoned);
            let done = next_async(&queue).await;
            assert_eq!((done.id, done.message()), (id, Some(&id.to_be_bytes()[..])));
        }
    });
}

#[test]
fn dropped_waits_leave_nothing_behind() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    tokio().block_on(async {
        let before = HEAP.allocated();
        for _ in 0..2000 {
            let queue = queue.clone();
            let task = tokio::spawn(async move { poll_once(queue.wait_async()).await.is_none() });
            assert!(task.await.unwrap());
        }
        assert!(HEAP.allocated() < before + (16 << 10));
    });
}

#[test]
fn a_dropped_accept_loses_no_client() {
    isolate!();
    let listener = listener();
    tokio().block_on(async {
        let mut peer = Peer::connect(listener.local_addr()).unwrap();
        let mut request = emit(&peer::request());
        let last = request.split_off(request.len() - 1);
        for byte in request {
            peer.write(&[byte]).unwrap();
            assert!(poll_once(listener.accept_async()).await.is_none());
        }
        let mut abandoned = Box::pin(listener.accept_async());
        assert!(poll_once(&mut abandoned).await.is_none());
        peer.write(&last).unwrap();
        tokio::task::yield_now().await;
        drop(abandoned);
        let incoming = timeout(PATIENCE, listener.accept_async()).await;
        assert_eq!(*incoming.unwrap().unwrap().request(), peer::request());
    });
}

#[test]
fn a_dropped_connect_gives_its_buffers_back() {
    isolate!();
    let (queue, (listener, address)) = (CompletionQueue::new().unwrap(), tcp_listener());
    let outgoing = || {
        let outgoing = Outgoing::new(address, &queue, &patient()).unwrap();
        outgoing.receive(0, Buffer::zeroed(8)).unwrap();
        outgoing
    };
    let capacity = |done: Completion| done.memory.into_buffer().unwrap().capacity();
    tokio().block_on(async {
        assert!(poll_once(outgoing().connect_async(&[])).await.is_none());
        let mut peer = accept_peer(&listener);
        peer.respond(peer::reply_to).unwrap();
        assert_dropped(&mut peer);
        drop(peer);
        assert_eq!(capacity(next_async(&queue).await), 8);

        assert!(poll_once(outgoing().request_async(&[])).await.is_none());
        let done = next_async(&queue).await;
        assert_matches!(&done.result, Err(Error::Aborted));
        assert_eq!(capacity(done), 8);
    });
}

#[test]
fn a_dropped_close_goes_on() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = dial_peer(&queue, &patient());
    tokio().block_on(async {
        connection.send(0, b"last").unwrap();
        assert!(poll_once(connection.established_async()).await.is_none());
        assert!(poll_once(connection.close_async()).await.is_none());
        peer.respond(peer::reply_to).unwrap();
        assert_eq!(peer.receive().unwrap().payload, b"last");
        assert_dropped(&mut peer);
        drop(peer);
        next_async(&queue).await.result.unwrap();
        let closed = timeout(PATIENCE, connection.closed_async()).await;
        closed.unwrap().unwrap();
        assert_eq!(connection.state(), State::Closed);
    });
}

#[test]
fn two_waits_in_one_task_do_not_undo_each_other() {
    isolate!();
    let queue = CompletionQueue::without_helper().unwrap();
    let (connection, _peer) = with_peer(&queue, &patient());
    let runtime = tokio();
    let _inside = runtime.enter();
    let woken = Arc::new(Flag::default());
    let waker = Waker::from(woken.clone());
    let cx = &mut Context::from_waker(&waker);
    let mut waiting = pin!(queue.wait_async());
    assert!(waiting.as_mut().poll(cx).is_pending());
    assert!(pin!(connection.established_async()).poll(cx).is_ready());
    // A post's completion comes with no event on any socket.
    connection.send(7, b"wake up").unwrap();
    assert!(woken.0.load(Ordering::Relaxed));
    assert_matches!(waiting.poll(cx), Poll::Ready(Ok(Completion { id: 7, .. })));
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// An application's own event loop.
struct Loop(mio::Poll, Events);

impl Loop {
    fn new(queue: &mut CompletionQueue) -> Self {
        let events = Self(mio::Poll::new().unwrap(), Events::with_capacity(8));
        events.add(queue);
        events
    }

    fn add(&self, source: &mut impl mio::event::Source) {
        let registry = self.0.registry();
        registry.register(source, Token(0), Interest::READABLE).unwrap();
    }

    /// Gives whether an event came within `limit`.
    fn sleep(&mut self, limit: Duration) -> bool {
        // Stopping and continuing the process interrupts it.
        while self.0.poll(&mut self.1, Some(limit)).is_err() {}
        !self.1.is_empty()
    }

    /// Calls `look` now and on each event, until it gives something.
    #[track_caller]
    fn until<T>(&mut self, mut look: impl FnMut() -> Option<T>) -> T {
        loop {
            if let Some(value) = look() {
                return value;
            }
            assert!(self.sleep(PATIENCE), "the loop was never woken");
        }
    }
}

fn tokio() -> runtime::Runtime {
    let runtime = runtime::Builder::new_current_thread().enable_all().build();
    runtime.unwrap()
}

async fn next_async(queue: &CompletionQueue) -> Completion {
    let done = timeout(PATIENCE, queue.wait_async()).await;
    done.unwrap().unwrap()
}

/// Polls `future` once, and drops it.
async fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}
