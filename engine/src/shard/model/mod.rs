//! The wake-up protocol under the model checker: the real shard, worker, signal and completion queue,
//! over a model of the poller.
//!
//! No wait here times out. So a lost wake-up leaves every thread asleep, which the checker reports as a
//! deadlock, and a busy loop runs into its limit on steps. A worker that outlives its shard does the first.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    task::{Wake, Waker},
    time::Duration,
};

use super::{
    Caller, Events, Next, Ran, Readiness, Registration, Shard, Task, Turn, Urgency,
    poller::{Batch, MAX_EVENTS, Poller},
    sleeper::Waiter,
};
use crate::{
    completion_queue::{CompletionQueue, Entry},
    signal::WaiterId,
    sync::thread,
};

#[test]
fn a_completion_wakes_all_who_wait_for_it() {
    check(|| {
        let queue = Arc::new(CompletionQueue::new());
        let waiter = || {
            let queue = queue.clone();
            Box::new(move || park_until(queue.on_solicited(), || queue.has_solicited()))
        };
        run([waiter(), waiter(), Box::new(move || queue.push(Done { solicited: true }))]);
    });
}

#[test]
fn a_waiter_that_leaves_hands_epoll_to_one_that_is_parked() {
    check(|| {
        let scene = Scene::<2>::new(Shard::without_worker());
        scene.play([
            |it| it.wait(0),
            |it| it.wait(1),
            |it| {
                it.arrive([0]);
                it.arrive([1]);
            },
        ]);
    });
}

#[test]
fn a_poller_takes_no_wake_up_from_the_thread_in_epoll() {
    check(|| {
        let scene = Scene::<1>::new(Shard::without_worker());
        scene.play([
            |it| it.wait(0),
            |it| it.shard.poll(Caller::Polling),
            |it| it.sockets[0].queue.push(Done { solicited: false }),
        ]);
    });
}

#[test]
fn work_that_a_poller_leaves_unfinished_goes_to_the_thread_in_epoll() {
    check(|| {
        let scene = Scene::<1>::new(Shard::without_worker());
        scene.play([|it| it.wait(0), |it| it.shard.poll(Caller::Polling), |it| it.arrive([0])]);
    });
}

#[test]
fn a_post_reaches_the_waiter_or_the_worker() {
    check(|| {
        let scene = Scene::<2>::new(Shard::shared());
        scene.play([
            |it| it.wait(0),
            |it| {
                it.post(0, Urgency::Now);
                it.post(1, Urgency::Now);
                it.sleep_elsewhere(1);
            },
        ]);
    });
}

#[test]
fn a_task_that_is_to_run_next_is_not_forgotten_as_the_turn_ends() {
    check(|| {
        let scene = Scene::<2>::new(Shard::shared());
        scene.play([
            |it| {
                it.arrive([0]);
                it.shard.poll(Caller::Polling);
            },
            |it| {
                it.sockets[1].left.store(1, Ordering::Relaxed);
                it.sockets[1].registration.wake_next();
                it.sleep_elsewhere(1);
            },
        ]);
    });
}

#[test]
fn the_worker_takes_over_from_a_waiter() {
    check(|| {
        let scene = Scene::<1>::new(Shard::shared());
        scene.play([
            |it| it.glance(),
            |it| {
                it.arrive([0]);
                it.sleep_elsewhere(0);
            },
        ]);
    });
}

#[test]
fn the_worker_takes_over_from_a_poller_that_walks_away_with_its_lease() {
    check(|| {
        let scene = Scene::<1>::new(Shard::shared());
        while !scene.shard.0.lock().progress.is_leased() {
            scene.shard.poll(Caller::Polling);
        }
        scene.play([
            |it| it.shard.poll(Caller::Polling),
            |it| {
                it.arrive([0]);
                it.sleep_elsewhere(0);
            },
        ]);
    });
}

#[test]
fn gathered_posts_leave_whoever_comes_and_goes() {
    check(|| {
        let scene = Scene::<1>::new(Shard::shared());
        scene.play([
            |it| it.glance(),
            |it| {
                it.post(0, Urgency::Soon);
                it.sleep_elsewhere(0);
                it.post(0, Urgency::Soon);
                it.sleep_elsewhere(0);
            },
        ]);
    });
}

#[test]
fn a_deadline_is_met_whoever_comes_and_goes() {
    check(|| {
        let scene = Scene::<1>::new(Shard::shared());
        scene.play([
            |it| it.glance(),
            |it| {
                let deadline = it.shard.now() + Duration::from_secs(1);
                it.sockets[0].registration.set_deadline(Some(deadline));
                it.sleep_elsewhere(0);
            },
        ]);
    });
}

#[test]
fn an_event_loop_hears_of_a_post() {
    check(|| {
        let scene = Scene::<1>::new(Shard::without_worker());
        scene.play([
            |it| it.run_event_loop(0),
            |it| it.shard.poll(Caller::Polling),
            |it| it.post(0, Urgency::Now),
        ]);
    });
}

#[test]
fn an_event_loop_takes_over_from_the_thread_in_epoll() {
    check(|| {
        let scene = Scene::<1>::new(Shard::without_worker());
        scene.play([|it| it.run_event_loop(0), |it| it.glance(), |it| it.arrive([0])]);
    });
}

