//! Completion queues and channels.

use std::{
    ffi::{c_int, c_uint, c_void},
    slice,
    sync::Arc,
};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    boundary::{Code, Convention, Minus, Out, block, call, given, guard},
    handle::{Arg, Handle, pointer_or_null},
    objects::{CompChannel, Context, Cq, CqWhole},
};
use crate::device::{
    async_events::AsyncEvents,
    attributes::ensure,
    completion_queue::{Channel, CompletionQueue, Overrun},
};

/// Makes a queue of `base.cqe` entries, with the context, channel and `cq_context` of `base`.
///
/// # Safety
///
/// Those must be the program's pointers.
pub(super) unsafe fn create(
    base: ibv_cq,
    vector: u32,
    on_overrun: Overrun,
) -> Result<Arc<Handle<Cq>>> {
    ensure(vector == 0)?;
    // SAFETY: the caller says so.
    let (context, channel) =
        unsafe { (Arg::<Context>::new(base.context), Arg::<CompChannel>::new(base.channel)) };
    let (events, channel) = (AsyncEvents::new(&context.get()?.events), channel.share_if_any()?);
    let notified = channel.as_ref().map(|it| it.channel.clone());
    let queue = Arc::new(CompletionQueue::new(base.cqe as u32, notified, events, on_overrun)?);
    let _base =
        ibv_cq { cqe: queue.capacity() as c_int, channel: pointer_or_null(&channel), ..base };
    let whole =
        CqWhole { ex: ibv_cq_ex { _base, ..Default::default() }, current: ibv_wc::default() };
    let cq = Handle::new(whole, Cq { queue, _channel: channel });
    cq.queue.async_events.subject.set_address(cq.pointer());
    cq.queue.subject.set_address(cq.pointer());
    Ok(cq)
}

pub(super) fn create_channel(context: *mut ibv_context) -> Result<*mut ibv_comp_channel> {
    let channel = Arc::new(Channel::new()?);
    let c = ibv_comp_channel { context, fd: channel.events.fd(), refcnt: 0 };
    Ok(Handle::new(c, CompChannel { channel }).give())
}

pub(super) fn destroy(cq: Arg<'_, Cq>) -> Result<()> {
    cq.destroy(|cq| {
        cq.queue.retire();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_create_comp_channel(context: Arg<'_, Context>) -> *mut ibv_comp_channel {
    call(|| context.get().and_then(|_| create_channel(context.pointer())))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_destroy_comp_channel(channel: Arg<'_, CompChannel>) -> Code {
    call(|| channel.destroy(|_| Ok(())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_uint,
) -> *mut ibv_cq {
    let base = ibv_cq { context, cqe, cq_context, channel, ..Default::default() };
    // SAFETY: they are the program's pointers.
    call(|| unsafe { create(base, vector, Overrun::Fail) }.map(Handle::give))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_resize_cq(cq: Arg<'_, Cq>, cqe: c_uint) -> Code {
    call(|| {
        let cq = cq.get()?;
        cq.queue.resize(cqe)?;
        cq.with(|whole| whole.ex._base.cqe = cq.queue.capacity() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_destroy_cq(cq: Arg<'_, Cq>) -> Code {
    call(|| destroy(cq))
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    call(|| {
        // SAFETY: the header passes the program's pointer on.
        let queue = &unsafe { Arg::<Cq>::new(cq) }.get()?.queue;
        let out = match room {
            0 => &mut [],
            // SAFETY: the program has room for so many.
            1.. if !out.is_null() => unsafe {
                slice::from_raw_parts_mut(out.cast(), room as usize)
            },
            _ => return Err(Errno::EINVAL),
        };
        queue.poll(out).map(|count| count as c_int)
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the header passes the program's pointer on.
    let cq = unsafe { Arg::<Cq>::new(cq) };
    call::<Code>(|| cq.get().map(|cq| cq.queue.arm(solicited_only != 0))).0
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_ibv_get_cq_event(
    channel: Arg<'_, CompChannel>,
    cq: Out<'_, *mut ibv_cq>,
    cq_context: Out<'_, *mut c_void>,
) -> Minus {
    let next = || {
        let (channel, cq, cq_context) = (&channel.get()?.channel, given(cq)?, given(cq_context)?);
        guard(|| {
            channel.prepare_to_sleep();
            Ok(())
        })?;
        let events = &channel.events;
        let found = *cq.write(block(events.fd(), || Ok(events.pop().map(|it| it.0.address())))?);
        // SAFETY: the queue is there until the event is acknowledged.
        cq_context.write(unsafe { (*found).cq_context });
        Ok(())
    };
    Minus::from_result(next())
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_ack_cq_events(cq: Arg<'_, Cq>, count: c_uint) {
    // The queue may be gone before the acknowledgement returns.
    call(|| cq.get().map(|cq| cq.queue.subject.clone()).map(|it| it.acknowledge(count)))
}
