//! One connection to the target: startup, and sending and receiving with bounded waits.

pub(super) mod exchange;
mod expect;

use std::{
    fmt::Display,
    sync::{MutexGuard, atomic::Ordering},
    time::{Duration, Instant},
};

use iwarp_rdmap::mpa::Rtr;

use super::{
    check::{Check, ensure, fail, skip},
    health::{Health, Lease},
    options::Options,
    role::Role,
    skip::SkipReason,
};
use crate::peer::{
    self, Address, Enhanced, Error, Flaws, Fpdu, Frame, FrameKind, Opcode, Peer, ReadRequest,
    RtrSet, Segment, Stag,
};

/// No target has issued this STag, short of a one in 2^32 accident.
pub(crate) const NOWHERE: Address = Address { stag: Stag(0x0bad_57a6), offset: 0x1000 };

/// Where the responses to the suite's Reads go.
pub(crate) const SINK: Address = Address { stag: Stag(0x51c0_ffee), offset: 0x0102_0304_0506_0700 };

pub(crate) const UNENHANCED: &str = "the target does not use enhanced startup";

pub(crate) struct Session<'a> {
    pub(crate) peer: Peer,
    /// The target's role.
    pub(crate) role: Role,
    /// The suite's startup frame. A case may change it before it is sent.
    pub(crate) ours: Frame,
    /// The target's: a Request from the start, a Reply once it is in.
    pub(crate) theirs: Frame,
    /// All that the target has sent since, RTRs and nudges included.
    pub(crate) seen: Vec<(Fpdu, Segment)>,
    rping: Rping,
    /// Whether to prod a responder that leaves the first FPDU unread, as Linux siw can.
    pub(crate) nudge: bool,
    pub(crate) options: &'a Options,
    /// Stock rping loses a Request that comes while it is accepting another.
    pub(crate) turn: Option<MutexGuard<'a, ()>>,
    health: &'a Health<'a>,
    /// However the target dawdles, the session ends.
    end: Instant,
    _lease: Lease<'a>,
}

/// How far the rping exchange has come.
#[derive(Default)]
struct Rping {
    steps: u32,
    /// A buffer of the target's that is open to Reads and Writes, and its least size: the first that a
    /// client or an agent advertises, or the sink of a server's first Read.
    region: Option<(Address, u32)>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(peer: Peer, role: Role, health: &'a Health<'a>) -> Self {
        let options = health.options;
        Self {
            peer,
            role,
            ours: peer::request(),
            theirs: peer::request(),
            seen: Vec::new(),
            rping: Rping::default(),
            nudge: role == Role::Responder && health.foreign,
            options,
            turn: None,
            end: Instant::now() + options.startup_limit + 12 * options.timeout,
            health,
            _lease: Lease::new(&health.open),
        }
    }

    /// The enhanced word of the suite's frame.
    pub(crate) fn our_word(&mut self) -> Check<&mut Enhanced> {
        let word = self.ours.enhanced.as_mut();
        word.map_or_else(|| skip(SkipReason::Optional, UNENHANCED), Ok)
    }

    /// Makes the suite's Request ask for the peer-to-peer model, with these RTR types.
    pub(crate) fn offer(&mut self, types: RtrSet) -> Check {
        let word = self.our_word()?;
        (word.peer_to_peer, word.rtr) = (true, types);
        Ok(())
    }

    /// The enhanced word of the target's frame.
    pub(crate) fn their_word(&self) -> Check<Enhanced> {
        let word = self.theirs.enhanced;
        word.map_or_else(|| fail("an enhanced frame", "one without the S bit"), Ok)
    }

    /// The bytes of the suite's frame. An initiator's framing is settled from here on.
    pub(crate) fn frame(&mut self) -> Vec<u8> {
        self.peer.settle(&self.ours, &self.theirs);
        let mut bytes = Vec::new();
        self.ours.emit(&mut bytes);
        bytes
    }

    /// Sends the suite's frame, and from a responder takes a Reply that accepts.
    pub(crate) fn start(&mut self) -> Check {
        let frame = self.frame();
        self.write(&frame);
        self.accepted()
    }

    /// From a responder, takes a Reply that accepts.
    pub(crate) fn accepted(&mut self) -> Check {
        match self.reply() {
            Ok(()) if self.is_rejected() => fail("a Reply that accepts", "one that rejects"),
            Ok(()) => Ok(()),
            Err(error) => fail("an MPA Reply", error),
        }
    }

