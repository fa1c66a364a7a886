//! The lock on a link, and what each change to the link entails.

use std::{
    fmt, mem,
    ops::{Deref, DerefMut},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use iwarp_rdmap::State;

use super::{
    context::{Context, Deferred, Io, Output, Queue, Resume},
    link::{Link, Status, Transmit},
};
use crate::{
    completion_queue::{Added, CompletionQueue},
    gathering::{Gathering, Post, Verdict},
    shard::{Events, Next, Ran, Readiness, Registration, Shard, Task, Turn, Urgency},
    signal::Signal,
    sync::{FairMutex, MutexGuard, contain},
};

/// A [`Link`] under a lock of its own. Clones are handles to the same one.
///
/// Its shard keeps it, and drives it, until the link is [finished](Status::finished).
pub struct QueuePair<L: Link>(Arc<Inner<L>>);

/// Where a queue pair's work completes. The two may be one.
#[derive(Debug)]
pub struct Queues<C> {
    /// For the send queue.
    pub send: Arc<CompletionQueue<C>>,
    /// For the receive queue.
    pub receive: Arc<CompletionQueue<C>>,
}

/// The lock on a queue pair. It derefs to the link, for calls that make no work and complete none.
///
/// Letting go wakes those who should know of what changed, and drops the buffers that were released.
pub struct Locked<'a, L: Link> {
    pair: &'a Inner<L>,
    /// Absent only in the drop.
    guarded: Option<MutexGuard<'a, Guarded<L>>>,
}

struct Inner<L: Link> {
    guarded: FairMutex<Guarded<L>>,
    /// By [`Queue`].
    queues: [Arc<CompletionQueue<L::Completion>>; 2],
    registration: Registration,
    on_change: Signal,
    this: Weak<Self>,
    resume: Weak<dyn Resume>,
}

struct Guarded<L: Link> {
    link: L,
    status: Status,
    gathering: Gathering,
    /// When to trim the link, unless it has been `active` since that was planned.
    trim: Option<Instant>,
    active: bool,
    /// What the shard was told last.
    deadline: Option<Instant>,
    // What is to be done once the lock is released, if `pending`.
    pending: bool,
    output: Output<L::Buffer>,
    deferred: Vec<Deferred>,
    changed: bool,
    wake: Option<Urgency>,
}

/// A link that does nothing for this long gives back the room that its bursts took.
const IDLE: Duration = Duration::from_millis(500);

impl<L: Link> QueuePair<L> {
    /// A queue pair on `shard`, which must not be [inherited](Shard::is_inherited).
    pub fn new(shard: &Shard, Queues { send, receive }: Queues<L::Completion>, link: L) -> Self {
        let guarded = Guarded {
            link,
            status: Status {
                state: State::Idle,
                next: Next::Event,
                finished: false,
                deadline: None,
            },
            gathering: Gathering::default(),
            trim: None,
            active: false,
            deadline: None,
            pending: false,
            output: Output { added: Default::default(), count: 0, released: Vec::new() },
            deferred: Vec::new(),
            changed: false,
            wake: None,
        };
        let inner = Arc::new_cyclic(|this: &Weak<Inner<L>>| Inner {
            guarded: FairMutex::new(guarded),
            queues: [send, receive],
            registration: shard.register(),
            on_change: Signal::default(),
            this: this.clone(),
            resume: this.clone(),
        });
        inner.registration.start(inner.clone());
        Self(inner)
    }

    /// Takes the lock, unless a parent process made the queue pair.
    #[inline(always)]
    pub fn lock(&self) -> Option<Locked<'_, L>> {
        (!self.shard().is_inherited()).then(|| self.0.lock())
    }

    /// The shard that drives it.
    #[inline(always)]
    pub fn shard(&self) -> &Shard {
        self.0.registration.shard()
    }

    /// Notified when its state changes, and when its link is finished.
    pub fn on_change(&self) -> &Signal {
        &self.0.on_change
    }

    /// In a forked child, has the link dropped with the last handle, if `harmless` says that this only
    /// closes the child's copies of its descriptors. Otherwise it is leaked.
    pub fn disown(&self, harmless: impl FnOnce(&L) -> bool) {
        // A link that was in mid-change at the fork must not even be dropped.
        match self.0.guarded.try_lock().filter(|guarded| harmless(&guarded.link)) {
            Some(_) => self.0.registration.stop(),
            None => mem::forget(self.0.clone()),
        }
    }
}

