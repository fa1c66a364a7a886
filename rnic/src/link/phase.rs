//! Where an offloaded connection stands, and what its startup settles.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use iwarp_engine::rdmap::{
    Nudge, State,
    mpa::{Frame, Framing, Negotiated, Revision},
};

use super::{
    quota::Charge,
    settings::{Fallback, Settings},
};
use crate::{cm::Call, daemon, device::Rnic, terms::Terms};

pub(crate) enum Role {
    Initiator(SocketAddr, Fallback),
    Responder(SocketAddr, Frame),
}

pub(super) enum Phase {
    Idle,
    /// The next hop is being found. The Request will carry this private data.
    Resolving(Bytes),
    /// Another thread is handing the startup frame to the kernel.
    Calling(Call),
    /// The driver has the Request.
    Connecting,
    /// The driver has the Reply.
    Accepting,
    /// A siw responder waits for a message, or for a short time.
    Held,
    /// A siw initiator has sent an empty Read as its first FPDU, since siw sends no RTR. That releases
    /// a responder which obeys RFC 5044 section 7.1.2, and the answer shows that it was not missed.
    Opening,
    Open,
    Disconnecting,
    Over,
}

/// What startup needs, and what it settled.
pub(super) struct Startup {
    pub(super) peer: SocketAddr,
    pub(super) local: Option<SocketAddr>,
    pub(super) peer_frame: Option<Frame>,
    pub(super) ird: u16,
    pub(super) ord: u16,
    /// The highest IRD and ORD that the device, and then the peer, allow.
    pub(super) limits: (u16, u16),
    pub(super) settled: bool,
    pub(super) timeout: Duration,
    pub(super) nudge: Nudge,
    /// How many nudges are behind it, which sets the delay of the next.
    pub(super) round: u8,
    pub(super) fallback: Fallback,
    /// The kernel will ask the peer's port mapper before it connects.
    pub(super) asks_port_mapper: bool,
    /// An initiator that failed has told its device to give up.
    pub(super) withdrawn: bool,
    /// A responder that failed is waiting for its peer.
    pub(super) charge: Option<Charge>,
}

impl Phase {
    pub(super) fn is_connected(&self) -> bool {
        matches!(self, Self::Held | Self::Opening | Self::Open | Self::Disconnecting)
    }

    #[inline]
    pub(super) fn state(&self, closing: bool) -> State {
        match self {
            Self::Idle => State::Idle,
            Self::Resolving(_) | Self::Calling(Call::Connect) | Self::Connecting => {
                State::AwaitingReply
            }
            Self::Calling(Call::Accept) | Self::Accepting | Self::Held => State::AwaitingFirstFpdu,
            Self::Opening | Self::Open if !closing => State::Established,
            Self::Opening | Self::Open | Self::Disconnecting => State::Closing,
            Self::Over => State::Closed,
        }
    }
}

impl Startup {
    pub(super) fn new<B>(
        role: Role,
        local: Option<SocketAddr>,
        device: &Rnic,
        settings: &Settings<B>,
    ) -> Self {
        let (peer, peer_frame, fallback) = match role {
            Role::Initiator(peer, fallback) => (peer, None, fallback),
            Role::Responder(peer, request) => (peer, Some(request), Fallback::None),
        };
        let limits = (device.limits.ird, device.limits.ord);
        let mut startup = Self {
            asks_port_mapper: peer_frame.is_none() && daemon::is_running(),
            peer,
            local,
            peer_frame,
            ird: settings.ird.min(limits.0),
            ord: settings.ord.min(limits.1),
            limits,
            settled: false,
            timeout: settings.startup_timeout,
            nudge: settings.nudge,
            round: 0,
            fallback,
            withdrawn: false,
            charge: None,
        };
        startup.heed_peer();
        startup
    }

    pub(super) fn negotiated(&self) -> Option<Negotiated> {
        self.settled.then_some(Negotiated {
            revision: Revision::Two,
            transmit: Framing::default(),
            receive: Framing::default(),
            ird: self.ird,
            ord: self.ord,
            rtr: None,
        })
    }

    /// Lowers ORD to the peer's IRD. siw and cxgb4 raise IRD to the peer's ORD themselves.
    pub(super) fn heed_peer(&mut self) {
        if let Some(peer) = self.peer_frame.as_ref().and_then(|frame| frame.enhanced) {
            self.limits.1 = self.limits.1.min(peer.ird);
            self.ord = self.ord.min(peer.ird);
            self.ird = self.ird.max(peer.ord.min(self.limits.0));
        }
    }

    pub(super) fn terms(&self, private_data: Bytes, ord: u16) -> Terms {
        Terms { private_data, responder_resources: self.ird as u8, initiator_depth: ord as u8 }
    }
}
