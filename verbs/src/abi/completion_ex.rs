//! Extended completion queues, which are polled one field at a time.

use std::{ffi::c_int, mem::MaybeUninit};

use iwarp_verbs_sys::*;
use nix::errno::Errno;

use super::{
    boundary::{Code, call, given},
    completion::create,
    handle::Arg,
    objects::{Cq, CqWhole},
};
use crate::device::{attributes::support, completion_queue::Overrun};

/// Defines a function that reads `field` of the completion that a poll has reached.
macro_rules! reader {
    ($field:ident: $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: it is one of ours, and is locked by the poll.
            unsafe { (*cq.cast::<CqWhole>()).current.$field.into() }
        }
        Some(read)
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    wanted: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    call(|| {
        // SAFETY: the header passes the program's pointer on.
        let wanted = given(unsafe { wanted.as_ref() })?;
        let flags = if wanted.comp_mask == IBV_CQ_INIT_ATTR_MASK_FLAGS { wanted.flags } else { 0 };
        support(wanted.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0)?;
        support(
            flags & !(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) == 0,
        )?;
        support(wanted.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) == 0)?;
        let on_overrun = match flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN {
            0 => Overrun::Fail,
            _ => Overrun::Ignore,
        };
        let ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, .. } = *wanted;
        let base = ibv_cq { context, cqe: cqe as c_int, cq_context, channel, ..Default::default() };
        // SAFETY: they are the program's pointers.
        let cq = unsafe { create(base, comp_vector, on_overrun) }?;
        cq.with(|whole| whole.ex = with_functions(whole.ex));
        Ok(cq.give().cast())
    })
}

fn with_functions(cq: ibv_cq_ex) -> ibv_cq_ex {
    ibv_cq_ex {
        start_poll: Some(start_poll),
        next_poll: Some(next_poll),
        end_poll: Some(end_poll),
        read_opcode: reader!(opcode: u32),
        read_vendor_err: reader!(vendor_err: u32),
        read_byte_len: reader!(byte_len: u32),
        read_imm_data: reader!(imm_data: u32),
        read_qp_num: reader!(qp_num: u32),
        read_src_qp: reader!(src_qp: u32),
        read_wc_flags: reader!(wc_flags: u32),
        read_slid: reader!(slid: u32),
        read_sl: reader!(sl: u8),
        read_dlid_path_bits: reader!(dlid_path_bits: u8),
        ..cq
    }
}

/// Holds the queue's C mutex until [`end_poll`], if it succeeds.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, comp_mask: *mut u32) -> c_int {
    // SAFETY: the header passes the program's pointers on, and the queue is one of ours.
    unsafe {
        if comp_mask.as_ref().is_some_and(|&mask| mask != 0) {
            return libc::EINVAL;
        }
        libc::pthread_mutex_lock(&raw mut (*cq)._base.mutex);
        let code = next_poll(cq);
        if code != 0 {
            end_poll(cq);
        }
        code
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    let Code(code) = call(|| {
        // SAFETY: the header passes the program's pointer on.
        let cq = unsafe { Arg::<Cq>::new(cq.cast()) }.get()?;
        let mut wc = [MaybeUninit::uninit()];
        if cq.queue.poll(&mut wc)? == 0 {
            return Err(Errno::ENOENT);
        }
        // SAFETY: the poll has filled it.
        let wc = unsafe { wc[0].assume_init() };
        cq.with(|whole| {
            (whole.ex.wr_id, whole.ex.status, whole.current) = (wc.wr_id, wc.status, wc)
        });
        Ok(())
    });
    code
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: this thread locked it at the start of the poll.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq)._base.mutex) };
}
