//! Posting lists of `ibv_send_wr` and `ibv_recv_wr`.

use std::{ffi::c_int, ptr};

use iwarp_rdmap::{
    ddp::Stag,
    wire::{Address, Atomic},
};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    address::destination,
    boundary::{Code, array, call},
    handle::Arg,
    objects::{Mr, Mw, Qp},
};
use crate::device::{
    attributes::{MAX_INLINE, ensure},
    domain::Bind,
    queue_pair::{Action, DatagramPoster, Payload, Request, Service},
};

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    let mut next = first;
    // SAFETY: the header passes the program's pointers on.
    unsafe {
        let Code(code) = call(|| {
            let mut poster = match &Arg::<Qp>::new(qp).get()?.pair {
                Service::Connected(pair) => pair.poster()?,
                Service::Datagram(pair) => return post_datagrams(&mut next, pair.poster()?),
            };
            while let Some(wr) = next.as_ref() {
                let request = parse(wr)?;
                match &request.payload {
                    Payload::List(list) => poster.check(&request.action, list.len(), None)?,
                    Payload::Inline(bytes) => poster.check(&request.action, 0, Some(bytes))?,
                }
                poster.check_room(1)?;
                poster.send(request);
                next = wr.next;
            }
            Ok(())
        });
        if code != 0 && !bad.is_null() {
            *bad = next;
        }
        code
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the header passes the program's pointers on.
    let Code(code) = call(|| unsafe {
        let pair = Arg::<Qp>::new(qp).get().map(|qp| &qp.pair);
        if let Ok(Service::Datagram(pair)) = pair {
            let mut poster = pair.poster()?;
            return each_receive(first, bad, |id, list| poster.receive(id, list));
        }
        let mut poster = pair.and_then(|pair| pair.connected()?.poster());
        each_receive(first, bad, |id, list| {
            poster.as_mut().map_err(|errno| *errno)?.receive(id, list)
        })
    });
    code
}

/// Posts each receive of a list, and points `bad` at the first that is refused.
///
/// # Safety
///
/// The pointers must be as `ibv_post_recv` takes them.
#[inline(always)]
pub(super) unsafe fn each_receive(
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    mut post: impl FnMut(u64, &[ibv_sge]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller says so.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let posted = array(wr.sg_list, wr.num_sge).and_then(|list| post(wr.wr_id, list));
            posted.inspect_err(|_| bad.as_mut().into_iter().for_each(|bad| *bad = next))?;
            next = wr.next;
        }
    }
    Ok(())
}

#[inline]
pub(super) fn address(rkey: u32, offset: u64) -> Address {
    Address { stag: Stag(rkey), offset }
}

/// A copy of the `parts`, whose keys are not looked at.
///
/// # Safety
///
/// Each must be a range that can be read.
pub(super) unsafe fn copy_inline(
    parts: impl Iterator<Item = (*const u8, usize)> + Clone,
) -> Result<Box<[u8]>> {
    let len = parts.clone().fold(0, |sum: usize, (_, len)| sum.saturating_add(len));
    ensure(len <= MAX_INLINE as usize)?;
    let mut bytes = Vec::with_capacity(len);
    for (start, len) in parts {
        // SAFETY: the caller says so.
        bytes.extend_from_slice(unsafe { array(start, len) }?);
    }
    Ok(bytes.into())
}

/// # Safety
///
/// `mw` and the region in `info` must be the program's pointers.
pub(super) unsafe fn bind(mw: *mut ibv_mw, rkey: u32, info: &ibv_mw_bind_info) -> Result<Action> {
    // SAFETY: the caller says so.
    let (window, region) = unsafe { (Arg::<Mw>::new(mw).get()?, Arg::<Mr>::new(info.mr).get()?) };
    // The program chooses only the low 8 bits.
    let rkey = window.key & !0xff | rkey & 0xff;
    let ibv_mw_bind_info { addr: address, length: len, mw_access_flags: access, .. } = *info;
    Ok(Action::Bind(Bind { rkey, region: region.key, address, len, access }))
}

/// Posts a list on a UD queue pair, and leaves `next` at the first request that is refused.
///
/// # Safety
///
/// The list must be as `ibv_post_send` takes it.
#[inline(never)]
unsafe fn post_datagrams(
    next: &mut *mut ibv_send_wr,
    mut poster: DatagramPoster<'_>,
) -> Result<()> {
    // SAFETY: the caller says so. Only a Send passes the check, and that names an address handle.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let request = parse(wr)?;
            let elements = match request.payload {
                Payload::List(list) => list.len(),
                Payload::Inline(_) => 0,
            };
            poster.check(&request.action, elements, 1)?;
            let ibv_send_wr_ud { ah, remote_qpn, remote_qkey } = wr.wr.ud;
            poster.send(request, destination(ah, remote_qpn, remote_qkey)?);
            *next = wr.next;
        }
    }
    Ok(())
}

/// # Safety
///
/// `wr` must be filled in as its opcode demands.
#[inline(always)]
unsafe fn parse(wr: &ibv_send_wr) -> Result<Request<'_>> {
    // SAFETY: the caller says so.
    unsafe {
        let target = || address(wr.wr.rdma.rkey, wr.wr.rdma.remote_addr);
        let atomic = |make: fn(&ibv_send_wr_atomic) -> Atomic| {
            Action::Atomic(
                address(wr.wr.atomic.rkey, wr.wr.atomic.remote_addr),
                make(&wr.wr.atomic),
            )
        };
        let without_payload = |action| Request {
            id: wr.wr_id,
            flags: wr.send_flags,
            action,
            payload: Payload::List(&[]),
        };
        let action = match wr.opcode {
            IBV_WR_SEND => Action::Send,
            IBV_WR_SEND_WITH_IMM => Action::SendWithImmediate(wr.imm_data),
            IBV_WR_SEND_WITH_INV => Action::SendWithInvalidate(wr.imm_data),
            IBV_WR_RDMA_WRITE => Action::Write(target()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Action::WriteWithImmediate(target(), wr.imm_data),
            IBV_WR_RDMA_READ => Action::Read(target()),
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(|it| Atomic::fetch_add(it.compare_add)),
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(|it| Atomic::compare_swap(it.compare_add, it.swap)),
            IBV_WR_LOCAL_INV => return Ok(without_payload(Action::Invalidate(wr.imm_data))),
            IBV_WR_BIND_MW => {
                return bind(wr.bind_mw.mw, wr.bind_mw.rkey, &wr.bind_mw.bind_info)
                    .map(without_payload);
            }
            _ => return Err(Errno::EINVAL),
        };
        let list = array(wr.sg_list, wr.num_sge)?;
        // Cards ignore the flag where it has no meaning.
        let payload = match wr.send_flags & IBV_SEND_INLINE != 0 && action.sends() {
            true => {
                let part = |it: &ibv_sge| {
                    (ptr::with_exposed_provenance(it.addr as usize), it.length as usize)
                };
                Payload::Inline(copy_inline(list.iter().map(part))?)
            }
            false => Payload::List(list),
        };
        Ok(Request { payload, ..without_payload(action) })
    }
}
