//! Shared receive queues.

use std::{
    ffi::{c_int, c_uint},
    sync::Arc,
};

use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    boundary::{Code, Out, call, given, put},
    handle::{Arg, Handle},
    objects::{Pd, Srq},
    post::each_receive,
};
use crate::device::{async_events::AsyncEvents, receive_queue::SharedReceiveQueue};

/// Writes the capacities that it got back to `wanted`.
pub(super) fn create(pd: Arc<Handle<Pd>>, wanted: &mut ibv_srq_init_attr) -> Result<*mut ibv_srq> {
    let queue =
        SharedReceiveQueue::new(&pd.domain, wanted.attr, AsyncEvents::new(&pd.context.events))?;
    wanted.attr = ibv_srq_attr { srq_limit: wanted.attr.srq_limit, ..queue.attributes() };
    let (context, srq_context) = (pd.context.pointer(), wanted.srq_context);
    let c = ibv_srq { context, srq_context, pd: pd.pointer(), ..Default::default() };
    let srq = Handle::new(c, Srq { queue, _pd: pd });
    srq.queue.async_events.subject.set_address(srq.pointer());
    Ok(srq.give())
}

pub(super) fn destroy(srq: Arg<'_, Srq>) -> Result<()> {
    srq.destroy(|srq| {
        srq.queue.async_events.retire();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_create_srq(
    pd: Arg<'_, Pd>,
    wanted: Option<&mut ibv_srq_init_attr>,
) -> *mut ibv_srq {
    call(|| create(pd.share()?, given(wanted)?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_modify_srq(
    srq: Arg<'_, Srq>,
    wanted: Option<&ibv_srq_attr>,
    mask: c_uint,
) -> Code {
    call(|| srq.get()?.queue.modify(given(wanted)?, mask))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_query_srq(srq: Arg<'_, Srq>, out: Out<'_, ibv_srq_attr>) -> Code {
    call(|| put(out, srq.get()?.queue.attributes()))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_destroy_srq(srq: Arg<'_, Srq>) -> Code {
    call(|| destroy(srq))
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the header passes the program's pointers on.
    let Code(code) = call(|| unsafe {
        let srq = Arg::<Srq>::new(srq).get();
        each_receive(first, bad, |id, list| srq?.queue.post(id, list))
    });
    code
}
