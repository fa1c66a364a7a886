//! The queue pair and the queues that rdma_cm makes for an id.

use std::{
    ffi::{c_int, c_uint},
    mem, ptr,
};

use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    boundary::{Minus, Out, call, given, put},
    completion,
    handle::{Arg, Handle},
    objects::{CmId, CompChannel, Pd, Srq},
    queue_pair, receive_queue,
};
use crate::device::{
    attributes::{PORT, ensure, support},
    completion_queue::Overrun,
    queue_pair::Reach,
};

/// Gives `id` a queue pair that receives can be posted to, and whatever `wanted` leaves out.
///
/// # Safety
///
/// The pointers in `wanted` must be the program's.
pub(super) unsafe fn create_qp(id: Arg<'_, CmId>, wanted: &mut ibv_qp_init_attr_ex) -> Result<()> {
    let handle = id.get()?;
    let mut c = handle.with(|c| *c);
    ensure(c.qp.is_null() && !c.verbs.is_null())?;
    let mut filled = *wanted;
    if filled.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || filled.pd.is_null() {
        (filled.comp_mask, filled.pd) = (filled.comp_mask | IBV_QP_INIT_ATTR_PD, c.pd);
    }
    if filled.srq.is_null() {
        filled.srq = c.srq;
    }
    // SAFETY: the caller says so, and the id's own pointers are to live objects.
    let created = unsafe {
        let shared = Arg::<Srq>::new(filled.srq).get();
        let receives = shared.map_or(filled.cap.max_recv_wr, |srq| srq.queue.attributes().max_wr);
        let (send, receive) =
            ((&mut c.send_cq, &mut c.send_cq_channel), (&mut c.recv_cq, &mut c.recv_cq_channel));
        supply_cq(id, &mut filled.send_cq, filled.cap.max_send_wr, send)
            .and_then(|()| supply_cq(id, &mut filled.recv_cq, receives, receive))
            .and_then(|()| queue_pair::create(&mut filled, Reach::Id))
    };
    let result = created.and_then(|qp| {
        let (attributes, mask) = attributes_for(IBV_QPS_INIT)?;
        queue_pair::modify(&qp, &attributes, mask)?;
        (c.qp, c.pd, wanted.cap) = (qp.give(), filled.pd, filled.cap);
        Ok(())
    });
    handle.with(|whole| *whole = c);
    result.inspect_err(|_| destroy_qp(handle))
}

/// # Safety
///
/// As for [`create_qp`].
pub(super) unsafe fn create_plain_qp(
    id: Arg<'_, CmId>,
    pd: *mut ibv_pd,
    wanted: &mut ibv_qp_init_attr,
) -> Result<()> {
    let mut extended = queue_pair::extend(wanted, pd);
    // SAFETY: the caller says so.
    unsafe { create_qp(id, &mut extended) }.map(|()| wanted.cap = extended.cap)
}

/// Destroys the id's queue pair, and the completion queues that were made for it.
pub(super) fn destroy_qp(id: &Handle<CmId>) {
    fn take<T>(pointer: &mut *mut T) -> *mut T {
        mem::replace(pointer, ptr::null_mut())
    }
    let qp = id.with(|c| take(&mut c.qp));
    let made = id.with(|c| {
        [
            (take(&mut c.send_cq), take(&mut c.send_cq_channel)),
            (take(&mut c.recv_cq), take(&mut c.recv_cq_channel)),
        ]
    });
    // SAFETY: each is null, or an object that the id owned.
    unsafe {
        _ = queue_pair::destroy(Arg::new(qp));
        for (cq, channel) in made.into_iter().filter(|(_, channel)| !channel.is_null()) {
            _ = completion::destroy(Arg::new(cq));
            _ = Arg::<CompChannel>::new(channel).destroy(|_| Ok(()));
        }
    }
}

pub(super) fn destroy_srq(id: &Handle<CmId>) -> Result<()> {
    // SAFETY: it is null, or the id's own.
    receive_queue::destroy(unsafe { Arg::new(id.with(|c| c.srq)) })?;
    id.with(|c| c.srq = ptr::null_mut());
    Ok(())
}

