//! Shared receive queues.

use std::{
    ffi::c_uint,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use iwarp_engine::{self as engine, Resume};
use iwarp_rdmap::ReceiveSource;
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    async_events::AsyncEvents,
    attributes::{MAX_SGE, MAX_SRQ_WR, ensure},
    buffer::{Buffer, RegionId},
    domain::{Domain, Holder, KeyCache},
};
use crate::events::lock;

pub(crate) struct SharedReceiveQueue {
    pub(crate) domain: Arc<Domain>,
    pub(crate) async_events: AsyncEvents,
    receives: Arc<engine::SharedReceiveQueue<Buffer>>,
    /// Held from the check of a key until its buffer is in the queue.
    keys: Mutex<KeyCache>,
    max_wr: AtomicU32,
    max_sge: u32,
    /// Zero unless an event is wanted when fewer receives are left.
    limit: AtomicU32,
}

/// One queue pair's attachment.
struct Source(Arc<SharedReceiveQueue>, Box<dyn ReceiveSource<Buffer>>);

impl SharedReceiveQueue {
    pub(crate) fn new(
        domain: &Arc<Domain>,
        ibv_srq_attr { max_wr, max_sge, .. }: ibv_srq_attr,
        async_events: AsyncEvents,
    ) -> Result<Arc<Self>> {
        ensure(max_sge <= MAX_SGE)?;
        let queue = Arc::new(Self {
            domain: domain.clone(),
            async_events,
            receives: Arc::new(engine::SharedReceiveQueue::new(usize::MAX)),
            keys: Mutex::default(),
            max_wr: depth_for(max_wr)?.into(),
            max_sge: max_sge.max(1),
            limit: 0.into(),
        });
        domain.add_holder(Arc::downgrade(&queue) as _);
        Ok(queue)
    }

    pub(crate) fn attributes(&self) -> ibv_srq_attr {
        let (max_wr, srq_limit) = (self.max_wr.load(Relaxed), self.limit.load(Relaxed));
        ibv_srq_attr { max_wr, max_sge: self.max_sge, srq_limit }
    }

    pub(crate) fn modify(&self, wanted: &ibv_srq_attr, mask: c_uint) -> Result<()> {
        let _posts = lock(&self.keys);
        ensure(mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0)?;
        let resized = (mask & IBV_SRQ_MAX_WR != 0).then(|| depth_for(wanted.max_wr)).transpose()?;
        let max_wr = resized.unwrap_or(self.max_wr.load(Relaxed));
        ensure(max_wr as usize >= self.receives.posted())?;
        if mask & IBV_SRQ_LIMIT != 0 {
            ensure(wanted.srq_limit <= max_wr)?;
            self.limit.store(wanted.srq_limit, Relaxed);
        }
        self.max_wr.store(max_wr, Relaxed);
        Ok(())
    }

    pub(crate) fn post(&self, id: u64, list: &[ibv_sge]) -> Result<()> {
        ensure(list.len() <= self.max_sge as usize)?;
        let mut keys = lock(&self.keys);
        if self.receives.posted() >= self.max_wr.load(Relaxed) as usize {
            return Err(Errno::ENOMEM);
        }
        let buffer = self.domain.resolve(list, IBV_ACCESS_LOCAL_WRITE, &mut keys);
        self.receives.post(id, buffer).map_err(|_| Errno::ENOMEM)
    }

    /// What `queue_pair` takes its receives from.
    pub(crate) fn source(
        self: &Arc<Self>,
        queue_pair: Weak<dyn Resume>,
    ) -> Box<dyn ReceiveSource<Buffer>> {
        Box::new(Source(self.clone(), self.receives.source(queue_pair)))
    }
}

impl Holder for SharedReceiveQueue {
    fn forget(&self, region: RegionId) {
        let mut keys = lock(&self.keys);
        *keys = KeyCache::default();
        self.receives.for_each(|buffer| buffer.forget(region));
    }
}

impl ReceiveSource<Buffer> for Source {
    fn take(&mut self) -> Option<(u64, Buffer)> {
        let (receive, SharedReceiveQueue { limit, receives, async_events, .. }) =
            (self.1.take()?, &*self.0);
        let armed = limit.load(Relaxed);
        if armed > 0
            && receives.posted() < armed as usize
            && limit.compare_exchange(armed, 0, Relaxed, Relaxed).is_ok()
        {
            async_events.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Some(receive)
    }
}

fn depth_for(max_wr: u32) -> Result<u32> {
    ensure((1..=MAX_SRQ_WR).contains(&max_wr)).map(|()| max_wr.next_power_of_two())
}
