//! A reference model that shadows one endpoint.
//!
//! It sees what the endpoint sees: local calls, and the bytes that go in and come out. From those
//! it works out every byte of memory, every completion, every FPDU and every Terminate, and panics
//! where the endpoint differs. Where the RFCs leave a choice, it follows the endpoint's.

mod input;
mod output;
mod ulp;

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use iwarp_rdmap::{
    Config, Error, Kind, Operation, Outcome, State, Wait,
    ddp::Stag,
    mpa::{
        Negotiated,
        policy::{Early, Strict},
    },
    wire::Address,
};
use iwarp_testkit::{Connection, End, Segment, naive};

use crate::grants::{Assembly, Grants};

pub(crate) struct Oracle {
    pub(crate) end: End,
    pub(crate) grants: Grants,
    /// What has reached the endpoint's socket and is unread.
    pub(crate) socket: Vec<u8>,
    /// The peer's FIN is behind that.
    pub(crate) socket_fin: bool,
    /// The most bytes in one read.
    pub(crate) chunk: usize,
    /// Every completion so far.
    pub(crate) log: Vec<(u64, Outcome)>,
    config: Config,
    emss: usize,
    stage: Stage,
    initiator: bool,
    /// The responder may not send yet.
    held: bool,
    closing: bool,
    failure: Option<Failure>,
    /// The payload of the Terminate that must be the next FPDU.
    terminate: Option<Vec<u8>>,

    /// How many posts of any kind were admitted.
    posts: u64,
    work: VecDeque<Posted>,
    receives: VecDeque<Receive>,
    /// The id of each region's watch, or `None` if the region changed with none waiting.
    watches: BTreeMap<Stag, Option<u64>>,
    ended_watches: BTreeMap<u64, Outcome>,

    inbox: Vec<u8>,
    stream: naive::Stream,
    fpdus_in: usize,
    incoming: [Incoming; 4],
    writing: Option<Stag>,
    starved_since: Option<Duration>,
    /// Input has come since the first FPDU left.
    answered: bool,
    eof: bool,
    /// The peer closed cleanly.
    ended: bool,
    /// What input has allocated and not freed, and the most that was ever in `inbox`.
    heap: (i64, usize),

    pub(crate) outstanding: VecDeque<Outstanding>,
    due: VecDeque<Due>,
    fpdus_out: usize,
    msns: [u32; 4],
    /// The opcode of the message that is partly sent, and the bytes of it that are.
    sending: Option<(u8, usize)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Idle,
    AwaitingReply { pause: bool },
    Replied,
    Open,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    Fault(Code),
    Terminated,
    Cut,
    TimedOut,
    Local,
}

/// Layer, error type and error code.
type Code = [u8; 3];

struct Posted {
    id: u64,
    operation: Operation,
    fence: bool,
    bytes: Vec<u8>,
    framed: bool,
    /// TCP has all of it.
    taken: bool,
    /// Known at once, or from the response.
    outcome: Option<Outcome>,
}

struct Receive {
    id: u64,
    bytes: Vec<u8>,
    outcome: Option<Outcome>,
}

#[derive(Default)]
struct Incoming {
    msn: u32,
    /// The opcode of a message that has begun.
    opcode: Option<u8>,
    message: Assembly,
}

/// A request of the endpoint's that the peer has to answer.
pub(crate) struct Outstanding {
    pub(crate) request: Segment,
    /// `None` for the RTR.
    id: Option<u64>,
    response: Assembly,
    placed: usize,
}

/// A request of the peer's that the endpoint has to answer.
struct Due {
    request: Segment,
    /// What an atomic found, once it has run.
    original: Option<u64>,
}

impl Oracle {
    /// Shadows an initiator that has connected, or a responder that has read `request`.
    pub(crate) fn new(config: Config, request: Option<&[u8]>, pause: bool, emss: usize) -> Self {
        let (mut end, mut stage) = match request {
            Some(request) => (End::responder(config.clone(), request), Stage::Idle),
            None => (End::initiator(config.clone()), Stage::Idle),
        };
        if request.is_none() {
            end.conn.connect(b"request", pause).expect("an idle initiator");
            stage = Stage::AwaitingReply { pause };
        }
        end.conn.set_emss(emss);
        let msn = config.first_msn;
        Self {
            end,
            grants: Grants::default(),
            socket: Vec::new(),
            socket_fin: false,
            chunk: usize::MAX,
            log: Vec::new(),
            config,
            emss,
            stage,
            initiator: request.is_none(),
            held: false,
            closing: false,
            failure: None,
            terminate: None,
            posts: 0,
            work: VecDeque::new(),
            receives: VecDeque::new(),
            watches: BTreeMap::new(),
            ended_watches: BTreeMap::new(),
            inbox: Vec::new(),
            stream: naive::Stream::default(),
            fpdus_in: 0,
            incoming: std::array::from_fn(|_| Incoming { msn, ..Incoming::default() }),
            writing: None,
            starved_since: None,
            answered: false,
            eof: false,
            ended: false,
            heap: (0, 0),
            outstanding: VecDeque::new(),
            due: VecDeque::new(),
            fpdus_out: 0,
            msns: [msn; 4],
            sending: None,
        }
    }

