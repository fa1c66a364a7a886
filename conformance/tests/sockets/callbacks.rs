//! The application's own code, where the library calls it: destructors, wakers, policies and taps.

use std::{
    io::{self, Write},
    panic,
    pin::pin,
    ptr::NonNull,
    sync::{Arc, Mutex, OnceLock, mpsc},
    task::{Context, Wake, Waker},
    thread,
};

use iwarp::{
    Buffer, CompletionQueue, Connection, Pool, State, Tap, Work,
    policy::{self, EarlyFpdu, StartupPolicy},
};
use iwarp_conformance::peer::{self, Peer, Segment};

use crate::support::*;

#[test]
fn a_panicking_drop_loses_no_later_send() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = dial_peer(&queue, &patient());
    let post = || {
        let doomed = || Work::send(0, on_drop(unwind)).unsignalled();
        connection.post_all([doomed(), doomed(), Work::send(1, b"after")]).unwrap();
    };
    // The worker drops the first ones, and this thread the second.
    post();
    peer.respond(peer::reply_to).unwrap();
    expect_sends(&mut peer, &[b"", b"", b"after"]);
    post();
    expect_sends(&mut peer, &[b"", b"", b"after"]);
    assert!((0..2).map(|_| next(&queue)).all(|done| done.id == 1 && done.result.is_ok()));
}

#[test]
fn a_drop_may_call_back() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = dial_peer(&queue, &patient());
    let connection = Arc::new(connection);
    let post = || {
        let buffer = on_drop(calling_back(&queue, &connection));
        connection.post(Work::send(0, buffer).unsignalled()).unwrap();
    };
    // The worker drops the first, and this thread the second.
    post();
    peer.respond(peer::reply_to).unwrap();
    expect_sends(&mut peer, &[b"", b"called"]);
    expect_call(&queue);
    post();
    expect_sends(&mut peer, &[b"", b"called"]);
    expect_call(&queue);
}

#[test]
fn a_waker_may_call_back_or_panic() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient());
    let connection = Arc::new(connection);
    let hooks = [Hook::new(unwind), Hook::new(calling_back(&queue, &connection))];
    let mut waits = [pin!(queue.wait_async()), pin!(queue.wait_async())];
    for (wait, hook) in waits.iter_mut().zip(hooks) {
        let waker = Waker::from(Arc::new(hook));
        assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    }
    connection.receive(0, Buffer::zeroed(1)).unwrap();
    peer.send(Segment::send([1])).unwrap();
    expect_sends(&mut peer, &[b"called"]);
    expect_call(&queue);
}

#[test]
fn a_startup_policy_may_call_back() {
    isolate!();
    let (queue, slot) = (CompletionQueue::new().unwrap(), Arc::new(OnceLock::new()));
    let (its_queue, its_slot) = (queue.clone(), slot.clone());
    let policy = Hook::new(move || calling_back(&its_queue, its_slot.wait())());
    let (connection, mut peer) = dial_peer(&queue, &patient().policy(policy));
    let connection = slot.get_or_init(|| Arc::new(connection));
    peer.respond(peer::reply_to).unwrap();
    peer.send(empty_write()).unwrap();
    expect_sends(&mut peer, &[b"called"]);
    expect_call(&queue);
    assert_eq!(connection.state(), State::Established);
}

#[test]
fn a_panicking_startup_policy_fails_its_connection_alone() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = with_peer(&host.queue, &patient().policy(Hook::new(unwind)));
    peer.send(empty_write()).unwrap();
    assert!(connection.closed(PATIENCE).is_err_and(|error| !error.is_elapsed()));
    host.healthy.round();
}

#[test]
fn a_panicking_tap_stops_the_recording_and_nothing_else() {
    isolate!();
    let (queue, hook) = (CompletionQueue::new().unwrap(), Hook::default());
    let tap = Tap::new(hook.clone()).unwrap();
    let (connection, mut peer) = with_peer(&queue, &patient().tap(&tap));
    hook.set(unwind);
    connection.send(0, b"first").unwrap();
    connection.send(1, b"second").unwrap();
    expect_sends(&mut peer, &[b"first", b"second"]);
    assert!(tap.check().is_err());
}

