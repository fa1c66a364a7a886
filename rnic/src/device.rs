//! An open device: its limits and its asynchronous events.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, hash_map::Entry},
    ffi::{CStr, c_int, c_uint},
    fmt, io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
    sync::{Arc, OnceLock, Weak},
};

use iwarp_engine::PerProcess;
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    cm::Id,
    driver::{Driver, X722_RECEIVES, is_x722},
    error::{Error, Unavailable},
    ffi::*,
};

/// An iWARP device. All its users in the process share one of these.
pub struct Rnic {
    /// The kernel's name for it.
    pub name: Arc<str>,
    /// Its driver.
    pub driver: Driver,
    /// How much it can hold.
    pub limits: Limits,
    /// What it can do.
    pub features: Features,
    pub(crate) library: &'static Library,
    pub(crate) ops: Ops,
    /// By the address of each queue pair.
    errors: Mutex<HashMap<usize, FirstError>>,
    turnover: Mutex<()>,
    failure: OnceLock<Error>,
    /// Readable for good once there is a `failure`, so that every completion queue hears of it.
    alarm: EventFd,
    /// librdmacm closes a removed device when its last identifier goes.
    keeper: Id,
}

/// How much a device can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Queue pairs.
    pub connections: usize,
    /// Operations in one work queue, as the device reports it.
    pub queue_depth: usize,
    /// Receives on one connection, which may be more than that.
    pub receives: usize,
    /// Receives in a shared queue: zero if it has none.
    pub shared_receives: usize,
    /// Registered ranges of memory.
    pub registrations: usize,
    /// The longest gather or scatter list.
    pub sges: usize,
    /// The highest IRD.
    pub ird: u16,
    /// The highest ORD.
    pub ord: u16,
}

/// What some devices can do, and others cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// Atomics without masks.
    pub atomics: bool,
    /// 32 bits of Immediate Data.
    pub immediate_data: bool,
    /// A receive tells which STag its message invalidated.
    pub reports_invalidation: bool,
    /// The driver never sends a Request twice.
    pub sends_request_once: bool,
}

/// The provider's functions that the headers call inline.
pub(crate) struct Ops {
    pub(crate) poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub(crate) req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    pub(crate) post_send: Post<ibv_qp, ibv_send_wr>,
    pub(crate) post_recv: Post<ibv_qp, ibv_recv_wr>,
    pub(crate) post_srq_recv: Option<Post<ibv_srq, ibv_recv_wr>>,
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// The longest list that goes to a device as it is. Longer ones make irdma's queue entries grow.
pub(crate) const MAX_SGES: usize = 4;

static OPEN: PerProcess<Mutex<Vec<Weak<Rnic>>>> = PerProcess::new();

/// Where the first error event of a queue pair is kept.
pub(crate) type FirstError = Arc<OnceLock<c_uint>>;

impl Rnic {
    /// The device that `id` is bound to, at `address`.
    pub(crate) fn of(id: &Id, mut address: SocketAddr) -> Result<Arc<Self>, Unavailable> {
        let context = id.context().ok_or(Unavailable::NotOnDevice(address.ip()))?;
        // SAFETY: an open context has a device, whose name ends in a zero.
        let (transport, name) = unsafe {
            let device = &*(*context.as_ptr()).device;
            (device.transport_type, CStr::from_ptr(device.name.as_ptr()).to_string_lossy().into())
        };
        if transport != IBV_TRANSPORT_IWARP {
            return Err(Unavailable::NotIwarp(name));
        }
        let mut open = OPEN.get().lock();
        open.retain(|device| device.strong_count() > 0);
        if let Some(device) =
            open.iter().filter_map(Weak::upgrade).find(|it| it.context() == context.as_ptr())
        {
            return Ok(device);
        }
        let failed = |cause| Unavailable::from(Error::io(format_args!("opening {name}"), cause));
        address.set_port(0);
        let keeper = Id::bind(id.library(), address).map_err(failed)?;
        if keeper.context() != Some(context) {
            return Err(Unavailable::NotOnDevice(address.ip()));
        }
        let device = Arc::new(Self::open(keeper, name.clone()).map_err(failed)?);
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.keeper.context().expect("the keeper is bound").as_ptr()
    }

    /// Copies of the descriptors that tell of its events and of its failure.
    pub(crate) fn descriptors(&self) -> io::Result<[OwnedFd; 2]> {
        Ok([self.event_fd().try_clone_to_owned()?, self.alarm.as_fd().try_clone_to_owned()?])
    }

    /// What ended all work on the device, if something has.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Whether the kernel has taken the device away, and with it all access to memory.
    pub(crate) fn is_gone(&self) -> bool {
        // SAFETY: the context is open.
        unsafe { (self.library.ibv_query_device)(self.context(), &mut Default::default()) != 0 }
    }

    /// To be held while a queue pair is made or destroyed. cxgb4 frees the number of one before it
    /// forgets it, and would forget a new one that had taken the number meanwhile.
    pub(crate) fn lock_turnover(&self) -> Option<MutexGuard<'_, ()>> {
        (self.driver == Driver::Cxgb4).then(|| self.turnover.lock())
    }

