//! An open device: its limits, its driver's quirks and its asynchronous events.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::{CStr, c_int, c_uint},
    io,
    net::SocketAddr,
    os::fd::BorrowedFd,
    sync::{Arc, OnceLock, Weak},
};

use mio::{Interest, Token};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::{Limits, cm::Id, domain::MAX_PIECES, ffi::*, startup::MAX_PRIVATE_DATA};
use crate::{
    Capabilities, Error, Reason,
    link::{DEVICE_KEY, KEY_BITS},
    reactor::Io,
};

/// An iWARP device. All its users in the process share one of these.
pub(super) struct Rnic {
    pub(super) library: &'static Library,
    pub(super) ops: ibv_context_ops,
    pub(super) name: Arc<str>,
    pub(super) driver: Driver,
    pub(super) limits: Limits,
    pub(super) capabilities: Capabilities,
    /// By queue pair number: the first error event, if there has been one.
    events: Mutex<HashMap<u32, Option<c_uint>>>,
    failure: OnceLock<Error>,
    /// Readable for good once there is a `failure`, so that every completion queue hears of it.
    alarm: EventFd,
    /// librdmacm closes a removed device when its last identifier goes.
    keeper: Id,
}

/// The drivers whose behaviour differs in ways that no query reveals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Driver {
    Siw,
    Cxgb4,
    Irdma,
    Other,
}

static OPEN: Mutex<Vec<Weak<Rnic>>> = Mutex::new(Vec::new());

const EVENTS: Token = Token(DEVICE_KEY);
const ALARM: Token = Token(DEVICE_KEY + KEY_BITS + 1);

/// The PCI device numbers of Intel's X722, which has no immediate data.
const X722: std::ops::RangeInclusive<u32> = 0x37c0..=0x37ff;

impl Rnic {
    /// The device that `id` is bound to, at `address`.
    pub(super) fn of(id: &Id, mut address: SocketAddr) -> Result<Arc<Self>, Reason> {
        let context = id.context().ok_or(Reason::NotOnDevice(address.ip()))?;
        // SAFETY: an open context has a device, whose name ends in a zero.
        let (transport, name) = unsafe {
            let device = &*(*context.as_ptr()).device;
            (device.transport_type, CStr::from_ptr(device.name.as_ptr()).to_string_lossy().into())
        };
        if transport != IBV_TRANSPORT_IWARP {
            return Err(Reason::NotIwarp(name));
        }
        let mut open = OPEN.lock();
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) =
            open.iter().filter_map(Weak::upgrade).find(|it| it.context() == context.as_ptr())
        {
            return Ok(device);
        }
        let failed = |cause| Reason::from(Error::io(format_args!("opening {name}"), cause));
        address.set_port(0);
        let keeper = Id::bind(id.library(), address).map_err(failed)?;
        if keeper.context() != Some(context) {
            return Err(Reason::NotOnDevice(address.ip()));
        }
        let device = Arc::new(Self::open(keeper, name.clone()).map_err(failed)?);
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        self.keeper.context().expect("the keeper is bound").as_ptr()
    }

    /// Has a completion queue's reactor hear of this device's events.
    pub(super) fn register(&self, io: &Io) -> io::Result<()> {
        let once = |result: io::Result<()>| match result {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        };
        once(io.register(&self.event_fd(), EVENTS, Interest::READABLE))?;
        once(io.register(&self.alarm, ALARM, Interest::READABLE))
    }

    /// What ended all work on the device, if something has.
    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Starts to keep the error event of a queue pair.
    pub(super) fn watch(&self, qp: u32) {
        self.events.lock().insert(qp, None);
    }

    pub(super) fn unwatch(&self, qp: u32) {
        self.events.lock().remove(&qp);
    }

    /// The first error event of a queue pair, among all that have come by now.
    pub(super) fn error_event(&self, qp: u32) -> Option<c_uint> {
        self.take_events();
        *self.events.lock().get(&qp)?
    }

    fn open(keeper: Id, name: Arc<str>) -> io::Result<Self> {
        let library = keeper.library();
        let context = keeper.context().ok_or(io::ErrorKind::NotFound)?.as_ptr();
        let mut it = ibv_device_attr::default();
        // SAFETY: the context is open, and its table of functions never changes.
        let ops = unsafe {
            by_result((library.ibv_query_device)(context, &mut it))?;
            (*context).ops
        };
        let driver = match it.vendor_id {
            0x62_6d74 => Driver::Siw,
            0x1425 => Driver::Cxgb4,
            0x8086 => Driver::Irdma,
            _ => Driver::Other,
        };
        let count = |value: c_int| usize::try_from(value).unwrap_or(0);
        let depth = |value: c_int| value.clamp(0, u8::MAX.into()) as u16;
        let shared = it.max_srq > 0 && it.max_srq_sge > 0;
        let pieces = if shared { it.max_sge.min(it.max_srq_sge) } else { it.max_sge };
        let device = Self {
            library,
            ops,
            name,
            driver,
            limits: Limits {
                connections: count(it.max_qp),
                queue_depth: count(it.max_qp_wr.min(it.max_cqe / 2)),
                shared_receives: if shared { count(it.max_srq_wr.min(it.max_cqe / 2)) } else { 0 },
                registrations: count(it.max_mr),
                ird: depth(it.max_qp_rd_atom),
                ord: depth(it.max_qp_init_rd_atom),
            },
            capabilities: Capabilities {
                early_fpdus: false,
                pauses_after_reply: false,
                memory_watches: false,
                atomics: it.atomic_cap != IBV_ATOMIC_NONE,
                immediate_data: driver == Driver::Irdma && !X722.contains(&it.vendor_part_id),
                chosen_offsets: false,
                reports_invalidation: matches!(driver, Driver::Cxgb4 | Driver::Irdma),
                reports_solicited: false,
                reports_terminate: false,
                reports_framing: false,
                half_close: false,
                waits_for_receives: false,
                max_private_data: MAX_PRIVATE_DATA,
                max_list: count(pieces).clamp(1, MAX_PIECES),
            },
            events: Mutex::default(),
            failure: OnceLock::new(),
            alarm: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            keeper,
        };
        set_nonblocking(device.event_fd())?;
        Ok(device)
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    fn take_events(&self) {
        // Held throughout, so that a caller who finds no event also finds what another has taken.
        let mut events = self.events.lock();
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open.
        while unsafe { (self.library.ibv_get_async_event)(self.context(), &mut event) } == 0 {
            match event.event_type {
                kind @ (IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR) => {
                    // SAFETY: a queue pair cannot be destroyed until its event is acknowledged.
                    if let Some(first) = events.get_mut(unsafe { &(*event.qp).qp_num }) {
                        first.get_or_insert(kind);
                    }
                }
                // Queues are made too large to overflow, so their errors are the device's too.
                kind @ (IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR) => {
                    let what = self.library.event_name(kind);
                    _ = self
                        .failure
                        .set(Error::Device(format!("{} failed: {what}", self.name).into()));
                    _ = self.alarm.write(1);
                }
                _ => {}
            }
            // SAFETY: it was just taken.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
        }
    }
}

/// Acts on an event with [`DEVICE_KEY`]. Gives whether every offloaded link should have it.
pub(crate) fn is_device_failure(event: &mio::event::Event) -> bool {
    if event.token() == EVENTS {
        let open: Vec<_> = OPEN.lock().iter().filter_map(Weak::upgrade).collect();
        open.iter().for_each(|device| device.take_events());
    }
    event.token() == ALARM
}
