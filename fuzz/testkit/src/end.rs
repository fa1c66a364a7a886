use std::{
    net::SocketAddr,
    sync::LazyLock,
    time::{Duration, Instant},
};

use iwarp_rdmap::{
    Completion, Config, Operation, Outcome, Scratch, Work,
    ddp::Access,
    mpa::{Frame, FrameKind},
    wire::Address,
};

use crate::{Buffer, Segment, naive, op};

/// The state machine under test.
pub type Connection = iwarp_rdmap::Connection<Buffer, Buffer>;

/// A connection with its driver and a virtual clock.
///
/// All that it sends is decoded by the naive model, and it panics at a bad FPDU, at a byte after a
/// Terminate or a FIN, and at a byte that changes between two offers to TCP.
#[derive(Debug)]
pub struct End {
    /// The state machine.
    pub conn: Connection,
    /// Its working memory.
    pub scratch: Scratch,
    /// The time since the start.
    pub now: Duration,
    /// The Request or Reply that it sent.
    pub startup: Vec<u8>,
    /// The segments that it has framed.
    pub sent: Vec<Segment>,
    /// The bytes that TCP has taken and not delivered.
    pub wire: Vec<u8>,
    /// The bytes that TCP was offered and did not take.
    pub untaken: Vec<u8>,
    /// Whether it has sent its FIN or closed the socket.
    pub fin: bool,
    /// What it has completed.
    pub completions: Vec<Completion<Buffer>>,
    framed: usize,
    terminated: bool,
}

impl End {
    /// The address that every end is told its peer has.
    pub const PEER: SocketAddr =
        SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 7174);

    /// An initiator that has not connected.
    pub fn initiator(config: Config) -> Self {
        Self::new(Connection::initiator(config, Self::PEER, [1; 16]))
    }

    /// A responder that has read `request` and not accepted.
    pub fn responder(config: Config, request: &[u8]) -> Self {
        let parsed = Frame::parse(FrameKind::Request, request);
        let (frame, len) = parsed.expect("a valid Request").expect("a whole Request");
        assert_eq!(len, request.len(), "bytes behind the Request");
        Self::new(Connection::responder(config, Self::PEER, [2; 16], frame))
    }

    /// Drives `conn` over a new TCP connection.
    pub fn new(conn: Connection) -> Self {
        Self {
            conn,
            scratch: Scratch::default(),
            now: Duration::ZERO,
            startup: Vec::new(),
            sent: Vec::new(),
            wire: Vec::new(),
            untaken: Vec::new(),
            fin: false,
            completions: Vec::new(),
            framed: 0,
            terminated: false,
        }
    }

    /// Posts work that must be admitted.
    #[track_caller]
    pub fn post(&mut self, id: u64, operation: Operation, buffer: impl Into<Buffer>) {
        self.conn.post(Work::new(id, operation, buffer.into())).expect("admitted");
    }

    /// Posts a receive of `len` stale bytes.
    #[track_caller]
    pub fn receive(&mut self, id: u64, len: usize) {
        self.conn.post_receive(id, Buffer::stale(len)).expect("admitted");
    }

    /// Exposes `region` at tagged offset 0x1000.
    pub fn expose(&mut self, region: impl Into<Buffer>, access: Access) -> Address {
        let offset = 0x1000;
        let stag = self.conn.expose(region.into(), offset, access).expect("no wrap");
        Address { stag, offset }
    }

    /// The bytes of the region that `at` lies in.
    pub fn memory(&mut self, at: Address) -> &[u8] {
        &self.conn.region_mut(at.stag).expect("exposed").bytes
    }

    /// Takes the completions, and gives the id and outcome of each.
    pub fn outcomes(&mut self) -> Vec<(u64, Outcome)> {
        self.completions.drain(..).map(|it| (it.id, it.outcome)).collect()
    }

    /// Takes the segments sent, and gives the opcode of each.
    pub fn opcodes(&mut self) -> Vec<u8> {
        self.sent.drain(..).map(|it| it.opcode).collect()
    }

    /// Hands over the next bytes of the stream.
    pub fn input(&mut self, bytes: &[u8]) {
        self.conn.handle_input(bytes, &mut self.scratch);
    }

    /// Lets it write once, to a TCP that has `room`.
    pub fn transmit(&mut self, room: usize) {
        let mut offer = Vec::new();
        self.conn.poll_transmit(&mut self.scratch, |slices, _| {
            slices.iter().for_each(|slice| offer.extend_from_slice(slice));
            offer.len().min(room)
        });
        if offer.is_empty() {
            return;
        }
        assert!(!self.fin, "bytes after the FIN");
        match self.untaken.is_empty() {
            true => self.decode(&offer),
            false => assert!(offer == self.untaken, "offered bytes changed"),
        }
        self.untaken = offer.split_off(room.min(offer.len()));
        self.wire.append(&mut offer);
    }

    /// Takes any FIN and all completions, and gives the next deadline.
    pub fn poll(&mut self) -> Option<Duration> {
        if self.conn.poll_shutdown() {
            assert!(!self.fin && self.untaken.is_empty(), "a FIN out of place");
            self.fin = true;
        }
        self.fin |= self.conn.is_finished() && !self.conn.wants_transmit();
        self.completions.extend(std::iter::from_fn(|| self.conn.poll_completion()));
        let now = *EPOCH + self.now;
        Some(self.conn.poll_timeout(|| now)? - *EPOCH)
    }

    /// Does all that can be done without new input or time, and gives the next deadline.
    pub fn drive(&mut self) -> Option<Duration> {
        self.input(&[]);
        while self.conn.wants_transmit() {
            self.transmit(usize::MAX);
        }
        self.poll()
    }

    /// Sets the clock, and lets the connection see it.
    pub fn set_time(&mut self, now: Duration) {
        self.now = now;
        self.conn.handle_timeout(*EPOCH + now, &mut self.scratch);
    }

    /// Lets `time` pass, stopping at each deadline on the way.
    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(deadline) = self.drive().filter(|deadline| *deadline <= until) {
            self.set_time(deadline);
        }
        self.set_time(until);
        self.drive();
    }

    fn decode(&mut self, mut batch: &[u8]) {
        if self.startup.is_empty() {
            let frame;
            (frame, batch) = batch.split_at(20 + naive::number(&batch[18..20]) as usize);
            self.startup = frame.to_vec();
        }
        while !batch.is_empty() {
            assert!(!self.terminated, "an FPDU after the Terminate");
            let mut stream = naive::Stream {
                framing: self.conn.negotiated().expect("an FPDU in startup").transmit,
                offset: self.framed,
            };
            let (ulpdu, len) = stream.parse(batch).expect("a whole FPDU").expect("a good FPDU");
            let segment = Segment::parse(&ulpdu).expect("a whole header");
            assert_eq!(segment.header()[..2], ulpdu[..2], "reserved bits");
            self.terminated = segment.opcode == op::TERMINATE;
            self.sent.push(segment);
            self.framed += len;
            batch = &batch[len..];
        }
    }
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
