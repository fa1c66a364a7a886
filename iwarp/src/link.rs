//! What runs under a connection's lock: its back end, and the watches on its life.
#![allow(unsafe_code)]

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use iwarp_engine::{
    self as engine, Events, Next, Receive, Status, Step, TcpLink, Transmit,
    rdmap::{
        self, Counters, Kind, State, Wait,
        ddp::{Access, Stag},
        mpa::{Frame, Negotiated},
    },
};

use crate::{
    awaited::Awaited,
    backend::Capabilities,
    backlog::{self, Backlog, WorkQueues},
    completion::{Completion, ConnectionId, Event, Outcome},
    error::{Error, Reason, Result},
    keys::Keys,
    memory::{Memory, PostError, Posted, Range, RemoteBuffer},
    offload::Offloaded,
    report::{Context, Reporter},
};

pub(crate) struct Link {
    pub(crate) carrier: Carrier,
    pub(crate) reporter: Reporter,
    /// The application's form of the back end's error.
    error: Option<Error>,
    /// Why it left its device for TCP, if it did.
    pub(crate) moved: Option<Box<Reason>>,
    state: State,
    /// The peer closed without ever releasing this responder.
    unreleased: bool,
    watches: Vec<(u64, Event)>,
    /// How many responders of the completion queue wait for their first FPDU.
    held: Arc<AtomicUsize>,
    /// It has no receive queue of its own.
    shares_receives: bool,
    backlog: Backlog,
}

#[expect(clippy::large_enum_variant, reason = "the common case is spared a pointer")]
pub(crate) enum Carrier {
    Tcp(TcpLink<Posted>),
    Rnic(Box<Offloaded>),
}

/// A point in a connection's life that can be waited for.
#[derive(Clone, Copy)]
pub(crate) enum Milestone {
    Replied,
    Event(Event),
    /// Both halves are closed.
    Finished,
}

/// Evaluates the first expression for TCP, and the second for a device.
macro_rules! either {
    ($carrier:expr, $link:ident => $tcp:expr, $rnic:expr) => {
        match $carrier {
            Carrier::Tcp($link) => $tcp,
            #[cfg(feature = "rnic")]
            Carrier::Rnic($link) => $rnic,
            #[cfg(not(feature = "rnic"))]
            Carrier::Rnic(absent) => match **absent {},
        }
    };
}

impl Link {
    pub(crate) fn new(
        carrier: Carrier,
        id: ConnectionId,
        held: Arc<AtomicUsize>,
        shares_receives: bool,
    ) -> Self {
        let (reporter, watches) = (Reporter::new(id), Vec::new());
        Self {
            carrier,
            reporter,
            error: None,
            moved: None,
            state: State::Idle,
            unreleased: false,
            watches,
            held,
            shares_receives,
            backlog: Backlog::default(),
        }
    }

    pub(crate) fn start(&mut self, step: Step<'_>, cx: &mut Context<'_>) -> Result<()> {
        either!(&mut self.carrier, link => Ok(link.start(step, &mut cx.io)?),
            link.start(step, &mut cx.io).and_then(|()| self.fall_back(cx)))
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, work: rdmap::Work<Posted>) -> Result<(), PostError<Posted>> {
        either!(&mut self.carrier, link => link.post(work).map_err(refused), Ok(link.rnic.post(work)?))
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        either!(&self.carrier, link => link.is_full(), link.rnic.is_full())
    }

    #[inline(always)]
    pub(crate) fn post_receive(&mut self, id: u64, memory: Memory) -> Result<Receive, PostError> {
        if self.shares_receives {
            let error = Error::Invalid("this connection has no receive queue of its own");
            return Err(PostError { error, memory });
        }
        either!(&mut self.carrier,
            link => link.post_receive(id, memory.into()).map_err(|it| refused(it).map(Posted::into_memory)),
            link.rnic.post_receive(id, memory.into()).map_err(|it| PostError::from(it).map(Posted::into_memory)))
    }

    /// # Safety
    ///
    /// The memory of `range` must stay as that describes it, and be lent to nobody, until it is revoked.
    pub(crate) unsafe fn expose(
        &mut self,
        range: Range,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer> {
        // SAFETY: the caller's promise.
        unsafe {
            either!(&mut self.carrier, link => Keys::of(link).register(range, access, (None, base.unwrap_or(0))),
                link.expose(range, access, base))
        }
    }

    #[cfg_attr(not(feature = "rnic"), expect(unused_variables))]
    pub(crate) fn revoke(&mut self, stag: Stag, cx: &mut Context<'_>) {
        either!(&mut self.carrier, link => {
            link.stream_mut().unwatch(stag);
            Keys::of(link).revoke(stag);
        }, link.revoke(stag, &mut cx.io))
    }

    pub(crate) fn watch_memory(&mut self, stag: Stag, id: u64) -> Result<()> {
        match &mut self.carrier {
            Carrier::Tcp(link) => link.watch(stag, id),
            Carrier::Rnic(_) => return Err(Error::Unsupported("watches on memory")),
        }
        Ok(())
    }

    pub(crate) fn watch(&mut self, id: u64, event: Event) {
        self.watches.push((id, event));
    }

    pub(crate) fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        either!(&mut self.carrier, link => link.stream_mut().set_read_limits(ird, ord), link.set_read_limits(ird, ord)?);
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        either!(&mut self.carrier, link => link.stream_mut().close(), link.close())
    }

