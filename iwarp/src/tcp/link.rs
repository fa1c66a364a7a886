//! One connection of the TCP back end, as the engine sees it.

use std::{io, net::SocketAddr, sync::Arc, time::Instant};

use iwarp_rdmap::{self as rdmap, Refused};
use parking_lot::Mutex;

use super::{Stream, dial::Dial, transfer::Readiness};
use crate::{
    Access, Error, Memory, Outcome, PostError, Refusal, Rejection, RemoteBuffer, Result, Stag,
    State, Wait,
    link::{Context, Details, Link, Status, Step, check_receives},
    memory::Region,
};

pub(super) struct TcpLink {
    pub(super) core: rdmap::Connection<Memory, Region>,
    /// Absent before dialling and once finished.
    pub(super) stream: Option<Stream>,
    pub(super) ready: Readiness,
    /// Present until the Reply is in.
    pub(super) dial: Option<Box<Dial>>,
    /// What came before the link did, until startup lets it be looked at.
    pub(super) unread: Vec<u8>,
    pub(super) peer: SocketAddr,
    pub(super) local: Option<SocketAddr>,
    pub(super) error: Option<Error>,
    pub(super) send_depth: usize,
    /// Zero with a shared receive queue.
    pub(super) receive_depth: usize,
}

impl TcpLink {
    /// Acts on the peer's FIN, or on the `cause` of the stream's failure.
    #[cold]
    pub(super) fn handle_end(&mut self, cause: Option<io::Error>, cx: &mut Context<'_>) {
        if self.redial(cx) {
            return;
        }
        let reset = cause.as_ref().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionReset);
        let dialled = self.dial.is_some() && !self.is_dialling();
        if dialled && (reset || cause.is_none()) && self.core.withholds_request() {
            self.error = Some(Error::Dropped { reset });
            return self.core.handle_transport_error();
        }
        let Some(cause) = cause else {
            return self.core.handle_eof();
        };
        if self.core.error().is_none() {
            self.error = Some(self.network_error(cause));
        }
        self.core.handle_transport_error();
    }

    fn network_error(&self, cause: io::Error) -> Error {
        let peer = self.peer;
        match self.core.peer_frame() {
            _ if self.is_dialling() => Error::io(format_args!("connecting to {peer}"), cause),
            None => Error::io(format_args!("waiting for the MPA Reply from {peer}"), cause),
            Some(_) => Error::io(format_args!("the connection to {peer} was lost"), cause),
        }
    }

    /// The application's view of the state machine's `error`.
    #[cold]
    fn explain(&mut self, error: rdmap::Error, cx: &mut Context<'_>) -> Error {
        match (error, self.core.peer_frame().cloned()) {
            (rdmap::Error::Rejected, Some(reply)) => {
                let stream = self.stream.take().and_then(|stream| {
                    cx.io.deregister(stream.socket()?);
                    stream.reclaim(self.core.take_unread())
                });
                Error::Rejected(Arc::new(Rejection { reply, stream: Mutex::new(stream) }))
            }
            (rdmap::Error::TimedOut(Wait::Reply), _) if self.is_dialling() => {
                self.network_error(io::ErrorKind::TimedOut.into())
            }
            _ => Error::from_core(error),
        }
    }

    /// Hands the state machine's completions to the queue.
    #[inline]
    pub(super) fn complete(&mut self, cx: &mut Context<'_>) {
        if let (None, Some(&error)) = (&self.error, self.core.error()) {
            self.error = Some(self.explain(error, cx));
        }
        let error = &self.error;
        self.core.poll_completions(
            usize::MAX,
            #[inline(always)]
            |done| hand_over(done, error, cx),
        );
    }

    /// A refusal for a failed connection gives the cause of the failure.
    #[cold]
    fn refuse<M>(&self, Refused { reason, buffer }: Refused<M>) -> PostError<M> {
        let cause = self.error.clone().filter(|_| reason == Refusal::Closed);
        PostError { error: cause.unwrap_or(reason.into()), memory: buffer }
    }

    fn region(&mut self, stag: Stag) -> &mut Region {
        self.core.region_mut(stag).expect("a region outlives its handle")
    }
}

impl Link for TcpLink {
    fn start(&mut self, step: Step<'_>, cx: &mut Context<'_>) -> Result<()> {
        let started = match step {
            Step::Connect { private_data, pause } => self.core.connect(private_data, pause),
            Step::Confirm => self.core.confirm(),
            Step::Accept { private_data } => self.core.accept(private_data),
        };
        started.map_err(|reason| self.error.clone().unwrap_or(reason.into()))?;
        if self.stream.is_none() {
            self.connect(cx);
        }
        // The startup frame goes first, so that nothing which is held can share its write.
        if !matches!(step, Step::Confirm) {
            self.flush(cx);
        }
        self.core.handle_input(&std::mem::take(&mut self.unread), &mut cx.tcp.scratch);
        self.flush(cx);
        Ok(())
    }

    #[inline]
    fn post(&mut self, work: rdmap::Work<Memory>) -> Result<(), PostError> {
        if self.is_full() {
            return Err(PostError { error: Error::QueueFull, memory: work.buffer });
        }
        self.core.post(work).map_err(|refused| self.refuse(refused))
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.core.queued().0 >= self.send_depth
    }

