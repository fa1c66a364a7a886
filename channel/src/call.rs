//! The two ends of a call.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use crate::{
    Channel, Result,
    driver::Waiter,
    machine::{CallId, RequestId},
};

/// A call under way. [`wait`](Self::wait) for its response, or await it. Dropping it cancels it.
#[must_use = "dropping a call cancels it"]
pub struct Call {
    channel: Channel,
    /// Absent once the result is taken.
    id: Option<CallId>,
    waiter: Option<Waiter>,
}

/// A whole request. If it is dropped, the call fails with
/// [`Error::Unanswered`](crate::Error::Unanswered).
#[derive(Debug)]
#[must_use = "the client waits for a response"]
pub struct Request {
    channel: Channel,
    id: RequestId,
    body: Bytes,
    answered: bool,
}

const FINISHED: &str = "a call gives its result once";

impl Call {
    /// Waits for the response, until the call's deadline.
    pub fn wait(mut self) -> Result<Bytes> {
        let id = self.id.take().expect(FINISHED);
        self.channel.driver().wait(None, |it| it.response(id))
    }

    pub(crate) fn new(channel: Channel, id: CallId) -> Self {
        Self { channel, id: Some(id), waiter: None }
    }
}

impl Future for Call {
    type Output = Result<Bytes>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let call = self.get_mut();
        let (id, driver) = (call.id.expect(FINISHED), call.channel.driver());
        let waiter = call.waiter.get_or_insert_with(|| Waiter::new(driver));
        let result = ready!(waiter.poll(cx, |it| it.response(id)));
        call.id = None;
        Poll::Ready(result)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.channel.driver().with(|it| it.cancel(id));
        }
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}

impl Request {
    /// What the client sent.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The longest response that the client takes.
    pub fn window(&self) -> usize {
        self.id.window()
    }

    /// Whether the client has given the call up, or the channel can no longer carry a response.
    pub fn is_cancelled(&self) -> bool {
        self.channel.driver().with(|it| it.is_cancelled(self.id))
    }

    /// Answers the call. Never blocks, and does not copy a large response.
    ///
    /// # Errors
    ///
    /// A response beyond the [window](Self::window) fails the call at both ends.
    pub fn respond(mut self, response: impl Into<Bytes>) -> Result<()> {
        self.answer(Some(response.into()))
    }

    pub(crate) fn new(channel: Channel, (id, body): (RequestId, Bytes)) -> Self {
        Self { channel, id, body, answered: false }
    }

    fn answer(&mut self, response: Option<Bytes>) -> Result<()> {
        self.answered = true;
        let driver = self.channel.driver();
        driver.with(|it| it.respond(self.id, response))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            _ = self.answer(None);
        }
    }
}
