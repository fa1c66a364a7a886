//! A stream's state, and the work that is posted to it.

use std::{fmt, sync::Arc};

use iwarp_ddp::{AccessError, Sink, Source, Stag};
use iwarp_mpa::{Frame, Negotiated, Revision};

use super::{
    aside::Aside,
    inbound::Inbound,
    outbound::Outbound,
    receive_queue::ReceiveQueue,
    responder::Responder,
    send_queue::SendQueue,
    timers::{Timers, Watchdog},
    watches::Watches,
};
use crate::{
    Completion, Config, Counters, Error, Kind, Operation, Outcome, ReceiveSource, Reception,
    Refusal, Refused, State, Work, scratch::Spool, wire::Address,
};

/// One end of an iWARP connection: MPA, DDP and RDMAP over a byte stream that the caller carries.
///
/// `B` is the ULP's type for posted buffers. Its [tagged buffers](iwarp_ddp::TaggedBuffers) are borrowed
/// for each call, so streams can share them. No code of the ULP's is called but through those two.
///
/// After any call that changes it, a driver does the following until none applies:
///
/// 1. [`handle_input`](Self::handle_input) while [`wants_input`](Self::wants_input) and TCP has
///    bytes; with no bytes after a receive is posted or startup is let go on.
/// 2. [`poll_transmit`](Self::poll_transmit) while [`wants_transmit`](Self::wants_transmit) and
///    TCP has room.
/// 3. Send a FIN if [`poll_shutdown`](Self::poll_shutdown) says so.
/// 4. Take each [`poll_completion`](Self::poll_completion).
/// 5. Note [`poll_timeout`](Self::poll_timeout), and call
///    [`handle_timeout`](Self::handle_timeout) when that time comes.
///
/// While it [`awaits_verdict`](Self::awaits_verdict), the driver asks the startup policy. Once
/// [`is_finished`](Self::is_finished), it closes the socket.
pub struct Stream<B> {
    pub(super) config: Config,
    pub(super) role: Role,
    pub(super) phase: Phase,
    pub(super) peer_frame: Option<Frame>,
    pub(super) negotiated: Option<Negotiated>,
    /// The ULP counts on startup to find the peer's IRD.
    pub(super) expects_negotiation: bool,
    /// The responder waits for an RTR, and has not been heard from since this end sent it.
    pub(super) rtr_pending: bool,
    /// The first cause of failure.
    pub(super) error: Option<Box<Error>>,
    /// The ULP wants this direction closed once its work is done.
    pub(super) closing: bool,

    pub(super) inbox: Spool,
    pub(super) inbound: Inbound,
    pub(super) aside: Option<Box<Aside>>,
    pub(super) outbound: Outbound,
    /// Whole FPDUs, or the end of one, that TCP has not yet taken.
    pub(super) backlog: Spool,

    pub(super) sends: SendQueue<B>,
    pub(super) receives: ReceiveQueue<B>,
    pub(super) responder: Responder,
    pub(super) watches: Watches,
    pub(super) timers: Timers,
    pub(super) watchdog: Watchdog,
    pub(super) counters: Counters,
}

/// What an initiator does once the Reply is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterReply {
    /// It sends its RTR and its work.
    Proceed,
    /// It holds all until [`Stream::confirm`].
    Pause,
}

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
        after: AfterReply,
    },
    Replied,
    /// FPDUs flow, or a failed connection drains.
    Open,
    /// The socket is of no more use.
    Finished,
}

impl<B: Source + Sink + Default> Stream<B> {
    /// A stream with no role yet: [`connect`](Self::connect) makes it an initiator, and
    /// [`handle_request`](Self::handle_request) a responder. `sink` names the buffers of its own Reads,
    /// and should be an unguessable STag that names nothing else.
    pub fn new(config: Config, sink: Stag) -> Self {
        let first_msn = config.first_msn();
        Self {
            role: Role::Initiator,
            phase: Phase::Idle,
            peer_frame: None,
            negotiated: None,
            expects_negotiation: config.mpa.revision == Revision::Two && config.mpa.negotiate_reads,
            rtr_pending: false,
            error: None,
            closing: false,
            inbox: Spool::default(),
            inbound: Inbound::new(first_msn),
            aside: None,
            outbound: Outbound::new(first_msn, sink),
            backlog: Spool::default(),
            sends: SendQueue::new(),
            receives: ReceiveQueue::new(first_msn),
            responder: Responder::default(),
            watches: Watches::default(),
            timers: Timers::default(),
            watchdog: Watchdog::default(),
            counters: Counters::default(),
            config,
        }
    }

