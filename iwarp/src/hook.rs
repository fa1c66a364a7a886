//! Running a protocol for its queue's completions, on whichever thread drives the queue.

use std::{
    cell::Cell,
    fmt,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use iwarp_engine::{Events, Next, Ran, Registration, Signal, Task, Turn, WaiterId, contain};
use parking_lot::Mutex;

use crate::{completion::Completion, error::Result, queue::CompletionQueue};

/// Has a [`Handler`] run for a queue's completions, and at a deadline, until it is dropped.
///
/// It is for a ULP that must grant credits or keep time while its application is elsewhere, and costs
/// no thread and no descriptor. Whoever drives the queue runs the handler: a thread that polls or waits,
/// a tokio runtime, or else a worker thread.
///
/// As in libibverbs, notification is armed for one event at a time. A new hook is not armed.
///
/// ```
/// use std::sync::{Arc, Weak, mpsc};
///
/// use iwarp::{CompletionQueue, Handled, Handler, Hook};
///
/// struct Forwarder(Hook, mpsc::Sender<u64>);
///
/// impl Handler for Forwarder {
///     fn run(&self) -> Handled {
///         let mut completions = Vec::new();
///         self.0.arm_and_take(&mut completions);
///         completions.iter().for_each(|it| _ = self.1.send(it.id));
///         Handled::Quietly
///     }
/// }
///
/// let (queue, (sender, ids)) = (CompletionQueue::new()?, mpsc::channel());
/// let forwarder =
///     Arc::new_cyclic(|this: &Weak<Forwarder>| Forwarder(Hook::new(&queue, this.clone()), sender));
/// forwarder.0.schedule();
/// queue.notify(7);
/// assert_eq!(ids.recv(), Ok(7));
/// # Ok::<(), iwarp::Error>(())
/// ```
pub struct Hook {
    queue: CompletionQueue,
    place: Arc<Place>,
    /// Only the shard keeps it, so that a queue with no thread can let go of the handler.
    task: Weak<HandlerTask>,
    waker: Waker,
    id: WaiterId,
}

/// What a [`Hook`] runs.
pub trait Handler: Send + Sync {
    /// Does what is due. It must not wait, since other connections share the thread, and it may find
    /// nothing to do.
    ///
    /// No lock of the library's is held. It never runs on two threads at once, or within a post.
    fn run(&self) -> Handled;
}

/// Whether a handler's run was one that the peer was waiting for. An application that keeps such runs
/// waiting has the worker thread take over sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handled {
    /// It sent nothing.
    Quietly,
    /// It posted work.
    Posted,
}

struct HandlerTask {
    handler: Weak<dyn Handler>,
    kept: Mutex<Option<Arc<dyn Handler>>>,
    /// It must outlast a run that drops the hook.
    _place: Arc<Place>,
}

struct Place(Registration);

/// The waker of a future that a thread blocks on.
#[derive(Default)]
struct Blocked {
    woken: AtomicBool,
    signal: Signal,
}

impl Hook {
    /// A hook for `handler`, which usually owns it. Nobody else should take the queue's completions.
    pub fn new(queue: &CompletionQueue, handler: Weak<dyn Handler>) -> Self {
        let place = Arc::new(Place(queue.0.waiting.shard.register()));
        let task = Arc::new(HandlerTask { handler, kept: Mutex::new(None), _place: place.clone() });
        place.0.start(task.clone());
        let (task, waker) = (Arc::downgrade(&task), place.clone().into());
        Self { queue: queue.clone(), place, task, waker, id: WaiterId::unique() }
    }

    /// Sets whether the handler is kept alive while the application has no handle to it, as one that
    /// closes in the background must be. A new hook does not keep it.
    pub fn keep_alive(&self, keep: bool) {
        if let Some(task) = self.task.upgrade() {
            let kept = task.handler.upgrade().filter(|_| keep);
            let former = std::mem::replace(&mut *task.kept.lock(), kept);
            drop(former);
        }
    }

