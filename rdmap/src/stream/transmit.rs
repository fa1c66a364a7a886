//! Handing batches of FPDUs to TCP.

use std::{collections::VecDeque, io::IoSlice};

use iwarp_ddp::{Sink, Source, TaggedBuffers};
use iwarp_mpa::Batch;

use super::{
    machine::{Phase, Stream},
    outbound::{BatchLimits, Filler, Rest},
};
use crate::{Error, Refusal, Scratch};

/// How much of a write TCP took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taken {
    /// All of it.
    All,
    /// Less, so it has no room for now.
    Part,
}

impl<B: Source + Sink + Default> Stream<B> {
    /// Sets the TCP segment size that FPDUs must fit (RFC 5044 section 4.5). Default: 1448.
    pub fn set_emss(&mut self, emss: usize) {
        self.outbound.emss = emss;
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has anything to do.
    #[inline]
    pub fn wants_transmit(&self) -> bool {
        let out = &self.outbound;
        self.has_fpdus()
            || !self.backlog.is_empty()
            || out.startup.is_some()
            || out.terminate.is_some() && (!self.rtr_pending || out.opener.is_some())
    }

    /// Calls `write`, at most once, with the next bytes of the stream: as many FPDUs as are ready,
    /// within `limits`. `write` returns how many bytes TCP took.
    ///
    /// What TCP leaves is copied aside. So no buffer or region is borrowed between calls, and none
    /// can change under a CRC.
    pub fn poll_transmit(
        &mut self,
        limits: BatchLimits,
        scratch: &mut Scratch,
        memory: &mut impl TaggedBuffers,
        write: impl FnOnce(&[IoSlice<'_>], Rest) -> usize,
    ) -> Taken {
        let written = match self.backlog.is_empty() {
            true => self.transmit_batch(limits, scratch, memory, write),
            false => {
                self.counters.transmits += 1;
                let rest = if self.has_fpdus() { Rest::Ready } else { Rest::Nothing };
                let written = write(&[IoSlice::new(self.backlog.as_slice())], rest);
                self.backlog.consume(written, &mut scratch.spares);
                written
            }
        };
        self.counters.bytes_sent += written as u64;
        self.timers.moved |= written > 0;
        self.watchdog.undelivered |= written > 0;
        if !self.backlog.is_empty() {
            return Taken::Part;
        }
        self.sends.all_sent();
        Taken::All
    }

    #[inline]
    fn may_frame(&self) -> bool {
        matches!(self.phase, Phase::Open)
            && self.error.is_none()
            && !self.outbound.held
            && !self.awaits_verdict()
            && !self.outbound.shut
    }

    #[inline]
    fn has_fpdus(&self) -> bool {
        let ord = self.ord();
        self.may_frame()
            && (self.sends.is_ready(ord)
                || !self.responder.is_empty()
                || self.outbound.opener.is_some()
                || self.sends.is_stuck(ord))
    }

    fn transmit_batch(
        &mut self,
        limits: BatchLimits,
        scratch: &mut Scratch,
        memory: &mut impl TaggedBuffers,
        write: impl FnOnce(&[IoSlice<'_>], Rest) -> usize,
    ) -> usize {
        let ord = self.ord();
        if self.may_frame() && self.sends.is_stuck(ord) {
            self.fail(Error::Refused(Refusal::NoReads));
        }
        if let Err(denied) = self.responder.run_atomics(memory, &mut self.watches) {
            self.deny(*denied);
        }
        scratch.batch.clear();
        if let Some(frame) = self.outbound.startup.take() {
            frame.emit(&mut scratch.batch);
        }
        let (may_frame, parting) = (self.may_frame(), self.is_parting());
        // Only a stream with a `Reception` has both a Terminate and responses to send.
        let answering = self.outbound.terminate.is_some() && !self.responder.is_empty();
        let no_work = VecDeque::new();
        let terminate = self.outbound.terminate.take_if(|_| !parting && !answering);
        let terminate = terminate.filter(|_| !self.outbound.abandoned);
        let (mut filled, mut written) = (Ok(Rest::Nothing), 0);
        let startup_len = scratch.batch.len();
        {
            let batch = &mut Batch::new(&mut scratch.batch);
            let mut filler = Filler {
                mulpdu: self.outbound.framer.framing().mulpdu(self.outbound.emss),
                limits,
                batch,
                out: &mut self.outbound,
                counters: &mut self.counters,
            };
            if let Some(terminate) = terminate {
                filler.terminate(&terminate);
            } else if parting && let Some(rtr) = filler.out.opener.take() {
                filler.opener(rtr, &mut self.sends.progress);
            } else if may_frame || answering {
                let work = if answering { &no_work } else { &self.sends.entries };
                let sends = (work, &mut self.sends.progress);
                filled = filler.fill(sends, (&mut self.responder, &*memory), ord);
            }
            if let len @ 1.. = batch.len() {
                self.outbound.opened |= len > startup_len;
                self.counters.transmits += 1;
                batch.with_slices(|slices| {
                    written = write(slices, *filled.as_ref().unwrap_or(&Rest::Nothing));
                    if written < len {
                        self.backlog.extend_skipping(slices, written, &mut scratch.spares);
                    }
                });
            }
        }
        if let Err(denied) = filled {
            self.deny(*denied);
        }
        written
    }
}
