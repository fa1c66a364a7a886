//! libibverbs and librdmacm, loaded at run time.
#![allow(unsafe_code)]

#[cfg(test)]
mod layout;
mod types;

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    io,
    os::fd::BorrowedFd,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    libc::sockaddr,
};
pub(super) use types::*;

use crate::Reason;

macro_rules! functions {
    ($($file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// The functions of both libraries. Those that the headers inline are in [`ibv_context_ops`].
        pub(super) struct Library {
            $($(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        impl Library {
            fn open() -> Result<Self, libloading::Error> {
                $(
                    // SAFETY: rdma-core's initialisers are harmless. The library is never unloaded.
                    let file = std::mem::ManuallyDrop::new(unsafe { libloading::Library::new($file) }?);
                    // SAFETY: the signature is the header's, which is that of the default version.
                    $(let $name = *unsafe { file.get(stringify!($name)) }?;)*
                )*
                Ok(Self { $($($name,)*)* })
            }
        }
    };
}

functions! {
    "libibverbs.so.1" {
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut c_void;
        fn ibv_dealloc_pd(*mut c_void) -> c_int;
        fn ibv_reg_mr(*mut c_void, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut c_void;
        fn ibv_destroy_cq(*mut c_void) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut c_void, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut c_void, c_uint);
        fn ibv_create_srq(*mut c_void, *mut ibv_srq_init_attr) -> *mut c_void;
        fn ibv_destroy_srq(*mut c_void) -> c_int;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_wc_status_str(c_uint) -> *const c_char;
        fn ibv_event_type_str(c_uint) -> *const c_char;
    }
    "librdmacm.so.1" {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_migrate_id(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const sockaddr) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_create_qp(*mut rdma_cm_id, *mut c_void, *mut ibv_qp_init_attr) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
}

impl Library {
    /// The libraries, which are loaded by the first call.
    pub(super) fn load() -> Result<&'static Self, Reason> {
        static LIBRARY: OnceLock<Result<Library, Arc<str>>> = OnceLock::new();
        let explain =
            |error: libloading::Error| error.source().unwrap_or(&error).to_string().into();
        let loaded = LIBRARY.get_or_init(|| Self::open().map_err(explain));
        loaded.as_ref().map_err(|cause| Reason::NoLibrary(cause.clone()))
    }

    pub(super) fn status_name(&self, status: c_uint) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }

    pub(super) fn event_name(&self, event: c_uint) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_event_type_str)(event)) }.to_string_lossy().into()
    }
}

/// The result of a call that fails with -1 and `errno`.
pub(super) fn by_errno(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The result of a call that returns its error number. Providers differ on the sign, and siw's
/// doorbell follows the other convention.
#[inline]
pub(super) fn by_result(result: c_int) -> io::Result<()> {
    match result {
        0 | -1 => by_errno(result),
        _ => Err(io::Error::from_raw_os_error(result.saturating_abs())),
    }
}

/// The result of a call that fails with a null pointer and `errno`.
pub(super) fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}
