//! Receives that a device holds, for one connection or for several.
#![allow(unsafe_code)]

use std::{collections::VecDeque, fmt, io, sync::Arc};

use iwarp_engine::rdmap::{Completion, Kind, Outcome, Received, ddp::Stag};
use parking_lot::Mutex;
use slab::Slab;

use crate::{
    bounce::Bounce,
    device::Rnic,
    domain::{Domain, SgList, copy_back},
    error::{Error, Refused, Result},
    ffi::*,
    memory::Memory,
    tag::Tag,
    verbs::Srq,
    wire::Wire,
};

/// A device's shared receive queue. It has a domain of its own, for the memory that is posted to it.
/// Clones are handles to the same one.
pub struct SharedReceives<B>(Arc<Mutex<Shared<B>>>);

/// The receives of one connection, oldest first.
pub(crate) struct Receives<B>(VecDeque<Receive<B>>);

struct Shared<B> {
    /// Dropped before the memory that it holds.
    srq: Arc<Srq>,
    domain: Domain,
    posted: Slab<Receive<B>>,
    depth: usize,
}

struct Receive<B> {
    id: u64,
    buffer: B,
    /// What the device fills, if not `buffer`.
    bounce: Option<Bounce>,
}

impl<B: Memory> SharedReceives<B> {
    /// A queue for up to `depth` receives.
    pub fn new(device: &Arc<Rnic>, depth: usize) -> Result<Self> {
        let domain = Domain::new(device)?;
        let srq = Srq::new(&domain.pd, depth)
            .map_err(|cause| Error::pinning("creating a shared receive queue", cause))?;
        Ok(Self(Arc::new(Mutex::new(Shared { srq, domain, posted: Slab::new(), depth }))))
    }

    /// Whether it is on the device of this name.
    pub fn is_on(&self, device: &str) -> bool {
        &*self.0.lock().domain.pd.device.name == device
    }

    /// Adds a receive.
    pub fn post(&self, id: u64, buffer: B) -> Result<(), Refused<B>> {
        let shared = &mut *self.0.lock();
        if shared.posted.len() >= shared.depth {
            return Err(Refused { error: Error::QUEUE_FULL, buffer });
        }
        let mut sges = SgList::default();
        let receive = Receive::new(id, buffer, &mut shared.domain, &mut sges)?;
        let entry = shared.posted.vacant_entry();
        // SAFETY: it leaves only with its completion, or once the queue has gone.
        if let Err(cause) = unsafe { shared.srq.post(encode(&sges, Tag::Shared(entry.key()))) } {
            let error = Error::io("posting a shared receive", cause);
            return Err(Refused { error, buffer: receive.buffer });
        }
        entry.insert(receive);
        Ok(())
    }

    /// Lets go. The last to do so gets the receives that were still posted: a device gives none back
    /// while a connection is attached.
    pub fn release(self) -> Vec<(u64, B)> {
        let Some(shared) = Arc::into_inner(self.0) else {
            return Vec::new();
        };
        let Shared { srq, posted, .. } = shared.into_inner();
        drop(Arc::into_inner(srq).expect("a connection destroys its queue pair before it lets go"));
        posted.into_iter().map(|(_, receive)| (receive.id, receive.buffer)).collect()
    }

    /// The device's queue, and its depth.
    pub(crate) fn queue(&self) -> (Arc<Srq>, usize) {
        let shared = self.0.lock();
        (shared.srq.clone(), shared.depth)
    }

    pub(crate) fn capacity(&self, key: usize) -> usize {
        self.0.lock().posted.get(key).map_or(0, |receive| receive.buffer.size())
    }

    #[inline]
    pub(crate) fn complete(&self, key: usize, done: &ibv_wc) -> Option<Completion<B>> {
        let receive = self.0.lock().posted.try_remove(key);
        receive.map(|receive| receive.deliver(done))
    }

    /// Takes out a receive that a failing connection had begun to use.
    pub(crate) fn take(&self, key: usize) -> Option<(u64, B)> {
        let receive = self.0.lock().posted.try_remove(key)?;
        Some((receive.id, receive.buffer))
    }
}

impl<B> Clone for SharedReceives<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B> fmt::Debug for SharedReceives<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceives").finish_non_exhaustive()
    }
}

impl<B: Memory> Receives<B> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Queues a receive, and gives it to the device if the connection still has one. The inner error
    /// is the device's refusal, after which the receive stays queued.
    #[inline]
    pub(crate) fn post(
        &mut self,
        id: u64,
        buffer: B,
        wire: Option<&mut Wire>,
    ) -> Result<io::Result<()>, Refused<B>> {
        let Some(wire) = wire else {
            self.0.push_back(Receive { id, buffer, bounce: None });
            return Ok(Ok(()));
        };
        let mut sges = SgList::default();
        let receive = Receive::new(id, buffer, &mut wire.domain, &mut sges)?;
        // SAFETY: it leaves only by `complete`, or once the queue pair has gone.
        let posted = unsafe { wire.qp.post_receive(encode(&sges, Tag::Receive)) };
        self.0.push_back(receive);
        Ok(posted)
    }

    /// The room in the receive that is next to be filled.
    pub(crate) fn next_capacity(&self) -> usize {
        self.0.front().map_or(0, |receive| receive.buffer.size())
    }

    #[inline]
    pub(crate) fn complete(&mut self, done: &ibv_wc) -> Option<Completion<B>> {
        self.0.pop_front().map(|receive| receive.deliver(done))
    }

    /// Takes out all the receives.
    ///
    /// # Safety
    ///
    /// The queue pair must have gone.
    pub(crate) unsafe fn drain(&mut self) -> impl Iterator<Item = (u64, B)> {
        self.0.drain(..).map(|receive| (receive.id, receive.buffer))
    }
}

impl<B: Memory> Receive<B> {
    #[inline(always)]
    fn new(id: u64, buffer: B, domain: &mut Domain, sges: &mut SgList) -> Result<Self, Refused<B>> {
        match domain.receive(&buffer, sges) {
            Ok(()) => Ok(Self { id, buffer, bounce: sges.bounce.take() }),
            Err(error) => Err(Refused { error, buffer }),
        }
    }

    #[inline(always)]
    fn deliver(self, done: &ibv_wc) -> Completion<B> {
        let Self { id, mut buffer, bounce } = self;
        let value = |flag| (done.wc_flags & flag != 0).then_some(done.imm_data);
        let immediate = value(IBV_WC_WITH_IMM).map(|data| u32::from_be(data).into());
        // With Immediate Data, the length is that of the Write before it.
        let len = match immediate {
            Some(_) => 0,
            None => buffer.size().min(done.byte_len as usize),
        };
        copy_back(bounce.as_ref(), &mut buffer, len);
        let outcome = Outcome::Received(Received {
            len: len as u32,
            // libibverbs does not say, and a needless wake-up is better than a missed one.
            solicited: true,
            invalidated: value(IBV_WC_WITH_INV).map(Stag),
            immediate,
        });
        Completion { id, kind: Kind::Receive, outcome, buffer, signalled: true }
    }
}

#[inline]
fn encode(sges: &SgList, tag: Tag) -> ibv_recv_wr {
    let (sg_list, num_sge) = sges.as_raw();
    ibv_recv_wr { wr_id: tag.into(), sg_list, num_sge, ..Default::default() }
}
