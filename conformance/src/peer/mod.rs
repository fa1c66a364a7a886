//! A scripted iWARP peer on a TCP socket. It sends what it is told to, lawful or not, and answers
//! nothing by itself, so a test reads like a packet trace.
//!
//! ```
//! use std::{net::TcpListener, thread};
//!
//! use iwarp_conformance::peer::{self, Flaws, Peer, Segment};
//!
//! let listener = TcpListener::bind("127.0.0.1:0")?;
//! let mut initiator = Peer::connect(listener.local_addr()?)?;
//! let mut responder = Peer::new(listener.accept()?.0)?;
//! thread::scope(|scope| {
//!     scope.spawn(|| responder.respond(peer::reply_to).unwrap());
//!     initiator.initiate(&peer::request()).unwrap();
//! });
//!
//! initiator.send(Segment::send(b"hello"))?;
//! assert_eq!(responder.receive()?.payload, b"hello");
//!
//! let corrupt = initiator.encode(Segment::send(b"again"), Flaws { crc: 1, ..Flaws::default() });
//! initiator.write(&corrupt)?;
//! assert!(matches!(responder.receive(), Err(peer::Error::Crc)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod codec;
mod segment;

use std::{
    collections::HashMap,
    io::{self, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use iwarp::{Direction, Flow, Tap};
pub use iwarp_naive::{Flaws, Fpdu, Marker};
use iwarp_rdmap::mpa;
pub use iwarp_rdmap::{
    ddp::Stag,
    mpa::{Enhanced, Frame, FrameKind, Framing, RtrSet},
    wire::{
        Address, Atomic, AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate,
        TerminateCode,
    },
};

pub use self::{codec::Codec, segment::Segment};

/// One end of a TCP connection, driven a frame at a time.
#[derive(Debug)]
pub struct Peer {
    stream: TcpStream,
    timeout: Duration,
    unread: Vec<u8>,
    outbound: Codec,
    inbound: Codec,
    /// The next MSN of each queue that has been used.
    msns: HashMap<u32, u32>,
    flow: Option<Flow>,
}

/// Why nothing came, or nothing could be sent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The other end sent a FIN.
    #[error("a TCP close")]
    Closed,
    /// The other end sent an RST.
    #[error("a TCP reset")]
    Reset,
    /// The timeout passed.
    #[error("nothing for {0:.1?}")]
    TimedOut(Duration),
    /// The startup frame is malformed.
    #[error("a malformed startup frame: {0}")]
    Startup(#[from] mpa::Error),
    /// An FPDU failed its CRC.
    #[error("an FPDU with a bad CRC")]
    Crc,
    /// A ULPDU ends inside its DDP header.
    #[error("a ULPDU shorter than its DDP header")]
    Truncated,
    /// The socket failed in some other way.
    #[error("a socket error: {0}")]
    Io(#[from] io::Error),
}

/// A lawful Request: revision 2, CRCs, no markers, the client-server model, IRD and ORD 8.
pub fn request() -> Frame {
    Frame {
        kind: FrameKind::Request,
        markers: false,
        crc: true,
        reject: false,
        reserved: 0,
        revision: 2,
        enhanced: Some(Enhanced { peer_to_peer: false, rtr: RtrSet::empty(), ird: 8, ord: 8 }),
        private_data: bytes::Bytes::new(),
    }
}

/// A lawful Reply that grants all that `asked` asks for, with CRCs and one RTR type if any.
pub fn reply_to(asked: &Frame) -> Frame {
    let answer = |asked: Enhanced| Enhanced {
        peer_to_peer: asked.peer_to_peer,
        rtr: match asked.peer_to_peer {
            true => asked.rtr.preferred().map_or(RtrSet::READ, RtrSet::from),
            false => RtrSet::empty(),
        },
        ird: asked.ord.max(1),
        ord: asked.ird,
    };
    Frame {
        kind: FrameKind::Reply,
        revision: asked.revision.clamp(1, 2),
        enhanced: asked.enhanced.map(answer),
        ..request()
    }
}

impl Peer {
    /// Connects TCP, and sends nothing.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect_timeout(&address, TIMEOUT)?)
    }

    /// Takes over a connected socket.
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            timeout: TIMEOUT,
            unread: Vec::new(),
            outbound: Codec::default(),
            inbound: Codec::default(),
            msns: HashMap::new(),
            flow: None,
        })
    }

    /// Records the traffic in `tap` from here on. `initiator` says whether this end is one.
    pub fn tap(mut self, tap: &Tap, initiator: bool) -> io::Result<Self> {
        let (local, peer) = (self.stream.local_addr()?, self.stream.peer_addr()?);
        self.flow = Some(tap.flow(local, peer, initiator));
        Ok(self)
    }

    /// Sets how long each later call may wait. Default: 60 s.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The socket.
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Sends `request`, and gives the Reply. It sends no RTR.
    pub fn initiate(&mut self, request: &Frame) -> Result<Frame, Error> {
        self.send_frame(request)?;
        let reply = self.receive_frame(FrameKind::Reply)?;
        self.settle(request, &reply);
        Ok(reply)
    }

    /// Takes the Request, sends what `reply` makes of it, and gives the Request.
    pub fn respond(&mut self, reply: impl FnOnce(&Frame) -> Frame) -> Result<Frame, Error> {
        let request = self.receive_frame(FrameKind::Request)?;
        let reply = reply(&request);
        self.settle(&reply, &request);
        self.send_frame(&reply)?;
        Ok(request)
    }

    /// Sends a startup frame, in one write.
    pub fn send_frame(&mut self, frame: &Frame) -> Result<(), Error> {
        let mut bytes = Vec::new();
        frame.emit(&mut bytes);
        self.write(&bytes)
    }

    /// Waits for a startup frame.
    pub fn receive_frame(&mut self, kind: FrameKind) -> Result<Frame, Error> {
        self.take(|peer| Ok(Frame::parse(kind, &peer.unread)?))
    }

    /// Sets CRCs and markers as this end's startup frame and the other's call for.
    pub fn settle(&mut self, ours: &Frame, theirs: &Frame) {
        let crc = ours.crc || theirs.crc;
        let codec = |markers| Codec::new(Framing { markers, crc });
        (self.outbound, self.inbound) = (codec(theirs.markers), codec(ours.markers));
    }

    /// Sends one segment.
    pub fn send(&mut self, segment: Segment) -> Result<(), Error> {
        self.send_all([segment])
    }

    /// Sends segments in one write.
    pub fn send_all(&mut self, segments: impl IntoIterator<Item = Segment>) -> Result<(), Error> {
        let encode = |segment| self.encode(segment, Flaws::default());
        let bytes: Vec<u8> = segments.into_iter().flat_map(encode).collect();
        self.write(&bytes)
    }

    /// The next FPDU of the stream, for the caller to [`write`](Self::write) as it pleases.
    pub fn encode(&mut self, segment: Segment, flaws: Flaws) -> Vec<u8> {
        let ulpdu = self.number(segment).emit();
        self.outbound.frame(&ulpdu, flaws)
    }

    /// Like [`encode`](Self::encode), for any bytes as the ULPDU.
    pub(crate) fn encode_ulpdu(&mut self, ulpdu: &[u8], flaws: Flaws) -> Vec<u8> {
        self.outbound.frame(ulpdu, flaws)
    }

    /// Gives an untagged segment that has no MSN the next one of its queue.
    pub(crate) fn number(&mut self, mut segment: Segment) -> Segment {
        if !segment.tagged && segment.msn.is_none() {
            let next = self.msns.entry(segment.queue).or_insert(1);
            segment.msn = Some(*next);
            *next = next.wrapping_add(segment.last.into());
        }
        segment
    }

    /// Sends any bytes.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.record(|flow| flow.record(Direction::Sent, bytes));
        self.stream.set_write_timeout(Some(self.timeout.max(INSTANT)))?;
        self.stream.write_all(bytes).map_err(|error| self.classify(error))
    }

    /// Sends a FIN. Receiving goes on.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.record(|flow| flow.finish(Direction::Sent));
        self.stream.shutdown(Shutdown::Write).map_err(|error| self.classify(error))
    }

    /// Waits for the next segment, and checks its CRC if CRCs are on.
    pub fn receive(&mut self) -> Result<Segment, Error> {
        let fpdu = self.receive_fpdu()?;
        if self.inbound.framing().crc && !fpdu.crc_matches {
            return Err(Error::Crc);
        }
        Segment::parse(&fpdu.ulpdu).ok_or(Error::Truncated)
    }

    /// Waits for the next segment that is not an empty Write, such as an RTR or a nudge.
    pub fn receive_skipping_nudges(&mut self) -> Result<Segment, Error> {
        let start = Instant::now();
        while start.elapsed() <= self.timeout {
            let segment = self.receive()?;
            if !(segment.is(Opcode::Write) && segment.payload.is_empty()) {
                return Ok(segment);
            }
        }
        Err(Error::TimedOut(self.timeout))
    }

    /// Waits for the next FPDU, and checks nothing.
    pub(crate) fn receive_fpdu(&mut self) -> Result<Fpdu, Error> {
        self.take(|peer| {
            let fpdu = peer.inbound.deframe(&peer.unread);
            Ok(fpdu.map(|fpdu| {
                let len = fpdu.wire.len();
                (fpdu, len)
            }))
        })
    }

    /// Waits for at least one byte, and gives all that have come and not been taken.
    pub fn peek(&mut self) -> Result<&[u8], Error> {
        self.take(|peer| Ok((!peer.unread.is_empty()).then_some(((), 0))))?;
        Ok(&self.unread)
    }

    /// The stream offset of the next FPDU to come, counted from the end of the startup frame.
    pub(crate) fn received(&self) -> usize {
        self.inbound.position()
    }

    /// Reads until `parse` finds something, and drops the bytes that it used.
    fn take<T>(
        &mut self,
        parse: impl Fn(&mut Self) -> Result<Option<(T, usize)>, Error>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        let mut chunk = [0; 16 * 1024];
        loop {
            if let Some((item, len)) = parse(self)? {
                self.unread.drain(..len);
                return Ok(item);
            }
            // Even past the deadline, what has already come counts.
            let left = self.timeout.saturating_sub(start.elapsed());
            self.stream.set_read_timeout(Some(left.max(INSTANT)))?;
            match self.stream.read(&mut chunk) {
                Ok(0) => {
                    self.record(|flow| flow.finish(Direction::Received));
                    return Err(Error::Closed);
                }
                Ok(len) => {
                    self.record(|flow| flow.record(Direction::Received, &chunk[..len]));
                    self.unread.extend_from_slice(&chunk[..len]);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.classify(error)),
            }
        }
    }

    fn record(&mut self, event: impl FnOnce(&mut Flow)) {
        self.flow.as_mut().map(event);
    }

    fn classify(&self, error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::TimedOut(self.timeout),
            ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::NotConnected => {
                Error::Reset
            }
            _ => Error::Io(error),
        }
    }
}

const TIMEOUT: Duration = Duration::from_secs(60);

/// The shortest socket timeout: zero would mean none.
const INSTANT: Duration = Duration::from_micros(1);
