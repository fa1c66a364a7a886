//! An offloaded connection's way through librdmacm's events, from the first to the last.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp_engine::{
    Step,
    rdmap::{AfterReply, mpa::FrameKind},
};

use super::{
    cm::{Event, Terms},
    device::Rnic,
    driver::Driver,
    failure::lost,
    ffi::*,
    linger::Debt,
    link::{RnicLink, Role},
    sends::require,
};
use crate::{
    Config, Enhanced, Error, Frame, Framing, Negotiated, Nudge, Reason, Refusal, Rejection, Result,
    Revision, RtrSet, State, Wait, rnic::Context,
};

/// What every driver can send and take, beside the four bytes of revision 2.
pub(super) const MAX_PRIVATE_DATA: usize = iwarp_engine::rdmap::mpa::PORTABLE_PRIVATE_DATA;

/// siw neither holds a responder's FPDUs nor shows it the initiator's first, unless that is a Send.
/// A siw initiator fails if an FPDU comes before it has read the Reply, which it has long done by
/// then.
const GRACE: Duration = Duration::from_millis(250);

/// The kernel can miss the ARP answer, and then looks again only when the time that it was given to
/// resolve an address ends. So it gets this much at a time, until the startup timeout.
const RESOLVE_STEP: Duration = Duration::from_millis(100);

pub(super) enum Phase {
    Idle,
    /// The next hop is being found. The Request will carry this private data.
    Resolving(Bytes),
    /// The driver has the Request.
    Connecting,
    /// The driver has the Reply.
    Accepting,
    /// A siw responder waits for a message, or for [`GRACE`] to pass.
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
    ird: u16,
    pub(super) ord: u16,
    /// The highest IRD and ORD that the device, and then the peer, allow.
    limits: (u16, u16),
    settled: bool,
    timeout: Duration,
    nudge: Nudge,
    pub(super) nudges: u8,
    /// An initiator that failed has told its device to give up.
    pub(super) withdrawn: bool,
    /// A responder that failed is waiting for its peer.
    pub(super) debt: Option<Debt>,
}

impl Phase {
    pub(super) fn is_connected(&self) -> bool {
        matches!(self, Self::Held | Self::Opening | Self::Open | Self::Disconnecting)
    }

    #[inline]
    pub(super) fn state(&self, closing: bool) -> State {
        match self {
            Self::Idle => State::Idle,
            Self::Resolving(_) | Self::Connecting => State::AwaitingReply,
            Self::Accepting | Self::Held => State::AwaitingFirstFpdu,
            Self::Opening | Self::Open if !closing => State::Established,
            Self::Opening | Self::Open | Self::Disconnecting => State::Closing,
            Self::Over => State::Closed,
        }
    }
}