    /// Takes the FIN and the completions, checks them and all memory, and gives the next deadline.
    pub(crate) fn poll(&mut self) -> Option<Duration> {
        let deadline = self.end.poll();
        let end = match (self.failure, self.ended) {
            (Some(_), _) => Some(Outcome::Flushed),
            (None, true) => Some(Outcome::Closed),
            (None, false) => None,
        };
        if let Some(end) = end {
            let waiting: Vec<_> =
                self.watches.iter().filter(|it| it.1.is_some()).map(|it| *it.0).collect();
            waiting.into_iter().for_each(|stag| _ = self.end_watch(stag, end));
        }
        let mut flushing = false;
        for completion in std::mem::take(&mut self.end.completions) {
            let (id, outcome, bytes) = match completion.kind {
                Kind::Watch => {
                    (completion.id, self.ended_watches.remove(&completion.id), Vec::new())
                }
                Kind::Receive => {
                    let receive = self.receives.pop_front().expect("a posted receive");
                    (receive.id, receive.outcome.or(end), receive.bytes)
                }
                kind => {
                    let work = self.work.pop_front().expect("posted work");
                    assert_eq!(
                        (kind, completion.signalled),
                        (work.operation.kind(), !work.id.is_multiple_of(3))
                    );
                    let outcome = work.outcome.filter(|_| work.taken && !flushing);
                    flushing = outcome.is_none();
                    (work.id, outcome.or(self.failure.and(end)), work.bytes)
                }
            };
            assert_eq!((completion.id, Some(completion.outcome)), (id, outcome));
            assert!(completion.buffer.bytes == bytes, "the buffer of post {id}");
            self.log.push((id, completion.outcome));
        }
        let late_work = |it: &Posted| it.taken && it.outcome.is_some() || self.failure.is_some();
        let late_receive = |it: &Receive| it.outcome.or(end).is_some();
        assert!(!self.work.front().is_some_and(late_work), "work did not complete");
        assert!(!self.receives.front().is_some_and(late_receive), "a receive did not complete");
        assert!(self.ended_watches.is_empty(), "a watch did not complete");
        assert_eq!(self.end.conn.queued(), (self.work.len(), self.receives.len()));
        if self.end.fin && self.failure.is_none() {
            assert!(self.closing && self.work.is_empty() && self.due.is_empty(), "an early FIN");
        }
        for grant in &self.grants.all {
            let region = self.end.conn.region_mut(grant.stag);
            assert!(
                region.map(|it| &it.bytes) == grant.bytes.as_ref(),
                "the memory of {}",
                grant.stag
            );
        }
        deadline
    }

    /// Lets `time` pass.
    pub(crate) fn wait(&mut self, time: Duration) {
        self.poll();
        self.end.conn.trim();
        self.end.set_time(self.end.now + time);
        self.follow_input();
        if let (Some(&Error::TimedOut(wait)), None) = (self.end.conn.error(), self.failure) {
            let (waiting, limit) = match wait {
                Wait::Reply => {
                    (matches!(self.stage, Stage::AwaitingReply { .. }), self.config.startup_timeout)
                }
                Wait::FirstFpdu => {
                    (!self.initiator && self.fpdus_in == 0, self.config.startup_timeout)
                }
                _ => (self.closing, self.config.close_timeout),
            };
            assert!(waiting && self.end.now >= limit, "timed out waiting for {wait}");
            self.fail(Failure::TimedOut, None);
        }
        self.check();
    }