    /// Adds `work` to the send queue. It may be posted before startup, and waits for it.
    ///
    /// `check_sink` is asked whether a Read into a tagged buffer may write so many bytes there.
    #[inline(always)]
    pub fn post(
        &mut self,
        work: Work<B>,
        check_sink: impl FnOnce(Address, usize) -> Result<(), AccessError>,
    ) -> Result<(), Refused<B>> {
        if let Err(reason) = self.admit(&work, check_sink) {
            return Err(Refused { reason, buffer: work.buffer });
        }
        self.sends.push(work);
        Ok(())
    }

    /// Adds a receive.
    ///
    /// After the peer's clean close it completes at once as [`Outcome::Closed`], so a ULP that
    /// reposts as it goes sees the close in one place.
    #[inline]
    pub fn post_receive(&mut self, id: u64, buffer: B) -> Result<(), Refused<B>> {
        if self.error.is_some() {
            return Err(Refused { reason: Refusal::Closed, buffer });
        }
        self.receives.push(id, buffer);
        Ok(())
    }

    /// Draws on `source` whenever a message finds no receive of this connection's own.
    pub fn set_receive_source(&mut self, source: Box<dyn ReceiveSource<B>>) {
        self.receives.source = Some(source);
    }

    /// Gives the ULP a say in how messages are taken. It must come before startup.
    pub fn set_reception(&mut self, reception: Arc<dyn Reception>) {
        self.aside = Some(Box::new(Aside::new(reception)));
    }

    /// Asks for a completion when a Write or an atomic has changed the buffer of `stag`: at once, if one
    /// has [`changed`](iwarp_ddp::TaggedBuffers::note_change) it already. A newer watch and a clean close
    /// end it as [`Outcome::Closed`].
    pub fn watch(&mut self, stag: Stag, id: u64, changed: bool) {
        self.watches.add(stag, id);
        if changed {
            self.watches.end(stag, Outcome::Done);
        }
    }

    /// Ends any watch on `stag`, as [`Outcome::Closed`].
    pub fn unwatch(&mut self, stag: Stag) {
        self.watches.end(stag, Outcome::Closed);
    }

    /// The next finished operation. Each of the two queues completes in posting order.
    pub fn poll_completion(&mut self) -> Option<Completion<B>> {
        let mut next = None;
        self.poll_completions(1, |Completion { id, kind, outcome, buffer, signalled }| {
            next =
                Some(Completion { id, kind, outcome, buffer: std::mem::take(buffer), signalled });
        });
        next
    }

    /// Like up to `limit` calls of [`poll_completion`](Self::poll_completion), but lends `f` each
    /// buffer to take. That spares a driver with a completion type of its own some moves, which shows
    /// with small messages.
    #[inline(always)]
    pub fn poll_completions(&mut self, mut limit: usize, mut f: impl FnMut(Completion<&mut B>)) {
        limit -= self.sends.retire(limit, &mut f);
        // A message that was delivered comes before anything that the failure flushed.
        limit -= self.receives.retire(limit, None, &mut f);
        if self.error.is_some() || self.inbound.ended || self.watches.has_ended() {
            self.poll_rare_completions(limit, &mut f);
        }
    }

    /// Those of watches, and those that come with the end of the connection.
    #[inline(never)]
    fn poll_rare_completions(&mut self, mut limit: usize, f: &mut impl FnMut(Completion<&mut B>)) {
        let end = match self.error {
            Some(_) => Some(Outcome::Flushed),
            None => self.inbound.ended.then_some(Outcome::Closed),
        };
        limit -= self.receives.retire(limit, end, f);
        for _ in 0..limit {
            if self.error.is_some()
                && let Some(mut work) = self.sends.flush()
            {
                f(work.complete(Outcome::Flushed));
            } else if let Some((id, outcome)) = self.watches.pop(end) {
                let buffer = &mut B::default();
                f(Completion { id, kind: Kind::Watch, outcome, buffer, signalled: true });
            } else {
                break;
            }
        }
    }

