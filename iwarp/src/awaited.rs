//! The results of the operations that futures wait for, kept under their connection's lock.

use std::{collections::VecDeque, mem, task::Waker};

use slab::Slab;

use crate::{completion::Outcome, error::Result, memory::Memory};

/// One connection's futures.
///
/// Receives are not tied to theirs: each message goes to the oldest future that is left, so dropping one
/// loses no message and changes no order. There are always as many receives posted as there are
/// `receivers` and `spare_receives`.
#[derive(Default)]
pub(crate) struct Awaited {
    slots: Slab<Slot>,
    receivers: VecDeque<Key>,
    spare_receives: usize,
    /// Messages that came when no future wanted one.
    unclaimed: VecDeque<Ended>,
    tickets: u64,
    /// How many futures have been woken, and have not yet come for their results.
    woken: usize,
    /// For each future that has its result, what to wake once the lock is released.
    pub(crate) wakers: Vec<Option<Waker>>,
    /// What to drop then.
    pub(crate) garbage: Vec<Held>,
}

/// Names a future. Keys sort in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    ticket: u64,
    index: u32,
    is_receive: bool,
}

/// What the id of a future's operation stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The future at this index.
    Slot(u32),
    /// The oldest future of a receive.
    Receiver,
    /// The Send of a call, whose receive tells how it ended.
    Nowhere,
}

/// How a future's operations ended.
#[derive(Debug)]
pub(crate) struct Ended {
    /// The first failure, or else the last outcome.
    pub(crate) result: Result<Outcome>,
    pub(crate) memory: Memory,
    /// In place of `memory`, if there were several.
    pub(crate) list: Option<Box<List>>,
}

/// The memory of a list of operations.
#[derive(Debug, Default)]
pub(crate) struct List {
    pub(crate) posted: Vec<Memory>,
    pub(crate) refused: Vec<Memory>,
}

/// Something of the application's, which must not be dropped under a lock.
pub(crate) type Held = Box<dyn Send>;

struct Slot {
    unfinished: usize,
    ended: Ended,
    future: Future,
}

enum Future {
    Unpolled,
    Waiting(Waker),
    Woken,
    /// With what must outlast the operation.
    Dropped(Option<Held>),
}

/// The top 16 bits of the ids that futures use.
const RESERVED: u64 = 0xfffe << 48;
const RECEIVER: u64 = RESERVED | 1 << 32;
const NOWHERE: u64 = RESERVED | 2 << 32;

impl Awaited {
    /// Adds a future of `count` operations, whose memory comes back as a `list` or alone.
    #[inline]
    pub(crate) fn add(&mut self, count: usize, list: bool) -> Key {
        let ended = Ended { list: list.then(Box::default), ..Ended::of(Ok(Outcome::Done)) };
        let index = self.slots.insert(Slot { unfinished: count, ended, future: Future::Unpolled });
        Key { index: index as u32, ..self.unused_key() }
    }

    /// Adds the future of a receive, and gives whether it needs one to be posted.
    #[inline]
    pub(crate) fn add_receiver(&mut self) -> (Key, bool) {
        let key = Key { is_receive: true, ..self.add(1, false) };
        if let Some(ended) = self.unclaimed.pop_front() {
            self.end(key.index, ended.result, ended.memory);
            return (key, false);
        }
        self.receivers.push_back(key);
        let posts = self.spare_receives == 0;
        self.spare_receives -= usize::from(!posts);
        (key, posts)
    }

    /// A key of no future, that sorts after all others so far.
    #[inline]
    pub(crate) fn unused_key(&mut self) -> Key {
        self.tickets += 1;
        Key { ticket: self.tickets, index: u32::MAX, is_receive: false }
    }

    /// Notes the end of a posted operation.
    #[inline]
    pub(crate) fn complete(&mut self, route: Route, result: Result<Outcome>, memory: Memory) {
        match route {
            Route::Slot(index) => self.end(index, result, memory),
            Route::Receiver => match self.receivers.pop_front() {
                Some(key) => self.end(key.index, result, memory),
                None => {
                    self.spare_receives = self.spare_receives.saturating_sub(1);
                    self.unclaimed.push_back(Ended { memory, ..Ended::of(result) });
                }
            },
            Route::Nowhere => self.discard(memory),
        }
    }

    /// Notes that an operation which was made for `key` could not be posted.
    #[cold]
    pub(crate) fn refuse(&mut self, key: Key, result: Result<Outcome>, memory: Memory) {
        if key.is_receive {
            return match self
                .receivers
                .binary_search(&key)
                .ok()
                .and_then(|at| self.receivers.remove(at))
            {
                Some(key) => self.end(key.index, result, memory),
                None => self.complete(Route::Receiver, result, memory),
            };
        }
        let Some(slot) = self.slots.get_mut(key.index as usize) else {
            return self.discard(memory);
        };
        match &mut slot.ended.list {
            Some(list) => list.refused.push(memory),
            None => slot.ended.memory = memory,
        }
        self.count_down(key.index, result);
    }

    #[inline]
    pub(crate) fn has_ended(&self, key: Key) -> bool {
        self.slots[key.index as usize].unfinished == 0
    }

