use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock},
};

use iwarp_engine::{SharedReceiveQueue, rdmap::Kind};

use crate::{
    completion::{Completion, Outcome},
    error::{Error, Result},
    memory::{Memory, PostError, Posted, Sink},
    offload::SharedReceives,
    queue::CompletionQueue,
};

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
    receives: Arc<SharedReceiveQueue<Posted>>,
    /// Once a connection has used it: the device's queue, or none for TCP.
    home: OnceLock<Option<SharedReceives>>,
    /// Held to set `home`, and to post before it is set.
    homeless: Mutex<()>,
}

impl ReceiveQueue {
    /// A queue for up to `depth` receives, which complete on `queue`.
    pub fn new(queue: &CompletionQueue, depth: usize) -> Self {
        let (queue, receives) = (queue.clone(), Arc::new(SharedReceiveQueue::new(depth)));
        Self(Arc::new(Inner {
            queue,
            depth,
            receives,
            home: OnceLock::new(),
            homeless: Mutex::new(()),
        }))
    }

    /// Posts a receive for the next message on any of the connections.
    pub fn receive(&self, id: u64, sink: impl Into<Sink>) -> Result<(), PostError> {
        let memory = sink.into().into_receive()?;
        let Inner { queue, receives, home, homeless, .. } = &*self.0;
        if let Err(error) = queue.0.waiting.check() {
            return Err(PostError { error, memory });
        }
        let _no_move_meanwhile =
            home.get().is_none().then(|| homeless.lock()).filter(|_| home.get().is_none());
        let posted = match home.get() {
            Some(Some(offloaded)) => offloaded.post(id, memory.into()).map_err(refused),
            _ => (receives.post(id, memory.into()))
                .map_err(|memory| PostError { error: Error::QueueFull, memory }),
        };
        posted.map_err(|it| it.map(Posted::into_memory))
    }

    /// The receives, for a TCP connection on `queue`.
    pub(crate) fn over_tcp(
        &self,
        queue: &CompletionQueue,
    ) -> Result<&Arc<SharedReceiveQueue<Posted>>> {
        self.check_queue(queue)?;
        let _no_post_meanwhile = self.0.homeless.lock();
        match self.0.home.get_or_init(|| None) {
            None => Ok(&self.0.receives),
            Some(_) => Err(ELSEWHERE),
        }
    }

    /// The receives, for an offloaded connection on `queue`. The first moves them to the device's
    /// queue that `create` gives.
    #[cfg(feature = "rnic")]
    pub(crate) fn on_device(
        &self,
        queue: &CompletionQueue,
        create: impl FnOnce(usize) -> Result<SharedReceives>,
    ) -> Result<SharedReceives> {
        self.check_queue(queue)?;
        let homeless = self.0.homeless.lock();
        if let Some(home) = self.0.home.get() {
            return home.clone().ok_or(ELSEWHERE);
        }
        let shared = create(self.0.depth)?;
        let receives = self.0.receives.drain().into_iter();
        let failures: Vec<_> = receives
            .filter_map(|(id, it)| Some((id, refused(shared.post(id, it).err()?))))
            .collect();
        self.0.home.get_or_init(|| Some(shared.clone()));
        drop(homeless);
        for (id, PostError { error, memory }) in failures {
            self.0.give_back(id, Err(error), memory.into_memory());
        }
        Ok(shared)
    }

    /// Whether a connection on this device could draw on the queue.
    #[cfg(feature = "rnic")]
    pub(crate) fn can_live_on(&self, device: &str) -> bool {
        let home = self.0.home.get();
        home.is_none_or(|home| home.as_ref().is_some_and(|it| it.is_on(device)))
    }

    #[cfg(feature = "rnic")]
    pub(crate) fn depth(&self) -> usize {
        self.0.depth
    }

    fn check_queue(&self, queue: &CompletionQueue) -> Result<()> {
        self.0.queue.0.waiting.check()?;
        match self.0.queue.is(queue) {
            true => Ok(()),
            false => Err(Error::Invalid("the receive queue belongs to another completion queue")),
        }
    }
}

/// The back end has a type of its own for this.
fn refused(refused: impl Into<PostError<Posted>>) -> PostError<Posted> {
    refused.into()
}

const ELSEWHERE: Error = Error::Invalid("the receive queue already serves another back end");

impl Inner {
    fn give_back(&self, id: u64, result: Result<Outcome>, memory: Memory) {
        self.queue.push(Completion::unattached(id, Kind::Receive, result, memory));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.queue.0.waiting.check().is_err() {
            return std::mem::forget((self.home.take(), self.receives.clone()));
        }
        let offloaded = self.home.take().flatten().map(SharedReceives::release);
        for (id, posted) in self.receives.drain().into_iter().chain(offloaded.unwrap_or_default()) {
            self.give_back(id, Ok(Outcome::Closed), posted.into_memory());
        }
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue").field("depth", &self.0.depth).finish_non_exhaustive()
    }
}
