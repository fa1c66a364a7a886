//! The slots of a send or receive queue, and the completions that free them.

use std::{
    ffi::c_uint,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use iwarp_engine::{Completions, Queue};
use iwarp_rdmap::{
    self as rdmap, Outcome, Received,
    ddp::{Fill, Sink, Source},
};
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::request::unpack_immediate;
use crate::{
    device::{
        buffer::Buffer,
        completion_queue::{Added, Completion},
    },
    infiniband::wire::Control,
};

/// As on a card, a slot is free again only once its completion, or a later one, has been polled.
pub(super) struct WorkQueue {
    queue: Queue,
    qp_num: u32,
    depth: u32,
    /// These three count from the start, and wrap.
    posted: u32,
    finished: u32,
    freed: Arc<AtomicU32>,
    /// The status of the next work request to be flushed, if the failure was its own.
    pub(super) blame: Option<c_uint>,
    /// What has yet to be announced.
    pub(super) added: Added,
}

pub(super) type Out<'a> = Completions<'a, Completion, Buffer>;

impl WorkQueue {
    pub(super) fn new(queue: Queue, qp_num: u32, depth: u32) -> Self {
        let freed = Arc::default();
        Self {
            queue,
            qp_num,
            depth,
            posted: 0,
            finished: 0,
            freed,
            blame: None,
            added: Added::default(),
        }
    }

    /// Checks that `count` more work requests fit.
    #[inline]
    pub(super) fn check_room(&self, count: usize) -> Result<()> {
        let used = self.posted.wrapping_sub(self.freed.load(Relaxed));
        if count <= self.depth.saturating_sub(used) as usize { Ok(()) } else { Err(Errno::ENOMEM) }
    }

    #[inline]
    pub(super) fn take_slot(&mut self) {
        self.posted = self.posted.wrapping_add(1);
    }

    /// Reports an entry of the send queue that the stream has finished with.
    #[inline(always)]
    pub(super) fn finish_send(&mut self, done: rdmap::Completion<&mut Buffer>, out: &mut Out<'_>) {
        let rdmap::Completion { id, outcome, buffer, signalled, .. } = done;
        if buffer.fault().is_some() {
            self.blame = Some(IBV_WC_LOC_PROT_ERR);
        }
        let Some(opcode) = buffer.opcode else { return };
        match outcome {
            Outcome::Flushed | Outcome::Closed => return self.flush(id, out),
            Outcome::Fetched(value) if buffer.room() >= size_of::<u64>() => {
                Fill::default().place(buffer, 0, &value.to_ne_bytes());
            }
            _ => {}
        }
        self.succeed(id, (opcode.into(), buffer.size() as u32), signalled, out);
    }

    /// Reports a receive that the stream has finished with.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, wr_id: u64, outcome: Outcome, out: &mut Out<'_>) {
        let Outcome::Received(Received { len, solicited, invalidated, immediate }) = outcome else {
            return self.flush(wr_id, out);
        };
        let (opcode, wc_flags, (byte_len, imm_data)) = match (immediate, invalidated) {
            (Some(data), _) => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM, unpack_immediate(data)),
            (None, Some(stag)) => (IBV_WC_RECV, IBV_WC_WITH_INV, (len, stag.0)),
            (None, None) => (IBV_WC_RECV, 0, (len, 0)),
        };
        let wc = ibv_wc { wr_id, opcode, wc_flags, byte_len, imm_data, ..Default::default() };
        self.report(wc, solicited, out);
    }

    /// Like [`finish_receive`](Self::finish_receive), where a Send may have had a prefix.
    #[inline(always)]
    pub(super) fn finish_with_prefix(
        &mut self,
        wr_id: u64,
        mut received: Received,
        out: &mut Out<'_>,
    ) {
        match received.immediate.and_then(Control::parse) {
            Some(Control::Value(value)) => {
                let (opcode, wc_flags) = (IBV_WC_RECV, IBV_WC_WITH_IMM);
                let (byte_len, imm_data) = (received.len, value.to_be());
                let wc =
                    ibv_wc { wr_id, opcode, wc_flags, byte_len, imm_data, ..Default::default() };
                return self.report(wc, received.solicited, out);
            }
            Some(_) => received.immediate = None,
            None => {}
        }
        self.finish_receive(wr_id, Outcome::Received(received), out);
    }

    #[inline(always)]
    pub(super) fn succeed(
        &mut self,
        wr_id: u64,
        (opcode, byte_len): (c_uint, u32),
        signalled: bool,
        out: &mut Out<'_>,
    ) {
        if signalled {
            self.report(ibv_wc { wr_id, opcode, byte_len, ..Default::default() }, false, out);
        } else {
            self.finished = self.finished.wrapping_add(1);
        }
    }

    /// Reports work that will not be done, signalled or not.
    #[cold]
    pub(super) fn flush(&mut self, wr_id: u64, out: &mut Out<'_>) {
        let status = self.blame.take().unwrap_or(IBV_WC_WR_FLUSH_ERR);
        // The opcode of a failure is undefined, but programs do tell their receives by it.
        let opcode = if self.queue == Queue::Receive { IBV_WC_RECV } else { IBV_WC_SEND };
        self.report(ibv_wc { wr_id, status, opcode, ..Default::default() }, false, out);
    }

    #[inline(always)]
    pub(super) fn report(&mut self, wc: ibv_wc, solicited: bool, out: &mut Out<'_>) {
        self.finished = self.finished.wrapping_add(1);
        // A queue pair that takes from a shared queue has no slots of its own.
        let frees = (self.depth > 0).then(|| (self.freed.clone(), self.finished));
        let wc = ibv_wc { qp_num: self.qp_num, ..wc };
        self.added.any = true;
        self.added.success |= wc.status == IBV_WC_SUCCESS;
        self.added.urgent |= solicited || wc.status != IBV_WC_SUCCESS;
        out.push(self.queue, Completion { wc, frees });
    }
}