impl Startup {
    pub(super) fn new(
        role: Role,
        local: Option<SocketAddr>,
        device: &Rnic,
        config: &Config,
    ) -> Self {
        let (peer, peer_frame) = match role {
            Role::Initiator(peer) => (peer, None),
            Role::Responder(peer, request) => (peer, Some(request)),
        };
        let (protocol, limits) = (&config.engine.protocol, (device.limits.ird, device.limits.ord));
        let mut startup = Self {
            peer,
            local,
            peer_frame,
            ird: protocol.mpa.ird.min(limits.0),
            ord: protocol.mpa.ord.min(limits.1),
            limits,
            settled: false,
            timeout: protocol.startup_timeout,
            nudge: protocol.nudge,
            nudges: 0,
            withdrawn: false,
            debt: None,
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
    fn heed_peer(&mut self) {
        if let Some(peer) = self.peer_frame.as_ref().and_then(|frame| frame.enhanced) {
            self.limits.1 = self.limits.1.min(peer.ird);
            self.ord = self.ord.min(peer.ird);
            self.ird = self.ird.max(peer.ord.min(self.limits.0));
        }
    }

    fn terms(&self, private_data: Bytes, ord: u16) -> Terms {
        Terms { private_data, responder_resources: self.ird as u8, initiator_depth: ord as u8 }
    }
}

impl RnicLink {
    pub(super) fn begin(&mut self, step: Step<'_>, cx: &mut Context<'_, '_>) -> Result<()> {
        let (Some(wire), Phase::Idle, startup) = (&mut self.wire, &self.phase, &mut self.startup)
        else {
            return Err(Refusal::Stage.into());
        };
        check_step(step).map_err(Error::NoOffload)?;
        self.deadline = Some(cx.io().now() + startup.timeout);
        match step {
            Step::Confirm => {}
            Step::Connect(private_data, _) => {
                self.phase = Phase::Resolving(Bytes::copy_from_slice(private_data));
                if let Err(cause) = wire.qp.id.resolve_address(startup.peer, RESOLVE_STEP) {
                    self.fail(self.unreachable(cause));
                }
            }
            Step::Accept(private_data, _) => {
                let terms = startup.terms(Bytes::copy_from_slice(private_data), startup.ord);
                if let Err(cause) = wire.qp.id.accept(&terms) {
                    self.fail(lost(self.startup.peer, cause));
                    return Ok(());
                }
                (self.phase, startup.settled) = (Phase::Accepting, true);
                let siw = wire.domain.pd.device.driver == Driver::Siw;
                self.take_events(cx);
                // Established at once, so siw has not waited for an RTR.
                if siw && matches!(self.phase, Phase::Open) {
                    (self.phase, self.deadline) = (Phase::Held, Some(cx.io().now() + GRACE));
                }
            }
        }
        Ok(())
    }

    pub(super) fn take_events(&mut self, cx: &mut Context<'_, '_>) {
        while let Some(wire) = &mut self.wire {
            match wire.qp.id.next_event() {
                Ok(Some(event)) => self.handle(event, cx),
                Ok(None) => break,
                Err(cause) => {
                    self.conclude(Some(Error::io("reading a connection event", cause)), cx)
                }
            }
        }
    }

    pub(super) fn handle_opened(&mut self) {
        if let Phase::Opening = self.phase {
            (self.phase, self.deadline) = (Phase::Open, None);
        }
    }

    #[inline]
    pub(super) fn handle_first_message(&mut self) {
        if let Phase::Held = self.phase {
            (self.phase, self.deadline) = (Phase::Open, None);
        }
    }

    /// Acts on the deadline.
    pub(super) fn expire(&mut self, now: Instant, closing: bool) {
        match self.phase {
            Phase::Resolving(_) => self.fail(self.unreachable(io::ErrorKind::TimedOut.into())),
            Phase::Connecting => self.fail(Error::TimedOut(Wait::Reply)),
            Phase::Accepting => self.fail(Error::TimedOut(Wait::FirstFpdu)),
            Phase::Held => self.phase = Phase::Open,
            Phase::Opening if !self.stopped && self.startup.nudges < self.startup.nudge.count => {
                self.startup.nudges += 1;
                self.probe_peer(false, now);
            }
            _ if closing => self.fail(Error::TimedOut(Wait::Close)),
            _ => self
                .fail(Error::Device("the device stopped taking work, and gave no reason".into())),
        }
    }

    pub(crate) fn set_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        let startup = &mut self.startup;
        match self.phase {
            Phase::Idle => startup.ird = ird.min(startup.limits.0),
            _ => require(ird <= startup.ird, "raising IRD after startup")?,
        }
        startup.ord = ord.min(startup.limits.1);
        self.check_ord();
        Ok(())
    }

    fn handle(&mut self, event: Event, cx: &mut Context<'_, '_>) {
        let Some(wire) = &mut self.wire else { return };
        let (device, startup) = (wire.domain.pd.device.clone(), &mut self.startup);
        let timed_out = event.cause.as_ref().is_some_and(|e| e.kind() == io::ErrorKind::TimedOut);
        let cause = match (event.kind, &self.phase) {
            (RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED, _)
                if self.error.is_some() =>
            {
                None
            }
            (RDMA_CM_EVENT_ADDR_ERROR, _) if timed_out && self.error.is_none() => {
                match wire.qp.id.resolve_address(startup.peer, RESOLVE_STEP) {
                    Ok(()) => return,
                    Err(cause) => Some(self.unreachable(cause)),
                }
            }
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => match wire.qp.id.resolve_route(startup.timeout) {
                Ok(()) => return,
                Err(cause) => Some(self.unreachable(cause)),
            },
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Phase::Resolving(private_data)) => {
                // There must be room for an RTR.
                let ord = startup.ord.max(1);
                startup.limits.1 = ord;
                match wire.qp.id.connect(&startup.terms(private_data.clone(), ord)) {
                    Ok(()) => return self.phase = Phase::Connecting,
                    Err(cause) => Some(self.unreachable(cause)),
                }
            }
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Accepting) => {
                startup.limits.1 = startup.ord;
                return (self.phase, self.deadline) = (Phase::Open, None);
            }
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Connecting) => {
                startup.peer_frame = Some(frame(&device, FrameKind::Reply, event.terms));
                (startup.local, startup.settled) = (wire.qp.id.local_addr(), true);
                startup.heed_peer();
                return self.handle_reply(&device, cx.io().now());
            }
            (RDMA_CM_EVENT_REJECTED, _) => {
                let reply = Frame {
                    reject: true,
                    enhanced: None,
                    ..frame(&device, FrameKind::Reply, event.terms)
                };
                startup.peer_frame = Some(reply.clone());
                Some(Error::Rejected(Arc::new(Rejection::new(reply, None))))
            }
            (
                RDMA_CM_EVENT_ADDR_ERROR
                | RDMA_CM_EVENT_ROUTE_ERROR
                | RDMA_CM_EVENT_UNREACHABLE
                | RDMA_CM_EVENT_CONNECT_ERROR,
                _,
            ) => {
                Some(self.unreachable(event.cause.unwrap_or(io::ErrorKind::HostUnreachable.into())))
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) => event.cause.map(|cause| lost(startup.peer, cause)),
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => {
                self.fail(Error::Device(format!("{} was removed", device.name).into()));
                None
            }
            _ => return,
        };
        self.stopped = true;
        self.conclude(cause, cx);
    }

    fn handle_reply(&mut self, device: &Rnic, now: Instant) {
        (self.phase, self.deadline) = (Phase::Open, None);
        self.check_ord();
        if device.driver == Driver::Siw && self.error.is_none() {
            let read = self.startup.limits.1 > 0;
            if read {
                self.phase = Phase::Opening;
            }
            self.probe_peer(read, now);
        }
    }

    /// Sends the opening Read or a nudge, and sets the time of the next nudge.
    fn probe_peer(&mut self, read: bool, now: Instant) {
        if self.wire.as_ref().is_some_and(|wire| self.sends.probe(wire, read).is_err()) {
            return self.stop();
        }
        let Startup { nudge, nudges, .. } = self.startup;
        if matches!(self.phase, Phase::Opening) && nudges < nudge.count {
            self.deadline =
                now.checked_add(nudge.delay.saturating_mul(2_u32.saturating_pow(nudges.into())));
        }
    }

    /// Fails a connection whose queued Reads can no longer go.
    fn check_ord(&mut self) {
        if self.startup.ord == 0 && self.sends.has_requests() {
            self.fail(Refusal::NoReads.into());
        }
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("connecting to {}", self.startup.peer), cause)
    }
}

