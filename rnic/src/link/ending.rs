//! How an offloaded connection ends, and gives back what was posted to it.
#![allow(unsafe_code)]

use iwarp_engine::{
    Io,
    rdmap::{self, Completion, Kind, Outcome, Wait, Work},
};

use super::{phase::Phase, settings::Fallback, state::RnicLink};
use crate::{error::Error, failure, memory::Memory, receives::SharedReceives, wire::Wire};

/// What was posted to a link whose dial failed before the peer had its Request.
#[derive(Debug)]
pub struct Unsent<B> {
    /// Why it failed.
    pub cause: Error,
    /// The send queue, oldest first.
    pub work: Vec<Work<B>>,
    /// The receive queue, likewise.
    pub receives: Vec<(u64, B)>,
}

impl<B: Memory> RnicLink<B> {
    /// Empties a link that has a [`Fallback`] and needs it. Its regions are no longer exposed. This must
    /// come before [`settle`](Self::settle), which would flush the work.
    #[inline]
    pub fn take_unsent(&mut self, io: &Io<'_>) -> Option<Unsent<B>> {
        let cause = self.error.take_if(|_| std::mem::take(&mut self.unsent))?;
        self.close_wire(io);
        // SAFETY: the queue pair went with the wire.
        let (work, receives) =
            unsafe { (self.sends.drain().collect(), self.receives.drain().collect()) };
        Some(Unsent { cause, work, receives })
    }

    /// Fails a dial of which the kernel holds nothing, and which the peer has not seen.
    pub(super) fn fail_unsent(&mut self, error: Error) {
        self.unsent |= self.error.is_none() && self.startup.fallback == Fallback::Tcp;
        self.phase = Phase::Idle;
        self.fail(error);
    }

    /// Ends the connection, with `cause` if the device knows of no better.
    #[cold]
    pub(super) fn conclude(&mut self, cause: Option<Error>, io: &Io<'_>) {
        let Some(Wire { qp, domain, .. }) = &self.wire else {
            return;
        };
        let device = domain.pd.device.clone();
        if self.error.is_some() && !self.stopped && self.phase.is_connected() {
            qp.terminate();
        }
        qp.stop();
        // irdma reports an empty queue as it skips the flush entry of each of its two work queues.
        while (0..3).any(|_| self.poll() > 0) {}
        let unfinished = (self.sends.len() > 0).then(|| match self.sends.has_requests() {
            true => rdmap::Error::Cut(Wait::Response).into(),
            false => failure::lost(self.startup.peer, std::io::ErrorKind::BrokenPipe.into()),
        });
        let event = self.wire.as_ref().and_then(|wire| wire.qp.error_event());
        let reported = event.map(|event| failure::of_event(event, &device));
        self.error = self.error.take().or(device.failure()).or(reported).or(cause).or(unfinished);
        self.close_wire(io);
    }

    fn close_wire(&mut self, io: &Io<'_>) {
        (self.phase, self.deadline) = (Phase::Over, None);
        if let Some(wire) = self.wire.take() {
            wire.close(io);
        }
        self.startup.charge = None;
        self.regions.deregister();
    }

    /// Completes all that was posted to a connection that is over.
    #[cold]
    fn flush(&mut self) {
        let outcome = if self.error.is_some() { Outcome::Flushed } else { Outcome::Closed };
        // SAFETY: the queue pair went with the wire.
        let (sends, receives) = unsafe { (self.sends.drain(), self.receives.drain()) };
        let shared = self.shared.take();
        let spoilt = self.spoilt.drain(..).filter_map(|key| shared.as_ref()?.take(key));
        let sends = sends.map(|work| (work.id, work.operation.kind(), work.buffer));
        let receives = receives.chain(spoilt).map(|(id, buffer)| (id, Kind::Receive, buffer));
        self.completions.extend(sends.chain(receives).map(|(id, kind, buffer)| Completion {
            id,
            kind,
            outcome,
            buffer,
            signalled: true,
        }));
        self.unused.extend(shared.map(SharedReceives::release).unwrap_or_default());
    }

    /// Moves a failure or a close along.
    #[cold]
    pub(super) fn wind_down(&mut self, io: &Io<'_>) {
        if self.error.is_some() && !self.must_linger() {
            self.conclude(None, io);
        }
        let Some(wire) = &mut self.wire else {
            return self.flush();
        };
        if self.error.is_some() {
            self.deadline = None;
            return;
        }
        if self.closing && self.sends.len() == 0 && matches!(self.phase, Phase::Open | Phase::Held)
        {
            // It fails only if the connection has ended, and then the event is on its way.
            _ = wire.qp.id.disconnect();
            (self.phase, self.deadline) = (Phase::Disconnecting, None);
        }
        if self.phase.is_connected() {
            self.deadline.get_or_insert_with(|| io.now() + self.close_timeout);
        }
    }
}