#[test]
fn a_post_completes_while_another_connection_of_its_queue_is_stuck() {
    isolate!();
    let stuck_in: [fn(&Connection, &mut Peer); 2] = [
        // The worker's read, and another thread's write.
        |_, peer| peer.send(empty_write()).unwrap(),
        |connection, _| connection.post(Work::send(0, b"stuck").unsignalled()).unwrap(),
    ];
    for cause in stuck_in {
        let (queue, hook) = (CompletionQueue::new().unwrap(), Hook::default());
        let tapped = patient().tap(&Tap::new(hook.clone()).unwrap());
        let (stuck, mut its_peer) = with_peer(&queue, &tapped);
        let (free, mut peer) = with_peer(&queue, &patient());
        let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        hook.set(move || {
            enter.send(()).unwrap();
            _ = released.recv();
        });
        thread::scope(|scope| {
            scope.spawn(|| cause(&stuck, &mut its_peer));
            entered.recv().unwrap();
            free.send(7, b"free").unwrap();
            assert_eq!(next(&queue).id, 7);
            expect_sends(&mut peer, &[b"free"]);
            drop(release);
        });
    }
}

#[test]
fn a_pools_buffer_is_back_before_a_later_completion_shows() {
    isolate!();
    let (queue, pool) = (CompletionQueue::new().unwrap(), Pool::new(8, 16));
    let (connection, mut peer) = with_peer(&queue, &patient());
    // The first destructor runs as soon as another thread could poll the completion.
    let (tell, told) = mpsc::channel();
    let its_pool = pool.clone();
    let spy = on_drop(move || tell.send(its_pool.available()).unwrap());
    let pooled = std::iter::from_fn(|| pool.take()).collect::<Vec<_>>();
    let unsignalled = [spy].into_iter().chain(pooled).map(|it| Work::send(0, it).unsignalled());
    connection.post_all(unsignalled.chain([Work::send(1, b"last")])).unwrap();
    assert_eq!((next(&queue).id, told.recv().unwrap()), (1, 8));
    (0..10).for_each(|_| drop(peer.receive().unwrap()));
}

/// Code that runs once, as a destructor, a waker, a startup policy or the writer of a tap.
#[derive(Clone, Default)]
struct Hook(Arc<Mutex<Option<Box<Code>>>>);

type Code = dyn FnOnce() + Send;

const CALLED: u64 = 77;

/// A panic that the panic hook, which would end the test, does not see.
fn unwind() {
    panic::resume_unwind(Box::new(()));
}

/// Takes every lock that the queue and the connection have. It may take a completion of its own.
fn calling_back(queue: &CompletionQueue, connection: &Arc<Connection>) -> impl FnOnce() + use<> {
    let (queue, connection) = (queue.clone(), connection.clone());
    move || {
        drop(queue.poll());
        assert!(connection.error().is_none());
        connection.post(Work::send(0, b"called").unsignalled()).unwrap();
        queue.notify(CALLED);
    }
}

fn expect_call(queue: &CompletionQueue) {
    assert_eq!(next(queue).id, CALLED);
}

#[track_caller]
fn expect_sends(peer: &mut Peer, messages: &[&[u8]]) {
    for message in messages {
        assert_eq!(peer.receive().unwrap().payload, *message);
    }
}

/// An empty buffer whose destructor runs `code`.
#[allow(unsafe_code)]
fn on_drop(code: impl FnOnce() + Send + 'static) -> Buffer {
    struct Owner(Hook);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.run();
        }
    }
    let nothing = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
    // SAFETY: there are no bytes.
    unsafe { Buffer::from_foreign(nothing, Owner(Hook::new(code))) }
}

impl Hook {
    fn new(code: impl FnOnce() + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(code)))))
    }

    fn set(&self, code: impl FnOnce() + Send + 'static) {
        *self.0.lock().unwrap() = Some(Box::new(code));
    }

    fn run(&self) {
        let code = self.0.lock().unwrap().take();
        code.into_iter().for_each(|code| code());
    }
}

impl Wake for Hook {
    fn wake(self: Arc<Self>) {
        self.run();
    }
}

impl StartupPolicy for Hook {
    fn early_fpdu(&self, _: policy::Peer<'_>) -> EarlyFpdu {
        self.run();
        EarlyFpdu::Accept
    }
}

impl Write for Hook {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.run();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}