    /// From a responder, takes any Reply.
    pub(crate) fn reply(&mut self) -> Result<(), Error> {
        if self.role == Role::Responder {
            self.wait(self.options.timeout);
            let reply = self.peer.receive_frame(FrameKind::Reply);
            self.turn = None;
            self.theirs = reply?;
            self.health.accepted.fetch_add((!self.theirs.reject).into(), Ordering::Relaxed);
            self.peer.settle(&self.ours, &self.theirs);
        }
        Ok(())
    }

    pub(crate) fn is_rejected(&self) -> bool {
        self.role == Role::Responder && self.theirs.reject
    }

    /// The RTR that the suite would send, of those that both frames name.
    pub(crate) fn rtr(&self) -> Option<Rtr> {
        self.rtr_types().preferred()
    }

    /// The RTR types that both frames name. The initiator may send any one.
    fn rtr_types(&self) -> RtrSet {
        let types = |frame: &Frame| frame.enhanced.filter(|it| it.peer_to_peer).map(|it| it.rtr);
        types(&self.ours).zip(types(&self.theirs)).map_or(RtrSet::empty(), |(a, b)| a & b)
    }

    /// Sends a responder the RTR that was agreed, if any.
    pub(crate) fn send_rtr(&mut self) -> Check {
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
    pub(crate) fn exchange_rtr(&mut self) -> Check {
        if self.role == Role::Initiator && self.rtr().is_some() {
            let first = self.any();
            let is_rtr = first.as_ref().is_ok_and(|it| self.absorb(it));
            ensure(is_rtr, "an RTR", came(first))?;
        }
        self.send_rtr()
    }

    /// Sends bytes. If the target has gone, the next wait says so.
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.wait(self.options.timeout);
        let _ = self.peer.write(bytes);
    }

    pub(crate) fn send(&mut self, segment: Segment) {
        self.send_all([segment]);
    }

    /// Sends segments in one write.
    pub(crate) fn send_all(&mut self, segments: impl IntoIterator<Item = Segment>) {
        self.wait(self.options.timeout);
        let _ = self.peer.send_all(segments);
    }

    pub(crate) fn send_flawed(&mut self, segment: Segment, flaws: Flaws) {
        let bytes = self.peer.encode(segment, flaws);
        self.write(&bytes);
    }

    /// The next segment that is not an RTR or a nudge. Its CRC and reserved fields are left to the
    /// cases on those.
    pub(crate) fn next(&mut self) -> Result<Segment, Error> {
        self.next_within(self.options.timeout)
    }

    pub(crate) fn next_within(&mut self, timeout: Duration) -> Result<Segment, Error> {
        let start = Instant::now();
        loop {
            match self.any_within(timeout.saturating_sub(start.elapsed())) {
                Ok(segment) if self.absorb(&segment) => {}
                Err(Error::TimedOut(_)) => return Err(Error::TimedOut(timeout)),
                other => return other,
            }
        }
    }

    /// The next segment, but for a Read RTR that was never agreed.
    pub(crate) fn any_but_rtr(&mut self) -> Result<Segment, Error> {
        match self.any()? {
            rtr if rtr.is(Opcode::ReadRequest) && self.absorb(&rtr) => self.any(),
            other => Ok(other),
        }
    }

    /// The next segment, whatever it is.
    pub(crate) fn any(&mut self) -> Result<Segment, Error> {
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
    pub(crate) fn patiently<T>(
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
        let send_rtr = first && self.rtr_types().contains(RtrSet::SEND) && segment.is(Opcode::Send);
        (send_rtr || segment.is(Opcode::Write)) && segment.payload.is_empty()
    }

    pub(crate) fn wait(&mut self, timeout: Duration) {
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
        if awaits_rtr && self.health.foreign && self.seen.is_empty() {
            self.nudge = true;
            let _ = self.sync();
        }
    }
}

/// A Read Request whose response goes to [`SINK`].
pub(crate) fn read(source: Address, len: u32) -> Segment {
    let sink = SINK;
    Segment::read_request(ReadRequest { sink, len, source })
}

/// `at`, moved by `delta` bytes.
pub(crate) fn moved(at: Address, delta: i64) -> Address {
    let offset = at.offset.wrapping_add_signed(delta);
    Address { offset, ..at }
}

/// What came in place of something else.
pub(crate) fn came(result: Result<impl Display, Error>) -> String {
    result.map_or_else(|error| error.to_string(), |it| it.to_string())
}

const MAX_FPDUS: usize = 10_000;
const MAX_BYTES: usize = 4 << 20;
