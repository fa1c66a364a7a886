//! One connection to the target: startup, and sending and receiving with bounded waits.

use std::{
    fmt::Display,
    sync::MutexGuard,
    time::{Duration, Instant},
};

use iwarp_rdmap::mpa::Rtr;

use super::{
    Options, Role,
    check::{Check, Stop, ensure, fail},
    exchange::Rping,
    runner::Run,
    target::Lease,
};
use crate::peer::{
    self, Address, Enhanced, Error, Flaws, Fpdu, Frame, FrameKind, Opcode, Peer, ReadRequest,
    RtrSet, Segment, Stag,
};

/// No target has issued this STag, short of a one in 2^32 accident.
pub(super) const NOWHERE: Address = Address { stag: Stag(0x0bad_57a6), offset: 0x1000 };

/// Where the responses to the suite's Reads go.
pub(super) const SINK: Address = Address { stag: Stag(0x51c0_ffee), offset: 0x0102_0304_0506_0700 };

pub(super) struct Session<'a> {
    pub(super) peer: Peer,
    /// The target's role.
    pub(super) role: Role,
    /// The suite's startup frame. A case may change it before it is sent.
    pub(super) ours: Frame,
    /// The target's: a Request from the start, a Reply once it is in.
    pub(super) theirs: Frame,
    /// All that the target has sent since, RTRs and nudges included.
    pub(super) seen: Vec<(Fpdu, Segment)>,
    pub(super) rping: Rping,
    /// Whether to prod a responder that leaves the first FPDU unread, as Linux siw can.
    pub(super) nudge: bool,
    pub(super) options: &'a Options,
    /// Stock rping loses a Request that comes while it is accepting another.
    pub(super) turn: Option<MutexGuard<'a, ()>>,
    /// Whether the target is other than our own stack.
    foreign: bool,
    /// However the target dawdles, the session ends.
    end: Instant,
    _lease: Lease<'a>,
}

impl<'a> Session<'a> {
    pub(super) fn new(peer: Peer, role: Role, run: &'a Run<'a>) -> Self {
        let options = run.options;
        Self {
            peer,
            role,
            ours: peer::request(),
            theirs: peer::request(),
            seen: Vec::new(),
            rping: Rping::default(),
            nudge: role == Role::Responder && !run.target.is_own(),
            options,
            turn: None,
            end: Instant::now() + options.startup_limit + 12 * options.timeout,
            foreign: !run.target.is_own(),
            _lease: Lease::new(&run.open),
        }
    }

    /// The enhanced word of the suite's frame.
    pub(super) fn our_word(&mut self) -> Check<&mut Enhanced> {
        let word = self.ours.enhanced.as_mut();
        word.ok_or_else(|| Stop::Skip("the target does not use enhanced startup".into()))
    }

    /// Makes the suite's Request ask for the peer-to-peer model, with these RTR types.
    pub(super) fn offer(&mut self, types: RtrSet) -> Check {
        let word = self.our_word()?;
        (word.peer_to_peer, word.rtr) = (true, types);
        Ok(())
    }

    /// The enhanced word of the target's frame.
    pub(super) fn their_word(&self) -> Check<Enhanced> {
        let word = self.theirs.enhanced;
        word.map_or_else(|| fail("an enhanced frame", "one without the S bit"), Ok)
    }

    /// The bytes of the suite's frame. An initiator's framing is settled from here on.
    pub(super) fn frame(&mut self) -> Vec<u8> {
        self.peer.settle(&self.ours, &self.theirs);
        let mut bytes = Vec::new();
        self.ours.emit(&mut bytes);
        bytes
    }

    /// Sends the suite's frame, and from a responder takes a Reply that accepts.
    pub(super) fn start(&mut self) -> Check {
        let frame = self.frame();
        self.write(&frame);
        self.accepted()
    }

    /// From a responder, takes a Reply that accepts.
    pub(super) fn accepted(&mut self) -> Check {
        match self.reply() {
            Ok(()) if self.is_rejected() => fail("a Reply that accepts", "one that rejects"),
            Ok(()) => Ok(()),
            Err(error) => fail("an MPA Reply", error),
        }
    }

    /// From a responder, takes any Reply.
    pub(super) fn reply(&mut self) -> Result<(), Error> {
        if self.role == Role::Responder {
            self.wait(self.options.timeout);
            let reply = self.peer.receive_frame(FrameKind::Reply);
            self.turn = None;
            self.theirs = reply?;
            self.peer.settle(&self.ours, &self.theirs);
        }
        Ok(())
    }

    pub(super) fn is_rejected(&self) -> bool {
        self.role == Role::Responder && self.theirs.reject
    }

    /// The RTR that both frames name.
    pub(super) fn rtr(&self) -> Option<Rtr> {
        let (ours, theirs) = (self.ours.enhanced?, self.theirs.enhanced?);
        let agreed = ours.peer_to_peer && theirs.peer_to_peer;
        (ours.rtr & theirs.rtr).preferred().filter(|_| agreed)
    }

    /// Sends a responder the RTR that was agreed, if any.
    pub(super) fn send_rtr(&mut self) -> Check {
        // Chelsio cards are reported to refuse STag 0 even in an empty message.
        let at = Address { stag: Stag(1), offset: 0 };
        match self.rtr().filter(|_| self.role == Role::Responder) {
            Some(Rtr::Read) => drop(self.read(at, 0)?),
            Some(Rtr::Write) => self.send(Segment::write(at, [])),
            Some(Rtr::Send) => self.send(Segment::send([])),
            None => {}
        }
        Ok(())
    }

