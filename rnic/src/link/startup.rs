//! An offloaded connection's way through librdmacm's events, from the first to the last.

use std::{
    io,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp_engine::{
    self as engine, Io, Rejection, Step, port_mapper,
    rdmap::{
        self, AfterReply, Refusal, Wait,
        mpa::{Frame, FrameKind},
    },
};
use nix::libc::{EADDRINUSE, EADDRNOTAVAIL, ECONNRESET, EHOSTUNREACH, ENETUNREACH, ENOMEM};

use super::{
    phase::{Phase, Startup},
    settings::Fallback,
    state::RnicLink,
};
use crate::{
    cm::{Call, Event},
    daemon::SILENT_PEER_DELAY,
    device::Rnic,
    driver::Driver,
    error::{Error, Result, require},
    failure::lost,
    ffi::*,
    memory::Memory,
    sends::Probe,
    terms::{Terms, check_private_data},
};

/// siw neither holds a responder's FPDUs nor shows it the initiator's first, unless that is a Send.
/// A siw initiator fails if an FPDU comes before it has read the Reply, which it has long done by
/// then.
const GRACE: Duration = Duration::from_millis(250);

/// The kernel can miss the ARP answer, and then looks again only when the time that it was given to
/// resolve an address ends. So it gets this much at a time, until the startup timeout.
const RESOLVE_STEP: Duration = Duration::from_millis(100);

/// An initiator that has a fallback gives the next hop the startup timeout divided by this.
const RESOLVE_DIVISOR: u32 = 10;

impl<B: Memory> RnicLink<B> {
    /// Takes the next step of startup.
    pub fn start(&mut self, step: Step<'_>, io: &mut Io<'_>) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)?;
        let (Some(wire), Phase::Idle, startup) = (&mut self.wire, &self.phase, &mut self.startup)
        else {
            return Err(Refusal::Stage.into());
        };
        match step {
            Step::Confirm | Step::Connect(_, AfterReply::Pause) => {
                return Err(Error::Setting("a pause after the Reply"));
            }
            Step::Connect(private_data, _) => {
                check_private_data(private_data)?;
                self.phase = Phase::Resolving(Bytes::copy_from_slice(private_data));
                let divisor = if startup.fallback == Fallback::Tcp { RESOLVE_DIVISOR } else { 1 };
                self.deadline = Some(io.now() + startup.timeout / divisor);
                let resolving = wire.qp.id.resolve_address(startup.peer, RESOLVE_STEP);
                resolving.unwrap_or_else(|cause| self.fail_dial(cause));
            }
            Step::Accept(private_data, _) => {
                check_private_data(private_data)?;
                self.accept(Bytes::copy_from_slice(private_data), io);
            }
        }
        Ok(())
    }

    /// Gives an idle initiator up for `cause`, as one whose dial has failed.
    pub fn abandon(&mut self, cause: Error) {
        if let Phase::Idle = self.phase {
            self.fail_unsent(cause);
        }
    }

    /// Sets IRD and ORD.
    pub fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        let startup = &mut self.startup;
        match self.phase {
            Phase::Idle => startup.ird = ird.min(startup.limits.0),
            _ => require(ird <= startup.ird, "raising IRD after startup")?,
        }
        startup.ord = ord.min(startup.limits.1);
        self.check_ord();
        Ok(())
    }

    /// Acts on the result of the kernel call that another thread was making, if it is in.
    #[inline]
    pub(super) fn finish_call(&mut self, io: &Io<'_>) {
        if let (Phase::Calling(call), Some(wire)) = (&self.phase, &mut self.wire)
            && let Poll::Ready(result) = wire.qp.id.poll_call()
        {
            self.handle_call(*call, result, io);
        }
    }

    pub(super) fn take_events(&mut self, io: &Io<'_>) {
        while let Some(wire) = &mut self.wire {
            match wire.qp.id.next_event() {
                Ok(Some(event)) => self.handle(event, io),
                Ok(None) => break,
                Err(cause) => {
                    self.conclude(Some(Error::io("reading a connection event", cause)), io)
                }
            }
        }
    }

    /// Acts on the deadline.
    pub(super) fn expire(&mut self, now: Instant) {
        match self.phase {
            Phase::Resolving(_) => self.fail_dial(io::ErrorKind::TimedOut.into()),
            Phase::Calling(Call::Connect) | Phase::Connecting => {
                self.fail(rdmap::Error::TimedOut(Wait::Reply))
            }
            Phase::Calling(Call::Accept) | Phase::Accepting => {
                self.fail(rdmap::Error::TimedOut(Wait::FirstFpdu))
            }
            Phase::Held => self.phase = Phase::Open,
            Phase::Opening if !self.stopped && self.startup.round < self.startup.nudge.count => {
                self.startup.round += 1;
                self.counters.nudges += 1;
                self.probe_peer(Probe::Nudge, now);
            }
            _ if self.closing => self.fail(rdmap::Error::TimedOut(Wait::Close)),
            _ => self
                .fail(Error::Device("the device stopped taking work, and gave no reason".into())),
        }
    }

    fn accept(&mut self, private_data: Bytes, io: &Io<'_>) {
        let (Some(wire), startup) = (&mut self.wire, &mut self.startup) else { return };
        let terms = startup.terms(private_data, startup.ord);
        (self.deadline, startup.settled) = (Some(io.now() + startup.timeout), true);
        // A card's driver waits for its firmware, and irdma's perhaps for the peer.
        if wire.device().driver != Driver::Siw {
            return self.begin_call(Call::Accept, terms, || Ok(()), io);
        }
        let accepted = wire.qp.id.accept(&terms);
        self.handle_call(Call::Accept, accepted, io);
    }

    fn connect(&mut self, private_data: Bytes, io: &Io<'_>) {
        // There must be room for an RTR.
        let ord = self.startup.ord.max(1);
        self.startup.limits.1 = ord;
        let Startup { peer, timeout, fallback, asks_port_mapper, .. } = self.startup;
        // The kernel's wait is none of the peer's time.
        let delay = if asks_port_mapper { SILENT_PEER_DELAY } else { Duration::ZERO };
        self.deadline = Some(io.now() + delay + timeout);
        let avoids_delay = asks_port_mapper && fallback == Fallback::Tcp;
        let check = move || match avoids_delay && !port_mapper::is_present(peer, timeout) {
            true => Err(io::Error::other(
                "its host has no port mapper, for which the kernel would wait 10 s",
            )),
            false => Ok(()),
        };
        self.begin_call(Call::Connect, self.startup.terms(private_data, ord), check, io);
    }

    fn begin_call(
        &mut self,
        call: Call,
        terms: Terms,
        before: impl FnOnce() -> io::Result<()> + Send + 'static,
        io: &Io<'_>,
    ) {
        let (Some(wire), queue_pair) = (&mut self.wire, io.queue_pair()) else { return };
        let resume = move || _ = queue_pair.upgrade().inspect(|it| it.resume());
        match wire.qp.id.begin_call(call, terms, before, resume) {
            Ok(()) => self.phase = Phase::Calling(call),
            failed => self.handle_call(call, failed, io),
        }
    }

    #[cold]
    fn handle_call(&mut self, call: Call, result: io::Result<()>, io: &Io<'_>) {
        match (call, result) {
            (Call::Connect, Ok(())) => self.phase = Phase::Connecting,
            (Call::Accept, Ok(())) => self.phase = Phase::Accepting,
            (Call::Connect, Err(cause)) => return self.fail_dial(cause),
            (Call::Accept, Err(cause)) => {
                self.phase = Phase::Idle;
                return self.fail(lost(self.startup.peer, cause));
            }
        }
        self.take_events(io);
    }

    fn handle(&mut self, event: Event, io: &Io<'_>) {
        let Some(wire) = &mut self.wire else { return };
        let (device, startup) = (wire.device().clone(), &mut self.startup);
        let timed_out = event.cause.as_ref().is_some_and(|e| e.kind() == io::ErrorKind::TimedOut);
        let cause = match (event.kind, &self.phase) {
            (RDMA_CM_EVENT_DEVICE_REMOVAL, phase) => {
                let removed = Error::Device(format!("{} was removed", device.name).into());
                if let Phase::Resolving(_) = phase {
                    return self.fail_unsent(removed);
                }
                self.fail(removed);
                None
            }
            (_, Phase::Idle | Phase::Resolving(_)) if self.error.is_some() => return,
            (RDMA_CM_EVENT_ADDR_ERROR, _) if timed_out => {
                let resolving = wire.qp.id.resolve_address(startup.peer, RESOLVE_STEP);
                return resolving.unwrap_or_else(|cause| self.fail_dial(cause));
            }
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => {
                let resolving = wire.qp.id.resolve_route(startup.timeout);
                return resolving.unwrap_or_else(|cause| self.fail_dial(cause));
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Phase::Resolving(private_data)) => {
                return self.connect(private_data.clone(), io);
            }
            (_, Phase::Resolving(_)) => {
                return self
                    .fail_dial(event.cause.unwrap_or(io::ErrorKind::HostUnreachable.into()));
            }
            (_, Phase::Connecting)
                if startup.fallback == Fallback::Tcp
                    && event.cause.as_ref().is_some_and(|it| may_dial_again(it, &device)) =>
            {
                return event.cause.into_iter().for_each(|cause| self.fail_dial(cause));
            }
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Accepting) => {
                startup.limits.1 = startup.ord;
                // The event comes from a kernel worker, so its timing does not show whether siw waited
                // for an RTR.
                if device.driver == Driver::Siw {
                    return (self.phase, self.deadline) = (Phase::Held, Some(io.now() + GRACE));
                }
                return self.open();
            }
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Connecting) => {
                startup.peer_frame = Some(event.terms.into_frame(device.driver, FrameKind::Reply));
                (startup.local, startup.settled) = (wire.qp.id.local_addr(), true);
                startup.heed_peer();
                return self.handle_reply(&device, io.now());
            }
            // It reports a refused SYN so too, with none of what a Reply would have brought.
            (RDMA_CM_EVENT_REJECTED, _)
                if device.driver == Driver::Run && event.terms == Terms::default() =>
            {
                Some(
                    self.unreachable(
                        event.cause.unwrap_or(io::ErrorKind::ConnectionRefused.into()),
                    ),
                )
            }
            (RDMA_CM_EVENT_REJECTED, _) => {
                let reply = Frame {
                    reject: true,
                    enhanced: None,
                    ..event.terms.into_frame(device.driver, FrameKind::Reply)
                };
                startup.peer_frame = Some(reply.clone());
                Some(engine::Error::Rejected(Arc::new(Rejection::new(reply, None))).into())
            }
            (RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                Some(self.unreachable(event.cause.unwrap_or(io::ErrorKind::HostUnreachable.into())))
            }
            (RDMA_CM_EVENT_DISCONNECTED, _) => event.cause.map(|cause| lost(startup.peer, cause)),
            _ => return,
        };
        self.stopped = true;
        self.conclude(cause, io);
    }

    fn handle_reply(&mut self, device: &Rnic, now: Instant) {
        self.open();
        self.check_ord();
        if device.driver == Driver::Siw && self.error.is_none() {
            let probe = if self.startup.limits.1 > 0 { Probe::Opener } else { Probe::Nudge };
            if probe == Probe::Opener {
                self.phase = Phase::Opening;
            }
            self.probe_peer(probe, now);
        }
    }

    /// Sends the opening Read or a nudge, and sets the time of the next nudge.
    fn probe_peer(&mut self, probe: Probe, now: Instant) {
        if self.wire.as_ref().is_some_and(|wire| self.sends.probe(wire, probe).is_err()) {
            return self.stop();
        }
        let (nudge, round) = (self.startup.nudge, self.startup.round);
        if matches!(self.phase, Phase::Opening) && round < nudge.count {
            self.deadline =
                now.checked_add(nudge.delay.saturating_mul(2_u32.saturating_pow(round.into())));
        }
    }

    /// Fails a connection whose queued Reads can no longer go.
    fn check_ord(&mut self) {
        if self.startup.ord == 0 && self.sends.has_requests() {
            self.fail(Refusal::NoReads);
        }
    }

    fn fail_dial(&mut self, cause: io::Error) {
        self.fail_unsent(self.unreachable(cause));
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        Error::io(format_args!("connecting to {}", self.startup.peer), cause)
    }
}

/// Whether a dial that the driver ended for `cause` can be made again without the peer acting twice.
fn may_dial_again(cause: &io::Error, device: &Rnic) -> bool {
    match cause.raw_os_error() {
        Some(EHOSTUNREACH | ENETUNREACH | EADDRINUSE | EADDRNOTAVAIL | ENOMEM) => true,
        // A card reports a refused SYN and a dropped Request alike. It repeats the latter itself, so
        // the application has allowed that.
        Some(ECONNRESET) => !device.features.sends_request_once,
        _ => false,
    }
}