impl<L: Link> Locked<'_, L> {
    /// Where the link stood after its last change.
    #[inline]
    pub fn status(&self) -> Status {
        self.guarded().status
    }

    /// Calls `f` on the link, and then acts on whatever that changed.
    #[inline]
    pub fn change<T>(
        &mut self,
        f: impl FnOnce(&mut L, &mut Context<'_, L::Completion, L::Buffer>) -> T,
    ) -> T {
        let (value, ran) = self.drive(Turn::Call, f);
        // One that is polled is among the shard's ready tasks already.
        if ran.next == Next::Turn {
            self.wake(Urgency::Now);
        }
        value
    }

    /// Notes that work was added to the link, and sends it unless it is to be gathered.
    #[inline(always)]
    pub fn posted(&mut self, post: Post) {
        if post != Post::Listed && !self.guarded_mut().gathering.absorbs() {
            self.send_or_gather(post);
        }
    }

    /// Whether posts are waiting to share a system call.
    #[inline]
    pub fn is_gathering(&self) -> bool {
        self.guarded().gathering.is_pending()
    }

    /// Sends what has been posted, as far as there is room.
    pub fn flush(&mut self) {
        self.flush_from(self.pair.registration.shard().now());
    }

    #[inline]
    fn flush_from(&mut self, start: Instant) {
        self.guarded_mut().gathering.end(|| start);
        self.change(|link, cx| link.transmit(Transmit::Everything, cx));
        let shard = self.pair.registration.shard();
        shard.activity().note_transmission(start, shard.now());
    }

    #[inline(never)]
    fn send_or_gather(&mut self, post: Post) {
        let (shard, queue) =
            (self.pair.registration.shard(), &self.pair.queues[Queue::Send as usize]);
        let now = shard.now();
        match self.guarded_mut().gathering.judge(post, queue.is_caught_up(), shard.activity(), now)
        {
            Verdict::Send => self.flush_from(now),
            Verdict::Gather => self.wake(Urgency::Soon),
            Verdict::Join => {}
        }
    }

    fn wake(&mut self, urgency: Urgency) {
        let guarded = self.guarded_mut();
        guarded.pending = true;
        guarded.wake = guarded.wake.filter(|&wake| wake == Urgency::Now).or(Some(urgency));
    }

    #[inline(always)]
    fn drive<T>(
        &mut self,
        turn: Turn,
        f: impl FnOnce(&mut L, &mut Context<'_, L::Completion, L::Buffer>) -> T,
    ) -> (T, Ran) {
        let Inner { registration, queues, resume, .. } = self.pair;
        let guarded = self.guarded_mut();
        let Guarded { link, output, deferred, .. } = guarded;
        let io = Io { registration, turn, found_work: false, queue_pair: resume, deferred };
        let mut cx = Context { io, queues, output };
        let value = f(link, &mut cx);
        let (status, found_work) = (link.settle(&mut cx), cx.io.found_work);
        let completed = mem::take(&mut output.count);
        guarded.pending |= completed > 0 || !output.released.is_empty() || !deferred.is_empty();
        if completed > 0 {
            guarded.gathering.count(completed, registration.shard().activity());
        }
        guarded.active |= completed > 0 || found_work;
        let before = mem::replace(&mut guarded.status, status);
        if (Status { next: before.next, ..status }) != before
            || guarded.active && guarded.trim.is_none()
        {
            self.track(before);
        }
        (value, Ran { next: status.next, found_work })
    }

    /// Keeps the shard in step with the link's status.
    #[cold]
    fn track(&mut self, before: Status) {
        let Inner { registration, this, .. } = self.pair;
        let guarded = self.guarded_mut();
        let Status { state, finished, deadline, .. } = guarded.status;
        guarded.changed |= state != before.state || finished != before.finished;
        guarded.pending |= guarded.changed;
        // A simulation's time runs on for as long as a deadline is set.
        if guarded.trim.is_none()
            && mem::take(&mut guarded.active)
            && registration.shard().clock().is_none()
        {
            guarded.trim = Some(Instant::now() + IDLE);
        }
        let deadline = deadline.into_iter().chain(guarded.trim).min().filter(|_| !finished);
        if mem::replace(&mut guarded.deadline, deadline) != deadline {
            registration.set_deadline(deadline);
        }
        match (before.finished, finished, this.upgrade()) {
            (false, true, _) => registration.stop(),
            (true, false, Some(this)) => registration.start(this),
            _ => {}
        }
    }

    #[cold]
    fn handle_deadline(&mut self, turn: Turn) -> Ran {
        let now = self.pair.registration.shard().now();
        let guarded = self.guarded_mut();
        guarded.deadline = None;
        // A busy link keeps its room, and so never allocates.
        if guarded.trim.take_if(|trim| *trim <= now).is_some() && !guarded.active {
            guarded.link.trim();
            guarded.output.released.shrink_to_fit();
        }
        let due = guarded.status.deadline.is_some_and(|deadline| deadline <= now);
        let ((), ran) = self.drive(turn, |link, cx| {
            if due {
                link.handle_timeout(now, cx);
            }
        });
        self.track(self.status());
        ran
    }

    #[inline(always)]
    fn guarded(&self) -> &Guarded<L> {
        self.guarded.as_ref().expect("it is held until the drop")
    }

    #[inline(always)]
    fn guarded_mut(&mut self) -> &mut Guarded<L> {
        self.guarded.as_mut().expect("it is held until the drop")
    }
}

impl<L: Link> Inner<L> {
    #[inline(always)]
    fn lock(&self) -> Locked<'_, L> {
        Locked { pair: self, guarded: Some(self.guarded.lock()) }
    }

    /// Unlocks, and then does all that may run the application's code.
    #[inline(never)]
    fn unlock(&self, mut guarded: MutexGuard<'_, Guarded<L>>) {
        guarded.pending = false;
        let (added, changed) =
            (mem::take(&mut guarded.output.added), mem::take(&mut guarded.changed));
        let (wake, deferred) = (guarded.wake.take(), mem::take(&mut guarded.deferred));
        let released = &mut guarded.output.released;
        let released = (!released.is_empty()).then(|| mem::take(released));
        drop(guarded);
        if let Some(urgency) = wake {
            self.registration.schedule(urgency);
        }
        // Before the completions are announced, so that whoever they wake finds a pool's buffers back.
        if let Some(mut released) = released {
            released.drain(..).for_each(|it| contain(|| it.finish()));
            if let Some(mut guarded) =
                self.guarded.try_lock().filter(|it| it.output.released.is_empty())
            {
                guarded.output.released = released;
            }
        }
        for (queue, added) in self.queues.iter().zip(added).filter(|it| it.1 != Added::Nothing) {
            queue.announce(added);
        }
        if changed {
            self.on_change.notify();
        }
        deferred.into_iter().for_each(contain);
    }
}