    pub(crate) fn is_dropped(&self, route: Route) -> bool {
        let Route::Slot(index) = route else { return false };
        self.slots.get(index as usize).is_some_and(|slot| matches!(slot.future, Future::Dropped(_)))
    }

    /// The result, if it is in. That is the last use of `key`.
    #[inline]
    pub(crate) fn take(&mut self, key: Key) -> Option<Ended> {
        self.has_ended(key).then(|| {
            let slot = self.slots.remove(key.index as usize);
            self.woken -= usize::from(matches!(slot.future, Future::Woken));
            slot.ended
        })
    }

    /// Whether the result will wake the task of `waker`.
    #[inline]
    pub(crate) fn will_wake(&self, key: Key, waker: &Waker) -> bool {
        matches!(&self.slots[key.index as usize].future, Future::Waiting(it) if it.will_wake(waker))
    }

    /// Has the result wake `waker`. Gives the one that it replaces.
    #[inline]
    pub(crate) fn register(&mut self, key: Key, waker: Waker) -> Option<Waker> {
        match mem::replace(&mut self.slots[key.index as usize].future, Future::Waiting(waker)) {
            Future::Waiting(former) => Some(former),
            _ => None,
        }
    }

    /// Whether tasks are about to come for results, and so perhaps to post more.
    #[inline]
    pub(crate) fn expects_tasks(&self) -> bool {
        self.woken > 0
    }

    /// Forgets a future that was dropped. `held` stays for as long as its operations do, unless they were
    /// `cancelled` before they were posted.
    pub(crate) fn abandon(&mut self, key: Key, cancelled: bool, held: Option<Held>) {
        if let Some(ended) = self.take(key) {
            match key.is_receive {
                true => self.pass_on(ended),
                false => self.discard(ended),
            }
            return self.garbage.extend(held);
        }
        let index = key.index as usize;
        let former = mem::replace(&mut self.slots[index].future, Future::Dropped(held));
        self.discard(former);
        if let Ok(at) = self.receivers.binary_search(&key) {
            self.receivers.remove(at);
            self.spare_receives += usize::from(!cancelled);
        }
        if cancelled || key.is_receive {
            let slot = self.slots.remove(index);
            self.discard(slot);
        }
    }

    /// Lets go of what dropped futures have left, since that may itself keep the connection in being.
    pub(crate) fn release_held(&mut self) {
        for (_, slot) in &mut self.slots {
            if let Future::Dropped(held) = &mut slot.future {
                self.garbage.extend(held.take());
            }
        }
        let unclaimed = mem::take(&mut self.unclaimed);
        self.discard(unclaimed);
    }

    /// Drops `value` once the lock is released.
    #[cold]
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.garbage.push(Box::new(value));
    }

    pub(crate) fn trim(&mut self) {
        self.slots.shrink_to_fit();
        self.receivers.shrink_to_fit();
        self.wakers.shrink_to_fit();
    }

    /// Gives a message whose future was dropped to the next.
    fn pass_on(&mut self, ended: Ended) {
        match self.receivers.pop_front() {
            Some(next) => {
                self.spare_receives += 1;
                self.end(next.index, ended.result, ended.memory);
            }
            None => self.unclaimed.push_front(ended),
        }
    }

    #[inline]
    fn end(&mut self, index: u32, result: Result<Outcome>, memory: Memory) {
        // The application may have posted a reserved id itself.
        let Some(slot) = self.slots.get_mut(index as usize).filter(|slot| slot.unfinished > 0)
        else {
            return self.discard(memory);
        };
        match &mut slot.ended.list {
            Some(list) => list.posted.push(memory),
            None => slot.ended.memory = memory,
        }
        self.count_down(index, result);
    }

    #[inline]
    fn count_down(&mut self, index: u32, result: Result<Outcome>) {
        let slot = &mut self.slots[index as usize];
        if slot.ended.result.is_ok() {
            slot.ended.result = result;
        }
        slot.unfinished -= 1;
        if slot.unfinished > 0 {
            return;
        }
        match mem::replace(&mut slot.future, Future::Unpolled) {
            Future::Waiting(waker) => {
                slot.future = Future::Woken;
                self.woken += 1;
                self.wakers.push(Some(waker));
            }
            Future::Dropped(held) => {
                let slot = self.slots.remove(index as usize);
                self.discard((held, slot));
            }
            Future::Unpolled | Future::Woken => self.wakers.push(None),
        }
    }
}

impl Key {
    /// The id to post the future's operations with.
    #[inline]
    pub(crate) fn id(self) -> u64 {
        if self.is_receive { RECEIVER } else { RESERVED | u64::from(self.index) }
    }
}

impl Route {
    /// The id of [`Self::Nowhere`].
    pub(crate) const NOWHERE: u64 = NOWHERE;

    #[inline(always)]
    pub(crate) fn of(id: u64) -> Option<Self> {
        match id {
            RECEIVER => Some(Self::Receiver),
            NOWHERE => Some(Self::Nowhere),
            _ => (id >> 32 == RESERVED >> 32).then_some(Self::Slot(id as u32)),
        }
    }
}

impl Ended {
    #[inline]
    pub(crate) fn of(result: Result<Outcome>) -> Self {
        Self { result, memory: Memory::None, list: None }
    }
}
