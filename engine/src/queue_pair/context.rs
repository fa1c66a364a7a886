//! What a queue pair lends to its link.

use std::{
    fmt,
    sync::{Arc, Weak},
    task::Waker,
    time::Instant,
};

use crate::{
    completion_queue::{Added, CompletionQueue, Entry, Producer},
    shard::{Registration, Turn},
};

/// A link's way to its shard and to its completion queues.
#[derive(Debug)]
pub struct Context<'a, C, B> {
    /// The part that does not depend on the front's types.
    pub io: Io<'a>,
    pub(super) queues: &'a [Arc<CompletionQueue<C>>; 2],
    pub(super) output: &'a mut Output<B>,
}

/// A link's way to its shard.
pub struct Io<'a> {
    /// For watching descriptors.
    pub registration: &'a Registration,
    /// Who is driving.
    pub turn: Turn,
    /// To be set on work that a card would have done without being asked: serving the peer's Writes,
    /// Reads and atomics, and sending.
    pub found_work: bool,
    pub(super) queue_pair: &'a Weak<dyn Resume>,
    pub(super) deferred: &'a mut Vec<Deferred>,
}

/// A queue pair, for those who have something that it waits for.
pub trait Resume: Send + Sync {
    /// Has its link look for work now. The caller must hold no lock.
    fn resume(&self);
}

/// Takes what a link has finished. It may hold a completion queue's lock.
pub struct Completions<'a, C, B> {
    queues: &'a [Arc<CompletionQueue<C>>; 2],
    output: &'a mut Output<B>,
    producer: Option<(Queue, Producer<'a, C>)>,
}

/// One of a queue pair's two work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

/// What a link has produced, for when its lock is released.
#[derive(Debug)]
pub(super) struct Output<B> {
    /// By [`Queue`].
    pub(super) added: [Added; 2],
    pub(super) count: usize,
    pub(super) released: Vec<Released<B>>,
}

/// What may run the application's code.
#[derive(Debug)]
pub(super) enum Released<B> {
    Buffer(B),
    Waker(Waker),
}

pub(super) type Deferred = Box<dyn FnOnce() + Send>;

impl<C: Entry, B> Context<'_, C, B> {
    /// Lends `f` the completion queues. It must make no system call.
    #[inline(always)]
    pub fn complete<T>(&mut self, f: impl FnOnce(&mut Completions<'_, C, B>) -> T) -> T {
        f(&mut Completions { queues: self.queues, output: self.output, producer: None })
    }
}

impl Io<'_> {
    /// The present, by the shard's clock.
    #[inline]
    pub fn now(&self) -> Instant {
        self.registration.shard().now()
    }

    /// The queue pair.
    pub fn queue_pair(&self) -> Weak<dyn Resume> {
        self.queue_pair.clone()
    }

    /// Runs `code`, which may be the application's, once the queue pair is unlocked.
    pub fn defer(&mut self, code: impl FnOnce() + Send + 'static) {
        self.deferred.push(Box::new(code));
    }
}

impl<C: Entry, B> Completions<'_, C, B> {
    /// Adds a completion of `queue`.
    #[inline(always)]
    pub fn push(&mut self, queue: Queue, completion: C) {
        self.push_with(queue, completion, |_| {});
    }

    /// Adds `blank`, and has `fill` complete it where it lies. Moving a large struct that was just
    /// written field by field stalls the processor.
    #[inline(always)]
    pub fn push_with(&mut self, queue: Queue, blank: C, fill: impl FnOnce(&mut C)) {
        if self.producer.as_ref().is_none_or(|(locked, _)| *locked != queue) {
            // The two may be one.
            self.producer = None;
        }
        let queues = self.queues;
        let (_, producer) =
            self.producer.get_or_insert_with(|| (queue, queues[queue as usize].producer()));
        let added = &mut self.output.added[queue as usize];
        *added = producer.push(blank, fill).max(*added);
        self.output.count += 1;
    }

    /// Drops the memory of an operation that has no completion, once no lock is held.
    #[inline]
    pub fn release(&mut self, buffer: B) {
        self.output.released.push(Released::Buffer(buffer));
    }

    /// Counts a completion that the front keeps for a task, and wakes that once no lock is held.
    #[inline]
    pub fn wake(&mut self, waker: Option<Waker>) {
        self.output.released.extend(waker.map(Released::Waker));
        self.output.count += 1;
    }
}

impl<B> Released<B> {
    #[inline]
    pub(super) fn finish(self) {
        match self {
            Self::Buffer(buffer) => drop(buffer),
            Self::Waker(waker) => waker.wake(),
        }
    }
}

impl fmt::Debug for Io<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Io").field("turn", &self.turn).finish_non_exhaustive()
    }
}

impl<C, B> fmt::Debug for Completions<'_, C, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completions").finish_non_exhaustive()
    }
}
