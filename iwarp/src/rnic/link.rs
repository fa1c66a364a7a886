//! One offloaded connection, as the engine sees it.
#![allow(unsafe_code)]

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp_rdmap::{self as rdmap, ddp::AccessError};
use mio::{Interest, Token};

use super::{
    SharedReceives,
    cm::Id,
    device::Rnic,
    domain::{Domain, starved},
    polling::Attention,
    receives::Receives,
    regions::Regions,
    sends::Sends,
    startup::{Phase, Startup},
    verbs::Qp,
};
use crate::{
    Access, Capabilities, CompletionQueue, Config, Connection, Counters, Error, Frame, Memory,
    PostError, Refusal, RemoteBuffer, Result, Stag, State,
    link::{Belongings, Context, DEVICE_KEY, Details, KEY_BITS, Link, Status, Step},
    memory::Region,
};

pub(super) enum Role {
    Initiator(SocketAddr),
    Responder(SocketAddr, Frame),
}

pub(super) struct RnicLink {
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
    /// Zero with a shared receive queue.
    receive_depth: usize,
}

/// What a connection has on its device.
pub(super) struct Wire {
    pub(super) qp: Qp,
    pub(super) domain: Domain,
}

/// Set in the token of the identifier, and not in that of the completion channel.
const EVENTS_BIT: usize = KEY_BITS + 1;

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
    let sends = config.send_depth.max(MIN_DEPTH).min(device.limits.queue_depth);
    let receives = receives.unwrap_or(config.receive_depth).max(1);
    let local = id.local_addr();
    let domain = Domain::new(device)?;
    let qp = Qp::new(id, &domain.pd, (sends, receives), srq)
        .map_err(|cause| starved("creating a queue pair", cause))?;
    Connection::new(queue, |cx| {
        (device.register(cx.io))
            .and_then(|()| cx.io.register(&qp.cq, cx.token, Interest::READABLE))
            .and_then(|()| {
                cx.io.register(&qp.id, Token(cx.token.0 | EVENTS_BIT), Interest::READABLE)
            })
            .map_err(|cause| Error::io("setting up a connection", cause))?;
        Ok(Box::new(RnicLink {
            wire: Some(Wire { qp, domain }),
            sends: Sends::new(sends),
            receives: Receives::default(),
            receive_depth: if shared.is_some() { 0 } else { config.receive_depth },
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
            close_timeout: config.protocol.close_timeout,
            send_depth: config.send_depth,
        }))
    })
}

impl RnicLink {
    /// Records the first failure. [`settle`](Link::settle) does the rest.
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

    /// Queues `work`. Gives whether it went to the device, which it may if `now`.
    #[inline(always)]
    fn enqueue(&mut self, work: rdmap::Work<Memory>, now: bool) -> Result<bool, PostError> {
        let ord = (now && self.is_open()).then_some(self.startup.ord.into());
        let error = match &mut self.wire {
            Some(wire) if !self.closing && self.error.is_none() => {
                if self.sends.len() >= self.send_depth {
                    Error::QueueFull
                } else if work.operation.is_request() && self.startup.ord == 0 {
                    Refusal::NoReads.into()
                } else {
                    let answer = self.sends.push(work, (wire, &self.regions), ord)?;
                    return Ok(answer.is_some_and(|answer| self.note_calls(answer.map(|()| 1))));
                }
            }
            _ => self.refusal(),
        };
        Err(PostError { error, memory: work.buffer })
    }

    /// Counts the calls that gave the device work. Gives whether it took all.
    #[inline]
    fn note_calls(&mut self, calls: io::Result<u64>) -> bool {
        match calls {
            Ok(calls) => self.counters.transmits += calls,
            Err(cause) => self.handle_refused_post(cause),
        }
        !self.stopped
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

impl Link for RnicLink {
    fn start(&mut self, step: Step<'_>, cx: &mut Context<'_>) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)?;
        self.begin(step, cx)
    }

    fn post(&mut self, work: rdmap::Work<Memory>) -> Result<(), PostError> {
        self.enqueue(work, false).map(drop)
    }

    fn post_now(
        &mut self,
        work: rdmap::Work<Memory>,
        cx: &mut Context<'_>,
    ) -> Result<bool, PostError> {
        let gone = self.enqueue(work, true)?;
        if !gone {
            self.flush(cx);
        }
        Ok(!gone)
    }

