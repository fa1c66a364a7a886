//! A queue pair, with a protection domain, a completion queue and scratch memory of its own.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use iwarp_verbs_sys::*;

use super::{
    cm::Id,
    memory::{MARGIN, Region},
    object::{Object, called, found},
};
use crate::agent::protocol::Place;

/// The fields go in this order, after the queue pair itself.
pub(crate) struct QueuePair {
    regions: Vec<Region>,
    cq: Object<ibv_cq>,
    channel: Object<ibv_comp_channel>,
    pd: Object<ibv_pd>,
    ops: ibv_context_ops,
    id: Id,
    /// The first asynchronous event that reported an error. This is the queue pair's `qp_context`.
    error: Box<OnceLock<u32>>,
}

/// Names scratch memory of a queue pair, which lasts as long as that does.
#[derive(Clone, Copy)]
pub(crate) struct Scratch(usize);

/// What to do with all of one [`Scratch`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    Receive,
    Send {
        solicited: bool,
        invalidate: Option<u32>,
    },
    Write(Place),
    Immediate([u8; 4], Place),
    Read(Place),
    FetchAdd(u64, Place),
    /// Binds its window.
    Bind {
        rkey: u32,
        access: u32,
    },
    BadKey,
}

impl QueuePair {
    /// The depth of each work queue.
    pub(crate) const DEPTH: usize = 16;

    pub(crate) fn new(id: Id) -> io::Result<Self> {
        let (library, context, depth) = (id.library(), id.context()?, Self::DEPTH as u32);
        // SAFETY: the context lasts as long as the identifier, and each object is made from live
        // ones that are dropped after it.
        let this = unsafe {
            let pd = (library.ibv_alloc_pd)(context);
            let pd = Object::new("ibv_alloc_pd", pd, library.ibv_dealloc_pd)?;
            let channel = (library.ibv_create_comp_channel)(context);
            let channel =
                Object::new("ibv_create_comp_channel", channel, library.ibv_destroy_comp_channel)?;
            for fd in [channel.fd, (*context).async_fd] {
                set_nonblocking(BorrowedFd::borrow_raw(fd))?;
            }
            let entries = 4 * Self::DEPTH as i32;
            let cq =
                (library.ibv_create_cq)(context, entries, ptr::null_mut(), channel.as_ptr(), 0);
            let cq = Object::new("ibv_create_cq", cq, library.ibv_destroy_cq)?;
            let (regions, ops, error) = (Vec::new(), (*context).ops, Box::default());
            Self { regions, cq, channel, pd, ops, id, error }
        };
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::from_ref::<OnceLock<u32>>(&this.error).cast_mut().cast(),
            send_cq: this.cq.as_ptr(),
            recv_cq: this.cq.as_ptr(),
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        let (id, pd) = (this.id.raw.as_ptr(), this.pd.as_ptr());
        // SAFETY: all that it names outlasts the queue pair.
        let result = unsafe { (library.rdma_create_qp)(id, pd, &mut attributes) };
        called("rdma_create_qp", by_errno(result))?;
        this.arm().map(|()| this)
    }

    pub(crate) fn id(&self) -> &Id {
        &self.id
    }

    /// The bytes that its scratch memory takes.
    pub(crate) fn memory(&self) -> usize {
        self.regions.iter().map(Region::cost).sum()
    }

    /// Registers `len` zeros, unless they would take more than `room`.
    pub(crate) fn register(&mut self, len: usize, access: u32, room: usize) -> io::Result<Scratch> {
        if len.saturating_add(MARGIN) > room || len > MAX_LEN {
            return Err(io::Error::other(format!("there is no room for {len} more bytes")));
        }
        self.regions.push(Region::new(self.id.library(), &self.pd, len, access)?);
        Ok(Scratch(self.regions.len() - 1))
    }

    pub(crate) fn deregister(&mut self, scratch: Scratch) -> io::Result<()> {
        self.regions[scratch.0].deregister()
    }

    pub(crate) fn read(&self, scratch: Scratch) -> Vec<u8> {
        self.regions[scratch.0].read()
    }

    pub(crate) fn write(&self, scratch: Scratch, bytes: &[u8]) {
        self.regions[scratch.0].write(bytes);
    }

    /// How the peer names it.
    pub(crate) fn place(&self, scratch: Scratch) -> io::Result<Place> {
        let region = &self.regions[scratch.0];
        Ok(Place(region.mr()?.rkey, region.piece()?.addr))
    }

    pub(crate) fn has_windows(&self) -> io::Result<bool> {
        let types = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        Ok(self.id.query_device()?.device_cap_flags & types != 0)
    }

    /// Gives it a type 2 window, and says how the peer will name that once it is bound.
    pub(crate) fn add_window(&mut self, scratch: Scratch) -> io::Result<Place> {
        let (allocate, free) = (provided(self.ops.alloc_mw)?, provided(self.ops.dealloc_mw)?);
        // SAFETY: the domain is live, and outlasts the window.
        let window = unsafe {
            Object::new("ibv_alloc_mw", allocate(self.pd.as_ptr(), IBV_MW_TYPE_2), free)
        }?;
        // As `ibv_inc_rkey` does.
        let rkey = window.rkey & !0xff | window.rkey.wrapping_add(1) & 0xff;
        self.regions[scratch.0].window = Some(window);
        Ok(Place(rkey, self.place(scratch)?.1))
    }

