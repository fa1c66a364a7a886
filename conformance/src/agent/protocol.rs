//! The side connection, on which the suite directs an agent.
//!
//! The agent sends a greeting that ends with its [`VERSION`], and the suite answers with its own.
//! Then each [`Request`] draws one [`Response`]. Both are postcard, behind a 32-bit big-endian
//! length. What a side connection set up ends with it.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The version of this protocol. Any change to a message raises it.
pub const VERSION: u8 = 1;

/// The longest message.
pub const MAX_MESSAGE: usize = 512 << 10;

/// One end of a side connection.
#[derive(Debug)]
pub struct Link(TcpStream);

/// What the suite asks. From `Established` on, it concerns the newest iWARP connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Gives the [`Answer::Device`] that leads to the suite.
    Describe,
    /// Listens for the suite, at the address where it reached the agent. Gives the [`Answer::Port`].
    Listen(Setup),
    /// Connects to this port, at the address that the side connection came from.
    Connect(u16, Setup),
    /// Waits until the connection is established, and gives the suite's [`Answer::Terms`].
    Established,
    /// Opens a copy of these bytes to the suite, and gives [`Answer::Exposed`].
    Expose(#[serde(with = "serde_bytes")] Vec<u8>, Rights),
    /// Like `Expose`, through a type 2 memory window. A device that has none gives [`Answer::None`].
    ExposeWindow(#[serde(with = "serde_bytes")] Vec<u8>, Rights),
    /// Takes back what was exposed last, and gives its [`Answer::Bytes`].
    Revoke,
    /// Posts work. All but a receive waits until the connection is established.
    Post(Work),
    /// Waits for the next [`Answer::Completed`], or gives [`Answer::None`].
    Completion,
    /// Gives the [`Answer::Event`] that reported an error on the queue pair, or [`Answer::None`].
    ErrorEvent,
    /// Calls `rdma_disconnect`, once all that is on the send queue has completed.
    Disconnect,
}

/// How the agent sets up its connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// Whether the suite plays the application. If not, the agent does as rdma-core's rping does.
    pub directed: bool,
    /// Whether a responder rejects.
    pub rejects: bool,
    /// The private data of the Request or the Reply.
    #[serde(with = "serde_bytes")]
    pub private_data: Vec<u8>,
    /// The `responder_resources`.
    pub ird: u8,
    /// The `initiator_depth`.
    pub ord: u8,
    /// How long a later request may wait for the device, in milliseconds.
    pub timeout: u32,
}

/// What the suite may do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rights {
    /// Read from it.
    pub read: bool,
    /// Write to it.
    pub write: bool,
    /// Run atomics on it.
    pub atomic: bool,
}

/// A place in memory: an STag and a tagged offset.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place(pub u32, pub u64);

/// A work request. Each has scratch memory of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// A receive of this length.
    Receive(u32),
    /// One of the four Sends.
    Send {
        /// The message.
        #[serde(with = "serde_bytes")]
        data: Vec<u8>,
        /// Whether it raises a solicited event.
        solicited: bool,
        /// The STag to invalidate.
        invalidate: Option<u32>,
    },
    /// A Write of these bytes.
    Write(#[serde(with = "serde_bytes")] Vec<u8>, Place),
    /// An empty Write with these bytes of immediate data.
    Immediate([u8; 4], Place),
    /// A Read of this length.
    Read(u32, Place),
    /// A FetchAdd of this number.
    FetchAdd(u64, Place),
    /// A Send under a local key that is wrong, which is an error of the application's own.
    BadKey,
}

/// The answer to a request, or why there is none.
pub type Response = Result<Answer, String>;

/// What a request gave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// Nothing.
    None,
    /// A device, with its vendor and firmware.
    Device(String),
    /// The port of a listener.
    Port(u16),
    /// What rdma_cm showed of the suite's startup frame.
    Terms(Terms),
    /// Where memory has been opened.
    Exposed(Place),
    /// What memory holds.
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The oldest completion.
    Completed(Completion),
    /// The name of an asynchronous event.
    Event(String),
}

/// The parts of `rdma_conn_param` that iWARP carries.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// The private data.
    #[serde(with = "serde_bytes")]
    pub private_data: Vec<u8>,
    /// How many Reads this end serves at once.
    pub responder_resources: u8,
    /// How many it has outstanding at once.
    pub initiator_depth: u8,
}

