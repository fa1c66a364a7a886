//! From the Request to full operation (RFC 5044 section 7.1, RFC 6581).

use std::net::SocketAddr;

use iwarp_ddp::{Region, Sink, Source};
use iwarp_mpa::{
    self as mpa, Deframer, Frame, FrameKind, Framer, Negotiated, Revision, Rtr,
    policy::{EarlyFpdu, FirstSend, Peer},
};

use super::Connection;
use crate::{Config, Error, Fault, Refusal, scratch::Spool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Initiator,
    Responder,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Idle,
    AwaitingReply {
        /// Kept for a second try in revision 1.
        private_data: bytes::Bytes,
        /// Stop at [`Phase::Replied`].
        pause: bool,
    },
    Replied,
    /// FPDUs flow, or a failed connection drains.
    Open,
    /// The socket is of no more use.
    Finished,
}

impl<B: Source + Sink + Default, R: Region> Connection<B, R> {
    /// An initiator that has sent nothing. `key` must be random: it makes STags unguessable.
    pub fn initiator(config: Config, peer: SocketAddr, key: [u8; 16]) -> Self {
        Self::new(config, peer, key, Role::Initiator)
    }

    /// A responder that has read `request`. `key` must be random: it makes STags unguessable.
    pub fn responder(config: Config, peer: SocketAddr, key: [u8; 16], request: Frame) -> Self {
        Self { peer_frame: Some(request), ..Self::new(config, peer, key, Role::Responder) }
    }

    /// Queues the Request. With `pause`, the connection stops after the Reply until
    /// [`confirm`](Self::confirm).
    pub fn connect(&mut self, private_data: &[u8], pause: bool) -> Result<(), Refusal> {
        if (self.role, &self.phase) != (Role::Initiator, &Phase::Idle) {
            return Err(Refusal::Stage);
        }
        let request = self.config.mpa.request(private_data)?;
        self.phase = Phase::AwaitingReply { private_data: request.private_data.clone(), pause };
        self.outbound.startup = Some(Box::new(request));
        Ok(())
    }

    /// Starts over in revision 1, for a new TCP connection, if a revision 2 Request drew not one
    /// byte (RFC 6581 section 10). The driver asks before it reports the old one's end.
    pub fn fall_back(&mut self) -> bool {
        let Phase::AwaitingReply { private_data, pause } = self.phase.clone() else {
            return false;
        };
        if self.config.mpa.revision == Revision::One || self.counters.bytes_received > 0 {
            return false;
        }
        self.config.mpa.revision = Revision::One;
        self.backlog = Spool::default();
        self.phase = Phase::Idle;
        self.connect(&private_data, pause).is_ok()
    }

    /// Notes that the driver is trying another of the peer's addresses.
    pub fn set_peer(&mut self, peer: SocketAddr) {
        self.peer = peer;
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

    /// Queues the Reply that accepts the Request.
    pub fn accept(&mut self, private_data: &[u8]) -> Result<(), Refusal> {
        let (Some(request), Phase::Idle) = (&self.peer_frame, &self.phase) else {
            return Err(Refusal::Stage);
        };
        let (reply, agreed) = self.config.mpa.accept(request, private_data)?;
        let first = self.config.policy.responder(Peer { address: self.peer, frame: request });
        self.outbound.startup = Some(Box::new(reply));
        self.outbound.held = first == FirstSend::Hold;
        self.phase = Phase::Open;
        self.adopt(agreed);
        Ok(())
    }

    /// Sets IRD and ORD for a ULP that agrees on them itself. A limit that the peer stated at
    /// startup still binds.
    pub fn set_read_limits(&mut self, mut ird: u16, mut ord: u16) {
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
    pub(super) fn take_reply(&mut self, input: &[u8], pause: bool) -> Result<usize, Error> {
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
        // From here on a fault is reported in a Terminate.
        self.phase = Phase::Replied;
        self.adopt(agreed.unwrap_or(framing));
        agreed.map_err(Fault::from)?;
        if !pause {
            self.confirm().map_err(Error::Refused)?;
        }
        Ok(len)
    }

    /// Called when there is input behind the Reply. Only input that comes before this end's first
    /// FPDU has been framed is provably early.
    #[inline]
    pub(super) fn judge_early_fpdu(&mut self) -> Result<(), Fault> {
        if self.role == Role::Responder || self.counters.fpdus_sent > 0 || self.counters.early_fpdu
        {
            return Ok(());
        }
        self.counters.early_fpdu = true;
        let peer = self.peer_frame.as_ref().map(|frame| Peer { address: self.peer, frame });
        match peer.map(|peer| self.config.policy.early_fpdu(peer)) {
            Some(EarlyFpdu::Fail) => Err(mpa::Error::EarlyFpdu.into()),
            _ => Ok(()),
        }
    }

    fn adopt(&mut self, agreed: Negotiated) {
        self.negotiated = Some(agreed);
        self.inbound.deframer = Deframer::new(agreed.receive);
        self.outbound.framer = Framer::new(agreed.transmit);
    }
}
