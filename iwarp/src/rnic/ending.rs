//! How an offloaded connection ends, and gives back what was posted to it.
#![allow(unsafe_code)]

use super::{
    SharedReceives, failure,
    link::{RnicLink, Wire},
    startup::Phase,
};
use crate::{Error, Kind, Outcome, Wait, rnic::Context};

impl RnicLink {
    /// Ends the connection, with `cause` if the device knows of no better.
    #[cold]
    pub(super) fn conclude(&mut self, cause: Option<Error>, cx: &mut Context<'_, '_>) {
        let Some(Wire { qp, domain, .. }) = &self.wire else {
            return;
        };
        let device = domain.pd.device.clone();
        if self.error.is_some() && !self.stopped && self.phase.is_connected() {
            qp.terminate();
        }
        qp.stop();
        // irdma reports an empty queue as it skips the flush entry of each of its two work queues.
        while (0..3).any(|_| self.poll(cx) > 0) {}
        let unfinished = (self.sends.len() > 0).then(|| match self.sends.has_requests() {
            true => Error::Cut(Wait::Response),
            false => failure::lost(self.startup.peer, std::io::ErrorKind::BrokenPipe.into()),
        });
        let event = self.wire.as_ref().and_then(|wire| wire.qp.error_event());
        let reported = event.map(|event| failure::of_event(event, &device));
        self.error = self.error.take().or(device.failure()).or(reported).or(cause).or(unfinished);
        (self.phase, self.deadline) = (Phase::Over, None);
        if let Some(wire) = self.wire.take() {
            // Closing alone would leave them registered if a forked child still shared them.
            cx.io().registration.unwatch(&wire.qp.cq);
            cx.io().registration.unwatch(&wire.qp.id);
        }
        self.startup.debt = None;
        self.regions.deregister();
    }

    /// Hands back all that was posted to a connection that is over.
    #[cold]
    fn give_back(&mut self, cx: &mut Context<'_, '_>) {
        let result = || self.error.clone().map_or(Ok(Outcome::Closed), Err);
        // SAFETY: the queue pair went with the wire.
        let (sends, receives) = unsafe { (self.sends.drain(), self.receives.drain()) };
        for work in sends {
            cx.give_back(work.id, work.operation.kind(), work.buffer, result());
        }
        let shared = self.shared.take();
        let spoilt = self.spoilt.drain(..).filter_map(|key| shared.as_ref()?.take(key));
        for (id, memory) in receives.chain(spoilt) {
            cx.give_back(id, Kind::Receive, memory, result());
        }
        for (id, memory) in shared.map(SharedReceives::release).unwrap_or_default() {
            cx.give_back_unused(id, memory);
        }
    }

    /// Moves a failure or a close along.
    #[cold]
    pub(super) fn wind_down(&mut self, cx: &mut Context<'_, '_>) {
        if self.error.is_some() && !self.must_linger() {
            self.conclude(None, cx);
        }
        let Some(wire) = &mut self.wire else {
            return self.give_back(cx);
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
            self.deadline.get_or_insert_with(|| cx.io().now() + self.close_timeout);
        }
    }
}
