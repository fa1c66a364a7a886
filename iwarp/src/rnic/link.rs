//! One offloaded connection, as the engine sees it.
#![allow(unsafe_code)]

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp_engine::{
    Events, Interest, Io, Next, Readiness, Receive, Status, Step,
    rdmap::{self, ddp::AccessError},
};

use super::{
    SharedReceives,
    cm::Id,
    device::Rnic,
    domain::{Domain, short_of_locked_memory},
    events::Watch,
    polling::Attention,
    receives::Receives,
    regions::Regions,
    sends::Sends,
    startup::{Phase, Startup},
    verbs::Qp,
};
use crate::{
    Access, Capabilities, CompletionQueue, Config, Connection, Counters, Error, Frame, Memory,
    Negotiated, PostError, Refusal, RemoteBuffer, Result, Stag, State,
    link::Carrier,
    memory::{Posted, Range},
    rnic::Context,
};

pub(super) enum Role {
    Initiator(SocketAddr),
    Responder(SocketAddr, Frame),
}

pub(crate) struct RnicLink {
    /// Absent once the connection is over. It comes first, so that it goes before all posted memory.
    pub(super) wire: Option<Wire>,
    pub(super) sends: Sends,
    pub(super) receives: Receives,
    pub(super) shared: Option<SharedReceives>,
    /// The shared receives that failed on this connection.
    pub(super) spoilt: Vec<usize>,
    pub(super) regions: Regions,

    pub(super) phase: Phase,
    pub(super) startup: Startup,
    pub(super) error: Option<Error>,
    pub(super) deadline: Option<Instant>,
    /// The application wants the connection closed once its work is done.
    pub(super) closing: bool,
    /// The device has stopped taking work, and an event will tell why.
    pub(super) stopped: bool,
    pub(super) attention: Attention,

    capabilities: Capabilities,
    pub(super) counters: Counters,
    pub(super) close_timeout: Duration,
    send_depth: usize,
    receive_depth: usize,
}

/// What a connection has on its device.
pub(super) struct Wire {
    pub(super) qp: Qp,
    pub(super) domain: Domain,
    device_events: Option<Arc<Watch>>,
}

/// What the application has given a link.
pub(crate) struct Surrendered {
    pub(crate) work: Vec<rdmap::Work<Posted>>,
    pub(crate) receives: Vec<(u64, Memory)>,
    pub(crate) regions: Vec<(RemoteBuffer, Range, Access)>,
}

/// The number by which the shard knows the identifier's descriptor. The completion channel's is 0.
const ID_EVENTS: u32 = 1;

/// Enough for the requests that the library makes itself.
const MIN_DEPTH: usize = 16;

/// Makes an idle connection on `queue`.
pub(super) fn open(
    id: Id,
    device: &Arc<Rnic>,
    role: Role,
    queue: &CompletionQueue,
    config: &Config,
) -> Result<Connection> {
    device.failure().map_or(Ok(()), Err)?;
    let shared = config.receive_queue.as_ref();
    let shared = shared
        .map(|it| it.on_device(queue, |depth| SharedReceives::new(device, depth)))
        .transpose()?;
    let (srq, receives) = shared.as_ref().map(SharedReceives::queue).unzip();
    let sends = config.engine.send_depth.max(MIN_DEPTH).min(device.limits.queue_depth);
    let receives = receives.unwrap_or(config.engine.receive_depth).max(1);
    let local = id.local_addr();
    let domain = Domain::new(device)?;
    let qp = Qp::new(id, &domain.pd, (sends, receives), srq)
        .map_err(|cause| short_of_locked_memory("creating a queue pair", cause))?;
    let link = Box::new(RnicLink {
        wire: Some(Wire { qp, domain, device_events: None }),
        sends: Sends::new(sends),
        receives: Receives::default(),
        receive_depth: config.engine.receive_depth,
        shared,
        spoilt: Vec::new(),
        regions: Regions::default(),
        phase: Phase::Idle,
        startup: Startup::new(role, local, device, config),
        error: None,
        deadline: None,
        closing: false,
        stopped: false,
        attention: Attention::default(),
        capabilities: device.capabilities,
        counters: Counters::default(),
        close_timeout: config.engine.protocol.close_timeout,
        send_depth: config.engine.send_depth,
    });
    Connection::new(queue, Carrier::Rnic(link), config, |carrier, cx| match carrier {
        Carrier::Rnic(link) => {
            link.watch(&cx.io).map_err(|cause| Error::io("setting up a connection", cause))
        }
        Carrier::Tcp(_) => Ok(()),
    })
}

impl RnicLink {
    /// Records the first failure. [`settle`](Self::settle) does the rest.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if self.wire.is_some() {
            self.error.get_or_insert(error);
        }
    }

    /// Notes that the device refused a post or flushed one, as it does once a connection is ending.
    #[cold]
    pub(super) fn stop(&mut self) {
        if !std::mem::replace(&mut self.stopped, true) {
            self.attention.events = true;
            self.deadline.take_if(|_| self.phase.is_connected());
        }
    }

    /// Whether the device is running and takes work.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open) && self.error.is_none() && !self.stopped
    }

    fn watch(&mut self, io: &Io<'_>) -> io::Result<()> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        wire.device_events = Some(Watch::join(&wire.domain.pd.device, io)?);
        io.registration.watch(&wire.qp.cq, 0, Interest::Read)?;
        io.registration.watch(&wire.qp.id, ID_EVENTS, Interest::Read)
    }

    #[cold]
    fn handle_refused_post(&mut self, cause: io::Error) {
        tracing::debug!(peer = %self.startup.peer, %cause, "the device refused a post");
        self.stop();
    }

    /// Why nothing more can be posted.
    #[cold]
    fn refusal(&self) -> Error {
        self.error.clone().unwrap_or(Refusal::Closed.into())
    }
}

