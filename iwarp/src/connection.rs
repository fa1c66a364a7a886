use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use iwarp_engine::{
    Domain, Link as _, Origin, Post, Receive, Step, TcpLink, Transmit,
    rdmap::{
        Counters, State,
        ddp::Access,
        mpa::{Frame, Negotiated},
    },
};

use crate::{
    awaited::Awaited,
    backend::{Backend, Capabilities},
    completion::{ConnectionId, Event},
    config::Config,
    error::{Error, Reason, Result},
    exposed::Exposed,
    handle::Handle,
    link::{Carrier, Link, Milestone},
    memory::{Exposable, Memory, Payload, PostError, Posted, RemoteBuffer, Sink},
    offload::Offloaded,
    queue::CompletionQueue,
    report::Context,
    work::Work,
};

/// An iWARP connection: what libibverbs calls a queue pair.
///
/// Posting never blocks. Each post that succeeds completes exactly once on the connection's
/// [`CompletionQueue`], and the send queue and the receive queue each complete in posting order.
///
/// A lone post leaves at once. While the application has many operations in flight, its posts
/// gather and leave in one system call when it next finds the queue empty, or when a worker
/// thread takes over. [`flush`](Self::flush) sends them now.
///
/// Dropping the connection [shuts it down](Self::shutdown) in the background. Call
/// [`close`](Self::close) before the process exits, or what is still on its way may be lost.
pub struct Connection {
    handle: Handle,
    id: ConnectionId,
    reason: Reason,
    /// What takes its place once the connection has moved to TCP.
    moved: OnceLock<Box<Reason>>,
    /// What a forked child is told.
    first_peer: SocketAddr,
    /// Counts those who [share](Self::share) the connection. Absent only in the drop.
    owners: Option<Arc<()>>,
}

impl Connection {
    /// Posts a receive for the peer's next Send or Immediate Data. After the peer's clean close it
    /// completes at once, with [`Outcome::Closed`](crate::Outcome::Closed).
    #[inline(always)]
    pub fn receive(&self, id: u64, sink: impl Into<Sink>) -> Result<(), PostError> {
        let memory = sink.into().into_receive()?;
        let mut locked = match self.handle.lock() {
            Ok(locked) => locked,
            Err(error) => return Err(PostError { error, memory }),
        };
        if locked.post_receive(id, memory)? == Receive::Due {
            locked.change(|_, _| {});
        }
        Ok(())
    }

