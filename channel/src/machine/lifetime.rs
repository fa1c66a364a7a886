//! Opening, input and output, deadlines and closing.

use std::time::{Duration, Instant};

use bytes::Bytes;
use iwarp::{Buffer, RemoteBuffer};

use super::{
    CallId, Landed, Stop, Topic, Transport,
    bodies::Bodies,
    client::Client,
    link,
    link::Link,
    reader::Reader,
    server::{REQUEST_READ, Server},
    state::{HangUp, Machine, Phase},
    streams::Streams,
};
use crate::{
    Cause, Error, Ledger, Violation,
    wire::{Body, Frame, Hello, Limits},
};

/// The budget is this many of the longest body, unless it is set.
const BODIES_IN_BUDGET: u64 = 4;

/// How often the driver is asked for progress within one close timeout.
const CLOSE_CHECKS: u32 = 4;

impl<E> Machine<E> {
    /// The most Sends that are posted and not complete. Reads add two for each of `local.calls`.
    pub const MAX_SENDS: usize = link::MAX_SENDS;

    /// The initiator, once it has the `reply` to its `request`. Gives the first call too, if the
    /// request held one.
    pub fn initiator(
        request: &Hello<'_>,
        reply: &Hello<'_>,
        deadline: Option<Instant>,
        close_timeout: Duration,
    ) -> (Self, Option<CallId>) {
        let mut machine = Self::new(
            request.limits,
            reply.limits,
            request.version.min(reply.version),
            close_timeout,
        );
        // Not every back end sends an RTR, and without an FPDU the responder could not speak.
        machine.link.write(Frame::Grant);
        machine.flush();
        let first =
            request.first_call.map(|(window, _)| machine.adopt_first_call(window, deadline));
        (machine, first)
    }

    /// The responder that answers `request` with `limits`, and the newest version that both speak.
    pub fn responder(limits: Limits, request: &Hello<'_>, close_timeout: Duration) -> Self {
        let mut machine = Self::new(limits, request.limits, request.version, close_timeout);
        if let Some((window, body)) = request.first_call {
            machine.admit(0, window, &[], Body::Inline(body));
        }
        machine
    }

    /// Sets the [budget](crate::Config::budget), before anything else is done.
    pub fn set_budget(&mut self, bytes: u64) {
        self.budget = bytes.max(self.local.max_body.into());
    }

    /// The longest header that a request or response can have. It is the same at both ends.
    pub fn max_header(&self) -> usize {
        self.link.size() - Frame::HEADER - Frame::CALL_OVERHEAD - RemoteBuffer::LEN
    }

    /// Takes in a Send. Its receive must be posted again before the next
    /// [`transmit`](Self::transmit), which may grant it.
    pub fn handle_packet(&mut self, packet: &[u8], now: impl Fn() -> Instant) {
        if !self.is_over()
            && let Err(violation) = self.take_frames(packet, now)
        {
            self.fail(Cause::Violation(violation));
        }
    }

    /// Takes back the buffer of a Send that has completed.
    pub fn handle_sent(&mut self, packet: Buffer) {
        drop(packet);
        self.announce_room();
    }

    /// Takes the data of a Read that has completed.
    pub fn handle_read(&mut self, id: u64, sink: Buffer) {
        if self.is_over() {
            return self.released.push(Landed::Sink(sink));
        }
        match self.reader.handle_read(id, sink, &self.bodies, &mut self.released) {
            Some(read) if id & REQUEST_READ == 0 => {
                self.handle_response_read(CallId(id as u32), read)
            }
            Some(read) => self.handle_request_read(id as u32, read),
            None => {}
        }
    }

    /// Reports that the connection has ended: with `error`, or by the peer's clean close.
    pub fn handle_end(&mut self, error: Option<iwarp::Error>) {
        if matches!(self.phase, Phase::Closing(_)) && self.peer_closed {
            self.phase = Phase::Closed;
            self.end(HangUp::Shutdown);
        }
        self.fail(error.map_or(Cause::HungUp, Cause::Connection));
    }

    /// Reports that the connection is moving, which restarts the deadline of a close. It is enough to
    /// look before each [`handle_timeout`](Self::handle_timeout) that is due.
    pub fn handle_progress(&mut self, now: Instant) {
        if let Phase::Draining(end) | Phase::Closing(end) = &mut self.phase {
            *end = now + self.close_timeout;
        }
    }

