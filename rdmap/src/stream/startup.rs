//! From the Request to full operation (RFC 5044 section 7.1, RFC 6581).

use iwarp_ddp::{Sink, Source};
use iwarp_mpa::{
    self as mpa, Deframer, Frame, FrameKind, Framer, Negotiated, Revision, Rtr, RtrSet,
    policy::{EarlyFpdu, FirstSend},
};

use super::{
    inbound::Hold,
    machine::{AfterReply, Phase, Role, Stream},
};
use crate::{Error, Fault, Refusal, scratch::Spool};

impl<B: Source + Sink + Default> Stream<B> {
    /// Makes a new stream the responder to `request`.
    pub fn handle_request(&mut self, request: Frame) -> Result<(), Refusal> {
        if (self.role, &self.phase) != (Role::Initiator, &Phase::Idle) {
            return Err(Refusal::Stage);
        }
        (self.role, self.peer_frame) = (Role::Responder, Some(request));
        Ok(())
    }

    /// Makes a new stream an initiator, and queues its Request.
    pub fn connect(&mut self, private_data: &[u8], after: AfterReply) -> Result<(), Refusal> {
        if (self.role, &self.phase) != (Role::Initiator, &Phase::Idle) {
            return Err(Refusal::Stage);
        }
        let request = self.config.mpa.request(private_data)?;
        self.phase = Phase::AwaitingReply { private_data: request.private_data.clone(), after };
        self.outbound.startup = Some(Box::new(request));
        Ok(())
    }

    /// Starts over in revision 1, for a new TCP connection, if a revision 2 Request drew not one
    /// byte (RFC 6581 section 10) and [`reconnect`](crate::Config::reconnect) allows. The driver asks before it reports
    /// the old one's end.
    pub fn fall_back(&mut self) -> bool {
        let Some((private_data, after)) = self.unanswered() else {
            return false;
        };
        if !self.config.reconnect.unwrap_or(private_data.is_empty()) {
            return false;
        }
        self.config.mpa.revision = Revision::One;
        self.backlog = Spool::default();
        self.phase = Phase::Idle;
        self.connect(&private_data, after).is_ok()
    }

    /// Whether [`fall_back`](Self::fall_back) declines only because the ULP has not said if its
    /// private data may be sent twice.
    pub fn withholds_request(&self) -> bool {
        self.config.reconnect.is_none() && self.unanswered().is_some_and(|it| !it.0.is_empty())
    }

    /// Lets a paused initiator go on: it sends its RTR, and delivers what it held.
    pub fn confirm(&mut self) -> Result<(), Refusal> {
        if self.phase != Phase::Replied {
            return Err(Refusal::Stage);
        }
        self.phase = Phase::Open;
        // Where no RTR was agreed, an empty Write releases the responder just as well.
        let fallback = (!self.config.mpa.rtr.is_empty()).then_some(Rtr::Write);
        self.outbound.opener = self.negotiated.and_then(|agreed| agreed.rtr).or(fallback);
        Ok(())
    }

    /// Queues the Reply that accepts the Request. `first` is what the startup policy says.
    pub fn accept(&mut self, private_data: &[u8], first: FirstSend) -> Result<(), Refusal> {
        let (Some(request), Phase::Idle) = (&self.peer_frame, &self.phase) else {
            return Err(Refusal::Stage);
        };
        let (reply, agreed) = self.config.mpa.accept(request, private_data)?;
        self.outbound.startup = Some(Box::new(reply));
        self.outbound.held = first == FirstSend::Hold;
        self.phase = Phase::Open;
        self.adopt(agreed);
        Ok(())
    }

    /// Whether an early FPDU has come, and all waits for [`handle_verdict`](Self::handle_verdict).
    #[inline]
    pub fn awaits_verdict(&self) -> bool {
        self.inbound.hold == Some(Hold::EarlyFpdu)
    }

    /// Takes what the startup policy says of an early FPDU. Input that was held goes on at the next
    /// [`handle_input`](Self::handle_input).
    pub fn handle_verdict(&mut self, verdict: EarlyFpdu) {
        if self.inbound.hold.take_if(|hold| *hold == Hold::EarlyFpdu).is_some() {
            match verdict {
                EarlyFpdu::Accept => self.inbound.early_accepted = true,
                EarlyFpdu::Fail => self.fail(Fault::from(mpa::Error::EarlyFpdu).into()),
            }
        }
    }

