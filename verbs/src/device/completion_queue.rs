//! Completion queues, and the channels that announce them.

use std::{
    mem::MaybeUninit,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed},
    },
};

use iwarp_engine::{self as engine, Caller, Shard};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    async_events::AsyncEvents,
    attributes::{MAX_CQE, ensure},
    spinning,
};
use crate::{
    events::{EventQueue, Subject},
    report::say,
};

pub(crate) struct CompletionQueue {
    pub(crate) entries: Arc<engine::CompletionQueue<Completion>>,
    pub(crate) async_events: AsyncEvents,
    /// What its channel's events are about.
    pub(crate) subject: Arc<Subject>,
    channel: Option<Arc<Channel>>,
    armed: AtomicU8,
    /// Those of its queue pairs.
    shards: Shards,
    capacity: AtomicU32,
    on_overrun: Overrun,
    overrun: AtomicBool,
}

/// What becomes of a queue that is given more completions than it was made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overrun {
    Fail,
    Ignore,
}

pub(crate) struct Completion {
    pub(crate) wc: ibv_wc,
    /// The count of a work queue's free slots, and its value once this has been polled.
    pub(crate) frees: Option<(Arc<AtomicU32>, u32)>,
}

pub(crate) struct Channel {
    pub(crate) events: EventQueue<()>,
    shards: Shards,
}

/// What a queue pair has added to a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Added {
    pub(crate) any: bool,
    pub(crate) success: bool,
    /// A solicited completion or a failure.
    pub(crate) urgent: bool,
}

/// The bits of a request for an event.
const ON_ANY: u8 = 1;
const ON_URGENT: u8 = 2;

/// A set that only grows, and is read without a lock. A process has few shards.
#[derive(Default)]
struct Shards(OnceLock<Box<(Shard, Shards)>>);

impl CompletionQueue {
    pub(crate) fn new(
        size: u32,
        channel: Option<Arc<Channel>>,
        async_events: AsyncEvents,
        on_overrun: Overrun,
    ) -> Result<Self> {
        Ok(Self {
            entries: Arc::default(),
            async_events,
            subject: Arc::default(),
            channel,
            armed: 0.into(),
            shards: Shards::default(),
            capacity: capacity_for(size)?.into(),
            on_overrun,
            overrun: false.into(),
        })
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.capacity.load(Relaxed)
    }

    pub(crate) fn resize(&self, size: u32) -> Result<()> {
        ensure(size as usize >= self.entries.len_hint())?;
        self.capacity.store(capacity_for(size)?, Relaxed);
        Ok(())
    }

    /// The shard of the first queue pair that used it.
    pub(crate) fn shard(&self) -> Option<&Shard> {
        self.shards.iter().next()
    }

    /// Has polls of this queue drive `shard`.
    pub(crate) fn add_shard(&self, shard: &Shard) {
        self.shards.insert(shard);
        self.channel.as_ref().inspect(|channel| channel.shards.insert(shard));
    }

    /// Fills the start of `out`, and gives how far.
    #[inline]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        if self.overrun.load(Relaxed) {
            return Err(Errno::EOVERFLOW);
        }
        // A program that has armed the queue looks once more, and then sleeps.
        let caller = if self.armed.load(Relaxed) != 0 { Caller::Passing } else { Caller::Polling };
        let empty = self.entries.len_hint() == 0;
        for shard in self.shards.iter().filter(|shard| empty || shard.is_poll_overdue()) {
            shard.poll(caller);
        }
        if self.entries.len_hint() == 0 {
            spinning::note_empty_poll();
            return Ok(0);
        }
        spinning::note_completion();
        let mut slots = out.iter_mut();
        Ok(self.entries.pop_each(slots.len(), |Completion { wc, frees, .. }| {
            slots.next().map(|slot| slot.write(wc));
            frees.inspect(|(freed, count)| freed.store(*count, Relaxed));
        }))
    }

    /// Asks for one event, at the next completion or the next solicited one.
    pub(crate) fn arm(&self, solicited_only: bool) {
        if self.channel.is_some() {
            self.armed.fetch_or(if solicited_only { ON_URGENT } else { ON_ANY }, Relaxed);
            // Taking the queue's lock makes any completion either raise the event or show in the next poll.
            self.entries.has_solicited();
            self.shards.release();
        }
    }

    /// Acts on new completions. It is called under their queue pair's lock, since programs count on a
    /// Send's event coming before that of the answer to it.
    #[inline]
    pub(crate) fn announce(&self, added: Added) {
        if !added.any {
            return;
        }
        let due = if added.urgent { ON_ANY | ON_URGENT } else { ON_ANY };
        if self.armed.load(Relaxed) & due != 0
            && let (1.., Some(channel)) = (self.armed.swap(0, Relaxed), &self.channel)
        {
            channel.events.push(&self.subject, ());
        }
        // Flushed work alone never overruns a queue.
        if added.success
            && self.entries.len_hint() > self.capacity() as usize
            && self.on_overrun == Overrun::Fail
        {
            self.fail();
        }
    }

    /// Drops the completions of a queue pair that is destroyed or reset.
    pub(crate) fn purge(&self, qp_num: u32) {
        self.entries.retain(|completion| completion.wc.qp_num != qp_num);
    }

    /// Raises no more events, and waits for those that the program holds.
    pub(crate) fn retire(&self) {
        if let Some(channel) = &self.channel {
            channel.events.retire(&self.subject, "ibv_ack_cq_events");
        }
        self.async_events.retire();
    }

    #[cold]
    fn fail(&self) {
        if !self.overrun.swap(true, Relaxed) {
            let capacity = self.capacity();
            say(format_args!(
                "a completion queue of {capacity} entries overran: poll it sooner, or make it larger"
            ));
            self.async_events.raise(IBV_EVENT_CQ_ERR);
        }
    }
}

impl Channel {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { events: EventQueue::new()?, shards: Shards::default() })
    }

    /// Called before a thread sleeps on the channel, where it drives nothing.
    pub(crate) fn prepare_to_sleep(&self) {
        self.shards.release();
    }
}

impl engine::Entry for Completion {
    /// The engine's signals are not used: see [`CompletionQueue::announce`].
    #[inline]
    fn is_solicited(&self) -> bool {
        false
    }
}

impl Shards {
    #[inline]
    fn iter(&self) -> impl Iterator<Item = &Shard> {
        std::iter::successors(self.0.get(), |node| node.1.0.get()).map(|node| &node.0)
    }

    fn insert(&self, shard: &Shard) {
        let (first, rest) = &**self.0.get_or_init(|| Box::new((shard.clone(), Self::default())));
        if !first.is(shard) {
            rest.insert(shard);
        }
    }

    fn release(&self) {
        self.iter().for_each(Shard::release);
    }
}

/// Cards round up too, and programs have come to lean on the slack.
fn capacity_for(size: u32) -> Result<u32> {
    ensure((1..=MAX_CQE).contains(&size)).map(|()| size.next_power_of_two())
}
