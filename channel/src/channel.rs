use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::{Backend, Buffer, Counters};

use crate::{
    Call, Ledger, Request, Response, Result, Ticket, Unread,
    driver::{Driver, Machine},
    machine::{CallId, Window},
    owner::Owner,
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
/// when the application next waits, or when a worker thread takes over.
#[derive(Clone)]
pub struct Channel(pub(crate) Arc<Owner>);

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
    /// not copy a large request. Calls may be served and answered in any order. Only the body of
    /// the response is given.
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
        self.call_until(request.into(), window, self.after(deadline.into()))
    }

    /// Like [`call`](Self::call), with a header of up to [`max_header`](Self::max_header) bytes. The
    /// header is copied into a Send, and the body need not lie beside it.
    pub fn call_with_header(
        &self,
        header: &[u8],
        body: impl Into<Bytes>,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<Call<Response>> {
        let (window, deadline) = (Window::Limit(u32::MAX), self.after(deadline.into()));
        Ok(Call::with_header(&self.0, self.start_call(header, body.into(), window, deadline)?))
    }

    /// Like [`call_with_header`](Self::call_with_header), and the body of the response lands in `sink`,
    /// whose capacity is the call's window. A large one is not copied.
    ///
    /// If the call fails or is dropped, so is `sink`, once no more can land in it.
    pub fn call_into(
        &self,
        header: &[u8],
        body: impl Into<Bytes>,
        sink: Buffer,
        deadline: impl Into<Option<Duration>>,
    ) -> Result<Call<Response<Buffer>>> {
        let (window, deadline) = (Window::Sink(sink), self.after(deadline.into()));
        Ok(Call::with_sink(&self.0, self.start_call(header, body.into(), window, deadline)?))
    }

    /// Waits until the requests that the server does not have yet are within the
    /// [budget](crate::Config::budget). A client that does this before it makes each request holds
    /// a bounded amount, however slow the server is.
    pub fn ready(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.driver().wait(timeout.into(), |it| it.ready())
    }

    /// Takes the next request that is whole. Gives `None` once either end has begun to close.
    pub fn request(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<Request>> {
        let request = self.driver().wait(timeout.into(), Machine::request_with_header)?;
        Ok(request.map(|request| Request::whole(&self.0, request)))
    }

    /// Like [`request`](Self::request), for a server that chooses where each body
    /// [lands](Request::read_into). It sees the header and the length first, and need not read at all.
    pub fn unread_request(
        &self,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Option<Request<Unread>>> {
        let request = self.driver().wait(timeout.into(), Machine::unread_request)?;
        Ok(request.map(|request| Request::unread(&self.0, request)))
    }

    /// Sends now what has gathered.
    pub fn flush(&self) {
        self.driver().with(Machine::flush);
    }

    /// Begins to close both directions. Messages and responses that were sent are still delivered.
    /// Calls with no response yet fail, at both ends. Never blocks.
    pub fn shutdown(&self) {
        self.driver().with(|it| it.close(self.driver().now()));
    }

    /// [Shuts down](Self::shutdown) once the calls under way, in both directions, are answered. Never
    /// blocks.
    ///
    /// Requests that have arrived are still handed out. Later ones fail with
    /// [`Error::Refused`](crate::Error::Refused), and this end can make no new call. To bound the time,
    /// wait for [`closed`](Self::closed) with a timeout, and then shut down.
    pub fn graceful_shutdown(&self) {
        self.driver().with(|it| it.close_gracefully(self.driver().now()));
    }

    /// Waits until both ends have closed, whichever began, and gives what [`close`](Self::close) does.
    pub fn closed(&self, timeout: impl Into<Option<Duration>>) -> Result<Ledger> {
        self.driver().wait(timeout.into(), |it| it.closed())
    }

    /// [Shuts down](Self::shutdown), and waits for the peer to close too. Gives which messages its
    /// application had taken by then: it can still take the others.
    pub fn close(&self) -> Result<Ledger> {
        self.shutdown();
        self.closed(None)
    }

    /// Fails the channel at once, at both ends.
    pub fn abort(&self) {
        self.driver().with(Machine::abort);
    }

    /// The longest message that [`send`](Self::send) takes, at either end.
    pub fn max_message(&self) -> usize {
        self.driver().inspect(Machine::max_message)
    }

    /// The longest header of a request or response, at either end.
    pub fn max_header(&self) -> usize {
        self.driver().inspect(Machine::max_header)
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

    pub(crate) fn new(driver: Arc<Driver>) -> Self {
        Self(Arc::new(Owner(driver)))
    }

    pub(crate) fn call_until(
        &self,
        request: Bytes,
        window: u32,
        deadline: Option<Instant>,
    ) -> Result<Call> {
        Ok(Call::plain(&self.0, self.start_call(&[], request, Window::Limit(window), deadline)?))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.0.0
    }

    fn start_call(
        &self,
        header: &[u8],
        body: Bytes,
        window: Window,
        deadline: Option<Instant>,
    ) -> Result<CallId> {
        self.driver().with(|it| it.call_with_header(header, body, window, deadline))
    }

    fn after(&self, timeout: Option<Duration>) -> Option<Instant> {
        timeout.and_then(|timeout| self.driver().now().checked_add(timeout))
    }
}

/// These work on any executor. They are quickest on tokio with the `tokio` feature, and yield now and then
/// even if they never have to wait.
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
        let request = self.driver().wait_async(Machine::request_with_header).await?;
        Ok(request.map(|request| Request::whole(&self.0, request)))
    }

    /// [`unread_request`](Self::unread_request) as a future.
    pub async fn unread_request_async(&self) -> Result<Option<Request<Unread>>> {
        let request = self.driver().wait_async(Machine::unread_request).await?;
        Ok(request.map(|request| Request::unread(&self.0, request)))
    }

    /// [`ready`](Self::ready) as a future.
    pub async fn ready_async(&self) -> Result<()> {
        self.driver().wait_async(|it| it.ready()).await
    }

    /// [`closed`](Self::closed) as a future.
    pub async fn closed_async(&self) -> Result<Ledger> {
        self.driver().wait_async(|it| it.closed()).await
    }

    /// [`close`](Self::close) as a future.
    pub async fn close_async(&self) -> Result<Ledger> {
        self.shutdown();
        self.closed_async().await
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
