//! A handler is run for completions and deadlines, by whoever drives its queue.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{Arc, Mutex, Weak, mpsc},
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use iwarp::{
    Buffer, CompletionQueue, Config, Error, Handled, Handler, Hook, Kind, Listener, Outgoing,
};

const PATIENCE: Duration = Duration::from_secs(150);

#[test]
fn a_worker_runs_the_handler_at_its_deadline_and_after_a_panic() {
    let (queue, (sender, runs)) = (CompletionQueue::new().unwrap(), mpsc::channel());
    let probe = Probe::new(&queue, move |_| {
        sender.send(Instant::now()).unwrap();
        panic!("a handler's own fault");
    });
    for _ in 0..2 {
        let deadline = queue.now() + Duration::from_millis(5);
        probe.hook.set_deadline(Some(deadline));
        assert!(runs.recv_timeout(PATIENCE).unwrap() >= deadline);
    }
}

#[test]
fn only_an_armed_hook_runs_for_a_completion() {
    let (queue, (sender, runs)) = (CompletionQueue::without_helper().unwrap(), mpsc::channel());
    let probe = Probe::new(&queue, move |_| sender.send(()).unwrap());
    let runs_for_one = || {
        queue.notify(0);
        let waited = queue.block_on(pin!(pending::<()>()), Duration::ZERO);
        assert!(matches!(waited, Err(Error::Elapsed { .. })));
        runs.try_iter().count()
    };
    probe.hook.arm_and_take(&mut Vec::new());
    assert_eq!([runs_for_one(), runs_for_one()], [1, 0]);
    let mut taken = Vec::new();
    probe.hook.arm_and_take(&mut taken);
    probe.hook.disarm();
    assert_eq!((taken.len(), runs_for_one()), (2, 0));
    probe.hook.schedule();
    drop(probe);
    assert_eq!(runs_for_one(), 0);
}

#[test]
fn the_turn_that_receives_a_message_runs_the_handler() {
    let (queue, config) = (CompletionQueue::without_helper().unwrap(), Config::default());
    let listener = Listener::bind("127.0.0.1:0", &config).unwrap();
    let outgoing = Outgoing::new(listener.local_addr(), &queue, &config).unwrap();
    outgoing.receive(0, Buffer::zeroed(2)).unwrap();
    let far = thread::spawn(move || listener.accept()?.accept(&CompletionQueue::new()?, b""));
    let (near, far) = (outgoing.connect(b"").unwrap(), far.join().unwrap().unwrap());
    let (sender, kinds) = mpsc::channel();
    let probe = Probe::new(&queue, move |hook| {
        let mut completions = Vec::new();
        hook.arm_and_take(&mut completions);
        completions.iter().for_each(|it| sender.send(it.kind).unwrap());
    });
    probe.hook.arm_and_take(&mut Vec::new());
    far.send(0, b"hi").unwrap();
    let began = Instant::now();
    while near.counters().messages_received == 0 {
        assert!(began.elapsed() < PATIENCE);
        _ = queue.block_on(pin!(pending::<()>()), Duration::ZERO);
    }
    assert_eq!(kinds.try_recv(), Ok(Kind::Receive));
}

#[test]
fn a_handler_that_is_kept_alive_can_end_itself() {
    let (queue, (sender, runs)) = (CompletionQueue::new().unwrap(), mpsc::channel());
    let probe = Probe::new(&queue, move |hook| {
        hook.keep_alive(false);
        sender.send(()).unwrap();
    });
    probe.hook.keep_alive(true);
    probe.hook.arm_and_take(&mut Vec::new());
    drop(probe);
    queue.notify(0);
    let ended = Err(mpsc::RecvTimeoutError::Disconnected);
    assert_eq!([(); 2].map(|()| runs.recv_timeout(PATIENCE)), [Ok(()), ended]);
}

#[test]
fn another_thread_wakes_a_blocked_future() {
    let (queue, mut waking) = (CompletionQueue::new().unwrap(), None);
    let future = poll_fn(|cx| {
        let waker = cx.waker().clone();
        waking.replace(thread::spawn(|| waker.wake())).map_or(Poll::Pending, Poll::Ready)
    });
    queue.block_on(pin!(future), PATIENCE).unwrap().join().unwrap();
}

struct Probe<F> {
    hook: Hook,
    run: Mutex<F>,
}

impl<F: FnMut(&Hook) + Send + 'static> Probe<F> {
    fn new(queue: &CompletionQueue, run: F) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            hook: Hook::new(queue, this.clone()),
            run: run.into(),
        })
    }
}

impl<F: FnMut(&Hook) + Send> Handler for Probe<F> {
    fn run(&self) -> Handled {
        self.run.lock().unwrap_or_else(|it| it.into_inner())(&self.hook);
        Handled::Quietly
    }
}