    /// The entries of the send queue and the receive queue that have not been polled.
    #[inline]
    pub fn queued(&self) -> (usize, usize) {
        (self.sends.len(), self.receives.len())
    }

    /// The work whose buffers are still to be sent or filled, oldest first. A ULP that takes such a
    /// buffer away must [`abort`](Self::abort).
    pub fn unfinished_sends(&mut self) -> impl Iterator<Item = &mut Work<B>> {
        let framed = self.sends.progress.framed;
        let entries = self.sends.entries.iter_mut().enumerate();
        entries.filter_map(move |(at, work)| {
            (at >= framed || work.operation.is_request()).then_some(work)
        })
    }

    /// The receives that hold no whole message, oldest first. Their room is checked for each segment.
    pub fn unfilled_receives(&mut self) -> impl Iterator<Item = &mut B> {
        self.receives.unfilled()
    }

    /// Whether a Read or an atomic has been sent and not answered.
    #[inline]
    pub fn awaits_response(&self) -> bool {
        !self.sends.progress.requests.is_empty()
    }

    /// Frees the room that the queues have grown and are not using, but for a few entries.
    pub fn trim(&mut self) {
        const KEPT: usize = 8;
        self.sends.shrink_to(KEPT);
        self.receives.shrink_to(KEPT);
        self.responder.queue.shrink_to(KEPT);
    }

    /// Where the connection stands.
    #[inline]
    pub fn state(&self) -> State {
        match self.phase {
            _ if self.error.is_some() => State::Failed,
            Phase::Idle => State::Idle,
            Phase::AwaitingReply { .. } => State::AwaitingReply,
            Phase::Replied => State::Replied,
            Phase::Finished => State::Closed,
            Phase::Open if self.inbound.ended => State::PeerClosed,
            Phase::Open if self.outbound.held => State::AwaitingFirstFpdu,
            Phase::Open if self.closing => State::Closing,
            Phase::Open => State::Established,
        }
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The settings, until startup has begun.
    pub fn config_mut(&mut self) -> Option<&mut Config> {
        (self.phase == Phase::Idle).then_some(&mut self.config)
    }

    /// Whether an FPDU has come from the peer.
    pub fn has_received_fpdu(&self) -> bool {
        self.inbound.opened
    }

    /// Why the connection failed, if it did.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.error.as_deref()
    }

    /// What has crossed the connection so far.
    #[inline]
    pub fn counters(&self) -> Counters {
        self.counters
    }

    #[inline(always)]
    fn admit(
        &self,
        work: &Work<B>,
        check_sink: impl FnOnce(Address, usize) -> Result<(), AccessError>,
    ) -> Result<(), Refusal> {
        if self.closing || self.error.is_some() {
            return Err(Refusal::Closed);
        }
        let len = u32::try_from(work.buffer.size()).map_err(|_| Refusal::TooLong)?;
        let fits = |at: Address, len: u32| at.offset.checked_add(len.into()).ok_or(Refusal::Wrap);
        match work.operation {
            Operation::Write(at) => _ = fits(at, len)?,
            Operation::Read(_) if len as usize > work.buffer.room() => {
                return Err(Refusal::TooLong);
            }
            Operation::Read(at) => _ = fits(at, len)?,
            Operation::ReadInto { source, sink, len } => {
                fits(source, len)?;
                check_sink(sink, len as usize).map_err(Refusal::Sink)?;
            }
            _ => {}
        }
        match work.operation.is_request() {
            true if self.inbound.ended => Err(Refusal::Closed),
            true if self.phase == Phase::Open && self.ord() == 0 => Err(Refusal::NoReads),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn ord(&self) -> usize {
        self.negotiated.map_or(0, |agreed| agreed.ord.into())
    }
}

impl<B: Source + Sink + Default> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("role", &self.role)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
