//! librdmacm's identifier, which is to a device what a socket is to TCP.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_uint},
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::mpsc::{Receiver, TryRecvError, sync_channel},
    task::Poll,
    thread,
    time::Duration,
};

use bytes::Bytes;
use nix::{libc, sys::signal::SigSet};
use socket2::SockAddr;

use crate::{ffi::*, terms::Terms};

/// An identifier with an event channel of its own, so that it can move between threads and queues.
pub(crate) struct Id {
    raw: NonNull<rdma_cm_id>,
    channel: Channel,
    /// Gives the result of a call that is under way on another thread.
    call: Option<Receiver<io::Result<()>>>,
}

/// A call that sends a startup frame. The kernel may take seconds over either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Connect,
    Accept,
}

/// An identifier that is lent to the thread of a [`Call`].
struct Lent(NonNull<rdma_cm_id>);

struct Channel {
    raw: NonNull<rdma_event_channel>,
    library: &'static Library,
}

/// A copy of an event, which has been acknowledged.
pub(crate) struct Event {
    pub(crate) kind: c_uint,
    /// The system's error, if the event bears one.
    pub(crate) cause: Option<io::Error>,
    pub(crate) terms: Terms,
    /// The new identifier of a connection request.
    pub(crate) child: Option<io::Result<Id>>,
}

// SAFETY: as for `Id`.
unsafe impl Send for Lent {}
// SAFETY: librdmacm ties no object to a thread.
unsafe impl Send for Id {}
// SAFETY: every call that changes the identifier takes `&mut`.
unsafe impl Sync for Id {}

impl Id {
    /// An identifier on `address`, and so on the device that has that address, if one does.
    pub(crate) fn bind(library: &'static Library, address: SocketAddr) -> io::Result<Self> {
        let channel = Channel::new(library)?;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live, and `raw` is a place for the result.
        by_errno(unsafe {
            (library.rdma_create_id)(channel.raw.as_ptr(), &mut raw, ptr::null_mut(), RDMA_PS_TCP)
        })?;
        let id = Self { raw: created(raw)?, channel, call: None };
        // SAFETY: the identifier is live, and the address lasts for the call.
        by_errno(unsafe {
            (library.rdma_bind_addr)(raw, SockAddr::from(address).as_ptr().cast())
        })?;
        Ok(id)
    }