impl<L: Link> Task for Inner<L> {
    fn run(&self, events: Events, turn: Turn) -> Ran {
        let mut locked = self.lock();
        let in_time = locked.guarded_mut().gathering.end(|| self.registration.shard().now());
        let transmit = match turn {
            Turn::Leased | Turn::Spinning(_) if in_time.is_some() => Transmit::Streaming,
            _ => Transmit::Everything,
        };
        let ((), ran) = locked.drive(turn, |link, cx| {
            link.receive(&events, cx);
            let served = cx.io.found_work;
            link.transmit(transmit, cx);
            if in_time == Some(true) {
                cx.io.found_work = served;
            }
        });
        // After the input, so that what has arrived counts even if this turn comes late.
        match events.readiness.contains(Readiness::DEADLINE) {
            true => Ran { found_work: ran.found_work, ..locked.handle_deadline(turn) },
            false => ran,
        }
    }
}

impl<L: Link> Resume for Inner<L> {
    fn resume(&self) {
        if !self.registration.shard().is_inherited() {
            let now = self.registration.shard().now();
            self.registration.shard().activity().note_transmission(now, now);
            self.lock().change(|link, cx| {
                link.receive(&Events::default(), cx);
                link.transmit(Transmit::Everything, cx);
            });
        }
    }
}

impl<L: Link> Drop for Locked<'_, L> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(guarded) = self.guarded.take_if(|guarded| guarded.pending) {
            self.pair.unlock(guarded);
        }
    }
}

impl<L: Link> Deref for Locked<'_, L> {
    type Target = L;

    #[inline(always)]
    fn deref(&self) -> &L {
        &self.guarded().link
    }
}

impl<L: Link> DerefMut for Locked<'_, L> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut L {
        &mut self.guarded_mut().link
    }
}

impl<L: Link> Clone for QueuePair<L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<L: Link> fmt::Debug for QueuePair<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").finish_non_exhaustive()
    }
}

impl<L: Link> fmt::Debug for Locked<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Locked").field(&self.status()).finish()
    }
}
