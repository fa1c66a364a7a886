use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use iwarp_engine::{self as engine, Shard, Signal, rdmap::Kind};

use crate::{
    completion::{Completion, Outcome},
    error::{Error, Result},
    memory::Memory,
    simulation,
    waiting::{Waiting, mio_source},
};

/// Where the operations of any number of connections complete.
///
/// A thread that polls or waits here does the connections' I/O itself. At all other times a worker
/// thread does, so the peer's Reads and Writes are served while the application sleeps, computes or spins
/// on memory. The queues of a process share those threads, of which there is at most one for each
/// processor.
///
/// The queue cannot overflow: it holds only completions of what was posted. Clones are handles to
/// the same queue, and one thread may post while another waits.
#[derive(Clone)]
pub struct CompletionQueue(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) waiting: Waiting,
    pub(crate) entries: Arc<engine::CompletionQueue<Completion>>,
    /// How many responders wait for their first FPDU.
    pub(crate) held: Arc<AtomicUsize>,
    taken_by_tasks: AtomicUsize,
    /// A poll in a forked child has said what is wrong.
    told_of_fork: AtomicBool,
}

impl CompletionQueue {
    /// A queue whose connections are served whatever the application is doing.
    pub fn new() -> Result<Self> {
        Self::on(simulation::shard_or(Shard::shared))
    }

    /// A queue with no thread, for an application that has its own event loop. Nothing moves, and
    /// no peer is served, unless the application polls or waits. Only a task that waits outside tokio
    /// gets it a worker thread, from then on.
    pub fn without_helper() -> Result<Self> {
        Self::on(simulation::shard_or(Shard::without_worker))
    }

    /// The next completion, if there is one. Never blocks.
    ///
    /// In a forked child, an inherited queue gives one completion with [`Error::Forked`], and no other.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        if self.has_completions()
            && let found @ Some(_) = self.0.entries.pop()
        {
            return found;
        }
        self.poll_with(engine::CompletionQueue::pop)
            .unwrap_or_else(|error| self.tell_of_fork(error))
    }

    /// Appends all the completions that there are to `out`, and gives their number. Never blocks.
    ///
    /// With many small operations this is cheaper than a [`poll`](Self::poll) for each.
    pub fn poll_all(&self, out: &mut Vec<Completion>) -> usize {
        let before = out.len();
        if self.has_completions() && self.0.entries.take_all(out) > 0 {
            return out.len() - before;
        }
        if let Err(error) = self.poll_with(|entries| (entries.take_all(out) > 0).then_some(())) {
            out.extend(self.tell_of_fork(error));
        }
        out.len() - before
    }

    /// Waits for the next completion: without limit if `timeout` is `None`.
    ///
    /// # Errors
    ///
    /// [`Error::Elapsed`], or [`Error::Forked`]. The failure of an operation is in its
    /// [`Completion::result`].
    #[inline]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        let Shared { waiting, entries, .. } = &*self.0;
        if self.has_completions()
            && let Some(completion) = entries.pop()
        {
            return Ok(completion);
        }
        waiting
            .wait(entries.on_completion(), timeout.into(), || entries.pop())?
            .ok_or_else(|| self.elapsed())
    }

    /// Waits until the queue holds a solicited message, a close or a failure, and takes nothing.
    /// Other completions gather meanwhile.
    pub fn wait_solicited(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let Shared { waiting, entries, .. } = &*self.0;
        let solicited = || entries.has_solicited().then_some(());
        waiting
            .wait(entries.on_solicited(), timeout.into(), solicited)?
            .ok_or_else(|| self.elapsed())
    }

    /// Adds a completion that belongs to no connection, and so wakes whoever waits here. Its kind
    /// is [`Kind::Watch`](crate::Kind::Watch).
    pub fn notify(&self, id: u64) {
        self.push(Completion::unattached(id, Kind::Watch, Ok(Outcome::Done), Memory::None));
    }

    /// Waits for the next completion in a task. Dropping the future loses nothing.
    pub async fn wait_async(&self) -> Result<Completion> {
        let Shared { waiting, entries, .. } = &*self.0;
        // A busy consumer yields now and then, but not in the middle of every batch.
        if self.has_completions()
            && !self.owes_budget()
            && let Some(completion) = entries.pop()
        {
            return Ok(completion);
        }
        waiting.wait_async(entries.on_completion(), || entries.pop()).await
    }

    /// [`wait_solicited`](Self::wait_solicited) in a task.
    pub async fn wait_solicited_async(&self) -> Result<()> {
        let Shared { waiting, entries, .. } = &*self.0;
        waiting.wait_async(entries.on_solicited(), || entries.has_solicited().then_some(())).await
    }

    pub(crate) fn on(shard: io::Result<Shard>) -> Result<Self> {
        let shard = shard.map_err(|cause| Error::io("creating a completion queue", cause))?;
        let (entries, held, told_of_fork) = Default::default();
        Ok(Self(Arc::new(Shared {
            waiting: Waiting::new(shard),
            entries,
            held,
            taken_by_tasks: 0.into(),
            told_of_fork,
        })))
    }

    pub(crate) fn push(&self, completion: Completion) {
        if self.0.waiting.check().is_ok() {
            self.0.entries.push(completion);
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether there is likely to be a completion, and nothing to do before it is taken.
    #[inline(always)]
    fn has_completions(&self) -> bool {
        let Shared { waiting, entries, .. } = &*self.0;
        entries.len_hint() > 0 && !waiting.shard.is_poll_overdue() && !waiting.shard.is_inherited()
    }

    #[inline(never)]
    fn poll_with<T>(
        &self,
        mut take: impl FnMut(&engine::CompletionQueue<Completion>) -> Option<T>,
    ) -> Result<Option<T>> {
        let Shared { waiting, entries, .. } = &*self.0;
        waiting.check()?;
        Ok(waiting.poll(entries.on_completion(), || take(entries)))
    }

    /// Whether this completion is one of the few that count against a task's budget.
    #[inline(always)]
    fn owes_budget(&self) -> bool {
        const COMPLETIONS_PER_UNIT: usize = 16;
        let taken = self.0.taken_by_tasks.load(Ordering::Relaxed).wrapping_add(1);
        self.0.taken_by_tasks.store(taken, Ordering::Relaxed);
        taken.is_multiple_of(COMPLETIONS_PER_UNIT)
    }

    #[cold]
    fn tell_of_fork(&self, error: Error) -> Option<Completion> {
        let first = !self.0.told_of_fork.swap(true, Ordering::Relaxed);
        first.then(|| Completion::unattached(0, Kind::Watch, Err(error), Memory::None))
    }

    fn waiting(&self) -> (&Waiting, &Signal) {
        (&self.0.waiting, self.0.entries.on_completion())
    }

    pub(crate) fn elapsed(&self) -> Error {
        Error::Elapsed { held: self.0.held.load(Ordering::Relaxed) > 0 }
    }
}

mio_source! {
    /// On each event, call [`poll`](CompletionQueue::poll) until it gives `None`. The queue keeps
    /// its own deadlines, so the loop needs no timeout for it.
    CompletionQueue
}

impl Drop for Shared {
    fn drop(&mut self) {
        // Another thread may have been in the middle of changing them at the fork.
        if self.waiting.check().is_err() {
            std::mem::forget(self.entries.clone());
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").finish_non_exhaustive()
    }
}