    pub(crate) fn post(
        &self,
        wr_id: u64,
        operation: Operation,
        scratch: Scratch,
    ) -> io::Result<()> {
        let (region, qp) = (&self.regions[scratch.0], self.id.raw.qp);
        let mut piece = region.piece()?;
        if operation == Operation::BadKey {
            piece.lkey = !piece.lkey;
        }
        let (sg_list, num_sge) = (&raw mut piece, 1);
        if operation == Operation::Receive {
            let mut request = ibv_recv_wr { wr_id, sg_list, num_sge, ..Default::default() };
            // SAFETY: the queue pair is live, and the memory outlasts it.
            let result =
                unsafe { provided(self.ops.post_recv)?(qp, &mut request, &mut ptr::null_mut()) };
            return called("ibv_post_recv", by_result(result));
        }
        let mut request = ibv_send_wr { wr_id, sg_list, num_sge, ..Default::default() };
        describe(&mut request, operation, region)?;
        // SAFETY: as for a receive.
        let result =
            unsafe { provided(self.ops.post_send)?(qp, &mut request, &mut ptr::null_mut()) };
        called("ibv_post_send", by_result(result))
    }

    /// Takes the completions that there are. The descriptor becomes readable with the next.
    pub(crate) fn poll(&self) -> io::Result<Vec<ibv_wc>> {
        let (library, cq) = (self.id.library(), self.cq.as_ptr());
        let (mut which, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and the rest are places for results.
        let result =
            unsafe { (library.ibv_get_cq_event)(self.channel.as_ptr(), &mut which, &mut context) };
        if found("ibv_get_cq_event", result)? {
            // SAFETY: the channel has only this queue.
            unsafe { (library.ibv_ack_cq_events)(cq, 1) };
            self.arm()?;
        }
        let mut completions = vec![ibv_wc::default(); 2 * Self::DEPTH];
        let (out, room) = (completions.as_mut_ptr(), completions.len() as i32);
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { provided(self.ops.poll_cq)?(cq, room, out) };
        completions.truncate(count.try_into().map_err(|_| io::Error::other("ibv_poll_cq failed"))?);
        Ok(completions)
    }

    /// The name of the first asynchronous event that has reported an error on it.
    pub(crate) fn error_event(&self) -> io::Result<Option<String>> {
        // All queue pairs of a device share its events. Whoever reads them hands each to its own.
        static READING: Mutex<()> = Mutex::new(());
        let _reading = READING.lock().unwrap_or_else(PoisonError::into_inner);
        let (library, context) = (self.id.library(), self.id.context()?);
        let mut event = ibv_async_event::default();
        // SAFETY: the context is live, and `event` is a place for the result.
        while found("ibv_get_async_event", unsafe {
            (library.ibv_get_async_event)(context, &mut event)
        })? {
            // SAFETY: these events name a queue pair, which cannot be destroyed until they are
            // acknowledged. Its context is its `error`, or null if it is no queue pair of the agent's.
            unsafe {
                if let IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR =
                    event.event_type
                {
                    let error = (*event.element.qp).qp_context.cast::<OnceLock<u32>>().as_ref();
                    error.map(|it| it.get_or_init(|| event.event_type));
                }
                (library.ibv_ack_async_event)(&mut event);
            }
        }
        Ok(self.error.get().map(|&event| library.event_name(event)))
    }

    fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        let result = unsafe { provided(self.ops.req_notify_cq)?(self.cq.as_ptr(), 0) };
        called("ibv_req_notify_cq", by_result(result))
    }
}

impl AsFd for QueuePair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lasts as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel.fd) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.id.raw.qp.is_null() {
            // SAFETY: the identifier is live and has a queue pair, whose events are acknowledged.
            unsafe { (self.id.library().rdma_destroy_qp)(self.id.raw.as_ptr()) };
        }
    }
}

/// The longest buffer. Its bytes must fit in a message, with that message's header.
const MAX_LEN: usize = crate::agent::protocol::MAX_MESSAGE - 64;

/// Fills in the members of `request` that `ibv_post_send(3)` names for `operation`, and no others.
fn describe(request: &mut ibv_send_wr, operation: Operation, region: &Region) -> io::Result<()> {
    request.send_flags = IBV_SEND_SIGNALED;
    if let Operation::Write(at) | Operation::Immediate(_, at) | Operation::Read(at) = operation {
        request.wr.rdma = ibv_send_wr_rdma { rkey: at.0, remote_addr: at.1 };
    }
    request.opcode = match operation {
        Operation::Send { solicited, invalidate } => {
            request.send_flags |= u32::from(solicited) * IBV_SEND_SOLICITED;
            request.imm_data = invalidate.unwrap_or(0);
            invalidate.map_or(IBV_WR_SEND, |_| IBV_WR_SEND_WITH_INV)
        }
        Operation::Write(_) => IBV_WR_RDMA_WRITE,
        Operation::Immediate(data, _) => {
            request.imm_data = u32::from_ne_bytes(data);
            IBV_WR_RDMA_WRITE_WITH_IMM
        }
        Operation::Read(_) => IBV_WR_RDMA_READ,
        Operation::FetchAdd(compare_add, Place(rkey, remote_addr)) => {
            request.wr.atomic = ibv_send_wr_atomic { remote_addr, compare_add, swap: 0, rkey };
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Operation::Bind { rkey, access: mw_access_flags } => {
            let (ibv_sge { addr, length, .. }, mr) = (region.piece()?, region.mr()?.as_ptr());
            let bind_info = ibv_mw_bind_info { mr, addr, length: length.into(), mw_access_flags };
            let mw = region.window.as_ref().ok_or(io::ErrorKind::InvalidInput)?.as_ptr();
            (request.bind_mw, request.num_sge) = (ibv_send_wr_bind { mw, rkey, bind_info }, 0);
            IBV_WR_BIND_MW
        }
        Operation::Receive | Operation::BadKey => IBV_WR_SEND,
    };
    Ok(())
}

fn provided<F>(function: Option<F>) -> io::Result<F> {
    function.ok_or_else(|| io::ErrorKind::Unsupported.into())
}