    /// Starts to keep the error event of a queue pair.
    pub(crate) fn watch(&self, qp: NonNull<ibv_qp>) -> FirstError {
        let error = FirstError::default();
        self.errors.lock().insert(qp.as_ptr().expose_provenance(), error.clone());
        error
    }

    /// Ends that for one which is destroyed. Another may have its address already.
    pub(crate) fn unwatch(&self, qp: NonNull<ibv_qp>, error: &FirstError) {
        if let Entry::Occupied(entry) = self.errors.lock().entry(qp.addr().get())
            && Arc::ptr_eq(entry.get(), error)
        {
            entry.remove();
        }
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
        let ops = Ops::of(&ops).ok_or(io::ErrorKind::Unsupported)?;
        let driver = Driver::of(&it);
        let count = |value: c_int| usize::try_from(value).unwrap_or(0);
        let depth = |value: c_int| value.clamp(0, u8::MAX.into()) as u16;
        // cxgb4 can lose a shared receive when a connection is aborted, and then takes no more.
        let shared = it.max_srq > 0 && it.max_srq_sge > 0 && driver != Driver::Cxgb4;
        let queue_depth = count(it.max_qp_wr.min(it.max_cqe / 2));
        let sges = if shared { it.max_sge.min(it.max_srq_sge) } else { it.max_sge };
        let device = Self {
            library,
            ops,
            name,
            driver,
            limits: Limits {
                connections: count(it.max_qp),
                queue_depth,
                receives: if is_x722(&it) { X722_RECEIVES } else { queue_depth },
                sges: count(sges).clamp(1, MAX_SGES),
                shared_receives: if shared { count(it.max_srq_wr.min(it.max_cqe / 2)) } else { 0 },
                registrations: count(it.max_mr),
                ird: depth(it.max_qp_rd_atom),
                ord: depth(it.max_qp_init_rd_atom),
            },
            features: Features {
                atomics: it.atomic_cap != IBV_ATOMIC_NONE,
                immediate_data: driver == Driver::Run || driver == Driver::Irdma && !is_x722(&it),
                reports_invalidation: matches!(driver, Driver::Cxgb4 | Driver::Irdma | Driver::Run),
                sends_request_once: matches!(driver, Driver::Siw | Driver::Run),
            },
            errors: Mutex::default(),
            turnover: Mutex::default(),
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

    /// Acts on all the asynchronous events that have come by now.
    pub(crate) fn take_events(&self) {
        // Held throughout, so that a caller who finds no event also finds what another has taken.
        let errors = self.errors.lock();
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open.
        while unsafe { (self.library.ibv_get_async_event)(self.context(), &mut event) } == 0 {
            match event.event_type {
                kind @ (IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR) => {
                    _ = errors.get(&element(&event)).map(|first| first.set(kind));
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
            if self.driver == Driver::Cxgb4 {
                attribute(&mut event, errors.keys().copied());
            }
            // SAFETY: it was just taken, and what it names cannot be destroyed before this.
            unsafe { (self.library.ibv_ack_async_event)(&mut event) };
        }
    }
}

impl fmt::Debug for Rnic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rnic").field(&self.name).finish()
    }
}

impl Ops {
    fn of(table: &ibv_context_ops) -> Option<Self> {
        Some(Self {
            poll_cq: table.poll_cq?,
            req_notify_cq: table.req_notify_cq?,
            post_send: table.post_send?,
            post_recv: table.post_recv?,
            post_srq_recv: table.post_srq_recv,
        })
    }
}

/// The address of the object that `event` names.
fn element(event: &ibv_async_event) -> usize {
    // SAFETY: the whole union was zeroed before any member was written.
    unsafe { event.element.qp }.addr()
}

/// cxgb4 raises some fatal events of the device on a queue pair, whose destruction then waits for
/// the acknowledgement. libibverbs keeps only 32 bits of its address, and would acknowledge nothing.
fn attribute(event: &mut ibv_async_event, mut queue_pairs: impl Iterator<Item = usize>) {
    let kept = element(event).to_ne_bytes();
    if event.event_type == IBV_EVENT_DEVICE_FATAL
        && let Some(qp) = queue_pairs.find(|&qp| kept.starts_with(&(qp as u32).to_ne_bytes()))
    {
        (event.event_type, event.element.qp) =
            (IBV_EVENT_QP_FATAL, ptr::with_exposed_provenance_mut(qp));
    }
}

#[cfg(all(test, target_endian = "little", target_pointer_width = "64"))]
mod tests {
    use super::*;

    #[test]
    fn a_fatal_event_on_a_queue_pair_is_acknowledged_there() {
        let queue_pairs = [0x7f00_1111_1110, 0x7f00_2222_2220];
        // The upper half is left from the event before.
        for (given, expected) in [
            (0x5500_2222_2220, (IBV_EVENT_QP_FATAL, queue_pairs[1])),
            (0x7f00_0000_0000, (IBV_EVENT_DEVICE_FATAL, 0x7f00_0000_0000)),
        ] {
            let qp = ptr::without_provenance_mut(given);
            let mut event = ibv_async_event {
                element: ibv_async_event_element { qp },
                event_type: IBV_EVENT_DEVICE_FATAL,
            };
            attribute(&mut event, queue_pairs.into_iter());
            assert_eq!((event.event_type, element(&event)), expected);
        }
    }
}
