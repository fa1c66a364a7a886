use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, OnceLock},
};

use iwarp_rdmap::ReceiveSource;
use parking_lot::Mutex;

use crate::{CompletionQueue, Error, Memory, PostError, Result, Sink, rnic::SharedReceives};

/// Receives that the connections of one completion queue share. See
/// [`Config::receive_queue`](crate::Config::receive_queue).
///
/// Connections that find it empty are served in turn as receives are posted. No receive is flushed
/// when one of them closes: [`Connection::watch`](crate::Connection::watch) reports that. When the
/// last handle goes, what is still posted completes with [`Outcome::Closed`](crate::Outcome::Closed).
///
/// It serves either TCP or one device, as its first connection decides. A device gives the remaining
/// receives back only once its connections are over too.
#[derive(Clone)]
pub struct ReceiveQueue(Arc<Inner>);

struct Inner {
    queue: CompletionQueue,
    depth: usize,
    receives: Receives,
    /// Once a connection has used it: the device's queue, or none for TCP. Set under the engine's lock.
    home: OnceLock<Option<SharedReceives>>,
}

/// What connections hold. It has no handle to the queue that holds them.
#[derive(Clone, Default)]
pub(crate) struct Receives(Arc<Mutex<VecDeque<(u64, Memory)>>>);

impl ReceiveQueue {
    /// A queue for up to `depth` receives, which complete on `queue`.
    pub fn new(queue: &CompletionQueue, depth: usize) -> Self {
        Self(Arc::new(Inner {
            queue: queue.clone(),
            depth,
            receives: Receives::default(),
            home: OnceLock::new(),
        }))
    }

    /// Posts a receive for the next message on any of the connections.
    pub fn receive(&self, id: u64, sink: impl Into<Sink>) -> Result<(), PostError> {
        let memory = sink.into().into_receive();
        let Inner { queue, depth, receives, home } = &*self.0;
        if let Some(error) = memory.flaw().map(Error::Invalid) {
            return Err(PostError { error, memory });
        }
        let mut locked = queue.reactor().lock();
        if let Some(Some(offloaded)) = home.get() {
            return offloaded.post(id, memory);
        }
        let mut posted = receives.0.lock();
        if posted.len() >= *depth {
            let error = Error::QueueFull;
            return Err(PostError { error, memory });
        }
        posted.push_back((id, memory));
        drop(posted);
        let inner = &mut *locked;
        inner.state.feed_starved(&mut inner.io, || !receives.0.lock().is_empty());
        Ok(())
    }

    /// The receives, for a TCP connection on `queue`.
    pub(crate) fn source(&self, queue: &CompletionQueue) -> Result<Receives> {
        self.check_queue(queue)?;
        let _no_move_meanwhile = self.0.home.get().is_none().then(|| queue.reactor().lock());
        match self.0.home.get_or_init(|| None) {
            None => Ok(self.0.receives.clone()),
            Some(_) => Err(ELSEWHERE),
        }
    }

    /// The receives, for an offloaded connection on `queue`. The first moves them to the device's
    /// queue that `create` gives.
    pub(crate) fn on_device(
        &self,
        queue: &CompletionQueue,
        create: impl FnOnce(usize) -> Result<SharedReceives>,
    ) -> Result<SharedReceives> {
        self.check_queue(queue)?;
        let mut locked = queue.reactor().lock();
        if let Some(home) = self.0.home.get() {
            return home.clone().ok_or(ELSEWHERE);
        }
        let shared = create(self.0.depth)?;
        for (id, memory) in self.0.receives.0.lock().drain(..) {
            if let Err(PostError { error, memory }) = shared.post(id, memory) {
                locked.state.completions.push_unclaimed(id, Err(error), memory);
                locked.io.changed = true;
            }
        }
        self.0.home.get_or_init(|| Some(shared.clone()));
        Ok(shared)
    }

    /// Whether a connection on this device could draw on the queue.
    pub(crate) fn can_live_on(&self, device: &str) -> bool {
        let home = self.0.home.get();
        home.is_none_or(|home| home.as_ref().is_some_and(|it| it.is_on(device)))
    }

    pub(crate) fn depth(&self) -> usize {
        self.0.depth
    }

    fn check_queue(&self, queue: &CompletionQueue) -> Result<()> {
        match self.0.queue.is(queue) {
            true => Ok(()),
            false => Err(Error::Invalid("the receive queue belongs to another completion queue")),
        }
    }
}

const ELSEWHERE: Error = Error::Invalid("the receive queue already serves another back end");

impl ReceiveSource<Memory> for Receives {
    fn take(&mut self) -> Option<(u64, Memory)> {
        self.0.lock().pop_front()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut locked = self.queue.reactor().lock();
        let offloaded = self.home.take().flatten().map(SharedReceives::release);
        for (id, memory) in self.receives.0.lock().drain(..).chain(offloaded.unwrap_or_default()) {
            locked.state.completions.push_unused(id, memory);
            locked.io.changed = true;
        }
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue").field("depth", &self.0.depth).finish_non_exhaustive()
    }
}
