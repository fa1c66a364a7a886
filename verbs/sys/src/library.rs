//! What a caller of libibverbs and librdmacm needs: their functions, loaded at run time, and their
//! three ways to report an error.

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io,
    mem::ManuallyDrop,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::{self, NonNull},
};

use libc::{sockaddr, sockaddr_storage};
use socket2::{SockAddr, SockAddrStorage};

use crate::{cm::*, device::*, objects::*};

macro_rules! functions {
    ($($file:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// Functions of both libraries. Those that the headers inline are in [`ibv_context_ops`].
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct Functions {
            $($(
                #[doc = concat!("C's `", stringify!($name), "`.")]
                pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,
            )*)*
        }

        impl Functions {
            unsafe fn open($($file: &str),*) -> Result<Self, libloading::Error> {
                $(
                    // SAFETY: rdma-core's initialisers are harmless. The library is never unloaded.
                    let file = ManuallyDrop::new(unsafe { libloading::Library::new($file) }?);
                    // SAFETY: the signature is the header's, which is that of the default version.
                    $(let $name = *unsafe { file.get(stringify!($name)) }?;)*
                )*
                Ok(Self { $($($name,)*)* })
            }
        }
    };
}

functions! {
    verbs {
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_wc_status_str(c_uint) -> *const c_char;
        fn ibv_event_type_str(c_uint) -> *const c_char;
    }
    cm {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        fn rdma_destroy_qp(*mut rdma_cm_id);
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        fn rdma_event_str(c_uint) -> *const c_char;
    }
}

impl Functions {
    /// Loads both libraries for good, or gives the loader's reason why not.
    pub fn load() -> Result<Self, String> {
        // SAFETY: that is librdmacm.
        unsafe { Self::load_with("librdmacm.so.1") }
    }

    /// Like [`load`](Self::load), with librdmacm from the file `cm`.
    ///
    /// # Safety
    ///
    /// The file must be a librdmacm.
    pub unsafe fn load_with(cm: &str) -> Result<Self, String> {
        // SAFETY: the caller's promise.
        let opened = unsafe { Self::open("libibverbs.so.1", cm) };
        opened.map_err(|error| error.source().unwrap_or(&error).to_string())
    }

    /// The name of a completion's status.
    pub fn status_name(&self, status: c_uint) -> String {
        name(self.ibv_wc_status_str, status)
    }

    /// The name of an asynchronous event.
    pub fn event_name(&self, event: c_uint) -> String {
        name(self.ibv_event_type_str, event)
    }

    /// The name of an event of the connection manager.
    pub fn cm_event_name(&self, event: c_uint) -> String {
        name(self.rdma_event_str, event)
    }
}

impl rdma_conn_param {
    /// The private data.
    ///
    /// # Safety
    ///
    /// It must be null, or readable for as long as `self` is borrowed.
    pub unsafe fn private_data(&self) -> &[u8] {
        let bytes =
            ptr::slice_from_raw_parts(self.private_data.cast(), self.private_data_len.into());
        // SAFETY: the caller's promise.
        unsafe { bytes.as_ref() }.unwrap_or_default()
    }
}

/// An address of an identifier, if it has that one yet.
pub fn socket_addr(raw: sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: the storage is a `sockaddr_storage`, and all of it is initialised.
    unsafe {
        *storage.view_as() = raw;
        SockAddr::new(storage, len).as_socket()
    }
}

/// Has the calls that take events from `fd` fail rather than wait.
pub fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the command takes a number.
    by_errno(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) })
}

/// The result of a call that fails with -1 and `errno`.
pub fn by_errno(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The result of a call that returns its error number. Providers differ on the sign, and siw's
/// doorbell follows the other convention.
#[inline]
pub fn by_result(result: c_int) -> io::Result<()> {
    match result {
        0 | -1 => by_errno(result),
        _ => Err(io::Error::from_raw_os_error(result.saturating_abs())),
    }
}

/// The result of a call that fails with a null pointer and `errno`.
pub fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

fn name(of: unsafe extern "C" fn(c_uint) -> *const c_char, number: c_uint) -> String {
    // SAFETY: each of these functions gives a static string for any number.
    unsafe { CStr::from_ptr(of(number)) }.to_string_lossy().into()
}
