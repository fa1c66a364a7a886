//! The protocol of rdma-core's `rping`, which nearly every RDMA host has installed.
//!
//! In each round the client advertises a source, which the server Reads, and then a sink, to which
//! the server Writes the same text. The server answers each advertisement with a go-ahead.

use std::{
    net::ToSocketAddrs,
    ops::RangeInclusive,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::{Buf, BufMut};
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Exposed, Incoming, Kind, Outcome,
    Outgoing, PostError, RemoteBuffer, Stag,
};

/// The default TCP port.
pub const PORT: u16 = 7174;

/// The sizes of text that every `rping` takes.
pub const SIZES: RangeInclusive<usize> = 26..=65535;

/// The size of its buffers, unless it is given another. Its server takes no more than that.
pub(crate) const DEFAULT_SIZE: u32 = 64;

/// The length of every Send: an advertisement or a go-ahead.
pub(crate) const MESSAGE_LEN: usize = 16;

/// Why a round failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The connection failed.
    #[error(transparent)]
    Connection(#[from] iwarp::Error),
    /// The peer does not keep to the protocol.
    #[error("not an rping peer: {0}")]
    Protocol(&'static str),
    /// The peer closed with a round unfinished.
    #[error("the peer closed the connection in the middle of a round")]
    Closed,
    /// The peer stopped answering.
    #[error("timed out waiting for the peer's next step in the round")]
    Silent,
}

/// The initiator.
#[derive(Debug)]
pub struct Client {
    end: End,
    source: Exposed,
    sink: Exposed,
}

/// The responder to one client.
#[derive(Debug)]
pub struct Server {
    end: End,
    begun: AtomicBool,
}

impl Client {
    /// Connects, for texts of `size` bytes.
    pub fn connect(
        address: impl ToSocketAddrs,
        config: &Config,
        size: usize,
    ) -> Result<Self, Error> {
        let queue = CompletionQueue::new()?;
        let outgoing = Outgoing::new(address, &queue, &config.clone().read_limits(1, 1))?;
        outgoing.receive(0, Buffer::zeroed(MESSAGE_LEN))?;
        let source = outgoing.expose(Buffer::zeroed(size), Access::READ)?;
        let sink = outgoing.expose(Buffer::zeroed(size), Access::WRITE)?;
        Ok(Self { end: End { connection: outgoing.connect(&[])?, queue }, source, sink })
    }

    /// Has the server Read `text` and Write it back, and gives what the sink then holds.
    pub fn round(&self, text: &[u8]) -> Result<Vec<u8>, Error> {
        self.source.write_at(0, text)?;
        for exposed in [&self.source, &self.sink] {
            self.end.connection.send(0, &advertise(exposed.remote()))?;
            self.end.message()?.ok_or(Error::Closed)?;
        }
        let mut echo = vec![0; text.len()];
        self.sink.read_at(0, &mut echo)?;
        Ok(echo)
    }

    /// The connection.
    pub fn connection(&self) -> &Connection {
        &self.end.connection
    }
}

impl Server {
    /// Accepts a client, whatever the size of its texts.
    pub fn accept(incoming: Incoming) -> Result<Self, Error> {
        let queue = CompletionQueue::new()?;
        let accepting = incoming.configure(|config| config.read_limits(1, 1)).prepare(&queue)?;
        accepting.receive(0, Buffer::zeroed(MESSAGE_LEN))?;
        Ok(Self { end: End { connection: accepting.accept(&[])?, queue }, begun: false.into() })
    }

    /// Serves one round, and gives its text: `None` if the client closed instead.
    pub fn round(&self) -> Result<Option<Vec<u8>>, Error> {
        let End { connection, .. } = &self.end;
        let Some(source) = self.end.message()?.map(advertised) else {
            return Ok(None);
        };
        if source.len > *SIZES.end() as u64 {
            return Err(Error::Protocol("it advertised more than 65535 bytes"));
        }
        self.begun.store(true, Ordering::Relaxed);
        connection.read(0, Buffer::zeroed(source.len as usize), source)?;
        let mut text = self.end.next(Kind::Read)?.ok_or(Error::Closed)?.into_vec();
        connection.send(0, &[0; MESSAGE_LEN])?;

        let sink = advertised(self.end.message()?.ok_or(Error::Closed)?);
        text.truncate(text.iter().position(|&byte| byte == 0).map_or(text.len(), |nul| nul + 1));
        // As in rdma-core, the length that the sink advertises is left for the client to enforce.
        connection.write(0, text.clone(), RemoteBuffer { len: text.len() as u64, ..sink })?;
        connection.send(0, &[0; MESSAGE_LEN])?;
        Ok(Some(text))
    }

    /// Whether the client has begun a round. Until it does, nothing shows that it is an rping.
    pub fn has_begun(&self) -> bool {
        self.begun.load(Ordering::Relaxed)
    }

    /// The connection.
    pub fn connection(&self) -> &Connection {
        &self.end.connection
    }
}

/// The `size` bytes that rdma-core's client sends in round `round`, counted from 0.
pub fn text(round: u64, size: usize) -> Vec<u8> {
    let letters = (b'A'..=b'z').cycle().skip((round % 58) as usize);
    let head = format!("rdma-ping-{round}: ").into_bytes();
    head.into_iter().chain(letters).take(size.saturating_sub(1)).chain([0]).collect()
}

/// The advertisement of `buffer`.
pub(crate) fn advertise(buffer: RemoteBuffer) -> [u8; MESSAGE_LEN] {
    let mut message = [0; MESSAGE_LEN];
    let mut out = &mut message[..];
    out.put_u64(buffer.offset);
    out.put_u32(buffer.stag.0);
    out.put_u32(buffer.len as u32);
    message
}

/// The buffer that `message` advertises.
pub(crate) fn advertised(message: [u8; MESSAGE_LEN]) -> RemoteBuffer {
    let mut bytes = &message[..];
    RemoteBuffer {
        offset: bytes.get_u64(),
        stag: Stag(bytes.get_u32()),
        len: bytes.get_u32().into(),
    }
}

impl<M> From<PostError<M>> for Error {
    fn from(refused: PostError<M>) -> Self {
        refused.error.into()
    }
}

#[derive(Debug)]
struct End {
    connection: Connection,
    queue: CompletionQueue,
}

const PATIENCE: Duration = Duration::from_secs(30);

impl End {
    /// The peer's next Send, with the receive posted again: `None` at a clean close.
    fn message(&self) -> Result<Option<[u8; MESSAGE_LEN]>, Error> {
        let Some(buffer) = self.next(Kind::Receive)? else {
            return Ok(None);
        };
        let message =
            buffer[..].try_into().or(Err(Error::Protocol("a Send is not 16 bytes long")))?;
        self.connection.receive(0, buffer)?;
        Ok(Some(message))
    }

    /// The buffer of the next receive or Read, which must be of `kind`.
    fn next(&self, kind: Kind) -> Result<Option<Buffer>, Error> {
        loop {
            let completion = self.queue.wait(PATIENCE).map_err(|error| match error {
                iwarp::Error::Elapsed { held: false } => Error::Silent,
                held => held.into(),
            })?;
            match (completion.kind, completion.result?) {
                (_, Outcome::Closed) => return Ok(None),
                (Kind::Send | Kind::Write, _) => {}
                (got, _) if got == kind => return Ok(completion.memory.into_buffer()),
                _ => return Err(Error::Protocol("it sent out of turn")),
            }
        }
    }
}
