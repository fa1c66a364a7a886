//! Creating, changing and destroying queue pairs.

use std::{
    ffi::{c_int, c_uint},
    sync::Arc,
};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    boundary::{Code, Out, call, given, put},
    handle::{Arg, Handle},
    objects::{Batch, Cq, Pd, Qp, QpWhole, Srq},
    post_ex,
};
use crate::device::{
    async_events::AsyncEvents,
    attributes::{ensure, support},
    queue_pair::{Reach, Resources, Service},
};

/// Writes the capacities that it got back to `wanted`.
///
/// # Safety
///
/// The pointers in `wanted` must be the program's.
pub(super) unsafe fn create(
    wanted: &mut ibv_qp_init_attr_ex,
    reach: Reach,
) -> Result<Arc<Handle<Qp>>> {
    let ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, qp_type, pd, comp_mask, .. } =
        *wanted;
    let known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let extended = comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
    support(matches!(qp_type, IBV_QPT_RC | IBV_QPT_UD) && comp_mask & !known == 0)?;
    support(comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS == 0 || wanted.create_flags == 0)?;
    support(!extended || wanted.send_ops_flags & !u64::from(post_ex::operations(qp_type)) == 0)?;
    ensure(comp_mask & IBV_QP_INIT_ATTR_PD != 0)?;
    // SAFETY: the caller says so.
    let (domain, cqs, shared) = unsafe {
        let cqs = [Arg::<Cq>::new(send_cq).share()?, Arg::<Cq>::new(recv_cq).share()?];
        (Arg::<Pd>::new(pd).share()?, cqs, Arg::<Srq>::new(srq).share_if_any()?)
    };
    ensure(cqs.iter().all(|cq| cq.queue.async_events.go_to(&domain.context.events)))?;
    let pair = Service::create(
        qp_type,
        reach,
        Resources {
            domain: domain.domain.clone(),
            send_cq: cqs[0].queue.clone(),
            receive_cq: cqs[1].queue.clone(),
            shared: shared.as_ref().map(|srq| srq.queue.clone()),
            async_events: AsyncEvents::new(&domain.context.events),
            cap: wanted.cap,
            signal_all: wanted.sq_sig_all != 0,
        },
    )?;
    wanted.cap = pair.setup().cap;
    let (context, qp_num) = (domain.context.pointer(), pair.setup().number);
    let qp_base = ibv_qp {
        context,
        qp_context,
        pd,
        send_cq,
        recv_cq,
        srq,
        qp_num,
        qp_type,
        ..Default::default()
    };
    let functions = if extended { post_ex::functions() } else { ibv_qp_ex::default() };
    let whole = QpWhole { ex: ibv_qp_ex { qp_base, ..functions }, batch: Batch::default() };
    let qp = Handle::new(whole, Qp { pair, _pd: domain, _cqs: cqs, _srq: shared });
    qp.pair.setup().async_events.subject.set_address(qp.pointer());
    Ok(qp)
}

/// The extended form of `wanted`.
pub(super) fn extend(wanted: &ibv_qp_init_attr, pd: *mut ibv_pd) -> ibv_qp_init_attr_ex {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *wanted;
    let base = ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..Default::default() };
    ibv_qp_init_attr_ex { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, ..base }
}

pub(super) fn modify(qp: &Handle<Qp>, wanted: &ibv_qp_attr, mask: c_uint) -> Result<()> {
    let state = qp.pair.modify(wanted, mask)?;
    qp.with(|whole| whole.ex.qp_base.state = state as c_uint);
    Ok(())
}

pub(super) fn destroy(qp: Arg<'_, Qp>) -> Result<()> {
    qp.destroy(|qp| {
        qp.pair.destroy();
        qp.pair.setup().async_events.retire();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_create_qp(
    pd: *mut ibv_pd,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> *mut ibv_qp {
    call(|| {
        let wanted = given(wanted)?;
        // SAFETY: they are the program's pointers.
        let qp = unsafe { create(&mut extend(wanted, pd), Reach::Number) }?;
        wanted.cap = qp.pair.setup().cap;
        Ok(qp.give())
    })
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    wanted: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the header passes the program's pointers on.
    call(|| unsafe { create(given(wanted.as_mut())?, Reach::Number) }.map(Handle::give))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_qp_to_qp_ex(qp: Arg<'_, Qp>) -> *mut ibv_qp_ex {
    call(|| match qp.get()?.with(|whole| whole.ex.wr_start) {
        Some(_) => Ok(qp.pointer().cast()),
        None => Err(Errno::EOPNOTSUPP),
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_modify_qp(
    qp: Arg<'_, Qp>,
    wanted: Option<&ibv_qp_attr>,
    mask: c_uint,
) -> Code {
    call(|| modify(qp.get()?, given(wanted)?, mask))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_query_qp(
    qp: Arg<'_, Qp>,
    out: Out<'_, ibv_qp_attr>,
    _mask: c_int,
    init: Out<'_, ibv_qp_init_attr>,
) -> Code {
    call(|| {
        let qp = qp.get()?;
        let found = qp.pair.query()?;
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.with(|whole| {
            whole.ex.qp_base.state = found.qp_state;
            whole.ex.qp_base
        });
        let (cap, sq_sig_all) = (found.cap, qp.pair.setup().signal_all.into());
        _ = put(
            init,
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        );
        put(out, found)
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_destroy_qp(qp: Arg<'_, Qp>) -> Code {
    call(|| destroy(qp))
}
