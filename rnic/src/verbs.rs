//! Owners of libibverbs' objects. Each holds what must outlive it, so that they go in the right order.
//!
//! In a forked child, dropping one destroys nothing.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_uint},
    io,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::libc::{self, EBUSY, EFAULT, EIO, ETIMEDOUT};

use crate::{
    cm::Id,
    device::{FirstError, Rnic},
    error::{Error, Result},
    ffi::*,
};

/// A protection domain.
pub(crate) struct Pd {
    raw: NonNull<ibv_pd>,
    pub(crate) device: Arc<Rnic>,
}

/// A registration. The device loses its access when this is dropped.
pub(crate) struct Mr {
    raw: NonNull<ibv_mr>,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pd: Arc<Pd>,
}

/// A completion queue, with a channel of its own.
pub(crate) struct Cq {
    /// Null only while it is being made.
    raw: *mut ibv_cq,
    channel: NonNull<ibv_comp_channel>,
    /// The last batch. It is kept here so that an empty poll has nothing to initialise.
    pub(crate) polled: [ibv_wc; POLL_BATCH],
    /// A poll has failed.
    broken: bool,
    device: Arc<Rnic>,
}

/// A shared receive queue.
pub(crate) struct Srq {
    raw: NonNull<ibv_srq>,
    pd: Arc<Pd>,
}

/// A queue pair. Once it is dropped, the device touches nothing that was posted to it.
pub(crate) struct Qp {
    raw: NonNull<ibv_qp>,
    pub(crate) max_inline: usize,
    pub(crate) id: Id,
    pub(crate) cq: Cq,
    error: FirstError,
    _srq: Option<Arc<Srq>>,
    pd: Arc<Pd>,
}

pub(crate) const POLL_BATCH: usize = 16;

/// The inline sizes to try, since no query tells: siw's limit, the X722's, and none.
const INLINE_SIZES: [u32; 3] = [80, 48, 0];

/// How long a device may take over a reset, and how often it is asked meanwhile.
const RESET_TIME: Duration = Duration::from_secs(60);
const RESET_POLL: Duration = Duration::from_millis(10);

macro_rules! thread_safe {
    ($($type:ty),*) => {$(
        // SAFETY: libibverbs ties no object to a thread.
        unsafe impl Send for $type {}
        // SAFETY: libibverbs locks its objects itself.
        unsafe impl Sync for $type {}
    )*};
}

thread_safe!(Pd, Mr, Cq, Srq, Qp);

impl Pd {
    pub(crate) fn new(device: &Arc<Rnic>) -> io::Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = created(unsafe { (device.library.ibv_alloc_pd)(device.context()) })?;
        Ok(Arc::new(Self { raw, device: device.clone() }))
    }

    /// # Safety
    ///
    /// For as long as the result lives, the device must be free to use `bytes` as remote `access`
    /// allows. Local access happens only through posts, which answer for it.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        bytes: NonNull<[u8]>,
        access: c_uint,
    ) -> Result<Mr> {
        let register = self.device.library.ibv_reg_mr;
        // SAFETY: the domain is live, and the caller vouches for the memory.
        let raw = created(unsafe {
            register(self.raw.as_ptr(), bytes.as_ptr().cast(), bytes.len(), access)
        })
        .map_err(|cause| {
            let hint = match cause.raw_os_error() {
                Some(EFAULT) => " (Linux lets no device write to a shared mapping of a file)",
                _ => "",
            };
            Error::pinning(&format!("registering {} bytes{hint}", bytes.len()), cause)
        })?;
        // SAFETY: it was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Mr { raw, lkey, rkey, pd: self.clone() })
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if !self.device.library.is_inherited() {
            // SAFETY: all that is in the domain holds it, and so has gone.
            unsafe { (self.device.library.ibv_dealloc_pd)(self.raw.as_ptr()) };
        }
    }
}

impl Mr {
    pub(crate) fn is_inherited(&self) -> bool {
        self.pd.device.library.is_inherited()
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: it is live until the call succeeds.
        require_released(&self.pd.device, "a registration", || unsafe {
            (self.pd.device.library.ibv_dereg_mr)(self.raw.as_ptr())
        });
    }
}

impl Cq {
    pub(crate) fn new(device: &Arc<Rnic>, entries: usize) -> io::Result<Self> {
        let (library, context) = (device.library, device.context());
        // SAFETY: the device is open.
        let channel = created(unsafe { (library.ibv_create_comp_channel)(context) })?;
        let mut cq = Self {
            raw: ptr::null_mut(),
            channel,
            polled: Default::default(),
            broken: false,
            device: device.clone(),
        };
        set_nonblocking(cq.as_fd())?;
        let entries = entries.try_into().unwrap_or(c_int::MAX);
        // SAFETY: the channel is this device's.
        let raw = unsafe {
            (library.ibv_create_cq)(context, entries, ptr::null_mut(), channel.as_ptr(), 0)
        };
        cq.raw = created(raw)?.as_ptr();
        Ok(cq)
    }