    /// Acts on the deadlines that have passed.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.alarm.take_if(|alarm| *alarm <= now).is_none() {
            return;
        }
        self.expire_calls(now);
        self.bodies.trim(now).inspect(|&next| self.set_alarm(next));
        if self.has_stopped().is_some() {
            self.close(now);
        }
        match self.phase {
            Phase::Draining(end) | Phase::Closing(end) if end > now => {
                self.set_alarm(end.min(now + self.close_timeout / CLOSE_CHECKS));
            }
            Phase::Draining(_) | Phase::Closing(_) => self.fail(Cause::CloseTimedOut),
            _ => {}
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.alarm
    }

    /// Something that has changed.
    #[inline]
    pub fn poll_topic(&mut self) -> Option<Topic> {
        self.topics.pop()
    }

    /// Writes what is owed, and posts the Sends that are full or flushed. Gives whether a Send is
    /// left open, in which further frames gather until [`flush`](Self::flush).
    #[inline]
    pub fn transmit(&mut self, transport: &mut impl Transport<Exposure = E>) -> bool {
        let idle = self.link.is_idle() && self.streams.is_settled();
        let idle = idle && self.client.is_idle() && self.server.is_idle();
        let idle = idle && self.reader.is_idle() && self.released.is_empty();
        if !idle || !matches!(self.phase, Phase::Open) || self.stopping.is_some() {
            self.write_and_post(transport);
        }
        self.link.is_open() && !self.is_over()
    }

    /// Makes the next [`transmit`](Self::transmit) post the open Send.
    #[inline]
    pub fn flush(&mut self) {
        self.link.seal();
    }

    /// Begins to close. Messages and responses still go out, and this end's calls are cancelled.
    pub fn close(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Open) {
            let deadline = now + self.close_timeout;
            self.phase = Phase::Draining(deadline);
            self.set_alarm(now + self.close_timeout / CLOSE_CHECKS);
            self.report_all_streams();
            self.cancel_calls(&Error::Closed);
            self.drop_requests();
            self.topics.push(Topic::All);
        }
    }

    /// Refuses new calls in both directions, and [closes](Self::close) once those under way are answered.
    pub fn close_gracefully(&mut self, now: Instant) {
        self.stopping.get_or_insert(now);
        self.topics.push(Topic::All);
    }

    /// How the channel ended, once it has.
    pub fn closed(&self) -> Result<Ledger, Stop> {
        match &self.phase {
            Phase::Closed => Ok(self.ledger()),
            _ => Err(self.lost_or_wait(Topic::All)),
        }
    }

    /// Gives the channel up.
    pub fn abort(&mut self) {
        self.fail(Cause::Aborted);
    }

    /// Whether the channel is closed or lost. Messages may remain to be taken.
    #[inline]
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::Lost(_))
    }

    /// Fails unless new messages, calls and responses are allowed.
    #[inline]
    pub fn check_open(&self) -> Result<(), Error> {
        match &self.phase {
            Phase::Open => Ok(()),
            Phase::Lost(error) => Err(error.clone()),
            _ => Err(Error::Closed),
        }
    }

    pub(super) fn new(local: Limits, peer: Limits, version: u8, close_timeout: Duration) -> Self {
        let (local, peer) = (local.at_least_minimum(), peer.at_least_minimum());
        Self {
            link: Link::new(&local, &peer),
            streams: Streams::default(),
            client: Client::new(),
            server: Server::new(),
            reader: Reader::new(2 * usize::from(local.calls)),
            bodies: Bodies::default(),
            released: Vec::new(),
            version: version.min(Hello::VERSION),
            budget: BODIES_IN_BUDGET * u64::from(local.max_body),
            stopping: None,
            topics: Vec::new(),
            phase: Phase::Open,
            peer_closed: false,
            alarm: None,
            hang_up: None,
            close_timeout,
            local,
            peer,
        }
    }

    #[inline(never)]
    pub(super) fn write_and_post(&mut self, transport: &mut impl Transport<Exposure = E>) {
        if matches!(self.phase, Phase::Open | Phase::Draining(_)) {
            self.write_stream_reports();
            self.write_answers(transport);
            self.write_calls(transport);
            self.write_close();
        }
        // A close needs the time, which comes with the alarm.
        self.has_stopped().inspect(|&since| self.set_alarm(since));
        let silent = self.peer_closed && matches!(self.phase, Phase::Closing(_));
        if !self.is_over() {
            while let Some(packet) = self.link.poll_packet(!silent) {
                transport.send(packet);
            }
            self.reader.post(&self.bodies, transport);
        }
        self.released.drain(..).for_each(|memory| transport.release(memory));
        match self.hang_up.take() {
            Some(HangUp::Shutdown) => transport.shutdown(),
            Some(HangUp::Abort) => transport.abort(),
            None => {}
        }
    }

    pub(super) fn take_frames(
        &mut self,
        mut packet: &[u8],
        now: impl Fn() -> Instant,
    ) -> Result<(), Violation> {
        self.link.handle_packet()?;
        loop {
            let (mut frame, mut header) = (self.take_frame(&mut packet)?, &[][..]);
            if let Frame::Header(id, bytes) = frame {
                (frame, header) = (self.take_frame(&mut packet)?, bytes);
                if !matches!(frame, Frame::Call(it, ..) | Frame::Response(it, _) if it == id) {
                    return Err(Violation::Call(id));
                }
            }
            if let Frame::Call(.., Body::Remote(_)) | Frame::Response(_, Body::Remote(_)) = frame {
                let trim = self.bodies.keep_spares(self.budget, &now);
                self.set_alarm(trim);
            }
            match frame {
                Frame::Grant | Frame::Header(..) => {}
                _ if self.peer_closed => return Err(Violation::AfterClose),
                Frame::Message(stream, message) => self.handle_message(stream, message)?,
                Frame::Ask(stream) => self.handle_ask(stream)?,
                Frame::Taken(stream, count, bytes) => self.handle_taken(stream, count, bytes)?,
                Frame::Call(id, window, body) => self.handle_call(id, window, header, body)?,
                Frame::Response(id, body) => self.handle_answer(id, header, Ok(body))?,
                Frame::Failure(id, failure) => self.handle_answer(id, header, Err(failure))?,
                Frame::Release(id) => self.handle_release(id)?,
                Frame::Forget(id) => self.handle_forget(id),
                Frame::Close => self.handle_close(now()),
            }
            if packet.is_empty() {
                return Ok(());
            }
        }
    }

    #[inline(always)]
    pub(super) fn take_frame<'a>(&mut self, packet: &mut &'a [u8]) -> Result<Frame<'a>, Violation> {
        let (frame, credits) = Frame::parse_in(self.version, packet)?;
        if credits > 0 {
            self.link.handle_grant(credits)?;
            self.announce_room();
        }
        Ok(frame)
    }

    pub(super) fn handle_close(&mut self, now: Instant) {
        // Only the end that hears the second Close hangs up: a device may drop what is in flight.
        if matches!(self.phase, Phase::Closing(_)) {
            self.hang_up = Some(HangUp::Shutdown);
        }
        self.peer_closed = true;
        self.topics.push(Topic::All);
        self.close(now);
    }

    /// Close goes last, when no Read of this end's is under way and no response awaits one.
    #[inline]
    pub(super) fn write_close(&mut self) {
        if let Phase::Draining(deadline) = self.phase
            && self.streams.is_settled()
            && self.client.is_settled()
            && self.server.is_settled()
            && self.reader.is_settled()
            && self.link.write(Frame::Close)
        {
            self.phase = Phase::Closing(deadline);
            self.flush();
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, cause: Cause) {
        if self.is_over() {
            return;
        }
        let ledger = self.ledger();
        let error = Error::Lost { cause, ledger };
        self.cancel_calls(&error);
        self.phase = Phase::Lost(error);
        self.end(HangUp::Abort);
    }

    /// Lets go of all that only a live connection needs.
    pub(super) fn end(&mut self, hang_up: HangUp) {
        self.release_calls();
        self.release_served();
        self.reader.release_all(&mut self.released);
        (self.bodies, self.alarm, self.hang_up) = (Bodies::default(), None, Some(hang_up));
        self.topics.push(Topic::All);
    }

    /// When a graceful close began, if it has nothing left to wait for.
    pub(super) fn has_stopped(&self) -> Option<Instant> {
        let answered = self.client.is_answered() && self.server.is_answered();
        self.stopping.filter(|_| answered && matches!(self.phase, Phase::Open))
    }

    /// Version 1 has no headers, so there one goes in front of its body.
    pub(super) fn parts_for_peer<'a>(
        &mut self,
        header: &'a [u8],
        body: Bytes,
    ) -> (&'a [u8], Bytes) {
        if self.version >= 2 || header.is_empty() {
            return (header, body);
        }
        let joined = [header, &body].concat();
        self.released.push(Landed::Own(body));
        (&[], joined.into())
    }

    pub(super) fn lost_or_wait(&self, topic: Topic) -> Stop {
        match &self.phase {
            Phase::Lost(error) => Stop::Failed(error.clone()),
            _ => Stop::Wait(topic),
        }
    }

    pub(super) fn announce_room(&mut self) {
        if self.link.take_refusal() {
            self.topics.push(Topic::Room);
        }
    }

    pub(super) fn set_alarm(&mut self, deadline: Instant) {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
    }
}
