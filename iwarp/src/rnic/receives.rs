//! Receives that a device holds, for one connection or for several.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use iwarp_engine::rdmap::ddp::Source;
use parking_lot::Mutex;
use slab::Slab;

use super::{
    device::Rnic,
    domain::{Domain, Pieces, copy_back, short_of_locked_memory},
    ffi::*,
    link::Wire,
    tag::Tag,
    verbs::Srq,
};
use crate::{
    Buffer, Error, Kind, Memory, Outcome, PostError, Received, Result, Stag, memory::Posted,
    rnic::Context,
};

/// The receives of one connection, oldest first.
#[derive(Default)]
pub(super) struct Receives(VecDeque<Receive>);

/// A device's shared receive queue. It has a domain of its own, for the memory that is posted to it.
#[derive(Clone)]
pub(crate) struct SharedReceives(Arc<Mutex<Shared>>);

struct Shared {
    /// Dropped before the memory that it holds.
    srq: Arc<Srq>,
    domain: Domain,
    posted: Slab<Receive>,
    depth: usize,
}

struct Receive {
    id: u64,
    memory: Posted,
    /// What the device fills, if not `memory`.
    stand_in: Option<Buffer>,
}

impl Receives {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Queues a receive, and gives it to the device if the connection still has one. The inner error
    /// is the device's refusal, after which the receive stays queued.
    #[inline]
    pub(super) fn post(
        &mut self,
        id: u64,
        memory: Memory,
        wire: Option<&mut Wire>,
    ) -> Result<std::io::Result<()>, PostError> {
        let Some(wire) = wire else {
            self.0.push_back(Receive { id, memory: memory.into(), stand_in: None });
            return Ok(Ok(()));
        };
        let mut pieces = Pieces::default();
        let receive = Receive::new(id, memory, &mut wire.domain, &mut pieces)?;
        // SAFETY: it leaves only by `complete`, or once the queue pair has gone.
        let posted = unsafe { wire.qp.post_receive(encode(&pieces, Tag::Receive)) };
        self.0.push_back(receive);
        Ok(posted)
    }

    /// The room in the receive that is next to be filled.
    pub(super) fn next_capacity(&self) -> usize {
        self.0.front().map_or(0, |receive| receive.memory.size())
    }

    #[inline]
    pub(super) fn complete(&mut self, done: &ibv_wc, cx: &mut Context<'_, '_>) {
        if let Some(receive) = self.0.front_mut() {
            receive.deliver(done, cx);
            self.0.pop_front();
        }
    }

    /// Takes out all the receives.
    ///
    /// # Safety
    ///
    /// The queue pair must have gone.
    pub(super) unsafe fn drain(&mut self) -> impl Iterator<Item = (u64, Memory)> {
        self.0.drain(..).map(|receive| (receive.id, receive.memory.into_memory()))
    }
}

impl SharedReceives {
    pub(super) fn new(device: &Arc<Rnic>, depth: usize) -> Result<Self> {
        let domain = Domain::new(device)?;
        let srq = Srq::new(&domain.pd, depth)
            .map_err(|cause| short_of_locked_memory("creating a shared receive queue", cause))?;
        Ok(Self(Arc::new(Mutex::new(Shared { srq, domain, posted: Slab::new(), depth }))))
    }

    pub(crate) fn is_on(&self, device: &str) -> bool {
        &*self.0.lock().domain.pd.device.name == device
    }

    pub(crate) fn post(&self, id: u64, memory: Memory) -> Result<(), PostError> {
        let shared = &mut *self.0.lock();
        if shared.posted.len() >= shared.depth {
            return Err(PostError { error: Error::QueueFull, memory });
        }
        shared.post(id, memory)
    }

    /// Lets go. The last to do so gets the receives that were still posted: a device gives none back
    /// while a connection is attached.
    pub(crate) fn release(self) -> Vec<(u64, Memory)> {
        let Some(shared) = Arc::into_inner(self.0) else {
            return Vec::new();
        };
        let Shared { srq, posted, .. } = shared.into_inner();
        drop(Arc::into_inner(srq).expect("a connection destroys its queue pair before it lets go"));
        posted.into_iter().map(|(_, receive)| (receive.id, receive.memory.into_memory())).collect()
    }

    /// The device's queue, and its depth.
    pub(super) fn queue(&self) -> (Arc<Srq>, usize) {
        let shared = self.0.lock();
        (shared.srq.clone(), shared.depth)
    }

    pub(super) fn capacity(&self, key: usize) -> usize {
        self.0.lock().posted.get(key).map_or(0, |receive| receive.memory.size())
    }

    #[inline]
    pub(super) fn complete(&self, key: usize, done: &ibv_wc, cx: &mut Context<'_, '_>) {
        let receive = self.0.lock().posted.try_remove(key);
        if let Some(mut receive) = receive {
            receive.deliver(done, cx);
        }
    }

    /// Takes out a receive that a failing connection had begun to use.
    pub(super) fn take(&self, key: usize) -> Option<(u64, Memory)> {
        let receive = self.0.lock().posted.try_remove(key)?;
        Some((receive.id, receive.memory.into_memory()))
    }
}

impl Shared {
    fn post(&mut self, id: u64, memory: Memory) -> Result<(), PostError> {
        let mut pieces = Pieces::default();
        let receive = Receive::new(id, memory, &mut self.domain, &mut pieces)?;
        let entry = self.posted.vacant_entry();
        // SAFETY: it leaves only with its completion, or once the queue has gone.
        match unsafe { self.srq.post(encode(&pieces, Tag::Shared(entry.key()))) } {
            Ok(()) => {
                entry.insert(receive);
                Ok(())
            }
            Err(cause) => Err(PostError {
                error: Error::io("posting a shared receive", cause),
                memory: receive.memory.into_memory(),
            }),
        }
    }
}

impl Receive {
    #[inline(always)]
    fn new(
        id: u64,
        memory: Memory,
        domain: &mut Domain,
        pieces: &mut Pieces,
    ) -> Result<Self, PostError> {
        match domain.receive(&memory, pieces) {
            Ok(()) => Ok(Self { id, memory: memory.into(), stand_in: pieces.stand_in.take() }),
            Err(error) => Err(PostError { error, memory }),
        }
    }

    #[inline(always)]
    fn deliver(&mut self, done: &ibv_wc, cx: &mut Context<'_, '_>) {
        let value = |flag| (done.wc_flags & flag != 0).then_some(done.imm_or_rkey);
        let immediate = value(IBV_WC_WITH_IMM).map(|data| u32::from_be(data).into());
        // With Immediate Data, the length is that of the Write before it.
        let len = match immediate {
            Some(_) => 0,
            None => self.memory.size().min(done.byte_len as usize),
        };
        copy_back(self.stand_in.as_ref(), &mut self.memory, len);
        let received = Received {
            len: len as u32,
            // libibverbs does not say, and a needless wake-up is better than a missed one.
            solicited: true,
            invalidated: value(IBV_WC_WITH_INV).map(Stag),
            immediate,
        };
        cx.complete((self.id, Kind::Receive, true), &mut self.memory, || {
            Ok(Outcome::Received(received))
        });
    }
}

#[inline]
fn encode(pieces: &Pieces, tag: Tag) -> ibv_recv_wr {
    let (sg_list, num_sge) = pieces.as_raw();
    ibv_recv_wr { wr_id: tag.into(), sg_list, num_sge, ..Default::default() }
}