    pub(crate) fn library(&self) -> &'static Library {
        self.channel.library
    }

    pub(crate) fn as_ptr(&self) -> *mut rdma_cm_id {
        self.raw.as_ptr()
    }

    /// The device that it is bound to, which librdmacm keeps open for as long as it is.
    pub(crate) fn context(&self) -> Option<NonNull<ibv_context>> {
        NonNull::new(self.fields().verbs)
    }

    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        socket_addr(self.fields().route.addr.src_storage)
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        socket_addr(self.fields().route.addr.dst_storage)
    }

    pub(crate) fn listen(&mut self, backlog: c_int) -> io::Result<()> {
        // SAFETY: the identifier is live.
        by_errno(unsafe { (self.library().rdma_listen)(self.as_ptr(), backlog) })
    }

    pub(crate) fn resolve_address(
        &mut self,
        peer: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let (resolve, peer) = (self.library().rdma_resolve_addr, SockAddr::from(peer));
        // SAFETY: the identifier is live and already has its source. The address lasts for the call.
        by_errno(unsafe {
            resolve(self.as_ptr(), ptr::null(), peer.as_ptr().cast(), millis(timeout))
        })
    }

    pub(crate) fn resolve_route(&mut self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the identifier is live.
        by_errno(unsafe { (self.library().rdma_resolve_route)(self.as_ptr(), millis(timeout)) })
    }

    pub(crate) fn accept(&mut self, terms: &Terms) -> io::Result<()> {
        // SAFETY: the identifier is live.
        unsafe { Call::Accept.make(self.library(), &Lent(self.raw), terms) }
    }

    /// Makes `call` on a thread of its own, if `before` succeeds there, and then runs `after`. Until
    /// [`poll_call`](Self::poll_call) has given the result, there are no events.
    pub(crate) fn begin_call(
        &mut self,
        call: Call,
        terms: Terms,
        before: impl FnOnce() -> io::Result<()> + Send + 'static,
        after: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let (library, lent, (sender, result)) = (self.library(), Lent(self.raw), sync_channel(1));
        thread::Builder::new().name("iwarp-cm".into()).spawn(move || {
            // A signal would fail the call.
            _ = SigSet::all().thread_block();
            // SAFETY: the identifier and its queue pair are not destroyed before the result is in.
            _ = sender.send(before().and_then(|()| unsafe { call.make(library, &lent, &terms) }));
            after();
        })?;
        self.call = Some(result);
        Ok(())
    }

    /// The result of the call that was begun, once.
    pub(crate) fn poll_call(&mut self) -> Poll<io::Result<()>> {
        match self.call.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => Poll::Pending,
            Some(result) => {
                self.call = None;
                Poll::Ready(result.unwrap_or_else(|cause| Err(io::Error::other(cause))))
            }
        }
    }

    /// Blocks until no call is under way. Gives the result of the one that was.
    pub(crate) fn await_call(&mut self) -> io::Result<()> {
        self.call.take().map_or(Ok(()), |call| call.recv().map_err(io::Error::other)?)
    }

    pub(crate) fn reject(&mut self, private_data: &[u8]) -> io::Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), short_len(private_data)?);
        // SAFETY: the identifier is live, and the private data lasts for the call.
        by_errno(unsafe { (self.library().rdma_reject)(self.as_ptr(), data, len) })
    }

    /// Begins a graceful close. Before the connection is established, the kernel would block.
    pub(crate) fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        by_errno(unsafe { (self.library().rdma_disconnect)(self.as_ptr()) })
    }

    /// The next event, if there is one.
    pub(crate) fn next_event(&mut self) -> io::Result<Option<Event>> {
        if self.call.is_some() {
            return Ok(None);
        }
        let (library, mut raw) = (self.library(), ptr::null_mut());
        // SAFETY: the channel is live, and `raw` is a place for the result.
        match by_errno(unsafe { (library.rdma_get_cm_event)(self.channel.raw.as_ptr(), &mut raw) })
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        }
        // SAFETY: the event and its private data last until it is acknowledged. Destroying or moving
        // an identifier waits for that, so it comes before anything else.
        let (event, terms) = unsafe {
            let event = *raw;
            let terms = from_conn_param(&event.param.conn);
            (library.rdma_ack_cm_event)(raw);
            (event, terms)
        };
        let child = NonNull::new(event.id).filter(|_| event.event == RDMA_CM_EVENT_CONNECT_REQUEST);
        Ok(Some(Event {
            kind: event.event,
            cause: (event.status < 0).then(|| io::Error::from_raw_os_error(-event.status)),
            terms,
            // SAFETY: a connection request hands its new identifier over.
            child: child.map(|child| unsafe { Self::adopt(library, child) }),
        }))
    }

    /// # Safety
    ///
    /// `raw` must be live, and owned by nothing else.
    unsafe fn adopt(library: &'static Library, raw: NonNull<rdma_cm_id>) -> io::Result<Self> {
        let moved = Channel::new(library).and_then(|channel| {
            // SAFETY: both are live.
            by_errno(unsafe { (library.rdma_migrate_id)(raw.as_ptr(), channel.raw.as_ptr()) })?;
            Ok(Self { raw, channel, call: None })
        });
        // SAFETY: nothing took it over.
        moved.inspect_err(|_| _ = unsafe { (library.rdma_destroy_id)(raw.as_ptr()) })
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: it is live, and changes only within calls that take `&mut self`.
        unsafe { self.raw.as_ref() }
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if self.library().is_inherited() {
            return std::mem::forget(self.call.take());
        }
        _ = self.await_call();
        // SAFETY: its events are acknowledged, and a queue pair owns the identifier that it is on.
        unsafe { (self.library().rdma_destroy_id)(self.as_ptr()) };
    }
}

impl Channel {
    fn new(library: &'static Library) -> io::Result<Self> {
        // SAFETY: it takes no arguments.
        let raw = created(unsafe { (library.rdma_create_event_channel)() })?;
        let channel = Self { raw, library };
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its identifier has gone. A forked child only closes its copy of the descriptor.
        unsafe {
            match self.library.is_inherited() {
                true => _ = libc::close(self.raw.as_ref().fd),
                false => (self.library.rdma_destroy_event_channel)(self.raw.as_ptr()),
            }
        }
    }
}

impl Call {
    /// # Safety
    ///
    /// The identifier and its queue pair must be live.
    unsafe fn make(self, library: &Library, id: &Lent, terms: &Terms) -> io::Result<()> {
        let mut param = rdma_conn_param {
            private_data: terms.private_data.as_ptr().cast(),
            private_data_len: short_len(&terms.private_data)?,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            ..Default::default()
        };
        let call = if self == Self::Connect { library.rdma_connect } else { library.rdma_accept };
        // SAFETY: the caller's promise. The private data lasts for the call.
        by_errno(unsafe { call(id.0.as_ptr(), &mut param) })
    }
}

/// # Safety
///
/// The private data must be null or readable.
unsafe fn from_conn_param(raw: &rdma_conn_param) -> Terms {
    Terms {
        // SAFETY: the caller's promise.
        private_data: Bytes::copy_from_slice(unsafe { raw.private_data() }),
        responder_resources: raw.responder_resources,
        initiator_depth: raw.initiator_depth,
    }
}

fn short_len(bytes: &[u8]) -> io::Result<u8> {
    bytes.len().try_into().map_err(|_| io::ErrorKind::InvalidInput.into())
}

fn millis(duration: Duration) -> c_int {
    duration.as_millis().try_into().unwrap_or(c_int::MAX).max(1)
}
