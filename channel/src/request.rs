//! The server's end of a call.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use iwarp::Buffer;

use crate::{
    Result,
    driver::Machine,
    machine::{RequestId, Stop, Topic},
    owner::Owner,
};

/// A request that awaits its response. If it is dropped, the call fails with
/// [`Error::Unanswered`](crate::Error::Unanswered).
///
/// Its body is whole, or [`Unread`], or `()` once that has been read.
#[derive(Debug)]
#[must_use = "the client waits for a response"]
pub struct Request<B = Bytes> {
    responder: Responder,
    header: Bytes,
    body: B,
}

/// The body of a request, before the server has said where it is to land.
#[derive(Debug)]
pub struct Unread {
    len: usize,
}

#[derive(Debug)]
struct Responder {
    channel: Arc<Owner>,
    id: RequestId,
    answered: bool,
}

impl<B> Request<B> {
    /// What the client sent beside the body: empty if it gave no header.
    pub fn header(&self) -> &Bytes {
        &self.header
    }

    /// The longest response that the client takes, not counting a header.
    pub fn window(&self) -> usize {
        self.responder.id.window()
    }

    /// Whether the client has given the call up, or the channel can no longer carry a response.
    pub fn is_cancelled(&self) -> bool {
        self.responder.channel.0.inspect(|it| it.is_cancelled(self.responder.id))
    }

    /// Waits until the request [is cancelled](Self::is_cancelled).
    pub fn cancelled(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let Responder { channel, id, .. } = &self.responder;
        channel.0.wait(timeout.into(), |it| cancelled(it, *id))
    }

    /// [`cancelled`](Self::cancelled) as a future, for a handler to race against its work.
    pub async fn cancelled_async(&self) {
        let Responder { channel, id, .. } = &self.responder;
        _ = channel.0.wait_async(|it| cancelled(it, *id)).await;
    }

    /// Answers the call. Never blocks, and does not copy a large response.
    ///
    /// # Errors
    ///
    /// A response beyond the [window](Self::window) fails the call at both ends.
    pub fn respond(self, response: impl Into<Bytes>) -> Result<()> {
        self.respond_with_header(&[], response)
    }

    /// Like [`respond`](Self::respond), with a header of up to [`Channel::max_header`](crate::Channel::max_header) bytes.
    pub fn respond_with_header(mut self, header: &[u8], body: impl Into<Bytes>) -> Result<()> {
        let (body, Responder { channel, id, answered }) = (body.into(), &mut self.responder);
        *answered = true;
        channel.0.with(|it| it.respond_with_header(*id, header, body))
    }

    fn new(channel: &Arc<Owner>, id: RequestId, header: Bytes, body: B) -> Self {
        Self {
            responder: Responder { channel: channel.clone(), id, answered: false },
            header,
            body,
        }
    }
}

impl Request {
    /// What the client sent.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    pub(crate) fn whole(
        channel: &Arc<Owner>,
        (id, header, body): (RequestId, Bytes, Bytes),
    ) -> Self {
        Self::new(channel, id, header, body)
    }
}

impl Request<Unread> {
    /// The length of the body.
    pub fn body_len(&self) -> usize {
        self.body.len
    }

    /// Has the body land in `sink`, and gives that back with the body's length. A large body is not
    /// copied.
    ///
    /// # Errors
    ///
    /// [`Error::TooLong`](crate::Error::TooLong) if the capacity of `sink` is too small, and
    /// [`Error::Cancelled`](crate::Error::Cancelled) if the client gives up. After any error the request
    /// is dropped, and so is `sink` once no more can land in it.
    pub fn read_into(self, sink: Buffer) -> Result<(Request<()>, Buffer)> {
        let request = self.start(sink)?;
        let Responder { channel, id, .. } = &request.responder;
        let body = channel.0.wait(None, |it| it.request_body(*id))?;
        Ok((request, body))
    }

    /// [`read_into`](Self::read_into) as a future. Dropping it has the effect of an error.
    pub async fn read_into_async(self, sink: Buffer) -> Result<(Request<()>, Buffer)> {
        let request = self.start(sink)?;
        let Responder { channel, id, .. } = &request.responder;
        let body = channel.0.wait_async(|it| it.request_body(*id)).await?;
        Ok((request, body))
    }

    pub(crate) fn unread(
        channel: &Arc<Owner>,
        (id, header, len): (RequestId, Bytes, usize),
    ) -> Self {
        Self::new(channel, id, header, Unread { len })
    }

    fn start(self, sink: Buffer) -> Result<Request<()>> {
        let Self { responder, header, .. } = self;
        responder.channel.0.with(|it| it.read_request(responder.id, sink))?;
        Ok(Request { responder, header, body: () })
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if !self.answered {
            _ = self.channel.0.with(|it| it.respond(self.id, None));
        }
    }
}

fn cancelled(machine: &Machine, id: RequestId) -> Result<(), Stop> {
    machine.is_cancelled(id).then_some(()).ok_or(Stop::Wait(Topic::Served(id)))
}
