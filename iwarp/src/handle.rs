//! The application's hold on one connection's queue pair.

use std::{sync::Arc, time::Duration};

use iwarp_engine::{Locked, QueuePair, Queues};

use crate::{
    completion::ConnectionId,
    error::{Error, Result},
    keys::Keys,
    link::{Carrier, Link, Milestone},
    queue::CompletionQueue,
    report::Context,
};

#[derive(Clone)]
pub(crate) struct Handle(Arc<Share>);

struct Share {
    pair: QueuePair<Link>,
    /// Present if the connection has been on TCP from the start.
    keys: Option<Keys>,
    /// A queue with no thread drives its connections only while it has a handle.
    queue: CompletionQueue,
}

impl Handle {
    pub(crate) fn new(
        queue: &CompletionQueue,
        carrier: Carrier,
        shares_receives: bool,
    ) -> Result<(Self, ConnectionId)> {
        queue.0.waiting.check()?;
        let (id, entries) = (ConnectionId::next(), &queue.0.entries);
        let keys = match &carrier {
            Carrier::Tcp(link) => Some(Keys::of(link)),
            _ => None,
        };
        let link = Link::new(carrier, id, queue.0.held.clone(), shares_receives);
        let queues = Queues { send: entries.clone(), receive: entries.clone() };
        Ok((
            Self(Arc::new(Share {
                keys,
                pair: QueuePair::new(&queue.0.waiting.shard, queues, link),
                queue: queue.clone(),
            })),
            id,
        ))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Locked<'_, Link>> {
        self.0.pair.lock().ok_or(Error::Forked)
    }

    /// For calls that may make work or complete some.
    #[inline]
    pub(crate) fn change<T>(&self, f: impl FnOnce(&mut Link, &mut Context<'_>) -> T) -> Result<T> {
        Ok(self.lock()?.change(f))
    }

    /// The way to its STags that takes no lock, where there is one.
    #[inline]
    pub(crate) fn keys(&self) -> Option<&Keys> {
        self.0.keys.as_ref().filter(|_| !self.0.pair.shard().is_inherited())
    }

    pub(crate) fn queue(&self) -> &CompletionQueue {
        &self.0.queue
    }

    /// `None` means that `timeout` passed.
    pub(crate) fn wait_for(
        &self,
        milestone: Milestone,
        timeout: Option<Duration>,
    ) -> Option<Result<()>> {
        let reached = self
            .0
            .queue
            .0
            .waiting
            .wait(self.0.pair.on_change(), timeout, || self.reached(milestone));
        reached.unwrap_or_else(|error| Some(Err(error)))
    }

    pub(crate) async fn wait_for_async(&self, milestone: Milestone) -> Result<()> {
        self.0
            .queue
            .0
            .waiting
            .wait_async(self.0.pair.on_change(), || self.reached(milestone))
            .await?
    }

    /// In a forked child, closes its copies of the descriptors.
    pub(crate) fn disown(&self) {
        self.0.pair.disown(|_| true);
    }

    fn reached(&self, milestone: Milestone) -> Option<Result<()>> {
        let locked = self.0.pair.lock()?;
        locked.reached(milestone, locked.status())
    }
}