    /// Sets IRD and ORD for a ULP that agrees on them itself. A limit that the peer stated at
    /// startup still binds. Until this call, an end that would have negotiated, and whose peer stated
    /// no IRD, keeps to an ORD of 1.
    pub fn set_read_limits(&mut self, mut ird: u16, mut ord: u16) {
        self.expects_negotiation = false;
        let Some(agreed) = &mut self.negotiated else {
            (self.config.mpa.ird, self.config.mpa.ord) = (ird, ord);
            return;
        };
        if let Some(peer) = self.peer_frame.as_ref().and_then(|frame| frame.enhanced) {
            ord = ord.min(peer.ird);
            if peer.ord != mpa::NO_NEGOTIATION {
                ird = ird.max(peer.ord.min(agreed.ird));
            }
        }
        (agreed.ird, agreed.ord) = (ird, ord);
    }

    /// The peer's Request or Reply, once it is in; a rejecting Reply too.
    pub fn peer_frame(&self) -> Option<&Frame> {
        self.peer_frame.as_ref()
    }

    /// What startup settled.
    pub fn negotiated(&self) -> Option<Negotiated> {
        self.negotiated
    }

    /// The bytes that followed a rejecting Reply. They belong to the ULP, with the TCP stream.
    pub fn take_unread(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.inbox).as_slice().to_vec()
    }

    /// Takes the Reply from the front of `input`, and gives its length: zero until it is whole.
    pub(super) fn take_reply(&mut self, input: &[u8], after: AfterReply) -> Result<usize, Error> {
        let Some((reply, len)) = Frame::parse(FrameKind::Reply, input).map_err(Fault::from)? else {
            return Ok(0);
        };
        let settings = self.config.mpa;
        let reply = self.peer_frame.insert(reply);
        if reply.reject {
            self.fail(Error::Rejected);
            return Ok(len);
        }
        let framing = settings.unenhanced(reply).map_err(Fault::from)?;
        let agreed = settings.conclude(reply);
        self.outbound.opener = match agreed {
            Ok(agreed) => agreed.rtr,
            // Linux siw answers the offer of a Send with a Write, and waits for that.
            Err(mpa::Error::NoMatchingRtr) if settings.rtr == RtrSet::SEND => {
                reply.enhanced.filter(|it| it.rtr == RtrSet::WRITE).map(|_| Rtr::Write)
            }
            Err(_) => None,
        };
        self.rtr_pending = self.outbound.opener.is_some();
        // From here on a fault is reported in a Terminate.
        self.phase = Phase::Replied;
        self.adopt(agreed.unwrap_or(framing));
        agreed.map_err(Fault::from)?;
        if after == AfterReply::Proceed {
            self.confirm().map_err(Error::Refused)?;
        }
        Ok(len)
    }

    /// Called when there is input behind the Reply. Only input that comes before this end's first
    /// FPDU has been framed is provably early.
    #[inline]
    pub(super) fn hold_early_fpdu(&mut self) {
        if self.role == Role::Initiator && !self.outbound.opened && !self.inbound.early_accepted {
            (self.counters.early_fpdu, self.inbound.hold) = (true, Some(Hold::EarlyFpdu));
        }
    }

    /// The private data and the sequel of a revision 2 Request that has drawn not one byte.
    fn unanswered(&self) -> Option<(bytes::Bytes, AfterReply)> {
        let Phase::AwaitingReply { private_data, after } = &self.phase else {
            return None;
        };
        (self.config.mpa.revision == Revision::Two && !self.inbound.heard)
            .then(|| (private_data.clone(), *after))
    }

    fn adopt(&mut self, mut agreed: Negotiated) {
        let stated = self.peer_frame.as_ref().and_then(|frame| frame.enhanced);
        if self.expects_negotiation && stated.is_none_or(|it| it.ird == mpa::NO_NEGOTIATION) {
            agreed.ord = agreed.ord.min(1);
        }
        self.negotiated = Some(agreed);
        self.inbound.deframer = Deframer::new(agreed.receive);
        self.outbound.framer = Framer::new(agreed.transmit);
    }
}