    pub(crate) fn abort(&mut self) {
        either!(&mut self.carrier, link => link.stream_mut().abort(), link.rnic.abort())
    }

    pub(crate) fn is_offloaded(&self) -> bool {
        matches!(self.carrier, Carrier::Rnic(_))
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        either!(&self.carrier, _link => Capabilities::TCP, _link.capabilities)
    }

    pub(crate) fn error(&self) -> Option<Error> {
        self.error.clone()
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        either!(&self.carrier, link => link.peer_addr(), Some(link.rnic.peer_addr()))
    }

    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        either!(&self.carrier, link => link.local_addr(), link.rnic.local_addr())
    }

    pub(crate) fn peer_frame(&self) -> Option<&Frame> {
        either!(&self.carrier, link => link.stream().peer_frame(), link.rnic.peer_frame())
    }

    pub(crate) fn negotiated(&self) -> Option<Negotiated> {
        either!(&self.carrier, link => link.stream().negotiated(), link.rnic.negotiated())
    }

    pub(crate) fn counters(&self) -> Counters {
        either!(&self.carrier, link => link.stream().counters(), link.rnic.counters())
    }

    pub(crate) fn is_delivering(&self) -> bool {
        matches!(&self.carrier, Carrier::Tcp(link) if link.is_delivering())
    }

    /// Whether `milestone` is reached, or never will be.
    pub(crate) fn reached(&self, milestone: Milestone, status: Status) -> Option<Result<()>> {
        use State::*;
        let reached = match (milestone, status.state) {
            // The Terminate gets its chance to leave before a close returns.
            (Milestone::Finished, _) => status.finished,
            (Milestone::Event(Event::Established), _) if self.unreleased => {
                return Some(Err(Error::Cut(Wait::FirstFpdu)));
            }
            (_, Failed | Closed | PeerClosed) => true,
            (_, Idle | AwaitingReply) => false,
            (Milestone::Replied, _) => true,
            (Milestone::Event(Event::Established), state) => matches!(state, Established | Closing),
            (Milestone::Event(Event::Closed), _) => false,
        };
        reached.then(|| self.error().map_or(Ok(()), Err))
    }

    /// Goes on over TCP, with all that was posted and exposed, if an offloaded dial has come to nothing.
    #[cfg(feature = "rnic")]
    fn fall_back(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let Carrier::Rnic(link) = &mut self.carrier else { return Ok(()) };
        let Some((standby, unsent)) = link.take_unsent(&cx.io) else { return Ok(()) };
        let crate::offload::Standby {
            mut tcp,
            addresses,
            regions,
            private_data,
            after_reply,
            closing,
        } = *standby;
        tracing::debug!(connection = %self.reporter.id, cause = %unsent.cause, "moving to TCP");
        self.moved = Some(Box::new(unsent.cause.into()));
        for (stag, (offset, range, access)) in regions {
            // SAFETY: it was exposed on the device under the same promise.
            let exposed = unsafe { Keys::of(&tcp).register(range, access, (Some(stag), offset)) };
            exposed.expect("one connection's regions have distinct STags");
        }
        let mut give_back = |operation, engine::Refused { error, buffer }| {
            self.reporter.give_back(cx, operation, buffer, Err(error.into()));
        };
        for (id, posted) in unsent.receives {
            _ = tcp.post_receive(id, posted).map_err(|it| give_back((id, Kind::Receive), it));
        }
        for work in unsent.work {
            let operation = (work.id, work.operation.kind());
            tcp.post(work).unwrap_or_else(|it| give_back(operation, it));
        }
        let started = (tcp.attach(engine::Origin::Dial(addresses), &mut cx.io))
            .and_then(|()| tcp.start(Step::Connect(&private_data, after_reply), &mut cx.io));
        self.error = started.err().map(Error::from);
        match (&self.error, closing) {
            (Some(_), _) => tcp.stream_mut().abort(),
            (None, true) => tcp.stream_mut().close(),
            (None, false) => {}
        }
        self.carrier = Carrier::Tcp(tcp);
        self.error.clone().map_or(Ok(()), Err)
    }

    #[inline]
    fn settle_carrier(&mut self, cx: &mut Context<'_>) -> Status {
        either!(&mut self.carrier, link => settle_tcp(link, &mut self.error, &mut self.reporter, cx),
            link.settle(&mut self.error, &mut self.reporter, cx))
    }

    #[inline(never)]
    fn settle_futures(&mut self, mut status: Status, cx: &mut Context<'_>) -> Status {
        while !self.backlog.is_empty() && backlog::resume(self) {
            // The next turn sends it.
            status = Status { next: Next::Turn, ..self.settle_carrier(cx) };
        }
        self.reporter.hand_over(cx);
        status
    }

    #[cold]
    fn follow_state(&mut self, state: State) {
        let before = std::mem::replace(&mut self.state, state);
        if let (State::AwaitingFirstFpdu, State::PeerClosed | State::Closed, Carrier::Tcp(link)) =
            (before, state, &self.carrier)
        {
            self.unreleased = !link.stream().has_received_fpdu();
        }
        match (before, state) {
            (State::AwaitingFirstFpdu, _) => _ = self.held.fetch_sub(1, Ordering::Relaxed),
            (_, State::AwaitingFirstFpdu) => _ = self.held.fetch_add(1, Ordering::Relaxed),
            _ => {}
        }
        let (peer, error) = (
            self.peer_addr().map(tracing::field::display),
            self.error().map(tracing::field::display),
        );
        tracing::debug!(connection = %self.reporter.id, peer, error, "{state}");
    }

    #[inline(never)]
    fn complete_watches(&mut self, status: Status, cx: &mut Context<'_>) {
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain(|&(id, event)| {
            let Some(result) = self.reached(Milestone::Event(event), status) else {
                return true;
            };
            let result = result.map(|()| match event {
                Event::Established => Outcome::Done,
                Event::Closed => Outcome::Closed,
            });
            self.reporter.give_back(cx, (id, Kind::Watch), Posted::default(), result);
            false
        });
        self.watches = watches;
    }
}

