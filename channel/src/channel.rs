use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Backend, Counters};

use crate::{
    Call, Ledger, Request, Result, Ticket,
    driver::{Driver, Machine},
};

/// One end of a connection that carries streams of messages and calls, both ways.
///
/// Streams need no opening: each is known at both ends by its number. Clones are handles to the
/// same channel, which [closes](Self::shutdown) in the background when the last is dropped.
///
/// A method with a `timeout` waits without limit if that is `None`, and fails with
/// [`Error::Elapsed`](crate::Error::Elapsed) when it runs out. Dropping the future of an `*_async`
/// method loses nothing.
///
/// A lone message or call leaves at once. In a burst they gather, and leave when a Send is full,
/// when the application next waits, or after about a millisecond.
#[derive(Clone)]
pub struct Channel(Arc<Owner>);

/// The application's hold on the driver, as opposed to the helper's.
struct Owner(Arc<Driver>);

impl Channel {
    /// Copies `message` into `stream`, once the peer has room for it.
    ///
    /// Success does not mean that the peer has it: [`confirm`](Self::confirm) tells that.
    #[inline]
    pub fn send(
        &self,
        stream: u16,
        message: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Ticket> {
        let send = |machine: &mut Machine| machine.send(stream, message);
        self.driver().wait(timeout.into(), send)
    }

    /// Waits until the peer's application has taken a message, and so all before it on its stream.
    pub fn confirm(&self, ticket: Ticket, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.driver().wait(timeout.into(), |it| it.confirm(ticket))
    }

    /// Takes the next message of `stream`. Gives `None` once the peer has closed. Messages that
    /// arrived before a close or a failure come first.
    #[inline]
    pub fn receive(
        &self,
        stream: u16,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<Bytes>> {
        self.driver().wait(timeout.into(), |it| it.receive(stream))
    }

    /// Like [`receive`](Self::receive), for all streams in turn.
    #[inline]
    pub fn receive_any(
        &self,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<(u16, Bytes)>> {
        self.driver().wait(timeout.into(), Machine::receive_any)
    }

    /// Starts a call, which fails if it has no response within `deadline`. Never blocks, and does
    /// not copy a large request. Calls may be served and answered in any order.
    pub fn call(
        &self,
        request: impl Into<Bytes>,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<Call> {
        self.call_with_window(request, u32::MAX, deadline)
    }

    /// Like [`call`](Self::call), for a response of at most `window` bytes.
    pub fn call_with_window(
        &self,
        request: impl Into<Bytes>,
        window: u32,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<Call> {
        self.call_until(request.into(), window, from_now(deadline.into()))
    }

    /// Takes the next request that is whole. Gives `None` once either end has begun to close.
    pub fn request(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Request>> {
        let request = self.driver().wait(timeout.into(), Machine::request)?;
        Ok(request.map(|request| Request::new(self.clone(), request)))
    }

    /// Sends now what has gathered.
    pub fn flush(&self) {
        self.driver().with(Machine::flush);
    }

    /// Begins to close both directions. Messages and responses that were sent are still delivered.
    /// Calls with no response yet fail, at both ends. Never blocks.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    /// [Shuts down](Self::shutdown), and waits for the peer to close too. Gives which messages its
    /// application had taken by then: it can still take the others.
    pub fn close(&self) -> Result<Ledger> {
        self.shutdown();
        self.driver().wait(None, |it| it.closed())
    }

    /// Fails the channel at once, at both ends.
    pub fn abort(&self) {
        self.driver().with(Machine::abort);
    }

    /// The longest message that [`send`](Self::send) takes, at either end.
    pub fn max_message(&self) -> usize {
        self.driver().with(|it| it.max_message())
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.driver().connection.peer_addr()
    }

    /// Which back end carries the connection.
    pub fn backend(&self) -> Backend {
        self.driver().connection.backend()
    }

    /// What has crossed the connection so far.
    pub fn counters(&self) -> Counters {
        self.driver().connection.counters()
    }

    pub(crate) fn new(driver: Driver) -> Self {
        Self(Arc::new(Owner(Arc::new(driver))))
    }

    pub(crate) fn call_until(
        &self,
        request: Bytes,
        window: u32,
        deadline: Option<Instant>,
    ) -> Result<Call> {
        let id = self.driver().with(|it| it.call(request, window, deadline));
        Ok(Call::new(self.clone(), id?))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.0
    }
}

/// These work on any executor. They are quickest on a channel that tokio drives.
impl Channel {
    /// [`send`](Self::send) as a future.
    pub async fn send_async(&self, stream: u16, message: &[u8]) -> Result<Ticket> {
        let send = |machine: &mut Machine| machine.send(stream, message);
        self.driver().wait_async(send).await
    }

    /// [`confirm`](Self::confirm) as a future.
    pub async fn confirm_async(&self, ticket: Ticket) -> Result<()> {
        self.driver().wait_async(|it| it.confirm(ticket)).await
    }

    /// [`receive`](Self::receive) as a future.
    pub async fn receive_async(&self, stream: u16) -> Result<Option<Bytes>> {
        self.driver().wait_async(|it| it.receive(stream)).await
    }

    /// [`receive_any`](Self::receive_any) as a future.
    pub async fn receive_any_async(&self) -> Result<Option<(u16, Bytes)>> {
        self.driver().wait_async(Machine::receive_any).await
    }

    /// [`request`](Self::request) as a future.
    pub async fn request_async(&self) -> Result<Option<Request>> {
        let request = self.driver().wait_async(Machine::request).await?;
        Ok(request.map(|request| Request::new(self.clone(), request)))
    }

    /// [`close`](Self::close) as a future.
    pub async fn close_async(&self) -> Result<Ledger> {
        self.shutdown();
        self.driver().wait_async(|it| it.closed()).await
    }
}

impl Owner {
    fn shutdown(&self) {
        self.0.with(|it| it.close(Instant::now()));
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connection = &self.driver().connection;
        f.debug_tuple("Channel").field(connection).finish()
    }
}

pub(crate) fn from_now(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
