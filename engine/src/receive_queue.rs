//! Receives that several queue pairs draw on.

use std::{
    collections::VecDeque,
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use iwarp_rdmap::ReceiveSource;

use crate::{queue_pair::Resume, sync::Mutex};

/// A shared receive queue. Queue pairs that find it empty are served in turn as receives are posted.
pub struct SharedReceiveQueue<B> {
    state: Mutex<State<B>>,
    depth: usize,
}

struct State<B> {
    receives: VecDeque<(u64, B)>,
    /// The queue pairs that found it empty, longest first.
    waiting: VecDeque<Weak<Taker>>,
}

/// One queue pair's attachment.
struct Source<B>(Arc<SharedReceiveQueue<B>>, Arc<Taker>);

struct Taker {
    queue_pair: Weak<dyn Resume>,
    /// It is in `waiting`. Changed under the queue's lock.
    queued: AtomicBool,
}

impl<B: Send + 'static> SharedReceiveQueue<B> {
    /// A queue for up to `depth` receives.
    pub fn new(depth: usize) -> Self {
        Self {
            state: Mutex::new(State { receives: VecDeque::new(), waiting: VecDeque::new() }),
            depth,
        }
    }

    /// Adds a receive, or hands its buffer back if the queue is full. The caller must hold no lock.
    pub fn post(&self, id: u64, buffer: B) -> Result<(), B> {
        let mut state = self.state.lock();
        if state.receives.len() >= self.depth {
            return Err(buffer);
        }
        state.receives.push_back((id, buffer));
        // One that has failed meanwhile takes nothing, and then it is the next one's turn.
        while !state.receives.is_empty()
            && let Some(taker) = state.waiting.pop_front()
        {
            let Some(taker) = taker.upgrade() else { continue };
            taker.queued.store(false, Ordering::Relaxed);
            drop(state);
            taker.queue_pair.upgrade().inspect(|queue_pair| queue_pair.resume());
            state = self.state.lock();
        }
        Ok(())
    }

    /// How many receives are posted.
    pub fn posted(&self) -> usize {
        self.state.lock().receives.len()
    }

    /// Lends `f` each buffer, under the queue's lock.
    pub fn for_each(&self, f: impl FnMut(&mut B)) {
        self.state.lock().receives.iter_mut().map(|(_, buffer)| buffer).for_each(f);
    }

    /// Takes out every receive.
    pub fn drain(&self) -> VecDeque<(u64, B)> {
        std::mem::take(&mut self.state.lock().receives)
    }

    /// What the link of `queue_pair` draws on.
    pub fn source(self: &Arc<Self>, queue_pair: Weak<dyn Resume>) -> Box<dyn ReceiveSource<B>> {
        Box::new(Source(
            self.clone(),
            Arc::new(Taker { queue_pair, queued: AtomicBool::new(false) }),
        ))
    }
}

impl<B: Send> ReceiveSource<B> for Source<B> {
    fn take(&mut self) -> Option<(u64, B)> {
        let mut state = self.0.state.lock();
        let receive = state.receives.pop_front();
        if receive.is_none() && !self.1.queued.swap(true, Ordering::Relaxed) {
            // Connections may come and go for ever without a receive being posted.
            if state.waiting.len() == state.waiting.capacity() {
                state.waiting.retain(|taker| taker.strong_count() > 0);
            }
            state.waiting.push_back(Arc::downgrade(&self.1));
        }
        receive
    }
}

impl<B> fmt::Debug for SharedReceiveQueue<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("depth", &self.depth).finish_non_exhaustive()
    }
}