#[test]
fn an_event_loop_gets_the_events_beyond_a_full_batch() {
    check(|| {
        let scene = Scene::<{ MAX_EVENTS + 1 }>::new(Shard::without_worker());
        // The others have spurious events, and so leave no work that would bring a turn anyway.
        scene.sockets[..MAX_EVENTS].iter().for_each(|it| it.runs.store(0, Ordering::Relaxed));
        scene.play([
            |it| {
                it.arrive(0..=MAX_EVENTS);
                it.run_event_loop(MAX_EVENTS);
            },
            |it| it.shard.poll(Caller::Polling),
        ]);
    });
}

/// A shard with `N` tasks.
struct Scene<const N: usize> {
    shard: Shard,
    sockets: [Arc<Socket>; N],
}

/// A task that answers an event, a deadline or a post with a completion, on a queue of its own.
struct Socket {
    registration: Registration,
    queue: CompletionQueue<Done>,
    /// How many runs an event takes it, and how many of those are left.
    runs: AtomicU8,
    left: AtomicU8,
}

struct Done {
    solicited: bool,
}

/// An application's own epoll instance.
struct Outer(Poller);

/// Runs `scenario` in every order that takes no more than three preemptions.
fn check(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.expect_explicit_explore = true;
    builder.check(scenario);
}

fn run<const N: usize>(parts: [Box<dyn FnOnce() + Send>; N]) {
    loom::explore();
    let mut parts = parts.into_iter();
    let own = parts.next().expect("a part");
    let threads = Vec::from_iter(parts.map(thread::spawn));
    own();
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    loom::stop_exploring();
}

/// Takes a completion, without driving any shard.
fn sleep_elsewhere(queue: &CompletionQueue<Done>) {
    park_until(queue.on_completion(), || queue.pop().is_some());
}

fn park_until(signal: &crate::Signal, ready: impl Fn() -> bool) {
    Waiter::with(|waiter| {
        loop {
            waiter.sleeper.reset();
            signal.register(waiter.id, &waiter.waker);
            if ready() {
                return signal.unregister(waiter.id);
            }
            waiter.sleeper.park(None);
        }
    });
}

impl<const N: usize> Scene<N> {
    fn new(shard: std::io::Result<Shard>) -> Arc<Self> {
        let shard = shard.unwrap();
        let sockets = [(); N].map(|()| {
            let (registration, queue) = (shard.register(), CompletionQueue::new());
            let socket = Arc::new(Socket { registration, queue, runs: 2.into(), left: 0.into() });
            socket.registration.start(socket.clone());
            socket
        });
        Arc::new(Self { shard, sockets })
    }

    /// Gives each part a thread.
    fn play<const PARTS: usize>(self: Arc<Self>, parts: [fn(&Self); PARTS]) {
        run(parts.map(|part| {
            let scene = self.clone();
            Box::new(move || part(&scene)) as _
        }));
        self.sockets.iter().for_each(|socket| socket.registration.stop());
    }

    fn arrive(&self, sockets: impl IntoIterator<Item = usize>) {
        self.poller().raise(sockets.into_iter().map(|key| key as u64));
    }

    fn post(&self, socket: usize, urgency: Urgency) {
        self.sockets[socket].left.store(1, Ordering::Relaxed);
        self.sockets[socket].registration.schedule(urgency);
    }

    fn wait(&self, socket: usize) {
        let queue = &self.sockets[socket].queue;
        assert!(self.shard.wait(queue.on_completion(), None, || queue.pop()).is_some());
    }

    /// A wait that times out.
    fn glance(&self) {
        self.shard.wait(&Default::default(), Some(Duration::ZERO), || None::<()>);
    }

    fn sleep_elsewhere(&self, socket: usize) {
        sleep_elsewhere(&self.sockets[socket].queue);
    }

    /// Takes a completion as a mio loop does.
    fn run_event_loop(&self, socket: usize) {
        let (events, outer) = (self.shard.attach().unwrap(), Outer(Poller::new().unwrap()));
        outer.0.nest_edge_triggered(self.poller());
        let outer = Arc::new(outer);
        let (queue, waker) = (&self.sockets[socket].queue, Waker::from(outer.clone()));
        let id = WaiterId::unique();
        loop {
            queue.on_completion().register(id, &waker);
            events.wake_for_work(&waker);
            if queue.pop().is_some() {
                return;
            }
            outer.0.wait(&mut Batch::new(), None);
            events.forget_waker();
            self.shard.poll(Caller::Prompted);
        }
    }

    fn poller(&self) -> &Poller {
        self.shard.0.source.poller().unwrap()
    }
}

impl Task for Socket {
    fn run(&self, events: Events, _: Turn) -> Ran {
        if events.readiness.intersects(Readiness::READABLE | Readiness::DEADLINE) {
            self.left.store(self.runs.load(Ordering::Relaxed), Ordering::Relaxed);
        }
        let left = self.left.update(Ordering::Relaxed, Ordering::Relaxed, |n| n.saturating_sub(1));
        if left == 1 {
            self.queue.push(Done { solicited: false });
        }
        Ran { next: if left > 1 { Next::Turn } else { Next::Event }, found_work: left > 0 }
    }
}

impl Entry for Done {
    fn is_solicited(&self) -> bool {
        self.solicited
    }
}

impl Wake for Outer {
    fn wake(self: Arc<Self>) {
        self.0.ring();
    }
}
