//! Completions between the queue pairs that make them and the application that takes them.

use std::{collections::VecDeque, fmt, mem};

use crate::{
    signal::Signal,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

/// A passive queue of completions. It has no thread and no descriptor, and never overflows.
pub struct CompletionQueue<T> {
    entries: Mutex<Entries<T>>,
    /// Copies of what is under the lock, for callers whom a stale answer does no harm.
    len: AtomicUsize,
    took_many: AtomicBool,
    any: Signal,
    solicited: Signal,
}

/// What a completion queue needs to know of its entries.
pub trait Entry: Send + 'static {
    /// Whether it is a solicited event (RFC 5040 section 5.3), a close or a failure.
    fn is_solicited(&self) -> bool;
}

/// The lock on a queue, for adding to it.
pub(crate) struct Producer<'a, T> {
    queue: &'a CompletionQueue<T>,
    entries: MutexGuard<'a, Entries<T>>,
}

/// Which of a queue's signals are due once no lock is held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Added {
    #[default]
    Nothing,
    Unsolicited,
    Solicited,
}

struct Entries<T> {
    queue: VecDeque<T>,
    solicited: usize,
}

impl<T: Entry> CompletionQueue<T> {
    /// An empty queue.
    pub fn new() -> Self {
        Self {
            entries: Mutex::new(Entries { queue: VecDeque::new(), solicited: 0 }),
            len: AtomicUsize::new(0),
            took_many: AtomicBool::new(false),
            any: Signal::default(),
            solicited: Signal::default(),
        }
    }

    /// How many completions there were a moment ago. It takes no lock, so it is not what to look at
    /// between registering with a signal and sleeping.
    #[inline]
    pub fn len_hint(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    /// The oldest completion.
    #[inline(always)]
    pub fn pop(&self) -> Option<T> {
        let mut entries = self.entries.lock();
        self.note_taken(entries.queue.len().checked_sub(1)?, 1);
        entries.pop()
    }

    /// Gives `f` the oldest completions, up to `limit`, under the queue's lock. Gives how many.
    #[inline]
    pub fn pop_each(&self, limit: usize, f: impl FnMut(T)) -> usize {
        let mut entries = self.entries.lock();
        let count = entries.queue.len().min(limit);
        self.note_taken(entries.queue.len() - count, count);
        std::iter::from_fn(|| entries.pop()).take(count).for_each(f);
        count
    }

    /// Appends every completion to `out`, and gives how many.
    pub fn take_all(&self, out: &mut Vec<T>) -> usize {
        let mut entries = self.entries.lock();
        let count = entries.queue.len();
        self.note_taken(0, count);
        entries.solicited = 0;
        if out.is_empty() && count > 0 {
            // The two trade allocations, and no completion moves.
            *out = mem::replace(&mut entries.queue, mem::take(out).into()).into();
        } else {
            out.extend(entries.queue.drain(..));
        }
        count
    }

    /// Keeps the completions that `keep` chooses, under the queue's lock.
    pub fn retain(&self, keep: impl FnMut(&T) -> bool) {
        let mut entries = self.entries.lock();
        entries.queue.retain(keep);
        entries.solicited = entries.queue.iter().filter(|entry| entry.is_solicited()).count();
        self.len.store(entries.queue.len(), Ordering::Relaxed);
    }

    /// Whether the queue holds a [solicited](Entry::is_solicited) entry.
    pub fn has_solicited(&self) -> bool {
        self.entries.lock().solicited > 0
    }

    /// Adds a completion that no queue pair made. The caller must hold no lock.
    pub fn push(&self, entry: T) {
        let added = self.producer().push(entry, |_| {});
        self.announce(added);
    }

    /// Notified when a completion is added.
    pub fn on_completion(&self) -> &Signal {
        &self.any
    }

    /// Notified when a [solicited](Entry::is_solicited) one is.
    pub fn on_solicited(&self) -> &Signal {
        &self.solicited
    }

    /// Whether the application has no completion to look at, but for one that it took last.
    #[inline]
    pub(crate) fn is_caught_up(&self) -> bool {
        self.len_hint() == 0 && !self.took_many.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn producer(&self) -> Producer<'_, T> {
        Producer { queue: self, entries: self.entries.lock() }
    }

    #[inline]
    pub(crate) fn announce(&self, added: Added) {
        if added >= Added::Unsolicited {
            self.any.notify();
        }
        if added == Added::Solicited {
            self.solicited.notify();
        }
    }

    #[inline]
    fn note_taken(&self, left: usize, taken: usize) {
        if taken > 0 {
            self.len.store(left, Ordering::Relaxed);
            self.took_many.store(taken > 1, Ordering::Relaxed);
        }
    }
}

impl<T: Entry> Default for CompletionQueue<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for CompletionQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len).finish_non_exhaustive()
    }
}

impl<T: Entry> Producer<'_, T> {
    /// Adds `entry`, and has `finish` fill it in where it lies.
    #[inline(always)]
    pub(crate) fn push(&mut self, entry: T, finish: impl FnOnce(&mut T)) -> Added {
        let entry = self.entries.queue.push_back_mut(entry);
        finish(entry);
        let solicited = entry.is_solicited();
        self.entries.solicited += usize::from(solicited);
        if solicited { Added::Solicited } else { Added::Unsolicited }
    }
}

impl<T> Drop for Producer<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.queue.len.store(self.entries.queue.len(), Ordering::Relaxed);
    }
}

impl<T: Entry> Entries<T> {
    #[inline(always)]
    fn pop(&mut self) -> Option<T> {
        if self.solicited > 0 {
            self.solicited -= usize::from(self.queue.front()?.is_solicited());
        }
        self.queue.pop_front()
    }
}