/// If `wanted` is null, makes a queue with a channel, notes both in `own`, and points `wanted` at it.
fn supply_cq(
    id: Arg<'_, CmId>,
    wanted: &mut *mut ibv_cq,
    size: u32,
    own: (&mut *mut ibv_cq, &mut *mut ibv_comp_channel),
) -> Result<()> {
    if wanted.is_null() {
        let context = id.get()?.with(|c| c.verbs);
        *own.1 = completion::create_channel(context)?;
        let (cqe, cq_context) = (size.max(1) as c_int, id.pointer().cast());
        let base = ibv_cq { context, channel: *own.1, cqe, cq_context, ..Default::default() };
        // SAFETY: the context and the channel are live.
        *own.0 = unsafe { completion::create(base, 0, Overrun::Fail) }?.give();
        *wanted = *own.0;
    }
    Ok(())
}

/// What takes a queue pair to `qp_state`. The connection will bring all else.
fn attributes_for(qp_state: c_uint) -> Result<(ibv_qp_attr, c_uint)> {
    let mask = match qp_state {
        IBV_QPS_INIT => IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        _ => ensure([IBV_QPS_RTR, IBV_QPS_RTS].contains(&qp_state)).map(|()| IBV_QP_STATE)?,
    };
    let qp_access_flags =
        IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    Ok((ibv_qp_attr { qp_state, qp_access_flags, port_num: PORT, ..Default::default() }, mask))
}

/// # Safety
///
/// `pd` must be null or the program's.
unsafe fn create_srq(
    id: &Handle<CmId>,
    pd: *mut ibv_pd,
    wanted: &mut ibv_srq_init_attr,
) -> Result<()> {
    let c = id.with(|c| *c);
    ensure(c.srq.is_null())?;
    let pd = if pd.is_null() { c.pd } else { pd };
    // SAFETY: the caller says so, and the id's own is null or live.
    let srq = receive_queue::create(unsafe { Arg::<Pd>::new(pd) }.share()?, wanted)?;
    id.with(|c| (c.srq, c.pd) = (srq, pd));
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_create_qp(
    id: Arg<'_, CmId>,
    pd: *mut ibv_pd,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> Minus {
    // SAFETY: they are the program's pointers.
    call(|| unsafe { create_plain_qp(id, pd, given(wanted)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_create_qp_ex(
    id: Arg<'_, CmId>,
    wanted: Option<&mut ibv_qp_init_attr_ex>,
) -> Minus {
    // SAFETY: they are the program's pointers.
    call(|| unsafe { create_qp(id, given(wanted)?) })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_destroy_qp(id: Arg<'_, CmId>) {
    call(|| id.get().map(destroy_qp))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_create_srq(
    id: Arg<'_, CmId>,
    pd: *mut ibv_pd,
    wanted: Option<&mut ibv_srq_init_attr>,
) -> Minus {
    // SAFETY: it is the program's pointer.
    call(|| unsafe { create_srq(id.get()?, pd, given(wanted)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_create_srq_ex(
    id: Arg<'_, CmId>,
    wanted: Option<&mut ibv_srq_init_attr_ex>,
) -> Minus {
    call(|| {
        let wanted = given(wanted)?;
        let has = |bit| wanted.comp_mask & bit != 0;
        support(!has(!(IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE)))?;
        support(!has(IBV_SRQ_INIT_ATTR_TYPE) || wanted.srq_type == IBV_SRQT_BASIC)?;
        let pd = if has(IBV_SRQ_INIT_ATTR_PD) { wanted.pd } else { ptr::null_mut() };
        let mut plain = ibv_srq_init_attr { srq_context: wanted.srq_context, attr: wanted.attr };
        // SAFETY: it is the program's pointer.
        unsafe { create_srq(id.get()?, pd, &mut plain) }.map(|()| wanted.attr = plain.attr)
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_destroy_srq(id: Arg<'_, CmId>) {
    call(|| destroy_srq(id.get()?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_init_qp_attr(
    id: Arg<'_, CmId>,
    wanted: Option<&mut ibv_qp_attr>,
    mask: Out<'_, c_uint>,
) -> Minus {
    call(|| {
        let wanted = id.get().and(given(wanted))?;
        let (attributes, bits) = attributes_for(wanted.qp_state)?;
        *wanted = attributes;
        put(mask, bits)
    })
}
