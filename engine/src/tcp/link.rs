//! One connection over TCP, from before it has a peer to its end.

use std::{
    fmt, io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp_rdmap::{
    self as rdmap, AfterReply, Completion, ReceiveSource, Refusal, State, Stream, Wait, Work,
    ddp::{Access, Sink, Source, Stag, TaggedBuffers},
    mpa::policy::FirstSend,
};

use super::{
    dial::{Dial, Mapped},
    verdict::Verdict,
    wire::{End, Protocol, Wire},
};
use crate::{
    cm::Request,
    config::Config,
    error::{Error, Refused, Rejection, Result},
    memory::{Denial, Domain, StreamId},
    queue_pair::{Io, Status, Transmit},
    shard::{Events, Next},
    transport::ByteStream,
};

/// The work queues of a queue pair, carried out over TCP. `B` is the memory of one operation.
///
/// Work can be posted at once. [`attach`](Self::attach) then gives the link a peer and a role, and
/// [`start`](Self::start) takes the steps of startup. A front's [`Link`](crate::Link) passes each of
/// its calls on to the method of the same name.
pub struct TcpLink<B> {
    protocol: Protocol<B>,
    /// Absent before dialling and once finished.
    wire: Option<Wire>,
    /// Present until the Reply is in.
    dial: Option<Box<Dial>>,
    verdict: Option<Verdict>,
    /// What came before the link did, until startup lets it be looked at.
    unread: Vec<u8>,
    /// A receive has been posted for input that is held.
    resumable: bool,
    state: State,
    peer: Option<SocketAddr>,
    local: Option<SocketAddr>,
    error: Option<Error>,
    config: Box<Config>,
    send_depth: usize,
    receive_depth: usize,
}

/// Where a link's byte stream comes from.
#[derive(Debug)]
pub enum Origin {
    /// From connecting to the first of these that answers.
    Dial(Vec<SocketAddr>),
    /// From connecting a non-blocking TCP socket that the application has bound.
    DialFrom {
        /// The socket.
        socket: socket2::Socket,
        /// Where to connect it to.
        peer: SocketAddr,
        /// For how long to try again while nothing listens there.
        patience: Duration,
    },
    /// From the application, with what it has read too far. This end is the initiator.
    Initiate(ByteStream, Vec<u8>),
    /// From a client. This end is the responder.
    Respond(Request),
}

/// A step of startup that the application takes.
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    /// Sends the Request, with this private data.
    Connect(&'a [u8], AfterReply),
    /// Lets an initiator that has paused go on.
    Confirm,
    /// Sends the Reply, with this private data. The caller has asked the startup policy.
    Accept(&'a [u8], FirstSend),
}

/// What became of a receive that was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Receive {
    /// It waits for a message.
    Waiting,
    /// A message or a close was waiting for it, so the caller must [change](crate::Locked::change) the
    /// link.
    Due,
}

impl<B: Source + Sink + Default> TcpLink<B> {
    /// An idle link, whose peer will reach the keys of `domain`.
    pub fn new(config: &Config, domain: Arc<Domain>) -> Self {
        let stream = Stream::new(config.protocol.clone(), domain.unused_stag());
        Self {
            protocol: Protocol {
                stream,
                domain,
                id: StreamId::unique(),
                rights: Access::all(),
                denial: None,
            },
            wire: None,
            dial: None,
            verdict: None,
            unread: Vec::new(),
            resumable: false,
            state: State::Idle,
            peer: None,
            local: None,
            error: None,
            config: Box::new(config.clone()),
            send_depth: config.send_depth,
            receive_depth: config.receive_depth,
        }
    }

    /// Gives an idle link its peer and its role. Nothing is sent yet.
    pub fn attach(&mut self, origin: Origin, io: &mut Io<'_>) -> Result<()> {
        if self.peer.is_some() || self.protocol.stream.state() != State::Idle {
            return Err(self.refusal(Refusal::Stage));
        }
        let failed = |cause| Error::io("setting up a connection", cause);
        let (stream, unread) = match origin {
            Origin::Dial(addresses) => {
                let mut dial = Dial::new(addresses, self.config.protocol.startup_timeout);
                self.peer = Some(
                    dial.next_address()
                        .ok_or_else(|| failed(io::ErrorKind::AddrNotAvailable.into()))?,
                );
                self.dial = Some(Box::new(dial));
                self.protocol.stream.watch_delivery(self.config.peer_timeout);
                return Ok(());
            }
            Origin::DialFrom { socket, peer, patience } => {
                self.attach(Origin::Dial(vec![peer]), io)?;
                let dial = self.dial.as_mut().expect("it was just made");
                return dial.set_source(socket, patience).map_err(failed);
            }
            Origin::Initiate(stream, unread) => (self.tapped(stream, &unread), unread),
            Origin::Respond(mut request) => {
                self.protocol.stream.handle_request(request.frame().clone())?;
                let (stream, unread) = request.take_stream(&self.config);
                // The listener passed on its own, which this connection may have changed.
                stream.retune(self.config.peer_timeout).map_err(failed)?;
                (stream, unread)
            }
        };
        if stream.socket().is_some() {
            self.protocol.stream.watch_delivery(self.config.peer_timeout);
        }
        (self.peer, self.local, self.unread) =
            (Some(stream.peer_addr()), stream.local_addr(), unread);
        self.wire = Some(Wire::new(stream, io).map_err(failed)?);
        Ok(())
    }

    /// Takes the next step of startup.
    pub fn start(&mut self, step: Step<'_>, io: &mut Io<'_>) -> Result<()> {
        let stream = &mut self.protocol.stream;
        let started = match step {
            _ if self.peer.is_none() => Err(Refusal::Stage),
            Step::Connect(private_data, after) => stream.connect(private_data, after),
            Step::Confirm => stream.confirm(),
            Step::Accept(private_data, first) => stream.accept(private_data, first),
        };
        started.map_err(|reason| self.error.clone().unwrap_or_else(|| reason.into()))?;
        if self.wire.is_none() {
            self.connect(io);
        }
        // The startup frame goes first, so that nothing which is held can share its write.
        if !matches!(step, Step::Confirm) {
            self.transmit(Transmit::Everything, io);
        }
        let unread = std::mem::take(&mut self.unread);
        self.protocol
            .call(io, |stream, scratch, memory| stream.handle_input(&unread, scratch, memory));
        self.transmit(Transmit::Everything, io);
        Ok(())
    }

    /// Adds `work` to the send queue. The caller then says that it has [posted](crate::Locked::posted).
    #[inline(always)]
    pub fn post(&mut self, work: Work<B>) -> Result<(), Refused<B>> {
        if self.is_full() {
            return Err(Refused { error: Error::QueueFull, buffer: work.buffer });
        }
        let Protocol { stream, domain, id, .. } = &mut self.protocol;
        let posted = stream.post(work, |sink, len| {
            Protocol::<B>::accessor(domain, *id).check(sink.stag, sink.offset, len, Access::WRITE)
        });
        posted.map_err(|refused| Refused {
            error: self.refusal(refused.reason),
            buffer: refused.buffer,
        })
    }

    /// Adds a receive. After the peer's clean close it completes at once.
    #[inline]
    pub fn post_receive(&mut self, id: u64, buffer: B) -> Result<Receive, Refused<B>> {
        let stream = &mut self.protocol.stream;
        if stream.queued().1 >= self.receive_depth {
            return Err(Refused { error: Error::QueueFull, buffer });
        }
        if let Err(refused) = stream.post_receive(id, buffer) {
            return Err(Refused { error: self.refusal(refused.reason), buffer: refused.buffer });
        }
        self.resumable = stream.awaits_receive();
        match self.resumable || matches!(self.state, State::PeerClosed | State::Closed) {
            true => Ok(Receive::Due),
            false => Ok(Receive::Waiting),
        }
    }

    /// Whether the send queue has no room.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.protocol.stream.queued().0 >= self.send_depth
    }

    /// Draws on `source`, such as a [shared queue](crate::SharedReceiveQueue::source), for receives.
    pub fn set_receive_source(&mut self, source: Box<dyn ReceiveSource<B>>) {
        self.protocol.stream.set_receive_source(source);
    }

    /// Sets the most that the peer may do, whatever its keys allow. Default: everything.
    pub fn set_rights(&mut self, rights: Access) {
        self.protocol.rights = rights;
    }

    /// The most that the peer may do.
    pub fn rights(&self) -> Access {
        self.protocol.rights
    }

    /// Asks for a completion when the peer has changed the memory of `stag`: see [`Stream::watch`].
    pub fn watch(&mut self, stag: Stag, id: u64) {
        self.protocol.stream.watch(stag, id, self.protocol.domain.take_change(stag));
    }

    /// The state machine.
    #[inline]
    pub fn stream(&self) -> &Stream<B> {
        &self.protocol.stream
    }

    /// The state machine, to close or abort it, to end a watch, or to set its Read limits.
    pub fn stream_mut(&mut self) -> &mut Stream<B> {
        &mut self.protocol.stream
    }

    /// The keys that its peer can reach.
    pub fn domain(&self) -> &Arc<Domain> {
        &self.protocol.domain
    }

    /// What keys that are valid on this link alone are bound to.
    pub fn id(&self) -> StreamId {
        self.protocol.id
    }

    /// The peer's address, once it is [attached](Self::attach).
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// This end's address, once it has one.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local
    }

    /// Why the connection failed, once [`settle`](Self::settle) has said that it did.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The first access that the domain refused the peer.
    pub fn denial(&self) -> Option<Denial> {
        self.protocol.denial.as_deref().copied()
    }

    /// Whether TCP holds bytes that the peer has not acknowledged.
    pub fn is_delivering(&self) -> bool {
        self.wire.as_ref().and_then(|wire| wire.stream.delivery()).is_some_and(|it| it.pending)
    }

    /// Notes `events`, and takes a bounded amount of input.
    #[inline]
    pub fn receive(&mut self, events: &Events, io: &mut Io<'_>) {
        self.resumable = false;
        if self.verdict.is_some() || self.protocol.stream.awaits_receive() {
            self.resume_input(io);
        }
        let Some(wire) = &mut self.wire else { return self.poll_port_mapper(io) };
        let begun = wire.begin(events.readiness, io).map_err(Some);
        if let Err(end) = begun.and_then(|()| wire.read(&mut self.protocol, io)) {
            self.handle_end(end, io);
        }
    }

    /// Sends a bounded amount.
    #[inline]
    pub fn transmit(&mut self, transmit: Transmit, io: &mut Io<'_>) {
        if let Some(Err(end)) =
            self.wire.as_mut().map(|it| it.write(&mut self.protocol, transmit, io))
        {
            self.handle_end(end, io);
        }
    }

    /// Acts on the deadlines that have passed by `now`.
    pub fn handle_timeout(&mut self, now: Instant, io: &mut Io<'_>) {
        if let Some(delivery) = self.wire.as_ref().and_then(|wire| wire.stream.delivery())
            && !self.protocol.stream.handle_delivery(now, delivery)
        {
            self.handle_end(Some(io::ErrorKind::TimedOut.into()), io);
        }
        self.protocol
            .call(io, |stream, scratch, memory| stream.handle_timeout(now, scratch, memory));
        self.poll_port_mapper(io);
        if self.protocol.stream.error().is_none()
            && self.dial_deadline().is_some_and(|end| end <= now)
        {
            self.redial(io);
        }
        self.transmit(Transmit::Everything, io);
    }

    /// Acts on what has changed, and says where things stand. The caller then takes the
    /// [completions](Self::poll_completions).
    #[inline]
    pub fn settle(&mut self, io: &mut Io<'_>) -> Status {
        if self.protocol.stream.poll_shutdown()
            && let Some(wire) = &mut self.wire
        {
            wire.stream.shutdown();
        }
        let stream = &self.protocol.stream;
        let finished = stream.is_finished();
        if stream.state() != self.state
            || stream.awaits_verdict()
            || finished && self.wire.is_some()
        {
            self.follow_state(io);
        }
        let deadline = self.protocol.stream.poll_timeout(|| io.now());
        Status {
            state: self.state,
            next: match self
                .wire
                .as_ref()
                .map_or(Next::Event, |wire| wire.next(&self.protocol.stream))
            {
                Next::Event if self.resumable => Next::Turn,
                next => next,
            },
            finished,
            deadline: match self.dial_deadline() {
                Some(end) => deadline.map(|deadline| deadline.min(end)),
                None => deadline,
            },
        }
    }

    /// Lends `f` each operation that has finished, to take its buffer.
    #[inline(always)]
    pub fn poll_completions(&mut self, f: impl FnMut(Completion<&mut B>)) {
        self.protocol.stream.poll_completions(usize::MAX, f);
    }

    /// Frees the room in queues that nothing is using.
    pub fn trim(&mut self) {
        self.protocol.stream.trim();
    }

    #[cold]
    fn follow_state(&mut self, io: &mut Io<'_>) {
        let stream = &self.protocol.stream;
        if let (true, None, Some(peer), Some(frame)) =
            (stream.awaits_verdict(), &self.verdict, self.peer, stream.peer_frame())
        {
            self.verdict =
                Some(Verdict::ask(stream.config().policy.clone(), peer, frame.clone(), io));
        }
        // Whoever waits for the Reply is to hear of the verdict on what came with it.
        self.state = match (stream.awaits_verdict(), self.state) {
            (true, State::Idle | State::AwaitingReply) => State::AwaitingReply,
            _ => stream.state(),
        };
        if let (None, Some(&error)) = (&self.error, stream.error()) {
            self.error = Some(self.explain(error, io));
        }
        if !matches!(self.state, State::Idle | State::AwaitingReply) {
            self.dial = None;
        }
        if self.protocol.stream.is_finished() {
            self.drop_wire(io);
        }
    }

    #[cold]
    fn resume_input(&mut self, io: &mut Io<'_>) {
        if let Some(verdict) = self.verdict.as_ref().and_then(Verdict::get) {
            self.verdict = None;
            self.protocol.stream.handle_verdict(verdict);
        }
        self.protocol.call(io, |stream, scratch, memory| stream.handle_input(&[], scratch, memory));
    }

    /// Starts a new TCP connection to the peer, in place of any other.
    fn connect(&mut self, io: &mut Io<'_>) {
        self.drop_wire(io);
        let (Some(dial), Some(peer)) = (&mut self.dial, self.peer) else { return };
        dial.begin_attempt(io.now());
        let stream = dial.socket(peer, &self.config).and_then(|it| ByteStream::dial(it, peer));
        match stream.and_then(|stream| Wire::new(self.tapped(stream, &[]), io)) {
            Ok(wire) => (self.local, self.wire) = (wire.stream.local_addr(), Some(wire)),
            Err(cause) => self.handle_end(Some(cause), io),
        }
    }

    /// Follows a stream that has ended with the next address, or with revision 1. Gives whether there
    /// was such an attempt to make.
    fn redial(&mut self, io: &mut Io<'_>) -> bool {
        let dialling = self.is_dialling();
        let Some(dial) = &mut self.dial else {
            return false;
        };
        if dialling && let Some(next) = dial.next_address() {
            self.peer = Some(next);
        } else if !dialling && self.protocol.stream.fall_back() {
            tracing::debug!(target: "iwarp", peer = ?self.peer, "the Request was dropped: trying revision 1");
        } else {
            return false;
        }
        self.connect(io);
        true
    }

    #[cold]
    fn poll_port_mapper(&mut self, io: &mut Io<'_>) {
        let dial = self.dial.as_mut().filter(|_| self.protocol.stream.error().is_none());
        match dial.and_then(|dial| dial.poll_answer(io)) {
            Some(Mapped::To(peer)) => {
                tracing::debug!(target: "iwarp", "the port mapper says {peer}");
                self.peer = Some(peer);
                self.connect(io);
            }
            Some(Mapped::Not(peer)) => {
                self.peer = Some(peer);
                self.handle_end(Some(nix::errno::Errno::ECONNREFUSED.into()), io);
            }
            None => {}
        }
    }

    #[cold]
    fn handle_end(&mut self, cause: End, io: &mut Io<'_>) {
        let refused =
            cause.as_ref().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused);
        if let (true, Some(dial), Some(peer)) = (refused, &mut self.dial, self.peer) {
            dial.note_refusal(peer);
        }
        if self.redial(io) {
            return;
        }
        if self.is_dialling() && self.dial.as_ref().is_some_and(|dial| dial.has_question()) {
            self.drop_wire(io);
            if self.dial.as_mut().and_then(|dial| dial.ask(&self.config, io)).is_some() {
                return;
            }
        }
        if let (true, Some(dial), Some(peer)) = (refused, &mut self.dial, self.peer)
            && dial.retry(peer, io.now())
        {
            return self.drop_wire(io);
        }
        let reset = cause.as_ref().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionReset);
        let dialled = self.dial.is_some() && !self.is_dialling();
        let error = match cause {
            _ if dialled
                && (reset || cause.is_none())
                && self.protocol.stream.withholds_request() =>
            {
                Error::Dropped { reset }
            }
            Some(cause) => self.network_error(cause),
            None => return self.protocol.stream.handle_eof(),
        };
        if self.protocol.stream.error().is_none() {
            self.error = Some(error);
        }
        self.protocol.stream.handle_transport_error();
    }

    fn network_error(&self, cause: io::Error) -> Error {
        let peer = self.peer.map(|peer| peer.to_string()).unwrap_or_default();
        match self.protocol.stream.peer_frame() {
            _ if self.is_dialling() => Error::io(format_args!("connecting to {peer}"), cause),
            None => Error::io(format_args!("waiting for the MPA Reply from {peer}"), cause),
            Some(_) => Error::io(format_args!("the connection to {peer} was lost"), cause),
        }
    }

    /// The state machine's `error`, with what only its driver knows.
    fn explain(&mut self, error: rdmap::Error, io: &Io<'_>) -> Error {
        match (error, self.protocol.stream.peer_frame().cloned()) {
            (rdmap::Error::Rejected, Some(reply)) => {
                let stream = self.wire.take().and_then(|wire| {
                    wire.stream.unwatch(io.registration);
                    wire.stream.reclaim(self.protocol.stream.take_unread())
                });
                Error::Rejected(Arc::new(Rejection::new(reply, stream)))
            }
            (rdmap::Error::TimedOut(Wait::Reply), _) if self.is_dialling() => {
                self.network_error(io::ErrorKind::TimedOut.into())
            }
            _ => error.into(),
        }
    }

    /// A refusal for a failed connection gives the cause of the failure.
    #[cold]
    fn refusal(&self, reason: Refusal) -> Error {
        self.error.clone().filter(|_| reason == Refusal::Closed).unwrap_or_else(|| reason.into())
    }

    #[inline]
    fn is_dialling(&self) -> bool {
        self.dial.is_some() && self.wire.as_ref().is_none_or(|wire| !wire.connected)
    }

    #[inline]
    fn dial_deadline(&self) -> Option<Instant> {
        self.dial.as_ref()?.deadline().filter(|_| self.is_dialling())
    }

    fn drop_wire(&mut self, io: &Io<'_>) {
        if let Some(wire) = self.wire.take() {
            wire.stream.close(io.registration);
        }
    }

    /// An initiator's `stream`, recorded behind `read` if the settings say so.
    #[cfg_attr(not(feature = "pcap"), expect(unused_variables, unused_mut))]
    fn tapped(&self, mut stream: ByteStream, read: &[u8]) -> ByteStream {
        #[cfg(feature = "pcap")]
        stream.tap(self.config.tap.as_ref(), rdmap::mpa::FrameKind::Request, read);
        stream
    }
}

impl<B> fmt::Debug for TcpLink<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpLink")
            .field("peer", &self.peer)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}