    /// Appends the queue's completions to `out`, and has the handler run when there is another. It does
    /// no I/O.
    pub fn arm_and_take(&self, out: &mut Vec<Completion>) {
        if self.is_usable() {
            self.queue.0.entries.on_completion().register(self.id, &self.waker);
            self.queue.0.entries.take_all(out);
        }
    }

    /// Has no completion run the handler until the next [`arm_and_take`](Self::arm_and_take). A Send may
    /// complete as it is posted, and this saves waking another thread for that.
    pub fn disarm(&self) {
        if self.is_usable() {
            self.queue.0.entries.on_completion().unregister(self.id);
        }
    }

    /// Has the handler run when [gathered posts](crate::Connection) would leave: once the application
    /// next waits, or a worker thread takes over.
    pub fn schedule(&self) {
        if self.is_usable() {
            self.place.0.wake_soon();
        }
    }

    /// Has the handler run once `deadline` has passed, in place of any other deadline.
    pub fn set_deadline(&self, deadline: Option<Instant>) {
        if self.is_usable() {
            self.place.0.set_deadline(deadline);
        }
    }

    /// Sees to it that the queue is driven while the calling task waits for the handler: by its tokio
    /// runtime, which saves a hand-off, or else by a worker thread. A future calls this as it begins to wait.
    pub fn drive_for_task(&self) -> Result<()> {
        self.queue.0.waiting.check()?;
        self.queue.0.waiting.driver().map(drop)
    }

    /// The queue.
    pub fn queue(&self) -> &CompletionQueue {
        &self.queue
    }

    fn is_usable(&self) -> bool {
        self.queue.0.waiting.check().is_ok()
    }
}

impl CompletionQueue {
    /// Drives the queue, and so its [`Hook`], until `future` is ready: without limit if `timeout` is
    /// `None`. It takes no completion.
    ///
    /// # Errors
    ///
    /// [`Error::Elapsed`](crate::Error::Elapsed), or [`Error::Forked`](crate::Error::Forked).
    pub fn block_on<F: Future + ?Sized>(
        &self,
        mut future: Pin<&mut F>,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<F::Output> {
        thread_local!(static SPARE: Cell<Option<Arc<Blocked>>> = const { Cell::new(None) });
        let blocked = SPARE.try_with(|it| it.take()).ok().flatten().unwrap_or_default();
        let waker = Waker::from(blocked.clone());
        blocked.woken.store(true, Ordering::Relaxed);
        let output = self.0.waiting.wait(&blocked.signal, timeout.into(), || {
            let woken = blocked.woken.swap(false, Ordering::AcqRel);
            match woken.then(|| future.as_mut().poll(&mut Context::from_waker(&waker)))? {
                Poll::Ready(output) => Some(output),
                Poll::Pending => None,
            }
        });
        _ = SPARE.try_with(|it| it.set(Some(blocked)));
        output?.ok_or_else(|| self.elapsed())
    }

    /// The present, by the clock that the queue's deadlines go by. That of a [simulated](crate::sim) queue
    /// is virtual.
    pub fn now(&self) -> Instant {
        self.0.waiting.shard.now()
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        self.disarm();
        self.place.0.stop();
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hook").finish_non_exhaustive()
    }
}

impl Task for HandlerTask {
    fn run(&self, _: Events, _: Turn) -> Ran {
        let mut handled = None;
        contain(|| handled = self.handler.upgrade().map(|handler| handler.run()));
        Ran { next: Next::Event, found_work: handled == Some(Handled::Posted) }
    }

    /// It has no descriptor, so a lone connection beside it can still be polled directly.
    fn is_auxiliary(&self) -> bool {
        true
    }
}

impl Wake for Place {
    fn wake(self: Arc<Self>) {
        self.0.wake_next();
    }
}

impl Wake for Blocked {
    fn wake(self: Arc<Self>) {
        // The swaps order this with the waiter's registration, as a signal's mutex otherwise would.
        self.woken.swap(true, Ordering::AcqRel);
        self.signal.notify();
    }
}
