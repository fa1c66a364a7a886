use std::{collections::VecDeque, fmt, sync::Arc};

use iwarp_rdmap::ReceiveSource;
use parking_lot::Mutex;

use crate::{
    Completion, CompletionQueue, ConnectionId, Error, Kind, Memory, Outcome, PostError, Result,
    Sink,
};

/// Receives that the connections of one completion queue share. See
/// [`Config::receive_queue`](crate::Config::receive_queue).
///
/// Connections that find it empty are served in turn as receives are posted. No receive is flushed
/// when one of them closes: [`Connection::watch`](crate::Connection::watch) reports that. When the
/// last handle goes, what is still posted completes with [`Outcome::Closed`].
#[derive(Clone)]
pub struct ReceiveQueue(Arc<Inner>);

struct Inner {
    queue: CompletionQueue,
    depth: usize,
    receives: Receives,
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
        }))
    }

    /// Posts a receive for the next message on any of the connections.
    pub fn receive(&self, id: u64, sink: impl Into<Sink>) -> Result<(), PostError> {
        let memory = sink.into().into_receive();
        let Inner {
            queue,
            depth,
            receives,
        } = &*self.0;
        let mut locked = queue.reactor().lock();
        let mut posted = receives.0.lock();
        let room = if posted.len() < *depth {
            Ok(())
        } else {
            Err(Error::QueueFull)
        };
        if let Err(error) = room.and(memory.check()) {
            return Err(PostError { error, memory });
        }
        posted.push_back((id, memory));
        drop(posted);
        let inner = &mut *locked;
        inner
            .state
            .feed_starved(&mut inner.io, || !receives.0.lock().is_empty());
        Ok(())
    }

    /// The receives, for a connection on `queue`.
    pub(crate) fn source(&self, queue: &CompletionQueue) -> Result<Receives> {
        match self.0.queue.is(queue) {
            true => Ok(self.0.receives.clone()),
            false => Err(Error::Invalid(
                "the receive queue belongs to another completion queue",
            )),
        }
    }
}

impl ReceiveSource<Memory> for Receives {
    fn take(&mut self) -> Option<(u64, Memory)> {
        self.0.lock().pop_front()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let mut locked = self.queue.reactor().lock();
        while let Some((id, mut memory)) = self.receives.take() {
            memory.set_len(0);
            let (connection, kind, result) =
                (ConnectionId::NONE, Kind::Receive, Ok(Outcome::Closed));
            locked.state.completions.push(
                Completion {
                    id,
                    connection,
                    kind,
                    result,
                    memory,
                },
                true,
            );
            locked.io.changed = true;
        }
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("depth", &self.0.depth)
            .finish_non_exhaustive()
    }
}