    #[inline]
    fn post_receive(&mut self, id: u64, memory: Memory) -> Result<bool, PostError> {
        if let Err(error) = check_receives(self.core.queued().1, self.receive_depth) {
            return Err(PostError { error, memory });
        }
        self.core.post_receive(id, memory).map_err(|refused| self.refuse(refused))?;
        self.ready.resumable = self.core.is_starved();
        Ok(self.ready.resumable || matches!(self.core.state(), State::PeerClosed | State::Closed))
    }

    fn expose(
        &mut self,
        region: Region,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer, PostError<Region>> {
        let (offset, len) = (base.unwrap_or(0), region.len() as u64);
        let stag =
            self.core.expose(region, offset, access).map_err(|refused| self.refuse(refused))?;
        Ok(RemoteBuffer { stag, offset, len })
    }

    fn revoke(&mut self, stag: Stag) -> Option<Region> {
        self.core.revoke(stag)
    }

    fn read_at(&mut self, stag: Stag, offset: usize, out: &mut [u8]) -> Result<()> {
        self.region(stag).read_at(offset, out)
    }

    fn write_at(&mut self, stag: Stag, offset: usize, bytes: &[u8]) -> Result<()> {
        self.region(stag).write_at(offset, bytes)
    }

    fn watch(&mut self, stag: Stag, id: u64) -> Result<()> {
        Ok(self.core.watch(stag, id)?)
    }

    fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        self.core.set_read_limits(ird, ord);
        Ok(())
    }

    fn close(&mut self) {
        self.core.close();
    }

    fn abort(&mut self) {
        self.core.abort();
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        self.ready.note(event);
    }

    #[inline]
    fn probe(&mut self) -> bool {
        self.ready.assume_input(self.stream.as_ref().is_some_and(|it| it.socket().is_none()))
    }

    fn handle_timeout(&mut self, now: Instant, cx: &mut Context<'_>) {
        if let Some(info) = self.stream.as_ref().and_then(Stream::info)
            && !self.core.handle_delivery(now, info.delivery())
        {
            self.handle_end(Some(io::ErrorKind::TimedOut.into()), cx);
        }
        self.core.handle_timeout(now, &mut cx.tcp.scratch);
        if self.core.error().is_none() && self.dial_deadline().is_some_and(|end| end <= now) {
            self.redial(cx);
        }
        self.flush(cx);
    }

    #[inline]
    fn receive(&mut self, cx: &mut Context<'_>) {
        self.read(cx);
    }

    #[inline]
    fn flush(&mut self, cx: &mut Context<'_>) {
        self.write(false, cx);
    }

    #[inline]
    fn flush_gathered(&mut self, cx: &mut Context<'_>) {
        self.write(true, cx);
    }

    #[inline]
    fn settle(&mut self, cx: &mut Context<'_>) -> Status {
        if self.core.poll_shutdown()
            && let Some(stream) = &mut self.stream
        {
            stream.shutdown();
        }
        self.complete(cx);
        let (state, finished) = (self.core.state(), self.core.is_finished());
        if self.dial.is_some() && !matches!(state, State::Idle | State::AwaitingReply) {
            self.dial = None;
        }
        if finished {
            // Closing alone would leave it registered if a forked child still shared it.
            self.stream.take().inspect(|stream| stream.deregister(cx.io));
        }
        let deadline = self.core.poll_timeout(|| cx.io.now());
        Status {
            state,
            busy: self.is_busy(),
            starved: self.core.is_starved(),
            finished,
            deadline: match self.dial_deadline() {
                Some(end) => deadline.map(|deadline| deadline.min(end)),
                None => deadline,
            },
        }
    }

    fn is_delivering(&self) -> bool {
        self.stream.as_ref().and_then(Stream::info).is_some_and(|info| info.delivery().pending)
    }

    fn trim(&mut self) {
        self.core.trim();
    }

    fn error(&self) -> Option<Error> {
        self.error.clone()
    }

    fn details(&self) -> Details<'_> {
        Details {
            local: self.local,
            peer: self.peer,
            peer_frame: self.core.peer_frame(),
            negotiated: self.core.negotiated(),
            counters: self.core.counters(),
        }
    }
}

#[inline(always)]
fn hand_over(done: rdmap::Completion<&mut Memory>, error: &Option<Error>, cx: &mut Context<'_>) {
    let reported = done.signalled || done.outcome == rdmap::Outcome::Flushed;
    cx.complete(
        (done.id, done.kind, reported),
        done.buffer,
        #[inline(always)]
        || match done.outcome {
            rdmap::Outcome::Done => Ok(Outcome::Done),
            rdmap::Outcome::Fetched(value) => Ok(Outcome::Fetched(value)),
            rdmap::Outcome::Received(received) => Ok(Outcome::Received(received)),
            rdmap::Outcome::Closed => Ok(Outcome::Closed),
            rdmap::Outcome::Flushed => Err(error.clone().unwrap_or(Error::Aborted)),
        },
    );
}
