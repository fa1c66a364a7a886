//! Handing batches of FPDUs to TCP.

use std::io::IoSlice;

use iwarp_ddp::{Region, Sink, Source};
use iwarp_mpa::Batch;

use super::{Connection, Phase, outbound::Filler};
use crate::{Error, Refusal, Scratch};

impl<B: Source + Sink + Default, R: Region> Connection<B, R> {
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
    /// up to a bound. `write` is also told whether more are ready behind them, and returns how many bytes
    /// TCP took.
    ///
    /// What TCP leaves is copied aside. So no buffer or region is borrowed between calls, and none
    /// can change under a CRC. Returns whether TCP took all.
    pub fn poll_transmit(
        &mut self,
        scratch: &mut Scratch,
        write: impl FnOnce(&[IoSlice<'_>], bool) -> usize,
    ) -> bool {
        let written = match self.backlog.is_empty() {
            true => self.transmit_batch(scratch, write),
            false => {
                self.counters.transmits += 1;
                let written = write(&[IoSlice::new(self.backlog.as_slice())], self.has_fpdus());
                self.backlog.consume(written, &mut scratch.spares);
                written
            }
        };
        self.counters.bytes_sent += written as u64;
        if self.backlog.is_empty() {
            self.sends.all_sent();
            self.outbound.unhindered = self.outbound.unhindered.saturating_add(written);
        } else {
            self.outbound.unhindered = 0;
        }
        self.backlog.is_empty()
    }

    #[inline]
    fn may_frame(&self) -> bool {
        matches!(self.phase, Phase::Open)
            && self.error.is_none()
            && !self.outbound.held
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
        scratch: &mut Scratch,
        write: impl FnOnce(&[IoSlice<'_>], bool) -> usize,
    ) -> usize {
        let ord = self.ord();
        if self.may_frame() && self.sends.is_stuck(ord) {
            self.fail(Error::Refused(Refusal::NoReads));
        }
        if let Err(denied) = self.responder.run_atomics(&mut self.regions) {
            self.deny(*denied);
        }
        scratch.batch.clear();
        if let Some(frame) = self.outbound.startup.take() {
            frame.emit(&mut scratch.batch);
        }
        let (may_frame, parting) = (self.may_frame(), self.is_parting());
        let terminate = self.outbound.terminate.take_if(|_| !parting);
        let (mut filled, mut written) = (Ok(false), 0);
        {
            let batch = &mut Batch::new(&mut scratch.batch);
            let mut filler = Filler {
                mulpdu: self.outbound.framer.framing().mulpdu(self.outbound.emss),
                limit: self.outbound.batch_limit(),
                batch,
                out: &mut self.outbound,
                counters: &mut self.counters,
            };
            if let Some(terminate) = terminate {
                filler.terminate(&terminate);
            } else if parting && let Some(rtr) = filler.out.opener.take() {
                filler.opener(rtr, &mut self.sends.progress);
            } else if may_frame {
                let sends = (&self.sends.entries, &mut self.sends.progress);
                filled = filler.fill(sends, (&mut self.responder, &self.regions.table), ord);
            }
            if let len @ 1.. = batch.len() {
                self.counters.transmits += 1;
                batch.with_slices(|slices| {
                    written = write(slices, matches!(filled, Ok(true)));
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
