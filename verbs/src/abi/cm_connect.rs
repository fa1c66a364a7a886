//! The calls of rdma_cm that make and end connections. A synchronous id blocks in most of them.

use std::{ffi::c_int, sync::Arc};

use iwarp_verbs_sys::*;
use libc::sockaddr;
use nix::Result;

use super::{
    addrinfo::read_address,
    boundary::{Convention, Minus, Out, array, call, given, guard},
    cm_events::{conclude, destroy_id, is_synchronous, keep, next_of},
    cm_id,
    cm_queues::{create_plain_qp, destroy_qp, destroy_srq},
    handle::{Arg, Handle},
    objects::{CmId, Qp, Template},
};
use crate::{
    cm::{Id, Ownership, Parameters},
    device::{
        attributes::{ensure, support},
        queue_pair::{self, QueuePair},
    },
    events::lock,
};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn iwarp_rdma_resolve_addr(
    id: Arg<'_, CmId>,
    source: *const sockaddr,
    destination: *const sockaddr,
    _timeout: c_int,
) -> Minus {
    // SAFETY: they are the program's addresses.
    Minus::from_result(unsafe { resolve_address(id, source, destination) })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_rdma_resolve_route(id: Arg<'_, CmId>, _timeout: c_int) -> Minus {
    Minus::from_result(resolve_route(id))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn iwarp_rdma_connect(
    id: Arg<'_, CmId>,
    wanted: Option<&rdma_conn_param>,
) -> Minus {
    let started = guard(|| {
        // SAFETY: they are the program's parameters.
        let (pair, ownership, parameters) = unsafe { prepare(id.get()?, wanted) }?;
        id.get()?.id.connect(&pair, ownership, parameters).map(|()| true)
    });
    Minus::from_result(conclude(id, started))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn iwarp_rdma_accept(
    id: Arg<'_, CmId>,
    wanted: Option<&rdma_conn_param>,
) -> Minus {
    let started = guard(|| {
        // SAFETY: they are the program's parameters.
        let (pair, _, parameters) = unsafe { prepare(id.get()?, wanted) }?;
        id.get()?.id.accept(&pair, parameters).map(|()| true)
    });
    Minus::from_result(conclude(id, started))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_reject(
    id: Arg<'_, CmId>,
    private_data: *const u8,
    len: u8,
) -> Minus {
    // SAFETY: the program passes so many bytes.
    call(|| id.get()?.id.reject(unsafe { array(private_data, len) }?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_establish(id: Arg<'_, CmId>) -> Minus {
    call(|| id.get()?.id.establish())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_rdma_disconnect(id: Arg<'_, CmId>) -> Minus {
    Minus::from_result(conclude(id, guard(|| id.get()?.id.disconnect())))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn iwarp_rdma_create_ep(
    out: Out<'_, *mut rdma_cm_id>,
    info: Option<&rdma_addrinfo>,
    pd: *mut ibv_pd,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> Minus {
    // Resolution never waits, so nothing here need be fit to be cancelled.
    call(|| {
        let (out, info) = (given(out)?, given(info)?);
        support(info.ai_port_space as u32 == RDMA_PS_TCP)?;
        // SAFETY: the id is new, and the other pointers are the program's.
        unsafe {
            let id = Arg::new(
                cm_id::create(Arg::new(std::ptr::null_mut()), std::ptr::null_mut(), Id::new)?
                    .give(),
            );
            set_up_endpoint(id, info, pd, wanted).inspect_err(|_| _ = destroy_id(id))?;
            out.write(id.pointer());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_destroy_ep(id: Arg<'_, CmId>) {
    call(|| destroy_endpoint(id))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_rdma_get_request(
    listener: Arg<'_, CmId>,
    out: Out<'_, *mut rdma_cm_id>,
) -> Minus {
    let take = || {
        let out = given(out)?;
        guard(|| listener.get().and_then(|it| ensure(is_synchronous(it) && it.id.is_listening())))?;
        let event = next_of(listener)?;
        guard(|| {
            // SAFETY: a listener's events are requests, each with a new id.
            let id = unsafe { Arg::<CmId>::new((*event).id) };
            keep(id.get()?, event);
            let listener = listener.get()?;
            if let Some(Template(mut wanted)) = *lock(&listener.template) {
                // SAFETY: the program gave these pointers to `rdma_create_ep`.
                let created = unsafe { create_plain_qp(id, listener.with(|c| c.pd), &mut wanted) };
                created.inspect_err(|_| _ = destroy_id(id))?;
            }
            out.write(id.pointer());
            Ok(())
        })
    };
    Minus::from_result(take())
}

/// # Safety
///
/// As for [`read_address`].
unsafe fn resolve_address(
    id: Arg<'_, CmId>,
    source: *const sockaddr,
    peer: *const sockaddr,
) -> Result<()> {
    let started = guard(|| {
        // SAFETY: the caller says so.
        let (id, source, peer) =
            unsafe { (id.get()?, read_address(source)?, given(read_address(peer)?)?) };
        id.id.resolve_address(source, peer, |local, peer| cm_id::publish(id, local, Some(peer)))?;
        Ok(true)
    });
    conclude(id, started)
}

fn resolve_route(id: Arg<'_, CmId>) -> Result<()> {
    conclude(id, guard(|| id.get()?.id.resolve_route().map(|()| true)))
}

/// The queue pair to connect, and what to say at startup.
///
/// # Safety
///
/// The private data must be as long as `wanted` says.
unsafe fn prepare(
    id: &Handle<CmId>,
    wanted: Option<&rdma_conn_param>,
) -> Result<(Arc<QueuePair>, Ownership, Option<Parameters>)> {
    let parameters = wanted.map(
        |&rdma_conn_param {
             private_data,
             private_data_len,
             responder_resources,
             initiator_depth,
             rnr_retry_count,
             ..
         }| {
            // SAFETY: the caller says so.
            let private_data = unsafe { array(private_data.cast(), private_data_len) }
                .unwrap_or_default()
                .to_vec();
            Parameters { private_data, responder_resources, initiator_depth, rnr_retry_count }
        },
    );
    // SAFETY: it is null, or the id's own.
    match unsafe { Arg::<Qp>::new(id.with(|c| c.qp)) }.get() {
        Ok(qp) => Ok((qp.pair.connected()?.clone(), Ownership::Id, parameters)),
        Err(_) => {
            Ok((given(queue_pair::find(given(wanted)?.qp_num))?, Ownership::Program, parameters))
        }
    }
}

/// # Safety
///
/// The pointers must be the program's.
unsafe fn set_up_endpoint(
    id: Arg<'_, CmId>,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut wanted: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    wanted.iter_mut().for_each(|wanted| wanted.qp_type = info.ai_qp_type as u32);
    // SAFETY: the caller says so.
    unsafe {
        if info.ai_flags as u32 & RAI_PASSIVE == 0 {
            resolve_address(id, info.ai_src_addr, info.ai_dst_addr)?;
            resolve_route(id)?;
            return wanted.map_or(Ok(()), |wanted| create_plain_qp(id, pd, wanted));
        }
        let id = id.get()?;
        id.with(|c| c.pd = pd);
        *lock(&id.template) = wanted.map(|wanted| Template(*wanted));
        cm_id::bind(id, given(read_address(info.ai_src_addr)?)?)
    }
}

fn destroy_endpoint(id: Arg<'_, CmId>) -> Result<()> {
    destroy_qp(id.get()?);
    _ = destroy_srq(id.get()?);
    destroy_id(id)
}