/// How a work request ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Completion {
    /// A Send or a Write has left.
    Sent,
    /// A Read gave these bytes.
    Read(#[serde(with = "serde_bytes")] Vec<u8>),
    /// An atomic found this value.
    Fetched(u64),
    /// A receive took this message.
    Received(#[serde(with = "serde_bytes")] Vec<u8>),
    /// A receive took this immediate data.
    Immediate([u8; 4]),
    /// It was flushed, as the connection has ended.
    Flushed,
    /// It failed with this status.
    Failed(String),
}

impl Link {
    /// The agent's end of `stream`, once the greetings are exchanged.
    pub fn accept(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let mut link = Self(stream);
        link.greet(timeout)?;
        link.be_greeted(timeout, "iwarp conform").map(|()| link)
    }

    /// The suite's end. It sends nothing to a server that is no agent.
    pub fn connect(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let mut link = Self(stream);
        link.be_greeted(timeout, "iwarp agent")?;
        link.greet(timeout).map(|()| link)
    }

    /// Sends `request`, and waits for the response.
    pub fn call(&mut self, request: &Request, timeout: Duration) -> io::Result<Response> {
        self.send(request, timeout)?;
        self.receive(timeout)
    }

    /// The socket.
    pub fn stream(&self) -> &TcpStream {
        &self.0
    }

    pub(super) fn send(&mut self, message: &impl Serialize, timeout: Duration) -> io::Result<()> {
        self.within(timeout).write_all(&encode(message)?)
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> io::Result<T> {
        decode(&mut self.within(timeout))
    }

    fn greet(&mut self, timeout: Duration) -> io::Result<()> {
        self.0.set_nodelay(true)?;
        self.within(timeout).write_all(&[GREETING, &[VERSION]].concat())
    }

    fn be_greeted(&mut self, timeout: Duration, program: &str) -> io::Result<()> {
        let mut greeting = [0; GREETING.len() + 1];
        let read = self.within(timeout).read_exact(&mut greeting);
        read.map_err(|error| invalid(format!("no greeting came from `{program}`: {error}")))?;
        match greeting.strip_prefix(GREETING) {
            Some([VERSION]) => Ok(()),
            Some([other]) => Err(invalid(format!(
                "`{program}` speaks version {other} of the side connection, and this end \
                 {VERSION}: run the same release on both hosts"
            ))),
            _ => Err(invalid(format!("the peer is not `{program}`"))),
        }
    }

    fn within(&self, timeout: Duration) -> Timed<'_> {
        Timed { stream: &self.0, deadline: Instant::now() + timeout }
    }
}

const GREETING: &[u8] = b"iwarp agent ";

/// A socket with one deadline for all calls, which a trickle of bytes does not put off.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Timed<'_> {
    fn run(
        &self,
        set_timeout: fn(&TcpStream, Option<Duration>) -> io::Result<()>,
        call: impl FnOnce(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let left = self.deadline.checked_duration_since(Instant::now()).filter(|it| !it.is_zero());
        set_timeout(self.stream, Some(left.ok_or(ErrorKind::TimedOut)?))?;
        call(self.stream).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.run(TcpStream::set_read_timeout, |mut stream| stream.read(bytes))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.run(TcpStream::set_write_timeout, |mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(message).map_err(invalid)?;
    Ok([&(bounded(body.len())? as u32).to_be_bytes(), &body[..]].concat())
}

fn decode<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    input.read_exact(&mut len)?;
    let mut body = vec![0; bounded(u32::from_be_bytes(len) as usize)?];
    input.read_exact(&mut body)?;
    match postcard::take_from_bytes(&body).map_err(invalid)? {
        (message, []) => Ok(message),
        _ => Err(invalid("bytes follow the message")),
    }
}

fn bounded(len: usize) -> io::Result<usize> {
    match len {
        ..=MAX_MESSAGE => Ok(len),
        _ => Err(invalid(format!("a message of {len} bytes is too long"))),
    }
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Mostly small numbers, since those are the tags and lengths that lead somewhere.
    fn frames() -> impl Strategy<Value = Vec<u8>> {
        let body = vec(prop_oneof![6 => 0..3u8, 2 => 0..12u8, 1 => any::<u8>()], 0..12);
        body.prop_map(|body| [&(body.len() as u32).to_be_bytes(), &body[..]].concat())
    }

    fn survives<T: Serialize + DeserializeOwned + PartialEq>(frame: &[u8]) -> bool {
        let Ok(message) = decode::<T>(&mut &frame[..]) else { return true };
        let again = encode(&message).unwrap();
        let cut = (0..again.len()).all(|len| decode::<T>(&mut &again[..len]).is_err());
        cut && again.len() <= frame.len() && decode::<T>(&mut &again[..]).unwrap() == message
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn any_bytes_are_refused_or_make_a_message_that_is_no_larger(frame in frames()) {
            prop_assert!(survives::<Request>(&frame) && survives::<Response>(&frame));
        }
    }

    #[test]
    fn no_length_is_believed_beyond_the_limit_or_the_message() {
        let error = |bytes: &[u8]| decode::<Request>(&mut &bytes[..]).unwrap_err().to_string();
        assert_eq!(error(&[0, 8, 0, 1]), "a message of 524289 bytes is too long");
        // An `Expose` of 2^35 bytes.
        assert!(error(&[0, 0, 0, 7, 4, 0x80, 0x80, 0x80, 0x80, 0x80, 1]).contains("end of buffer"));
        assert_eq!(error(&[0, 0, 0, 2, 0, 0]), "bytes follow the message");
        assert!(encode(&Answer::Bytes(vec![0; MAX_MESSAGE])).is_err());
    }

    /// If this fails, raise [`VERSION`].
    #[test]
    fn version_1_keeps_its_bytes() {
        let request = Request::Post(Work::Write(b"ab".to_vec(), Place(1, 2)));
        assert_eq!(encode(&request).unwrap(), [0, 0, 0, 7, 7, 2, 2, b'a', b'b', 1, 2]);
        assert_eq!(encode(&Request::Disconnect).unwrap(), [0, 0, 0, 1, 10]);
        assert_eq!(encode(&Request::Post(Work::BadKey)).unwrap(), [0, 0, 0, 2, 7, 6]);
        let response: Response = Ok(Answer::Completed(Completion::Flushed));
        assert_eq!(encode(&response).unwrap(), [0, 0, 0, 3, 0, 6, 5]);
    }
}
