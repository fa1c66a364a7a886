//! rdma_cm: an event channel, and the identifiers on it.

use std::{
    ffi::{c_char, c_int},
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    rc::Rc,
};

use iwarp_verbs_sys::*;
use socket2::SockAddr;

use super::object::{Object, called, found};
use crate::agent::protocol::Terms;

pub(crate) struct Channel {
    raw: NonNull<rdma_event_channel>,
    library: &'static Functions,
}

pub(crate) struct Id {
    pub(super) raw: Object<rdma_cm_id>,
    channel: Rc<Channel>,
    initiator: bool,
}

/// A copy of an event, which has been acknowledged.
pub(crate) struct Event {
    id: *mut rdma_cm_id,
    pub(crate) kind: u32,
    /// Its name and status.
    pub(crate) summary: String,
    pub(crate) terms: Terms,
    /// The new identifier of a connection request.
    pub(crate) child: Option<Id>,
}

const RESOLVE_MILLIS: c_int = 2000;

impl Channel {
    pub(crate) fn new(library: &'static Functions) -> io::Result<Rc<Self>> {
        // SAFETY: it takes no arguments.
        let raw = created(unsafe { (library.rdma_create_event_channel)() });
        let channel = Self { raw: called("rdma_create_event_channel", raw)?, library };
        set_nonblocking(channel.as_fd()).map(|()| Rc::new(channel))
    }

    pub(crate) fn listen(self: &Rc<Self>, address: SocketAddr) -> io::Result<Id> {
        let (id, library, address) = (self.create_id()?, self.library, SockAddr::from(address));
        // SAFETY: the identifier is live, and the address lasts for the call.
        let bound = unsafe { (library.rdma_bind_addr)(id.raw.as_ptr(), address.as_ptr().cast()) };
        called("rdma_bind_addr", by_errno(bound))?;
        // SAFETY: the identifier is live.
        called("rdma_listen", by_errno(unsafe { (library.rdma_listen)(id.raw.as_ptr(), 16) }))?;
        Ok(id)
    }

    /// An identifier that has begun to find the device from `local` to `peer`.
    pub(crate) fn resolve(self: &Rc<Self>, local: SocketAddr, peer: SocketAddr) -> io::Result<Id> {
        let id = Id { initiator: true, ..self.create_id()? };
        let [local, peer] = [local, peer].map(SockAddr::from);
        let (from, to) = (local.as_ptr().cast(), peer.as_ptr().cast());
        // SAFETY: the identifier is live, and the addresses last for the call.
        let result =
            unsafe { (self.library.rdma_resolve_addr)(id.raw.as_ptr(), from, to, RESOLVE_MILLIS) };
        called("rdma_resolve_addr", by_errno(result)).map(|()| id)
    }

    pub(crate) fn next_event(self: &Rc<Self>) -> io::Result<Option<Event>> {
        let (library, mut raw) = (self.library, ptr::null_mut());
        // SAFETY: the channel is live, and `raw` is a place for the result.
        let result = unsafe { (library.rdma_get_cm_event)(self.raw.as_ptr(), &mut raw) };
        if !found("rdma_get_cm_event", result)? {
            return Ok(None);
        }
        // SAFETY: the event and its private data last until it is acknowledged. In the TCP port
        // space its parameters are those of a connection.
        let (rdma_cm_event { id, event: kind, status, .. }, terms) = unsafe {
            let (event, conn) = (*raw, (*raw).param.conn);
            let terms = Terms {
                private_data: conn.private_data().to_vec(),
                responder_resources: conn.responder_resources,
                initiator_depth: conn.initiator_depth,
            };
            (library.rdma_ack_cm_event)(raw);
            (event, terms)
        };
        // SAFETY: a connection request hands its new identifier over.
        let child = (kind == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| unsafe { self.adopt(id) });
        let summary = format!("{}, status {status}", library.cm_event_name(kind));
        Ok(Some(Event { id, kind, summary, terms, child: child.transpose()? }))
    }

    fn create_id(self: &Rc<Self>) -> io::Result<Id> {
        let (create, mut raw) = (self.library.rdma_create_id, ptr::null_mut());
        // SAFETY: the channel is live, and `raw` is a place for the new identifier.
        unsafe {
            let result = create(self.raw.as_ptr(), &mut raw, ptr::null_mut(), RDMA_PS_TCP);
            called("rdma_create_id", by_errno(result))?;
            self.adopt(raw)
        }
    }

