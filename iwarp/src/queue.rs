use std::{fmt, sync::Arc, time::Duration};

use crate::{
    Completion, ConnectionId, Error, Outcome, Result,
    engine::Engine,
    reactor::{Reactor, mio_source, spawn_helper},
    sim::Clock,
};

/// Where the operations of any number of connections complete, and what drives those connections.
///
/// A thread that polls or waits here does the I/O itself. When none has for 2 to 5 ms, a
/// helper thread takes over, so that the peer's Reads and Writes are served while the application
/// is busy or asleep. Queues share no lock, so one queue for each thread scales best.
///
/// The queue cannot overflow: it holds only completions of what was posted. Clones are handles to
/// the same queue, and one thread may post while another waits.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Owner>);

/// The application's hold on the reactor, as opposed to the helper's.
struct Owner(Arc<Reactor<Engine>>);

impl CompletionQueue {
    /// A queue with a helper thread.
    pub fn new() -> Result<Self> {
        Self::create(true, None)
    }

    /// A queue with no thread, for an application that has its own event loop. Nothing moves, and
    /// no peer is served, unless the application polls or waits.
    pub fn without_helper() -> Result<Self> {
        Self::create(false, None)
    }

    /// The next completion, if there is one. Never blocks.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        let mut locked = self.reactor().lock();
        locked.poll(|engine| engine.can_pop().then_some(()))?;
        locked.state.completions.pop()
    }

    /// Appends all the completions that there are to `out`, and gives their number. Never blocks.
    ///
    /// With many small operations this is cheaper than a [`poll`](Self::poll) for each.
    pub fn poll_all(&self, out: &mut Vec<Completion>) -> usize {
        let mut locked = self.reactor().lock();
        let ready = locked.poll(|engine| engine.can_pop().then_some(()));
        ready.map_or(0, |()| locked.state.completions.take_all(out))
    }

    /// Waits for the next completion: without limit if `timeout` is `None`.
    ///
    /// # Errors
    ///
    /// [`Error::Elapsed`] only. The failure of an operation is in its [`Completion::result`].
    #[inline]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        self.reactor().wait(timeout.into(), Engine::pop).ok_or_else(|| self.elapsed())
    }

    /// Waits until the queue holds a solicited message, a close or a failure, and takes nothing.
    /// Other completions gather meanwhile.
    pub fn wait_solicited(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.reactor().wait(timeout.into(), urgent).ok_or_else(|| self.elapsed())
    }

    /// Adds a completion that belongs to no connection, and so wakes whoever waits here. Its kind
    /// is [`Kind::Watch`](crate::Kind::Watch).
    pub fn notify(&self, id: u64) {
        let mut locked = self.reactor().lock();
        locked.state.completions.push_watch(id, ConnectionId::NONE, Ok(Outcome::Done));
        locked.io.changed = true;
    }

    /// Waits for the next completion on tokio. Dropping the future loses nothing.
    ///
    /// A queue stays with the first runtime that waits on it, and fails once that is gone.
    #[cfg(feature = "tokio")]
    pub async fn wait_async(&self) -> Result<Completion> {
        self.reactor().wait_async(Engine::pop).await
    }

    /// [`wait_solicited`](Self::wait_solicited) on tokio.
    #[cfg(feature = "tokio")]
    pub async fn wait_solicited_async(&self) -> Result<()> {
        self.reactor().wait_async(urgent).await
    }

    pub(crate) fn create(helper: bool, clock: Option<Arc<dyn Clock>>) -> Result<Self> {
        let failed = |cause| Error::io("creating a completion queue", cause);
        let reactor = Arc::new(Reactor::new(Engine::default(), helper, clock).map_err(failed)?);
        spawn_helper(&reactor).map_err(failed)?;
        Ok(Self(Arc::new(Owner(reactor))))
    }

    #[inline]
    pub(crate) fn reactor(&self) -> &Reactor<Engine> {
        &self.0.0
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    fn elapsed(&self) -> Error {
        self.reactor().lock().state.elapsed()
    }
}

mio_source! {
    /// On each event, call [`poll`](CompletionQueue::poll) until it gives `None`. The queue keeps
    /// its own deadlines, so the loop needs no timeout for it.
    CompletionQueue
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").finish_non_exhaustive()
    }
}

fn urgent(engine: &mut Engine) -> Option<()> {
    engine.completions.has_urgent().then_some(())
}
