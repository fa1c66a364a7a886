//! A responder's stream, up to the application's answer to the Request.

use std::{
    io::{ErrorKind, IoSlice},
    os::fd::AsFd,
    time::Instant,
};

use iwarp_rdmap::mpa::{FrameKind, MAX_PRIVATE_DATA};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{Reclaimed, Stream};
use crate::{Config, Error, Frame, Refusal, Result, Wait};

/// A stream whose Request is still to come.
pub(crate) struct Greeting {
    pub(super) stream: Stream,
    read: Vec<u8>,
}

/// A stream whose Request is in.
#[derive(Debug)]
pub(crate) struct Greeted {
    pub(crate) stream: Stream,
    pub(crate) request: Frame,
    /// All that was read: the Request, and from `end` on whatever came behind it.
    read: Vec<u8>,
    end: usize,
}

impl Greeting {
    pub(crate) fn new(stream: Stream, read: &[u8]) -> Self {
        Self { stream, read: read.to_vec() }
    }

    /// Reads what has come, and gives the Request and its length once it is whole.
    pub(crate) fn poll(&mut self, config: &Config) -> Result<Option<(Frame, usize)>> {
        let breach = |error| Error::Protocol(crate::Fault::Mpa(error));
        let mut chunk = [0; Frame::HEADER_LEN + MAX_PRIVATE_DATA];
        loop {
            if let Some(parsed) = Frame::parse(FrameKind::Request, &self.read).map_err(breach)? {
                config.protocol.mpa.revision_of(&parsed.0).map_err(breach)?;
                return Ok(Some(parsed));
            }
            match self
                .stream
                .read(&mut chunk)
                .map_err(|cause| Error::io("reading the Request", cause))?
            {
                None => return Ok(None),
                Some(0) => return Err(Error::Cut(Wait::Request)),
                Some(len) => self.read.extend_from_slice(&chunk[..len]),
            }
        }
    }

    pub(crate) fn finish(self, (request, end): (Frame, usize)) -> Greeted {
        Greeted { stream: self.stream, request, read: self.read, end }
    }

    /// Blocks until the Request is in.
    pub(crate) fn wait(mut self, config: &Config) -> Result<Greeted> {
        let deadline = Instant::now() + config.protocol.startup_timeout;
        loop {
            if let Some(request) = self.poll(config)? {
                return Ok(self.finish(request));
            }
            if !await_ready(&self.stream, PollFlags::POLLIN, deadline) {
                return Err(Error::TimedOut(Wait::Request));
            }
        }
    }
}

impl Greeted {
    /// The stream, now tapped if `config` says so, the Request, and what came behind that.
    #[cfg_attr(not(feature = "pcap"), expect(unused_variables))]
    pub(super) fn into_parts(mut self, config: &Config) -> (Stream, Frame, Vec<u8>) {
        #[cfg(feature = "pcap")]
        self.stream.tap(config.tap.as_ref(), false, &self.read);
        (self.stream, self.request, self.read.split_off(self.end))
    }

    pub(crate) fn reject(self, config: &Config, private_data: &[u8]) -> Result<Option<Reclaimed>> {
        let (mut stream, request, unread) = self.into_parts(config);
        let mut reply = Vec::new();
        config.protocol.mpa.reject(&request, private_data).map_err(Refusal::from)?.emit(&mut reply);
        let failed = |cause| Error::io("sending the rejection", cause);
        let deadline = Instant::now() + config.protocol.startup_timeout;
        let mut left = &reply[..];
        // Only a stream that was in use before can lack room for these few bytes.
        loop {
            left = &left[stream.write(&[IoSlice::new(left)], false).map_err(failed)?..];
            if left.is_empty() {
                return Ok(stream.reclaim(unread));
            }
            if !await_ready(&stream, PollFlags::POLLOUT, deadline) {
                return Err(failed(ErrorKind::TimedOut.into()));
            }
        }
    }
}

/// Sleeps until `stream` may be ready. Gives `false` once `deadline` has passed.
fn await_ready(stream: &Stream, flags: PollFlags, deadline: Instant) -> bool {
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
