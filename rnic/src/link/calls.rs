//! The calls that a front makes on an offloaded connection, but for startup and input.
#![allow(unsafe_code)]

use std::{net::SocketAddr, ptr::NonNull, time::Instant};

use iwarp_engine::{
    Io, Next, Receive, Status,
    rdmap::{
        self, Completion, Counters, Refusal, State, Work,
        ddp::{Access, AccessError, Stag},
        mpa::{Frame, Negotiated},
        wire::Address,
    },
};

use super::{
    phase::{Phase, Role},
    settings::{Fallback, Settings},
    state::RnicLink,
};
use crate::{
    endpoint::Endpoint,
    error::{Error, Refused, Result},
    memory::Memory,
};

impl<B: Memory> RnicLink<B> {
    /// An idle link that will connect to `peer`.
    pub fn initiator(
        from: Endpoint,
        peer: SocketAddr,
        settings: Settings<B>,
        fallback: Fallback,
    ) -> Result<Self> {
        Self::new(from, Role::Initiator(peer, fallback), settings)
    }

    /// Has the shard of its queue pair drive a new link.
    pub fn attach(&mut self, io: &Io<'_>) -> Result<()> {
        let watched = self.wire.as_mut().map_or(Ok(()), |wire| wire.watch(io));
        watched.map_err(|cause| Error::io("setting up a connection", cause))
    }

    /// Adds `work` to the send queue.
    #[inline]
    pub fn post(&mut self, work: Work<B>) -> Result<(), Refused<B>> {
        let full = self.is_full();
        let error = match &mut self.wire {
            Some(wire) if !self.closing && self.error.is_none() => {
                if full {
                    Error::QUEUE_FULL
                } else if work.operation.is_request() && self.startup.ord == 0 {
                    Refusal::NoReads.into()
                } else {
                    return self.sends.push(work, (wire, &self.regions));
                }
            }
            _ => self.refusal(),
        };
        Err(Refused { error, buffer: work.buffer })
    }

    /// Whether the send queue has no room.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.sends.len() >= self.send_depth
    }

    /// Adds a receive.
    #[inline]
    pub fn post_receive(&mut self, id: u64, buffer: B) -> Result<Receive, Refused<B>> {
        if self.receives.len() >= self.receive_depth {
            return Err(Refused { error: Error::QUEUE_FULL, buffer });
        }
        if self.error.is_some() {
            return Err(Refused { error: self.refusal(), buffer });
        }
        // Once one receive has missed the device, no later one may overtake it.
        let wire = self.wire.as_mut().filter(|_| !self.stopped);
        if self.receives.post(id, buffer, wire)?.is_err() {
            self.stop();
        }
        Ok(if self.stopped || self.wire.is_none() { Receive::Due } else { Receive::Waiting })
    }

    /// Opens `bytes` to the peer. Gives its address for the first of them.
    ///
    /// # Safety
    ///
    /// The memory must stay, and be lent to nobody, until it is revoked.
    pub unsafe fn expose(&mut self, bytes: NonNull<[u8]>, access: Access) -> Result<Address> {
        let wire = self.wire.as_ref().ok_or_else(|| self.refusal())?;
        // SAFETY: the caller's promise.
        unsafe { self.regions.expose(bytes, access, &wire.domain) }
    }

    /// Ends the peer's access to a region, by the time that unlocking the queue pair returns.
    pub fn revoke(&mut self, stag: Stag, io: &mut Io<'_>) {
        if self.sends.reads_into(stag) {
            self.fail(Refusal::Sink(AccessError::InvalidStag));
        }
        let live = self.wire.as_ref().filter(|_| !matches!(self.phase, Phase::Idle));
        self.regions.revoke(stag, live.map(|wire| wire.device().driver), io);
    }

    /// Closes the connection once the send queue is empty.
    pub fn close(&mut self) {
        match self.phase {
            Phase::Idle => self.abort(),
            _ => self.closing = true,
        }
    }

    /// Fails the connection.
    pub fn abort(&mut self) {
        self.fail(rdmap::Error::Aborted);
    }

    /// Acts on the deadline, if it has passed by `now`.
    pub fn handle_timeout(&mut self, now: Instant, io: &mut Io<'_>) {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.expire(now);
            self.transmit(io);
        }
    }

    /// Gives the device all the work that may go.
    #[inline]
    pub fn transmit(&mut self, io: &mut Io<'_>) {
        let (Some(wire), Phase::Open, None, false) =
            (&self.wire, &self.phase, &self.error, self.stopped)
        else {
            return;
        };
        match self.sends.flush(&wire.qp, wire.device(), self.startup.ord.into()) {
            Ok(calls) => {
                self.counters.transmits += calls;
                io.found_work |= calls > 0;
            }
            Err(cause) => {
                tracing::debug!(target: "iwarp", peer = %self.startup.peer, %cause, "the device refused a post");
                self.stop();
            }
        }
    }

    /// Acts on what has changed, and says where things stand. The caller then takes the
    /// [completions](Self::poll_completions).
    #[inline]
    pub fn settle(&mut self, io: &Io<'_>) -> Status {
        if self.closing || self.stopped || self.error.is_some() || self.wire.is_none() {
            self.wind_down(io);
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

    /// Lends `f` each operation that has finished, to take its buffer.
    #[inline(always)]
    pub fn poll_completions(&mut self, mut f: impl FnMut(Completion<&mut B>)) {
        for &mut Completion { id, kind, outcome, ref mut buffer, signalled } in
            &mut self.completions
        {
            f(Completion { id, kind, outcome, buffer, signalled });
        }
        self.completions.clear();
    }

    /// The receives that its shared queue still held, if this link was the last to let go of that.
    #[inline]
    pub fn take_unused_receives(&mut self) -> Vec<(u64, B)> {
        std::mem::take(&mut self.unused)
    }

    /// Why the connection failed, if it did.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.startup.peer
    }

    /// This end's address.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.startup.local
    }

    /// As much of the peer's startup frame as the device tells.
    pub fn peer_frame(&self) -> Option<&Frame> {
        self.startup.peer_frame.as_ref()
    }

    /// IRD and ORD, once startup has settled them. The rest has no meaning.
    pub fn negotiated(&self) -> Option<Negotiated> {
        self.startup.negotiated()
    }

    /// The few counts that can be known from outside the device.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Why nothing more can be posted.
    #[cold]
    fn refusal(&self) -> Error {
        self.error.clone().unwrap_or(Refusal::Closed.into())
    }
}
