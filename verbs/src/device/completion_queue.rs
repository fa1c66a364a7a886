//! Completion queues, and the channels that announce them.

use std::{
    mem::MaybeUninit,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Wake, Waker},
};

use iwarp_engine::{self as engine, Caller, Shard, WaiterId};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    async_events::AsyncEvents,
    attributes::{MAX_CQE, ensure},
};
use crate::{
    events::{EventQueue, Subject},
    report::say,
};

pub(crate) struct CompletionQueue {
    pub(crate) entries: Arc<engine::CompletionQueue<Completion>>,
    pub(crate) async_events: AsyncEvents,
    pub(crate) notifier: Arc<Notifier>,
    /// Those of its queue pairs.
    shards: Shards,
    capacity: AtomicU32,
    on_overrun: Overrun,
    overrun: AtomicBool,
    waiter: WaiterId,
}

/// What becomes of a queue that is given more completions than it was made for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overrun {
    Fail,
    Ignore,
}

pub(crate) struct Completion {
    pub(crate) wc: ibv_wc,
    pub(crate) solicited: bool,
    /// The count of a work queue's free slots, and its value once this has been polled.
    pub(crate) frees: Option<(Arc<AtomicU32>, u32)>,
}

pub(crate) struct Channel {
    pub(crate) events: EventQueue<()>,
    shards: Shards,
}

/// One queue's part in its channel.
pub(crate) struct Notifier {
    channel: Option<Arc<Channel>>,
    pub(crate) subject: Arc<Subject>,
    armed: AtomicBool,
}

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
            notifier: Arc::new(Notifier { channel, subject: Arc::default(), armed: false.into() }),
            shards: Shards::default(),
            capacity: capacity_for(size)?.into(),
            on_overrun,
            overrun: false.into(),
            waiter: WaiterId::unique(),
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
        self.notifier.channel.as_ref().inspect(|channel| channel.shards.insert(shard));
    }

    /// Fills the start of `out`, and gives how far.
    #[inline]
    pub(crate) fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        if self.overrun.load(Relaxed) {
            return Err(Errno::EOVERFLOW);
        }
        // A program that has armed the queue looks once more, and then sleeps.
        let caller =
            if self.notifier.armed.load(Relaxed) { Caller::Passing } else { Caller::Polling };
        let empty = self.entries.len_hint() == 0;
        for shard in self.shards.iter().filter(|shard| empty || shard.is_poll_overdue()) {
            shard.poll(caller);
        }
        if self.entries.len_hint() == 0 {
            return Ok(0);
        }
        let mut slots = out.iter_mut();
        Ok(self.entries.pop_each(slots.len(), |Completion { wc, frees, .. }| {
            slots.next().map(|slot| slot.write(wc));
            frees.inspect(|(freed, count)| freed.store(*count, Relaxed));
        }))
    }

    /// Asks for one event, at the next completion or the next solicited one.
    pub(crate) fn arm(&self, solicited_only: bool) {
        if self.notifier.channel.is_none() {
            return;
        }
        let (any, solicited) = (self.entries.on_completion(), self.entries.on_solicited());
        if !self.notifier.armed.swap(true, Relaxed) {
            // The last event came through one signal, and may have left the other registered.
            any.unregister(self.waiter);
        }
        let signal = if solicited_only { solicited } else { any };
        signal.register(self.waiter, &Waker::from(self.notifier.clone()));
        // Taking the queue's lock makes any completion either raise the event or show in the next poll.
        self.entries.has_solicited();
        self.shards.release();
    }

    /// Called after work has succeeded. Flushed work alone never overruns a queue.
    #[inline]
    pub(crate) fn check_overrun(&self) {
        if self.entries.len_hint() > self.capacity() as usize && self.on_overrun == Overrun::Fail {
            self.fail();
        }
    }

    /// Drops the completions of a queue pair that is destroyed or reset.
    pub(crate) fn purge(&self, qp_num: u32) {
        self.entries.retain(|completion| completion.wc.qp_num != qp_num);
    }

    /// Raises no more events, and waits for those that the program holds.
    pub(crate) fn retire(&self) {
        if let Some(channel) = &self.notifier.channel {
            channel.events.retire(&self.notifier.subject, "ibv_ack_cq_events");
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
    #[inline]
    fn is_solicited(&self) -> bool {
        self.solicited || self.wc.status != IBV_WC_SUCCESS
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        if let (true, Some(channel)) = (self.armed.swap(false, Relaxed), &self.channel) {
            channel.events.push(&self.subject, ());
        }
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
