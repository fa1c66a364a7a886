//! `ibv_wr_*`: work requests that are built by calls, and posted all together or not at all.
//!
//! The header calls each function here with one of our queue pairs. Between `ibv_wr_start` and the end
//! of the batch, the calling thread holds its C mutex.

use std::ffi::{c_int, c_uint, c_void};

use iwarp_rdmap::wire::Atomic;
use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    address::destination,
    boundary::{Code, array, call, given},
    handle::Arg,
    objects::{Batch, Built, Qp, QpWhole},
    post::{address, bind, copy_inline},
};
use crate::device::queue_pair::{
    Action, DatagramPoster, Destination, Payload, Poster, Request, Service,
};

const DATAGRAM_OPERATIONS: c_uint = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
const OPERATIONS: c_uint = IBV_QP_EX_WITH_RDMA_WRITE
    | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
    | IBV_QP_EX_WITH_SEND
    | IBV_QP_EX_WITH_SEND_WITH_IMM
    | IBV_QP_EX_WITH_RDMA_READ
    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
    | IBV_QP_EX_WITH_LOCAL_INV
    | IBV_QP_EX_WITH_BIND_MW
    | IBV_QP_EX_WITH_SEND_WITH_INV;

/// Defines a function that passes `step` the value of an expression over its arguments.
macro_rules! builder {
    ($step:ident($($argument:ident: $type:ty),*) $value:expr) => {{
        unsafe extern "C" fn build(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: see the top of the file. Any other pointer is as the man page demands.
            unsafe { $step(qp, $value) }
        }
        Some(build)
    }};
}

/// What a queue pair of this type can be asked to post.
pub(super) fn operations(qp_type: c_uint) -> c_uint {
    if qp_type == IBV_QPT_UD { DATAGRAM_OPERATIONS } else { OPERATIONS }
}

/// An extended queue pair that has only its functions.
pub(super) fn functions() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_send: builder!(begin() Ok(Action::Send)),
        wr_send_inv: builder!(begin(rkey: u32) Ok(Action::SendWithInvalidate(rkey))),
        wr_send_imm: builder!(begin(value: u32) Ok(Action::SendWithImmediate(value))),
        wr_rdma_write: builder!(begin(rkey: u32, at: u64) Ok(Action::Write(address(rkey, at)))),
        wr_rdma_write_imm: builder!(begin(rkey: u32, at: u64, value: u32) {
            Ok(Action::WriteWithImmediate(address(rkey, at), value))
        }),
        wr_rdma_read: builder!(begin(rkey: u32, at: u64) Ok(Action::Read(address(rkey, at)))),
        wr_atomic_fetch_add: builder!(begin(rkey: u32, at: u64, add: u64) {
            Ok(Action::Atomic(address(rkey, at), Atomic::fetch_add(add)))
        }),
        wr_atomic_cmp_swp: builder!(begin(rkey: u32, at: u64, compare: u64, swap: u64) {
            Ok(Action::Atomic(address(rkey, at), Atomic::compare_swap(compare, swap)))
        }),
        wr_local_inv: builder!(begin(rkey: u32) Ok(Action::Invalidate(rkey))),
        wr_bind_mw: builder!(begin(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info) {
            given(info.as_ref()).and_then(|info| bind(mw, rkey, info))
        }),
        wr_set_ud_addr: builder!(set_destination(ah: *mut ibv_ah, number: u32, qkey: u32) {
            destination(ah, number, qkey)
        }),
        wr_set_sge: builder!(set_list(lkey: u32, addr: u64, length: u32)
            Ok(&[ibv_sge { addr, length, lkey }])
        ),
        wr_set_sge_list: builder!(set_list(len: usize, list: *const ibv_sge) array(list, len)),
        wr_set_inline_data: builder!(set_inline(start: *mut c_void, len: usize) {
            copy_inline([(start.cast_const().cast(), len)].into_iter())
        }),
        wr_set_inline_data_list: builder!(set_inline(len: usize, list: *const ibv_data_buf) {
            let part = |it: &ibv_data_buf| (it.addr.cast_const().cast(), it.length);
            array(list, len).and_then(|list| copy_inline(list.iter().map(part)))
        }),
        ..Default::default()
    }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: see the top of the file.
    unsafe { libc::pthread_mutex_lock(&raw mut (*qp).qp_base.mutex) };
}

unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: see the top of the file.
    unsafe {
        let Code(code) = call(|| match &Arg::<Qp>::new(qp.cast()).get()?.pair {
            Service::Connected(pair) => post(batch(qp), &mut pair.poster()?),
            Service::Datagram(pair) => post_datagrams(batch(qp), &mut pair.poster()?),
        });
        abort(qp);
        code
    }
}

unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: see the top of the file.
    unsafe {
        let Batch { requests, elements, error } = batch(qp);
        requests.clear();
        elements.clear();
        *error = None;
        libc::pthread_mutex_unlock(&raw mut (*qp).qp_base.mutex);
    }
}

fn post(Batch { requests, elements, error }: &mut Batch, poster: &mut Poster<'_>) -> Result<()> {
    error.map_or(Ok(()), Err)?;
    poster.check_room(requests.len())?;
    for built in &*requests {
        poster.check(&built.action, built.elements.len(), built.inline.as_deref())?;
    }
    for Built { id, flags, action, elements: range, inline, .. } in requests.drain(..) {
        let payload = inline.map_or(Payload::List(&elements[range]), Payload::Inline);
        poster.send(Request { id, flags, action, payload });
    }
    Ok(())
}

fn post_datagrams(
    Batch { requests, elements, error }: &mut Batch,
    poster: &mut DatagramPoster<'_>,
) -> Result<()> {
    error.map_or(Ok(()), Err)?;
    for built in &*requests {
        given(built.destination)?;
        poster.check(&built.action, built.elements.len(), requests.len())?;
    }
    for Built { id, flags, action, elements: range, inline, destination } in requests.drain(..) {
        let payload = inline.map_or(Payload::List(&elements[range]), Payload::Inline);
        poster.send(Request { id, flags, action, payload }, given(destination)?);
    }
    Ok(())
}

unsafe fn begin(qp: *mut ibv_qp_ex, action: Result<Action>) {
    // SAFETY: see the top of the file.
    let (id, flags, batch) = unsafe { ((*qp).wr_id, (*qp).wr_flags, batch(qp)) };
    match action {
        Ok(action) => batch.requests.push(Built {
            id,
            flags,
            action,
            elements: 0..0,
            inline: None,
            destination: None,
        }),
        Err(errno) => batch.error = batch.error.or(Some(errno)),
    }
}

unsafe fn set_list(qp: *mut ibv_qp_ex, list: Result<&[ibv_sge]>) {
    // SAFETY: see the top of the file.
    let Batch { requests, elements, error } = unsafe { batch(qp) };
    let set = given(requests.last_mut()).and_then(|built| {
        built.elements = elements.len()..elements.len() + list?.len();
        list.map(|list| elements.extend_from_slice(list))
    });
    *error = error.or(set.err());
}

unsafe fn set_inline(qp: *mut ibv_qp_ex, bytes: Result<Box<[u8]>>) {
    // SAFETY: see the top of the file.
    let Batch { requests, error, .. } = unsafe { batch(qp) };
    let set = given(requests.last_mut()).and_then(|built| bytes.map(|it| built.inline = Some(it)));
    *error = error.or(set.err());
}

unsafe fn set_destination(qp: *mut ibv_qp_ex, to: Result<Destination>) {
    // SAFETY: see the top of the file.
    let Batch { requests, error, .. } = unsafe { batch(qp) };
    let set =
        given(requests.last_mut()).and_then(|built| to.map(|it| built.destination = Some(it)));
    *error = error.or(set.err());
}

unsafe fn batch<'a>(qp: *mut ibv_qp_ex) -> &'a mut Batch {
    // SAFETY: see the top of the file.
    unsafe { &mut (*qp.cast::<QpWhole>()).batch }
}