/// Checks that a device can take `step`.
pub(crate) fn check_step(step: Step<'_>) -> Result<(), Reason> {
    match step {
        Step::Connect(_, AfterReply::Pause) | Step::Confirm => {
            Err(Reason::Setting("a pause after the Reply"))
        }
        Step::Connect(private_data, _) | Step::Accept(private_data, _) => {
            check_private_data(private_data)
        }
    }
}

pub(super) fn check_private_data(private_data: &[u8]) -> Result<(), Reason> {
    match private_data.len() {
        ..=MAX_PRIVATE_DATA => Ok(()),
        _ => Err(Reason::Setting("over 251 bytes of private data")),
    }
}

/// As much of the peer's startup frame as an event tells.
pub(super) fn frame(device: &Rnic, kind: FrameKind, terms: Terms) -> Frame {
    let (depth, resources) = (terms.initiator_depth.into(), terms.responder_resources.into());
    // Other drivers give no numbers, or their own. Their cards keep to the peer's unaided.
    let peer = match (device.driver, kind) {
        (Driver::Siw, FrameKind::Reply) => Some((resources, depth)),
        (Driver::Siw | Driver::Cxgb4, _) => Some((depth, resources)),
        (Driver::Irdma | Driver::Other, _) => None,
    };
    Frame {
        kind,
        markers: false,
        crc: false,
        reject: false,
        reserved: 0,
        revision: Revision::Two as u8,
        enhanced: peer.map(|(ird, ord)| Enhanced {
            peer_to_peer: false,
            rtr: RtrSet::empty(),
            ird,
            ord,
        }),
        private_data: terms.private_data,
    }
}