    /// Sends the RTR that was agreed, or waits for it.
    pub(super) fn exchange_rtr(&mut self) -> Check {
        if self.role == Role::Initiator && self.rtr().is_some() {
            let first = self.any();
            let is_rtr = first.as_ref().is_ok_and(|it| self.absorb(it));
            ensure(is_rtr, "an RTR", came(first))?;
        }
        self.send_rtr()
    }

    /// Sends bytes. If the target has gone, the next wait says so.
    pub(super) fn write(&mut self, bytes: &[u8]) {
        self.wait(self.options.timeout);
        let _ = self.peer.write(bytes);
    }

    pub(super) fn send(&mut self, segment: Segment) {
        self.send_all([segment]);
    }

    /// Sends segments in one write.
    pub(super) fn send_all(&mut self, segments: impl IntoIterator<Item = Segment>) {
        self.wait(self.options.timeout);
        let _ = self.peer.send_all(segments);
    }

    pub(super) fn send_flawed(&mut self, segment: Segment, flaws: Flaws) {
        let bytes = self.peer.encode(segment, flaws);
        self.write(&bytes);
    }

    /// The next segment that is not an RTR or a nudge. Its CRC and reserved fields are left to the
    /// cases on those.
    pub(super) fn next(&mut self) -> Result<Segment, Error> {
        self.next_within(self.options.timeout)
    }

    pub(super) fn next_within(&mut self, timeout: Duration) -> Result<Segment, Error> {
        let start = Instant::now();
        loop {
            match self.any_within(timeout.saturating_sub(start.elapsed())) {
                Ok(segment) if self.absorb(&segment) => {}
                Err(Error::TimedOut(_)) => return Err(Error::TimedOut(timeout)),
                other => return other,
            }
        }
    }

    /// The next segment, whatever it is.
    pub(super) fn any(&mut self) -> Result<Segment, Error> {
        self.any_within(self.options.timeout)
    }

    fn any_within(&mut self, timeout: Duration) -> Result<Segment, Error> {
        if self.seen.len() >= MAX_FPDUS || self.peer.received() > MAX_BYTES {
            let flood = std::io::Error::other("the target sent far more than it was asked for");
            return Err(flood.into());
        }
        let fpdu = self.patiently(timeout, Peer::receive_fpdu)?;
        let segment = Segment::parse(&fpdu.ulpdu).ok_or(Error::Truncated)?;
        self.seen.push((fpdu, segment.clone()));
        Ok(segment)
    }

    /// Waits in `receive`, and meanwhile nudges a responder that has sent nothing yet.
    pub(super) fn patiently<T>(
        &mut self,
        timeout: Duration,
        receive: impl Fn(&mut Peer) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let mut patience = Duration::from_millis(50);
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            let nudge = self.nudge && self.seen.is_empty() && patience < left;
            self.wait(if nudge { patience } else { left });
            match receive(&mut self.peer) {
                Err(Error::TimedOut(_)) if nudge => self.send(Segment::write(NOWHERE, [])),
                Err(Error::TimedOut(_)) => return Err(Error::TimedOut(timeout)),
                other => return other,
            }
            patience *= 2;
        }
    }

    /// Deals with `segment` if it is an RTR or a nudge. Cards send a Read RTR even unagreed.
    fn absorb(&mut self, segment: &Segment) -> bool {
        let first = self.role == Role::Initiator && self.seen.len() == 1;
        if let Some(request) = segment.as_read_request().filter(|it| first && it.len == 0) {
            self.send(Segment::read_response(request.sink, []));
            return true;
        }
        let send_rtr = first && self.rtr() == Some(Rtr::Send) && segment.is(Opcode::Send);
        (send_rtr || segment.is(Opcode::Write)) && segment.payload.is_empty()
    }

    pub(super) fn wait(&mut self, timeout: Duration) {
        let left = self.end.saturating_duration_since(Instant::now());
        self.peer.set_timeout(timeout.min(left));
    }
}

/// Linux 6.12 hits a kernel BUG if a siw responder's connection closes while it awaits the RTR, so
/// none is left in that state.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        let peer_to_peer = self.theirs.enhanced.is_some_and(|word| word.peer_to_peer);
        let awaits_rtr = self.role == Role::Responder && peer_to_peer && !self.is_rejected();
        if awaits_rtr && self.foreign && self.seen.is_empty() {
            self.nudge = true;
            let _ = self.sync();
        }
    }
}

/// A Read Request whose response goes to [`SINK`].
pub(super) fn read(source: Address, len: u32) -> Segment {
    let sink = SINK;
    Segment::read_request(ReadRequest { sink, len, source })
}

/// `at`, moved by `delta` bytes.
pub(super) fn moved(at: Address, delta: i64) -> Address {
    let offset = at.offset.wrapping_add_signed(delta);
    Address { offset, ..at }
}

/// What came in place of something else.
pub(super) fn came(result: Result<impl Display, Error>) -> String {
    result.map_or_else(|error| error.to_string(), |it| it.to_string())
}

const MAX_FPDUS: usize = 10_000;
const MAX_BYTES: usize = 4 << 20;