impl RnicLink {
    pub(crate) fn start(&mut self, step: Step<'_>, cx: &mut Context<'_, '_>) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.begin(step, cx)
    }

    #[inline]
    pub(crate) fn post(&mut self, work: rdmap::Work<Posted>) -> Result<(), PostError<Posted>> {
        let full = self.is_full();
        let error = match &mut self.wire {
            Some(wire) if !self.closing && self.error.is_none() => {
                if full {
                    Error::QueueFull
                } else if work.operation.is_request() && self.startup.ord == 0 {
                    Refusal::NoReads.into()
                } else {
                    return self.sends.push(work, (wire, &self.regions));
                }
            }
            _ => self.refusal(),
        };
        Err(PostError { error, memory: work.buffer })
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.sends.len() >= self.send_depth
    }

    #[inline]
    pub(crate) fn post_receive(&mut self, id: u64, memory: Memory) -> Result<Receive, PostError> {
        if self.receives.len() >= self.receive_depth {
            return Err(PostError { error: Error::QueueFull, memory });
        }
        if self.error.is_some() {
            return Err(PostError { error: self.refusal(), memory });
        }
        // Once one receive has missed the device, no later one may overtake it.
        let wire = self.wire.as_mut().filter(|_| !self.stopped);
        if self.receives.post(id, memory, wire)?.is_err() {
            self.stop();
        }
        Ok(if self.stopped || self.wire.is_none() { Receive::Due } else { Receive::Waiting })
    }

    /// # Safety
    ///
    /// The memory must stay, and be lent to nobody, until it is revoked.
    pub(crate) unsafe fn expose(
        &mut self,
        range: Range,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer> {
        match (&self.wire, base) {
            // SAFETY: the caller's promise.
            (Some(wire), None) => unsafe { self.regions.expose(range, access, &wire.domain) },
            (Some(_), Some(_)) => Err(Error::Unsupported("a choice of tagged offset")),
            (None, _) => Err(self.refusal()),
        }
    }

    pub(crate) fn revoke(&mut self, stag: Stag) {
        if self.sends.reads_into(stag) {
            self.fail(Refusal::Sink(AccessError::InvalidStag).into());
        }
        let live = self.wire.as_ref().filter(|_| !matches!(self.phase, Phase::Idle));
        self.regions.revoke(stag, live.map(|wire| wire.domain.pd.device.driver));
    }

    pub(crate) fn close(&mut self) {
        match self.phase {
            Phase::Idle => self.abort(),
            _ => self.closing = true,
        }
    }

    pub(crate) fn abort(&mut self) {
        self.fail(Error::Aborted);
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant, io: &mut Io<'_>) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.expire(now, self.closing);
            self.transmit(io);
        }
    }

    #[inline]
    pub(crate) fn receive(&mut self, events: &Events, cx: &mut Context<'_, '_>) {
        self.attention.notified |= events.readiness.contains(Readiness::READABLE);
        self.attention.events |= !events.others.is_empty();
        if let Some(error) = self.wire.as_ref().and_then(|wire| wire.domain.pd.device.failure()) {
            self.fail(error);
        }
        self.attend(cx);
    }

    #[inline]
    pub(crate) fn transmit(&mut self, io: &mut Io<'_>) {
        if let (Some(wire), true) = (&self.wire, self.is_open()) {
            match self.sends.flush(&wire.qp, &wire.domain.pd.device, self.startup.ord.into()) {
                Ok(calls) => {
                    self.counters.transmits += calls;
                    io.found_work |= calls > 0;
                }
                Err(cause) => self.handle_refused_post(cause),
            }
        }
    }

    #[inline]
    pub(crate) fn settle(&mut self, cx: &mut Context<'_, '_>) -> Status {
        if self.closing || self.stopped || self.error.is_some() || self.wire.is_none() {
            self.wind_down(cx);
        }
        Status {
            state: match self.error {
                Some(_) => State::Failed,
                None => self.phase.state(self.closing),
            },
            next: if self.wire.is_some() { self.attention.next() } else { Next::Event },
            finished: self.wire.is_none(),
            deadline: self.deadline,
        }
    }

    pub(crate) fn error(&self) -> Option<Error> {
        self.error.clone()
    }

    pub(crate) fn peer_addr(&self) -> SocketAddr {
        self.startup.peer
    }

    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        self.startup.local
    }

    pub(crate) fn peer_frame(&self) -> Option<&Frame> {
        self.startup.peer_frame.as_ref()
    }

    pub(crate) fn negotiated(&self) -> Option<Negotiated> {
        self.startup.negotiated()
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters.nudges = self.startup.nudges.into();
        counters
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    /// Empties an idle link that a TCP one is about to replace.
    pub(crate) fn surrender(&mut self, io: &Io<'_>) -> Surrendered {
        if let Some(wire) = self.wire.take() {
            io.registration.unwatch(&wire.qp.cq);
            io.registration.unwatch(&wire.qp.id);
        }
        // SAFETY: the queue pair went with the wire.
        let (work, receives) =
            unsafe { (self.sends.drain().collect(), self.receives.drain().collect()) };
        Surrendered { work, receives, regions: self.regions.drain() }
    }
}