    /// # Safety
    ///
    /// `raw` must be a new identifier on this channel.
    unsafe fn adopt(self: &Rc<Self>, raw: *mut rdma_cm_id) -> io::Result<Id> {
        // SAFETY: the caller's promise.
        let raw = unsafe { Object::new("rdma_create_id", raw, self.library.rdma_destroy_id) }?;
        Ok(Id { raw, channel: self.clone(), initiator: false })
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor lasts as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: each of its identifiers holds it, so they have all gone.
        unsafe { (self.library.rdma_destroy_event_channel)(self.raw.as_ptr()) };
    }
}

impl Id {
    pub(crate) fn library(&self) -> &'static Functions {
        self.channel.library
    }

    pub(crate) fn is_initiator(&self) -> bool {
        self.initiator
    }

    pub(crate) fn local_port(&self) -> u16 {
        socket_addr(self.raw.route.addr.src_storage).map_or(0, |it| it.port())
    }

    pub(crate) fn peer(&self) -> Option<SocketAddr> {
        socket_addr(self.raw.route.addr.dst_storage)
    }

    /// The name, vendor and firmware of its device, which must speak iWARP.
    pub(crate) fn describe_device(&self) -> io::Result<String> {
        let ibv_device_attr { vendor_id, vendor_part_id, fw_ver, .. } = self.query_device()?;
        // SAFETY: the query has found the context, which lasts as long as the identifier.
        let device = unsafe { &*(*self.raw.verbs).device };
        let (name, firmware) = (text(&device.name), text(&fw_ver));
        if device.transport_type != IBV_TRANSPORT_IWARP {
            return Err(io::Error::other(format!("{name} is not an iWARP device")));
        }
        Ok(format!("{name}, vendor {vendor_id:#x}, part {vendor_part_id:#x}, firmware {firmware}"))
    }

    pub(crate) fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        let result =
            unsafe { (self.library().rdma_resolve_route)(self.raw.as_ptr(), RESOLVE_MILLIS) };
        called("rdma_resolve_route", by_errno(result))
    }

    pub(crate) fn connect(&self, terms: &Terms) -> io::Result<()> {
        called("rdma_connect", self.start(self.library().rdma_connect, terms))
    }

    pub(crate) fn accept(&self, terms: &Terms) -> io::Result<()> {
        called("rdma_accept", self.start(self.library().rdma_accept, terms))
    }

    pub(crate) fn reject(self, private_data: &[u8]) -> io::Result<()> {
        let (data, len) = (private_data.as_ptr().cast(), length(private_data)?);
        // SAFETY: the identifier is live, and the private data lasts for the call.
        let result = unsafe { (self.library().rdma_reject)(self.raw.as_ptr(), data, len) };
        called("rdma_reject", by_errno(result))
    }

    /// It fails only where the connection has ended already.
    pub(crate) fn disconnect(&self) {
        // SAFETY: the identifier is live.
        unsafe { (self.library().rdma_disconnect)(self.raw.as_ptr()) };
    }

    pub(super) fn context(&self) -> io::Result<*mut ibv_context> {
        let context = NonNull::new(self.raw.verbs).map(NonNull::as_ptr);
        context.ok_or_else(|| io::Error::other("the address is on no RDMA device"))
    }

    pub(super) fn query_device(&self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is live, and the attributes are a place for the result.
        let result = unsafe { (self.library().ibv_query_device)(self.context()?, &mut attributes) };
        called("ibv_query_device", by_result(result)).map(|()| attributes)
    }

    fn start(
        &self,
        function: unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int,
        terms: &Terms,
    ) -> io::Result<()> {
        let device = self.query_device()?;
        let within = |wanted: u8, limit: c_int| c_int::from(wanted).min(limit).max(0) as u8;
        let mut parameters = rdma_conn_param {
            private_data: terms.private_data.as_ptr().cast(),
            private_data_len: length(&terms.private_data)?,
            responder_resources: within(terms.responder_resources, device.max_qp_rd_atom),
            initiator_depth: within(terms.initiator_depth, device.max_qp_init_rd_atom),
            ..Default::default()
        };
        // SAFETY: the identifier is live, and the private data lasts for the call.
        by_errno(unsafe { function(self.raw.as_ptr(), &mut parameters) })
    }
}

impl Event {
    pub(crate) fn is_for(&self, id: &Id) -> bool {
        self.id == id.raw.as_ptr()
    }
}

fn length(private_data: &[u8]) -> io::Result<u8> {
    private_data.len().try_into().map_err(|_| io::Error::other("too much private data"))
}

fn text(field: &[c_char]) -> String {
    field.iter().take_while(|&&it| it != 0).map(|&it| char::from(it as u8)).collect()
}
