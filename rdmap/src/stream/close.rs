//! Graceful and abortive teardown (RFC 5040 sections 5.4 and 6.2, RFC 5041 section 6.2).

use iwarp_ddp::{Sink, Source};
use iwarp_mpa::Rtr;

use super::{
    machine::{AfterReply, Phase, Role, Stream},
    responder::{Denied, Responder},
};
use crate::{
    Error, Wait,
    scratch::Spool,
    wire::{Terminate, TerminateCode},
};

impl<B: Source + Sink + Default> Stream<B> {
    /// Closes this end's half once all posted work is done, and refuses further work. Receiving
    /// goes on until the peer closes too. A startup that waits for the ULP is aborted.
    pub fn close(&mut self) {
        match self.phase {
            Phase::Idle
            | Phase::Replied
            | Phase::AwaitingReply { after: AfterReply::Pause, .. } => self.abort(),
            _ if self.closing => {}
            _ => {
                self.closing = true;
                self.timers.restart_close();
            }
        }
    }

    /// Fails all work, and tells the peer with a Terminate where one may be sent. A responder that
    /// has not answered rejects the Request, and an initiator first sends any RTR that it owes.
    pub fn abort(&mut self) {
        self.fail(Error::Aborted);
    }

    /// Like [`abort`](Self::abort), but with a FIN in place of the Terminate: for a ULP that is done
    /// with the connection, and wants none of what is still to come.
    pub fn abandon(&mut self) {
        self.outbound.abandoned |= self.error.is_none();
        self.abort();
    }

    /// Reports the peer's FIN.
    pub fn handle_eof(&mut self) {
        self.inbound.eof = true;
        self.rtr_pending = false;
        self.conclude_input();
    }

    /// Reports that TCP failed.
    pub fn handle_transport_error(&mut self) {
        self.fail(Error::Transport);
        self.finish();
    }

    /// Whether to send a FIN now. True at most once.
    #[inline]
    pub fn poll_shutdown(&mut self) -> bool {
        if !self.closing || self.outbound.shut || self.phase != Phase::Open {
            return false;
        }
        let idle = self.error.is_some() || self.sends.is_idle() && self.responder.is_empty();
        if !idle || self.wants_transmit() || self.outbound.terminate.is_some() {
            return false;
        }
        self.outbound.shut = true;
        self.conclude_input();
        true
    }

    /// Whether the socket can be closed. Completions may remain to be polled.
    #[inline]
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished)
    }

    /// Acts on the peer's FIN, once the input before it has been dealt with.
    #[inline]
    pub(super) fn conclude_input(&mut self) {
        let open = matches!(self.phase, Phase::AwaitingReply { .. } | Phase::Open);
        if !self.inbound.eof || !open || self.inbound.hold.is_some() {
            return;
        }
        self.aside.iter_mut().for_each(|aside| aside.clear());
        if self.error.is_none() && !self.inbound.ended {
            match self.due_from_peer() {
                Some(wait) => self.fail(Error::Cut(wait)),
                None => self.end_input(),
            }
        }
        if self.outbound.shut {
            self.finish();
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        let in_startup = !self.outbound.opened && !self.inbound.opened;
        let unopened = self.role == Role::Initiator && !self.outbound.opened;
        let terminate = match error {
            Error::Fault(fault) => Some(fault.code()),
            // Walking away is no error to report.
            Error::Aborted if unopened && !self.rtr_pending => None,
            Error::Aborted | Error::Refused(_) if in_startup => Some(IN_STARTUP),
            Error::Aborted | Error::Refused(_) => Some(CATASTROPHIC),
            _ => None,
        };
        self.fail_with(error, terminate.map(Terminate::new));
    }

    #[cold]
    pub(super) fn deny(&mut self, Denied { fault, terminate, msn }: Denied) {
        self.responder.drop_from(msn);
        self.fail_with(fault.into(), Some(terminate));
    }

    /// Records the first failure, and queues the Terminate that reports it.
    pub(super) fn fail_with(&mut self, error: Error, terminate: Option<Terminate>) {
        if self.error.is_some() || self.is_finished() {
            return;
        }
        self.error = Some(Box::new(error));
        self.closing = true;
        self.sends.freeze();
        // Messages never interleave, so no response can follow a part of a Send or a Write.
        let answers = matches!(error, Error::Fault(_)) && !self.outbound.is_mid_work();
        if !answers || self.aside.is_none() {
            self.responder = Responder::default();
        }
        if let Some(aside) = &mut self.aside {
            aside.clear();
            terminate.inspect(|terminate| aside.reception.terminating(terminate));
        }
        self.inbound.hold = None;
        self.rtr_pending &= !self.outbound.is_mid_message();
        self.outbound.opener.take_if(|_| !self.rtr_pending);
        self.timers.restart_close();
        if terminate.is_none() || !matches!(self.phase, Phase::Open | Phase::Replied) {
            // With no Reply, the initiator would take this end for one that speaks only revision 1.
            let request = self.peer_frame.as_ref().filter(|_| self.phase == Phase::Idle);
            let rejection = request.and_then(|request| self.config.mpa.reject(request, &[]).ok());
            self.finish();
            self.outbound.startup = rejection.filter(|_| error == Error::Aborted).map(Box::new);
            return;
        }
        // Closing with input unread would reset TCP and could destroy the Terminate, so the
        // connection stays open and discards input until the peer's FIN.
        self.phase = Phase::Open;
        if !self.outbound.held && !self.outbound.shut {
            self.outbound.terminate = terminate.map(Box::new);
        }
        self.conclude_input();
    }

    /// Whether the Terminate waits for the responder to take the RTR. Linux 6.12 crashes if a
    /// connection ends before that, or in the same read.
    #[inline]
    pub(super) fn is_parting(&self) -> bool {
        self.rtr_pending && self.outbound.terminate.is_some()
    }

    pub(super) fn finish(&mut self) {
        self.phase = Phase::Finished;
        self.backlog = Spool::default();
        self.outbound.startup = None;
        self.outbound.terminate = None;
    }

    fn due_from_peer(&self) -> Option<Wait> {
        if self.phase != Phase::Open {
            Some(Wait::Reply)
        } else if !self.inbox.is_empty()
            || self.inbound.is_mid_message()
            || self.receives.is_mid_message()
        {
            Some(Wait::Message)
        } else if self.outbound.held && !self.sends.is_idle() {
            Some(Wait::FirstFpdu)
        } else {
            self.sends.has_requests().then_some(Wait::Response)
        }
    }

    fn end_input(&mut self) {
        self.inbound.ended = true;
        // An RTR has nothing left to release, and a responder that is still held never will be.
        // A Send RTR goes all the same, or the responder would take an empty Send for it.
        self.sends.forget_rtr();
        self.outbound.opener.take_if(|rtr| *rtr != Rtr::Send);
        self.closing |= self.outbound.held;
    }
}

const CATASTROPHIC: TerminateCode = TerminateCode::new(0, 0, 0);
/// RFC 6581 section 9.3.
const IN_STARTUP: TerminateCode = TerminateCode::new(2, 0, 5);
