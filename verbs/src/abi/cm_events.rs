//! rdma_cm's events as the program gets them, from a channel or from a synchronous call.

use std::{ffi::c_int, mem, ptr, sync::Arc};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    boundary::{Convention, Minus, Out, block, call, given, guard},
    cm_id,
    handle::{Arg, Handle},
    objects::{CmId, EventChannel},
};
use crate::{
    cm::{self, Id, Parameters},
    events::{Subject, lock},
    report::say,
};

/// An event, and what it keeps until it is acknowledged.
#[repr(C)]
struct Delivered {
    c: rdma_cm_event,
    private_data: Vec<u8>,
    /// Absent for a synchronous id, which owns its event.
    subject: Option<Arc<Subject>>,
}

/// Programs read a structure of their own from the private data without looking at its length, since
/// InfiniBand pads it.
const PADDED_LEN: usize = 256;

unsafe extern "C-unwind" {
    fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Ends a call that an event follows, if `started` says that one will. A synchronous id waits for it,
/// keeps it, and fails with its status. The caller must be fit to be [cancelled](block).
pub(super) fn conclude(id: Arg<'_, CmId>, started: Result<bool>) -> Result<()> {
    if !started? || !guard(|| Ok(is_synchronous(id.get()?)))? {
        return Ok(());
    }
    let event = next_of(id)?;
    guard(|| {
        keep(id.get()?, event);
        Ok(())
    })?;
    // SAFETY: the id has just taken it.
    match unsafe { (*event).status } {
        0 => Ok(()),
        status => Err(Errno::from_raw(-status)),
    }
}

/// Waits for the next event of a synchronous id. The caller must be fit to be [cancelled](block).
pub(super) fn next_of(id: Arg<'_, CmId>) -> Result<*mut rdma_cm_event> {
    // SAFETY: an id's channel is there for as long as the id.
    next(unsafe { Arg::new(id.get()?.with(|c| c.channel)) })
}

pub(super) fn is_synchronous(id: &Handle<CmId>) -> bool {
    lock(&id.own_channel).is_some()
}

/// Makes `event`, which may be null, the id's own in place of the last.
pub(super) fn keep(id: &Handle<CmId>, event: *mut rdma_cm_event) {
    // SAFETY: it is null, or an event that the id owned.
    unsafe { free(id.with(|c| mem::replace(&mut c.event, event))) };
}

pub(super) fn destroy_id(id: Arg<'_, CmId>) -> Result<()> {
    id.release(|id| {
        keep(id, ptr::null_mut());
        id.id.destroy();
        Ok(())
    })
}

fn next(channel: Arg<'_, EventChannel>) -> Result<*mut rdma_cm_event> {
    let channel = channel.get()?;
    let take = || Ok(channel.queue()?.pop().and_then(|(subject, event)| deliver(subject, event)));
    match guard(|| Ok(channel.queue()?.fd())).and_then(|fd| block(fd, take)) {
        // The channel has been destroyed. A thread that had got here just before would sleep on.
        Err(Errno::EBADF) => {
            // SAFETY: it is given no descriptors.
            unsafe { poll(ptr::null_mut(), 0, -1) };
            Err(Errno::EINTR)
        }
        result => result,
    }
}

/// Gives `None` for a client that no id could be made for, which is rejected.
fn deliver(subject: Arc<Subject>, event: cm::Event) -> Option<*mut rdma_cm_event> {
    let cm::Event { kind, error, parameters, request } = event;
    let status = error.map_or(0, |errno| -(errno as c_int));
    let mut c = rdma_cm_event { id: subject.address(), event: kind, status, ..Default::default() };
    // SAFETY: the id is there until the event is acknowledged.
    let id = unsafe { Arg::<CmId>::new(c.id) }.get().ok()?;
    if let Some(request) = request {
        id.id.offer_next();
        match adopt(id, request) {
            Ok(child) => (c.listen_id, c.id) = (c.id, child),
            Err(errno) => {
                say(format_args!("a connection request was rejected: {}", errno.desc()));
                subject.acknowledge(1);
                return None;
            }
        }
    }
    let Parameters { mut private_data, responder_resources, initiator_depth, rnr_retry_count } =
        parameters;
    let mut conn = rdma_conn_param {
        responder_resources,
        initiator_depth,
        rnr_retry_count,
        ..Default::default()
    };
    if !private_data.is_empty() {
        conn.private_data_len = private_data.len() as u8;
        private_data.resize(PADDED_LEN, 0);
        conn.private_data = private_data.as_ptr().cast();
    }
    c.param.conn = conn;
    let mut subject = Some(subject);
    subject.take_if(|_| is_synchronous(id)).inspect(|subject| subject.acknowledge(1));
    Some(Box::into_raw(Box::new(Delivered { c, private_data, subject })).cast())
}

/// Makes the id for a client of `listener`.
fn adopt(listener: &Handle<CmId>, request: iwarp_engine::Request) -> Result<*mut rdma_cm_id> {
    let (local, peer) = (request.local_addr().ok_or(Errno::ENOTCONN)?, request.peer_addr());
    let (channel, context) = listener.with(|c| (c.channel, c.context));
    let channel = if is_synchronous(listener) { ptr::null_mut() } else { channel };
    // SAFETY: an id's channel is there for as long as the id.
    let child =
        cm_id::create(unsafe { Arg::new(channel) }, context, |it| Id::requested(request, it))?;
    cm_id::publish(&child, local, Some(peer))?;
    Ok(child.give())
}

/// # Safety
///
/// `event` must be null, or one of ours that is not used again.
unsafe fn free(event: *mut rdma_cm_event) {
    if !event.is_null() {
        // SAFETY: the caller says so.
        let event = unsafe { Box::from_raw(event.cast::<Delivered>()) };
        event.subject.inspect(|subject| subject.acknowledge(1));
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_rdma_get_cm_event(
    channel: Arg<'_, EventChannel>,
    out: Out<'_, *mut rdma_cm_event>,
) -> Minus {
    Minus::from_result(given(out).and_then(|out| next(channel).map(|event| _ = out.write(event))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_ack_cm_event(event: *mut rdma_cm_event) -> Minus {
    // SAFETY: it is one of ours, and the program is done with it.
    call(|| given(ptr::NonNull::new(event)).map(|event| unsafe { free(event.as_ptr()) }))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_destroy_id(id: Arg<'_, CmId>) -> Minus {
    call(|| destroy_id(id))
}

/// rdma-core's examples wait for events through this call of rsockets, of which we have none.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn iwarp_rpoll(
    fds: *mut libc::pollfd,
    count: libc::nfds_t,
    timeout: c_int,
) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { poll(fds, count, timeout) }
}