    /// Takes the next completions into `polled`, and gives their number.
    #[inline]
    pub(crate) fn poll(&mut self) -> io::Result<usize> {
        // A failed poll may have swallowed completions, and later ones would be taken for those.
        if self.broken {
            return Ok(0);
        }
        let room = self.polled.as_mut_ptr();
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { (self.device.ops.poll_cq)(self.raw, POLL_BATCH as c_int, room) };
        self.broken = count < 0;
        usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(EIO))
    }

    /// Asks for an event with the next completion.
    pub(crate) fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        by_result(unsafe { (self.device.ops.req_notify_cq)(self.raw, 0) })
    }

    /// Takes and acknowledges an event. Gives whether there was one.
    pub(crate) fn take_event(&self) -> bool {
        let (library, mut cq, mut context) =
            (self.device.library, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and serves this queue alone.
        unsafe {
            let taken =
                (library.ibv_get_cq_event)(self.channel.as_ptr(), &mut cq, &mut context) == 0;
            if taken {
                (library.ibv_ack_cq_events)(cq, 1);
            }
            taken
        }
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let library = self.device.library;
        // SAFETY: its queue pair has gone, and its events are acknowledged.
        unsafe {
            if library.is_inherited() {
                libc::close(self.channel.as_ref().fd);
            } else if self.raw.is_null() || (library.ibv_destroy_cq)(self.raw) == 0 {
                (library.ibv_destroy_comp_channel)(self.channel.as_ptr());
            }
        }
    }
}

impl Srq {
    pub(crate) fn new(pd: &Arc<Pd>, depth: usize) -> io::Result<Arc<Self>> {
        let mut attributes = ibv_srq_init_attr {
            attr: ibv_srq_attr {
                max_wr: depth.max(1) as u32,
                max_sge: pd.device.limits.sges as u32,
                srq_limit: 0,
            },
            ..Default::default()
        };
        // SAFETY: the domain is live.
        let raw = created(unsafe {
            (pd.device.library.ibv_create_srq)(pd.raw.as_ptr(), &mut attributes)
        })?;
        Ok(Arc::new(Self { raw, pd: pd.clone() }))
    }

    /// # Safety
    ///
    /// The memory must be the device's until the receive completes or the queue is destroyed.
    #[inline]
    pub(crate) unsafe fn post(&self, mut receive: ibv_recv_wr) -> io::Result<()> {
        let post = self.pd.device.ops.post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is live, and the caller vouches for the memory.
        by_result(unsafe { post(self.raw.as_ptr(), &mut receive, &mut ptr::null_mut()) })
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, and so have gone.
        require_released(&self.pd.device, "a shared receive queue", || unsafe {
            (self.pd.device.library.ibv_destroy_srq)(self.raw.as_ptr())
        });
    }
}