    #[inline]
    fn post_receive(&mut self, id: u64, memory: Memory) -> Result<bool, PostError> {
        if let Err(error) = crate::link::check_receives(self.receives.len(), self.receive_depth) {
            return Err(PostError { error, memory });
        }
        if self.error.is_some() {
            return Err(PostError { error: self.refusal(), memory });
        }
        // Once one receive has missed the device, no later one may overtake it.
        let wire = self.wire.as_mut().filter(|_| !self.stopped);
        if self.receives.post(id, memory, wire)?.is_err() {
            self.stop();
        }
        Ok(self.stopped || self.wire.is_none())
    }

    fn expose(
        &mut self,
        region: Region,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer, PostError<Region>> {
        let error = match (&self.wire, base) {
            (Some(wire), None) => return self.regions.expose(region, access, &wire.domain),
            (Some(_), Some(_)) => Error::Unsupported("a choice of tagged offset"),
            (None, _) => self.refusal(),
        };
        Err(PostError { error, memory: region })
    }

    fn revoke(&mut self, stag: Stag) -> Option<Region> {
        if self.sends.reads_into(stag) {
            self.fail(Refusal::Sink(AccessError::InvalidStag).into());
        }
        let live = self.wire.as_ref().filter(|_| !matches!(self.phase, Phase::Idle));
        self.regions.revoke(stag, live.map(|wire| wire.domain.pd.device.driver))
    }

    fn read_at(&mut self, stag: Stag, offset: usize, out: &mut [u8]) -> Result<()> {
        self.regions.region(stag).read_at(offset, out)
    }

    fn write_at(&mut self, stag: Stag, offset: usize, bytes: &[u8]) -> Result<()> {
        self.regions.region(stag).write_at(offset, bytes)
    }

    fn watch(&mut self, _: Stag, _: u64) -> Result<()> {
        Err(Error::Unsupported("watches on memory"))
    }

    fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        self.set_limits(ird, ord)
    }

    fn close(&mut self) {
        match self.phase {
            Phase::Idle => self.abort(),
            _ => self.closing = true,
        }
    }

    fn abort(&mut self) {
        self.fail(Error::Aborted);
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        let token = event.token().0;
        if token & KEY_BITS == DEVICE_KEY {
            if let Some(error) = self.wire.as_ref().and_then(|wire| wire.domain.pd.device.failure())
            {
                self.fail(error);
            }
        } else if token & EVENTS_BIT != 0 {
            self.attention.events = true;
        } else {
            self.attention.notified = true;
        }
    }

    fn probe(&mut self) -> bool {
        false
    }

    fn skim(&mut self, cx: &mut Context<'_>) -> bool {
        self.poll_only(cx)
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Context<'_>) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.expire(now, self.closing);
            self.flush(cx);
        }
    }

    #[inline]
    fn receive(&mut self, cx: &mut Context<'_>) {
        self.attend(cx);
    }

    #[inline]
    fn flush(&mut self, _: &mut Context<'_>) {
        if let (Some(wire), true) = (&self.wire, self.is_open()) {
            let calls = self.sends.flush(&wire.qp, &wire.domain.pd.device, self.startup.ord.into());
            self.note_calls(calls);
        }
    }

    #[inline]
    fn settle(&mut self, cx: &mut Context<'_>) -> Status {
        if self.closing || self.stopped || self.error.is_some() || self.wire.is_none() {
            self.wind_down(cx);
        }
        Status {
            state: match self.error {
                Some(_) => State::Failed,
                None => self.phase.state(self.closing),
            },
            busy: self.wire.is_some() && self.attention.is_busy(),
            starved: false,
            finished: self.wire.is_none(),
            deadline: self.deadline,
        }
    }

    fn error(&self) -> Option<Error> {
        self.error.clone()
    }

    fn details(&self) -> Details<'_> {
        Details {
            local: self.startup.local,
            peer: self.startup.peer,
            peer_frame: self.startup.peer_frame.as_ref(),
            negotiated: self.startup.negotiated(),
            counters: {
                let mut counters = self.counters;
                counters.nudges = self.startup.nudges.into();
                counters
            },
        }
    }

    fn is_offloaded(&self) -> bool {
        true
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn surrender(&mut self) -> Belongings {
        self.wire = None;
        // SAFETY: the queue pair went with the wire.
        let (work, receives) =
            unsafe { (self.sends.drain().collect(), self.receives.drain().collect()) };
        Belongings { work, receives, regions: self.regions.drain() }
    }
}
