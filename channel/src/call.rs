//! The client's end of a call.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use iwarp::Buffer;

use crate::{
    Result,
    driver::{Waiter, cooperate},
    machine::{CallId, Landed},
    owner::Owner,
};

/// A call under way. [`wait`](Self::wait) for its response, or await it. Dropping it cancels it.
#[must_use = "dropping a call cancels it"]
pub struct Call<T = Bytes> {
    channel: Arc<Owner>,
    /// Absent once the result is taken.
    id: Option<CallId>,
    waiter: Option<Waiter>,
    shape: fn(Bytes, Landed) -> T,
}

/// A response with its header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response<B = Bytes> {
    /// Empty if the server gave none.
    pub header: Bytes,
    /// The body, or the sink that now holds it and has its length.
    pub body: B,
}

const FINISHED: &str = "a call gives its result once";

impl<T> Call<T> {
    /// Waits for the response, until the call's deadline.
    pub fn wait(mut self) -> Result<T> {
        let id = self.id.take().expect(FINISHED);
        let (header, body) = self.channel.0.wait(None, |it| it.response_with_header(id))?;
        Ok((self.shape)(header, body))
    }

    fn new(channel: &Arc<Owner>, id: CallId, shape: fn(Bytes, Landed) -> T) -> Self {
        Self { channel: channel.clone(), id: Some(id), waiter: None, shape }
    }
}

impl Call {
    pub(crate) fn plain(channel: &Arc<Owner>, id: CallId) -> Self {
        Self::new(channel, id, |_, body| body.into())
    }
}

impl Call<Response> {
    pub(crate) fn with_header(channel: &Arc<Owner>, id: CallId) -> Self {
        Self::new(channel, id, |header, body| Response { header, body: body.into() })
    }
}

impl Call<Response<Buffer>> {
    pub(crate) fn with_sink(channel: &Arc<Owner>, id: CallId) -> Self {
        Self::new(channel, id, |header, body| match body {
            Landed::Sink(body) => Response { header, body },
            Landed::Own(_) => unreachable!("the call was made with a sink"),
        })
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let call = self.get_mut();
        let (id, driver) = (call.id.expect(FINISHED), &call.channel.0);
        let waiter = call.waiter.get_or_insert_with(|| Waiter::new(driver));
        let result = ready!(cooperate(cx, |cx| waiter.poll(cx, |it| it.response_with_header(id))));
        call.id = None;
        Poll::Ready(result.map(|(header, body)| (call.shape)(header, body)))
    }
}

impl<T> Drop for Call<T> {
    fn drop(&mut self) {
        self.waiter = None;
        if let Some(id) = self.id {
            self.channel.0.with(|it| it.cancel(id));
        }
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