impl Qp {
    /// A queue pair on `id`, which must be bound to the device of `pd`.
    pub(crate) fn new(
        id: Id,
        pd: &Arc<Pd>,
        (sends, receives): (usize, usize),
        srq: Option<Arc<Srq>>,
    ) -> io::Result<Self> {
        let cq = Cq::new(&pd.device, sends + receives)?;
        let sges = pd.device.limits.sges as u32;
        let create = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr {
                send_cq: cq.raw,
                recv_cq: cq.raw,
                srq: srq.as_ref().map_or(ptr::null_mut(), |srq| srq.raw.as_ptr()),
                cap: ibv_qp_cap {
                    max_send_wr: sends as u32,
                    max_recv_wr: if srq.is_some() { 0 } else { receives as u32 },
                    max_send_sge: sges,
                    max_recv_sge: sges,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: all of these are live. librdmacm checks that they are of one device.
            by_errno(unsafe {
                (id.library().rdma_create_qp)(id.as_ptr(), pd.raw.as_ptr(), &mut attributes)
            })
            .map(|()| max_inline_data as usize)
        };
        let [most, less, none] = INLINE_SIZES;
        let _turnover = pd.device.lock_turnover();
        let max_inline = create(most).or_else(|_| create(less)).or_else(|_| create(none))?;
        // SAFETY: the identifier is live.
        let raw = created(unsafe { (*id.as_ptr()).qp })?;
        let error = pd.device.watch(raw);
        Ok(Self { raw, max_inline, id, cq, error, _srq: srq, pd: pd.clone() })
    }

    /// Its first error event, among all that have come by now.
    pub(crate) fn error_event(&self) -> Option<c_uint> {
        self.pd.device.take_events();
        self.error.get().copied()
    }

    /// Posts `list`, which is not empty, with one call. After an error, any part may be posted.
    ///
    /// # Safety
    ///
    /// The memory must be the device's until its request is known to be over, or the queue pair is
    /// dropped.
    #[inline]
    pub(crate) unsafe fn post_sends(&self, list: &mut [ibv_send_wr]) -> io::Result<()> {
        let first = list.as_mut_ptr();
        // SAFETY: the links stay within the list, and the caller vouches for the memory.
        by_result(unsafe {
            for next in 1..list.len() {
                (*first.add(next - 1)).next = first.add(next);
            }
            (self.pd.device.ops.post_send)(self.raw.as_ptr(), first, &mut ptr::null_mut())
        })
    }

    /// # Safety
    ///
    /// As for [`post_sends`](Self::post_sends).
    #[inline]
    pub(crate) unsafe fn post_receive(&self, mut receive: ibv_recv_wr) -> io::Result<()> {
        let post = self.pd.device.ops.post_recv;
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        by_result(unsafe { post(self.raw.as_ptr(), &mut receive, &mut ptr::null_mut()) })
    }

    /// Has the device send a Terminate: that is what iWARP drivers make of this state.
    pub(crate) fn terminate(&self) {
        self.enter(IBV_QPS_SQE);
    }

    /// Has the device drop the connection, and flush what is posted.
    pub(crate) fn stop(&self) {
        self.enter(IBV_QPS_ERR);
    }

    fn enter(&self, qp_state: c_uint) {
        let mut attributes = ibv_qp_attr { qp_state, ..Default::default() };
        // SAFETY: it is live. The call fails only if it is in that state or beyond already.
        unsafe {
            (self.id.library().ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, IBV_QP_STATE)
        };
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if self.id.library().is_inherited() {
            return;
        }
        _ = self.id.await_call();
        let _turnover = self.pd.device.lock_turnover();
        // SAFETY: this is what `rdma_destroy_qp` does, but that hides the result.
        require_released(&self.pd.device, "a queue pair", || unsafe {
            (*self.id.as_ptr()).qp = ptr::null_mut();
            (self.id.library().ibv_destroy_qp)(self.raw.as_ptr())
        });
        self.pd.device.unwatch(self.raw, &self.error);
    }
}

/// Memory is about to go back to safe code, so there is no way on if the device may still write it.
fn require_released(device: &Rnic, what: &str, destroy: impl FnMut() -> c_int) {
    if !device.library.is_inherited()
        && let Err(error) = release(destroy, || device.is_gone(), RESET_TIME)
    {
        eprintln!("iwarp: the RDMA device will not release {what}: {error}");
        std::process::abort();
    }
}

/// Calls `destroy` until the device has let go, as one that `is_gone` has. irdma times out as a reset
/// begins, and is busy until the kernel has taken the device away.
fn release(
    mut destroy: impl FnMut() -> c_int,
    is_gone: impl Fn() -> bool,
    patience: Duration,
) -> io::Result<()> {
    let mut first_refusal = None;
    while let Err(error) = by_result(destroy()) {
        // No code proves it: a live irdma gives EIO for a command that failed.
        if is_gone() {
            break;
        }
        let passing = matches!(error.raw_os_error(), Some(EBUSY | ETIMEDOUT | EIO));
        if !passing || first_refusal.get_or_insert_with(Instant::now).elapsed() >= patience {
            return Err(error);
        }
        thread::sleep(RESET_POLL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use nix::libc::{EINVAL, ENODEV};

    use super::*;

    #[test]
    fn a_release_waits_out_a_reset() {
        for end in [0, EIO, ENODEV] {
            let results = RefCell::new([ETIMEDOUT, EBUSY, end].into_iter());
            let is_gone = || end != 0 && results.borrow().len() == 0;
            release(|| results.borrow_mut().next().unwrap(), is_gone, RESET_TIME).unwrap();
            assert_eq!(results.borrow().len(), 0);
        }
    }

    #[test]
    fn a_release_fails_if_a_live_device_refuses() {
        for (result, patience) in [(EBUSY, RESET_POLL), (EIO, RESET_POLL), (EINVAL, Duration::MAX)]
        {
            let error = release(|| result, || false, patience).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(result));
        }
    }
}