impl WorkQueues for Link {
    #[inline]
    fn is_full(&self) -> bool {
        self.is_full()
    }

    #[inline]
    fn post(&mut self, work: rdmap::Work<Posted>) -> Result<(), PostError<Posted>> {
        self.post(work)
    }

    #[inline]
    fn post_receive(&mut self, id: u64, sink: Memory) -> Result<Receive, PostError> {
        self.post_receive(id, sink)
    }

    fn abort(&mut self) {
        self.abort();
    }

    #[inline]
    fn awaited(&mut self) -> &mut Awaited {
        self.reporter.awaited.get_or_insert_default()
    }

    #[inline]
    fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }
}

impl engine::Link for Link {
    type Buffer = Memory;
    type Completion = Completion;

    #[inline]
    fn receive(&mut self, events: &Events, cx: &mut Context<'_>) {
        either!(&mut self.carrier, link => link.receive(events, &mut cx.io),
            link.rnic.receive(events, &mut cx.io))
    }

    #[inline]
    fn transmit(&mut self, transmit: Transmit, cx: &mut Context<'_>) {
        either!(&mut self.carrier, link => link.transmit(transmit, &mut cx.io), link.rnic.transmit(&mut cx.io))
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Context<'_>) {
        either!(&mut self.carrier, link => link.handle_timeout(now, &mut cx.io), link.rnic.handle_timeout(now, &mut cx.io))
    }

    #[inline]
    fn settle(&mut self, cx: &mut Context<'_>) -> Status {
        #[cfg(feature = "rnic")]
        if matches!(&self.carrier, Carrier::Rnic(link) if link.standby.is_some()) {
            // A failure is now the connection's.
            _ = self.fall_back(cx);
        }
        let mut status = self.settle_carrier(cx);
        if self.reporter.awaited.is_some() {
            status = self.settle_futures(status, cx);
        }
        if status.state != self.state {
            self.follow_state(status.state);
        }
        if !self.watches.is_empty() {
            self.complete_watches(status, cx);
        }
        status
    }

    fn trim(&mut self) {
        self.reporter.trim();
        if let Carrier::Tcp(link) = &mut self.carrier {
            link.trim();
        }
    }
}

#[inline]
fn settle_tcp(
    link: &mut TcpLink<Posted>,
    error: &mut Option<Error>,
    reporter: &mut Reporter,
    cx: &mut Context<'_>,
) -> Status {
    let status = link.settle(&mut cx.io);
    if let (None, Some(cause)) = (&error, link.error()) {
        *error = Some(cause.clone().into());
    }
    cx.complete(|out| {
        link.poll_completions(
            #[inline(always)]
            |done| reporter.report(out, done, error.as_ref()),
        );
    });
    status
}

#[cold]
fn refused(engine::Refused { error, buffer }: engine::Refused<Posted>) -> PostError<Posted> {
    PostError { error: error.into(), memory: buffer }
}
