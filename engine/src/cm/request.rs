//! A responder's stream, up to the application's answer to the Request.

use std::{
    io::{ErrorKind, IoSlice},
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp_rdmap::{
    self as rdmap, Fault, Refusal, Wait,
    mpa::{Frame, FrameKind, MAX_PRIVATE_DATA},
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{
    config::Config,
    error::{Error, Result},
    fork::Process,
    transport::{ByteStream, Input, Reclaimed},
};

/// A stream whose Request is still to come.
#[derive(Debug)]
pub struct Greeting {
    pub(super) stream: ByteStream,
    read: Vec<u8>,
    config: Arc<Config>,
}

/// A stream whose Request is in. Dropping it rejects the Request.
#[derive(Debug)]
pub struct Request {
    /// Absent once it is answered. It has read the Request, and from `end` on whatever came behind.
    greeting: Option<Box<Greeting>>,
    end: usize,
    frame: Frame,
    peer: SocketAddr,
    process: Process,
}

impl Greeting {
    /// Starts to read `stream`, of which `read` has been read already.
    pub fn new(stream: ByteStream, read: &[u8], config: Arc<Config>) -> Self {
        Self { stream, read: read.to_vec(), config }
    }

    /// Reads what has come. Gives the Request once it is whole, and until then itself.
    pub fn poll(mut self) -> Result<Result<Request, Self>> {
        let breach = |error| Error::from(rdmap::Error::Fault(Fault::Mpa(error)));
        let mut chunk = [0; Frame::HEADER_LEN + MAX_PRIVATE_DATA];
        loop {
            if let Some((frame, end)) =
                Frame::parse(FrameKind::Request, &self.read).map_err(breach)?
            {
                self.config.protocol.mpa.revision_of(&frame).map_err(breach)?;
                let (peer, process) = (self.stream.peer_addr(), Process::current());
                return Ok(Ok(Request {
                    greeting: Some(Box::new(self)),
                    end,
                    frame,
                    peer,
                    process,
                }));
            }
            match self
                .stream
                .read(&mut chunk)
                .map_err(|cause| Error::io("reading the Request", cause))?
            {
                Input::Empty => return Ok(Err(self)),
                Input::End => return Err(rdmap::Error::Cut(Wait::Request).into()),
                Input::All(len) | Input::Part(len) => self.read.extend_from_slice(&chunk[..len]),
            }
        }
    }

    /// Blocks until the Request is in.
    pub fn wait(mut self) -> Result<Request> {
        let deadline = Instant::now() + self.config.protocol.startup_timeout;
        loop {
            self = match self.poll()? {
                Ok(request) => return Ok(request),
                Err(greeting) => greeting,
            };
            if !await_ready(&self.stream, PollFlags::POLLIN, deadline) {
                return Err(rdmap::Error::TimedOut(Wait::Request).into());
            }
        }
    }
}

impl Request {
    /// The Request as it came.
    pub fn frame(&self) -> &Frame {
        &self.frame
    }

    /// The initiator's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The address that it came to.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.stream()?.local_addr()
    }

    /// Whether a parent process took it, so that this one must not answer.
    pub fn is_inherited(&self) -> bool {
        self.process.is_ancestor()
    }

    /// Whether the initiator has closed its end since.
    pub fn is_abandoned(&self) -> bool {
        let socket = self.stream().and_then(ByteStream::socket);
        socket.is_some_and(|socket| match socket.peek(&mut [0]) {
            Ok(len) => len == 0,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        })
    }

    /// Refuses the connection, and gives back the TCP stream. If `private_data` is refused, the
    /// rejection goes without it.
    pub fn reject(mut self, config: &Config, private_data: &[u8]) -> Result<Option<Reclaimed>> {
        let (stream, unread) =
            self.send_rejection(config, private_data, config.protocol.startup_timeout)?;
        Ok(stream.reclaim(unread))
    }

    pub(super) fn stream(&self) -> Option<&ByteStream> {
        Some(&self.greeting.as_ref()?.stream)
    }

    /// The stream, now tapped if `config` says so, and what came behind the Request.
    #[cfg_attr(not(feature = "pcap"), expect(unused_variables, unused_mut))]
    pub(crate) fn take_stream(&mut self, config: &Config) -> (ByteStream, Vec<u8>) {
        let Greeting { mut stream, read, .. } = *self.greeting.take().expect("it is answered once");
        #[cfg(feature = "pcap")]
        stream.tap(config.tap.as_ref(), FrameKind::Reply, &read);
        (stream, read[self.end..].to_vec())
    }

    fn send_rejection(
        &mut self,
        config: &Config,
        private_data: &[u8],
        limit: Duration,
    ) -> Result<(ByteStream, Vec<u8>)> {
        let mut reply = Vec::new();
        config
            .protocol
            .mpa
            .reject(&self.frame, private_data)
            .map_err(Refusal::from)?
            .emit(&mut reply);
        let (mut stream, unread) = self.take_stream(config);
        let failed = |cause| Error::io("sending the rejection", cause);
        let (deadline, mut left) = (Instant::now() + limit, &reply[..]);
        // Only a stream that was in use before can lack room for these few bytes.
        loop {
            left = &left[stream.write(&[IoSlice::new(left)], false).map_err(failed)?..];
            if left.is_empty() {
                return Ok((stream, unread));
            }
            if !await_ready(&stream, PollFlags::POLLOUT, deadline) {
                return Err(failed(ErrorKind::TimedOut.into()));
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // With no Reply, the initiator would take this end for one that speaks only revision 1.
        if let Some(greeting) = self.greeting.as_ref().filter(|_| !self.is_inherited()) {
            _ = self.send_rejection(&greeting.config.clone(), &[], Duration::ZERO);
        }
    }
}

/// Sleeps until `stream` may be ready. Gives `false` once `deadline` has passed.
fn await_ready(stream: &ByteStream, flags: PollFlags, deadline: Instant) -> bool {
    let (Some(socket), Some(left)) =
        (stream.socket(), deadline.checked_duration_since(Instant::now()))
    else {
        return false;
    };
    let timeout = PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX);
    // A signal only sends the caller round again.
    _ = poll(&mut [PollFd::new(socket.as_fd(), flags)], timeout);
    true
}