    /// Closes, and checks that the connection ends with each post completed once, though the peer
    /// neither reads nor writes again.
    pub(crate) fn finish(&mut self) {
        self.close();
        for _ in 0..=self.config.nudge.count + 4 {
            if let Some(deadline) = self.poll() {
                self.wait(deadline.saturating_sub(self.end.now));
            }
        }
        self.poll();
        assert!(self.end.conn.is_finished(), "hangs in {}", self.end.conn.state());
        check_text(&self.end.conn);
        let mut ids: Vec<_> = self.log.iter().map(|it| it.0).collect();
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..self.posts), "not one completion for each post");
    }

    /// Compares the endpoint's verdict on the connection with the model's.
    fn check(&self) {
        let conn = &self.end.conn;
        let failure = conn.error().map(|error| match error {
            Error::Fault(fault) => {
                let code = fault.code();
                Failure::Fault([code.layer, code.error_type, code.code])
            }
            Error::Terminated(_) => Failure::Terminated,
            Error::Cut(_) => Failure::Cut,
            Error::TimedOut(_) => Failure::TimedOut,
            _ => Failure::Local,
        });
        assert_eq!(failure, self.failure, "{:?}", conn.error());
        assert_eq!(conn.state() == State::Failed, failure.is_some());
        assert!(!self.has_output() || conn.wants_transmit(), "output is stalled");
    }

    fn fail(&mut self, failure: Failure, terminate: Option<Vec<u8>>) {
        if self.failure.is_none() {
            self.failure = Some(failure);
            let may_send =
                !self.held && !self.end.fin && matches!(self.stage, Stage::Open | Stage::Replied);
            self.terminate = terminate.filter(|_| may_send);
            self.due.clear();
        }
    }

    /// Fails with the Terminate of RFC 5040 section 4.8, which quotes `ulpdu` if it can.
    fn fault(&mut self, code: Code, ulpdu: &[u8], with_request: bool) {
        let mut terminate = vec![code[0] << 4 | code[1], code[2], 0, 0];
        if let Some(segment) = Segment::parse(ulpdu) {
            let unquoted = if with_request { 0 } else { segment.payload.len() };
            terminate[2] = if with_request { 0xe0 } else { 0xc0 };
            terminate.extend((ulpdu.len() as u16).to_be_bytes());
            terminate.extend(&ulpdu[..ulpdu.len() - unquoted]);
        }
        self.fail(Failure::Fault(code), Some(terminate));
    }

    fn walk_away(&mut self) {
        match self.initiator && self.fpdus_out == 0 && !self.rtr_pending() {
            true => self.fail(Failure::Local, None),
            false => self.give_up(),
        }
    }

    /// Whether the responder may still be waiting for the RTR, which a Terminate then stays behind.
    fn rtr_pending(&self) -> bool {
        let agreed = self.end.conn.negotiated().is_some_and(|it| it.rtr.is_some());
        self.initiator && agreed && !self.answered && !self.eof
    }

    fn give_up(&mut self) {
        let code = if self.fpdus_out + self.fpdus_in == 0 { [0x20, 5, 0, 0] } else { [0; 4] };
        self.fail(Failure::Local, Some(code.to_vec()));
    }

    fn changed(&mut self, stag: Stag) {
        if !self.end_watch(stag, Outcome::Done) {
            self.watches.insert(stag, None);
        }
    }

    fn end_watch(&mut self, stag: Stag, outcome: Outcome) -> bool {
        let id = self.watches.remove(&stag).flatten();
        self.ended_watches.extend(id.map(|id| (id, outcome)));
        id.is_some()
    }

    fn agreed(&self) -> Negotiated {
        self.end.conn.negotiated().expect("past startup")
    }
}

/// Checks that whatever the peer sent, what is said of `conn` is fit for a terminal.
pub(crate) fn check_text(conn: &Connection) {
    let mut text = format!("{conn:?} is {}", conn.state());
    text.extend(conn.negotiated().map(|it| it.to_string()));
    text.extend(conn.error().map(|it| it.to_string()));
    assert!(!text.contains(char::is_control), "{text:?}");
    if let Some(Error::Fault(fault)) = conn.error() {
        assert!(fault.code().meaning().is_some() && fault.section().starts_with("RFC "));
    }
}

pub(crate) fn is_strict(config: &Config) -> bool {
    (&*config.policy as &dyn Any).is::<Strict>()
}

pub(crate) fn is_early(config: &Config) -> bool {
    (&*config.policy as &dyn Any).is::<Early>()
}

/// The size that a Read Request asks for.
pub(crate) fn read_len(request: &Segment) -> usize {
    naive::number(&request.payload[12..16]) as usize
}

fn advanced(at: Address, by: usize) -> Address {
    Address { offset: at.offset.wrapping_add(by as u64), ..at }
}