    /// Posts a [Send](Work::send). Its completion frees the memory, and does not prove delivery.
    #[inline]
    pub fn send<'a>(&self, id: u64, payload: impl Into<Payload<'a>>) -> Result<(), PostError> {
        self.post(Work::send(id, payload))
    }

    /// Posts a [Write](Work::write). Its completion frees the memory, and does not prove delivery.
    #[inline]
    pub fn write<'a>(
        &self,
        id: u64,
        payload: impl Into<Payload<'a>>,
        to: RemoteBuffer,
    ) -> Result<(), PostError> {
        self.post(Work::write(id, payload, to))
    }

    /// Posts a [Read](Work::read).
    #[inline]
    pub fn read(
        &self,
        id: u64,
        sink: impl Into<Sink>,
        from: RemoteBuffer,
    ) -> Result<(), PostError> {
        self.post(Work::read(id, sink, from))
    }

    /// Posts any operation of the send queue.
    #[inline]
    pub fn post(&self, work: Work<'_>) -> Result<(), PostError> {
        self.enqueue(work, None)
    }

    /// Posts a list, and sends it at once: in one system call, up to 256 KiB.
    ///
    /// # Errors
    ///
    /// If one is refused, those before it stay posted. The error holds the memory of that one and
    /// of each after it.
    pub fn post_all<'a>(
        &self,
        list: impl IntoIterator<Item = Work<'a>>,
    ) -> Result<(), PostError<Vec<Memory>>> {
        let mut list = list.into_iter();
        // The lock is not held across the iterator, which is the application's code.
        let posted = list.try_for_each(|work| self.enqueue(work, Some(Post::Listed)));
        self.flush();
        posted.map_err(|PostError { error, memory }| {
            let memory = std::iter::once(memory).chain(list.map(Work::into_memory)).collect();
            PostError { error, memory }
        })
    }

    /// Sends what has been posted, as far as TCP has room.
    pub fn flush(&self) {
        _ = self.handle.lock().map(|mut locked| locked.flush());
    }

    /// Opens `memory` to this connection's peer, and to no other, under an unguessable STag.
    pub fn expose<M: Exposable>(
        &self,
        memory: M,
        access: Access,
    ) -> Result<Exposed<M>, PostError<M>> {
        Exposed::new(&self.handle, memory, access, None)
    }

    /// Like [`expose`](Self::expose), for a ULP that dictates the tagged offset of the first byte.
    pub fn expose_at<M: Exposable>(
        &self,
        memory: M,
        access: Access,
        base: u64,
    ) -> Result<Exposed<M>, PostError<M>> {
        Exposed::new(&self.handle, memory, access, Some(base))
    }

    /// Asks for one completion when `event` has happened, or with the error that rules it out.
    pub fn watch(&self, id: u64, event: Event) {
        _ = self.handle.change(|link, _| link.watch(id, event));
    }

    /// Waits until both ends may send: for a responder, until it has the first FPDU.
    pub fn established(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.wait_for(Milestone::Event(Event::Established), timeout.into())
    }

    /// Waits until the peer has closed cleanly, or gives the error that ended the connection.
    pub fn closed(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        self.wait_for(Milestone::Event(Event::Closed), timeout.into())
    }

    /// Closes this end's half once all posted work is done, and refuses further work. Receiving
    /// goes on until the peer closes too, or nothing has moved for [`Config::close_timeout`]. Never
    /// blocks.
    pub fn shutdown(&self) {
        _ = self.handle.change(|link, cx| {
            link.close();
            link.transmit(Transmit::Everything, cx);
        });
    }

    /// [Shuts down](Self::shutdown), and waits for the peer to close too. Success means that the
    /// peer sent no Terminate before it did, where the back end
    /// [reports that](Capabilities::reports_terminate).
    pub fn close(&self) -> Result<()> {
        self.shutdown();
        self.wait_for(self.end(), None)
    }

    /// Fails the connection at once: posted work is flushed, and the peer gets a Terminate. A
    /// responder that is not yet [established](Self::established) may send none, and only closes.
    ///
    /// [`close`](Self::close) then waits until the peer has had the Terminate.
    pub fn abort(&self) {
        _ = self.handle.change(|link, cx| {
            link.abort();
            link.transmit(Transmit::Everything, cx);
        });
    }

    /// Sets IRD and ORD, for a ULP that agrees on them itself: in revision 1, or after
    /// [`Config::negotiate_read_limits`]. A limit that the peer stated at startup still binds.
    pub fn set_read_limits(&self, ird: u16, ord: u16) -> Result<()> {
        self.handle.change(|link, _| link.set_read_limits(ird, ord))?
    }

    /// What this connection's completions carry.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Which back end carries the connection: never [`Backend::Auto`]. Until the Reply is in, one that
    /// `Auto` has offloaded may yet move to TCP.
    pub fn backend(&self) -> Backend {
        match self.inspect(Link::is_offloaded) {
            true => Backend::Rnic,
            false => Backend::Tcp,
        }
    }

    /// Why it is that one.
    pub fn backend_reason(&self) -> &Reason {
        self.inspect(|link| link.moved.clone())
            .map_or(&self.reason, |it| self.moved.get_or_init(|| it))
    }

    /// What that back end can do.
    pub fn capabilities(&self) -> Capabilities {
        self.handle.lock().map_or(Capabilities::TCP, |link| link.capabilities())
    }

    /// Where the connection stands.
    pub fn state(&self) -> State {
        self.handle.lock().map_or(State::Failed, |link| link.status().state)
    }

    /// Why the connection failed, if it did.
    pub fn error(&self) -> Option<Error> {
        self.handle.lock().map_or_else(Some, |link| link.error())
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.inspect(Link::peer_addr).unwrap_or(self.first_peer)
    }

    /// This end's address, once it has one.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.inspect(Link::local_addr)
    }

    /// The peer's Request or Reply as it came, with the peer's own IRD and ORD.
    pub fn peer_frame(&self) -> Option<Frame> {
        self.inspect(|link| link.peer_frame().cloned())
    }

    /// The private data of that frame: empty until it is in.
    pub fn peer_private_data(&self) -> Bytes {
        self.peer_frame().map(|frame| frame.private_data).unwrap_or_default()
    }

    /// What startup settled, once it has.
    pub fn negotiated(&self) -> Option<Negotiated> {
        self.inspect(Link::negotiated)
    }

    /// What has crossed the connection so far.
    pub fn counters(&self) -> Counters {
        self.inspect(Link::counters)
    }

    /// Whether TCP still holds bytes that the peer's host has not acknowledged. While it does,
    /// [`Config::peer_timeout`] watches the peer, so a ULP need not count the time as silence. A device
    /// does not tell, and gives `false`.
    pub fn is_delivering(&self) -> bool {
        self.inspect(Link::is_delivering)
    }

    /// Without a closure, which would cost a move of the work.
    #[inline(always)]
    fn enqueue(&self, work: Work<'_>, post: Option<Post>) -> Result<(), PostError> {
        let (mut work, borrowed) = work.check()?;
        let mut locked = match self.handle.lock() {
            Ok(locked) => locked,
            Err(error) => return Err(PostError { error, memory: work.buffer.into_memory() }),
        };
        if !borrowed.is_empty() {
            work.buffer = locked.reporter.copy(borrowed);
        }
        // Unsignalled work leaves no completion to wait for, so gathering must not be what stops it.
        if !work.signalled && locked.is_full() {
            locked.flush();
        }
        let post = post.unwrap_or(if work.signalled { Post::Signalled } else { Post::Unsignalled });
        locked.post(work).map_err(|refused| refused.map(Posted::into_memory))?;
        locked.posted(post);
        Ok(())
    }

    /// What `f` says of the link, or the default in a forked child.
    fn inspect<T: Default>(&self, f: impl FnOnce(&Link) -> T) -> T {
        self.handle.lock().map(|link| f(&link)).unwrap_or_default()
    }

    /// An idle connection, once `attach` has given its link a peer.
    pub(crate) fn new(
        queue: &CompletionQueue,
        carrier: Carrier,
        config: &Config,
        attach: impl FnOnce(&mut Carrier, &mut Context<'_>) -> Result<()>,
    ) -> Result<Self> {
        let (handle, id) = Handle::new(queue, carrier, config.receive_queue.is_some())?;
        let first_peer = SocketAddr::from(([0; 4], 0));
        let mut connection = Self {
            handle,
            id,
            reason: Reason::Configured,
            moved: OnceLock::new(),
            first_peer,
            owners: Some(Arc::default()),
        };
        connection.handle.change(|link, cx| attach(&mut link.carrier, cx))??;
        connection.first_peer = connection.peer_addr();
        Ok(connection)
    }

    pub(crate) fn over_tcp(
        origin: Origin,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        let shared =
            config.receive_queue.as_ref().map(|shared| shared.over_tcp(queue)).transpose()?;
        Self::new(queue, Carrier::Tcp(tcp_link(queue, config)?), config, |carrier, cx| {
            let Carrier::Tcp(link) = carrier else { return Ok(()) };
            shared.inspect(|shared| link.set_receive_source(shared.source(cx.io.queue_pair())));
            Ok(link.attach(origin, &mut cx.io)?)
        })
    }

    /// Another owner of the connection, which is shut down when the last is dropped.
    pub(crate) fn share(&self) -> Self {
        let (handle, reason, owners) =
            (self.handle.clone(), self.reason.clone(), self.owners.clone());
        Self { handle, reason, owners, moved: OnceLock::new(), ..*self }
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(crate) fn because(mut self, reason: Reason) -> Self {
        self.reason = reason;
        self
    }

    pub(crate) fn offloaded(
        link: Offloaded,
        queue: &CompletionQueue,
        config: &Config,
    ) -> Result<Self> {
        Self::new(queue, Carrier::Rnic(Box::new(link)), config, |carrier, cx| match carrier {
            Carrier::Rnic(link) => link.attach(&cx.io),
            Carrier::Tcp(_) => Ok(()),
        })
    }

    /// Whether a receive has taken a message.
    pub(crate) fn has_delivered(&self) -> bool {
        self.inspect(|link| link.reporter.has_delivered)
    }

    /// What a close waits for. A device that failed in startup may stay for as long as the peer likes,
    /// and otherwise is done as soon as it is closed.
    fn end(&self) -> Milestone {
        match self.backend() {
            Backend::Rnic => Milestone::Event(Event::Closed),
            _ => Milestone::Finished,
        }
    }

    pub(crate) fn start(&self, step: Step<'_>) -> Result<()> {
        self.handle.change(|link, cx| link.start(step, cx))?
    }

    pub(crate) fn wait_for(&self, milestone: Milestone, timeout: Option<Duration>) -> Result<()> {
        self.handle.wait_for(milestone, timeout).unwrap_or_else(|| {
            Err(Error::Elapsed { held: self.state() == State::AwaitingFirstFpdu })
        })
    }
}

impl Connection {
    /// [`established`](Self::established) in a task.
    pub async fn established_async(&self) -> Result<()> {
        self.wait_for_async(Milestone::Event(Event::Established)).await
    }

    /// [`closed`](Self::closed) in a task.
    pub async fn closed_async(&self) -> Result<()> {
        self.wait_for_async(Milestone::Event(Event::Closed)).await
    }

    /// [`close`](Self::close) in a task. If the future is dropped, the close goes on.
    pub async fn close_async(&self) -> Result<()> {
        self.shutdown();
        self.wait_for_async(self.end()).await
    }

    pub(crate) async fn wait_for_async(&self, milestone: Milestone) -> Result<()> {
        self.handle.wait_for_async(milestone).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.owners.take().and_then(Arc::into_inner).is_none() {
            return;
        }
        let Ok(mut link) = self.handle.lock() else { return self.handle.disown() };
        link.reporter.awaited.as_deref_mut().map(Awaited::release_held);
        drop(link);
        self.shutdown();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("id", &self.id)
            .field("peer", &self.peer_addr())
            .field("state", &self.state())
            .finish()
    }
}

/// A link with a domain of its own, so that its STags mean nothing on any other.
fn tcp_link(queue: &CompletionQueue, config: &Config) -> Result<TcpLink<Posted>> {
    let domain = match queue.0.waiting.shard.clock() {
        Some(clock) => Domain::with_secret(clock.key()),
        None => Domain::new().map_err(|cause| Error::io("setting up a connection", cause))?,
    };
    Ok(TcpLink::new(&config.engine, Arc::new(domain)))
}
