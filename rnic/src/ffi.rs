//! libibverbs and librdmacm, loaded at run time.
#![allow(unsafe_code)]

use std::{
    error::Error as _,
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    fs::File,
    io,
    mem::ManuallyDrop,
    os::{
        fd::{BorrowedFd, IntoRawFd},
        unix::ffi::OsStrExt,
    },
    ptr::{self, NonNull},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

use iwarp_engine::{PerProcess, Process};
pub(crate) use iwarp_verbs_sys::*;
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    libc::{self, sockaddr},
    sys::memfd::{MFdFlags, memfd_create},
};

use crate::error::Unavailable;

/// Checks that both libraries are there.
pub fn load_libraries() -> Result<(), Unavailable> {
    Library::load().map(drop)
}

macro_rules! functions {
    ($($file:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// The functions of both libraries. Those that the headers inline are in [`ibv_context_ops`].
        pub(crate) struct Library {
            $($(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
            process: Process,
        }

        impl Library {
            fn open($($file: &str),*) -> Result<Self, libloading::Error> {
                $(
                    // SAFETY: rdma-core's initialisers are harmless. The library is never unloaded.
                    let file = ManuallyDrop::new(unsafe { libloading::Library::new($file) }?);
                    // SAFETY: the signature is the header's, which is that of the default version.
                    $(let $name = *unsafe { file.get(stringify!($name)) }?;)*
                )*
                Ok(Self { $($($name,)*)* process: Process::current() })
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
    /// The libraries, which are loaded by the first call in each process.
    pub(crate) fn load() -> Result<&'static Self, Unavailable> {
        static LIBRARY: PerProcess<OnceLock<Result<Library, Arc<str>>>> = PerProcess::new();
        let loaded = LIBRARY.get().get_or_init(Self::open_for_process);
        loaded.as_ref().map_err(|cause| Unavailable::NoLibrary(cause.clone()))
    }

    /// Whether a parent process loaded it. What was made through it is then the parent's: the child
    /// shares the descriptors, so destroying an object would destroy it for both.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.process.is_ancestor()
    }

    /// librdmacm opens each device once, and keeps it in a global. A forked child that used that
    /// would share the parent's context and take its events, so it loads a copy with its own globals.
    fn open_for_process() -> Result<Self, Arc<str>> {
        static IN_ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        let copy = NonNull::new(IN_ORIGINAL.load(Ordering::Relaxed)).map(copy_library).transpose();
        let copy = copy.map_err(|cause| format!("copying librdmacm after a fork: {cause}"))?;
        let library = Self::open("libibverbs.so.1", copy.as_deref().unwrap_or("librdmacm.so.1"))
            .map_err(|error| error.source().unwrap_or(&error).to_string())?;
        if copy.is_none() {
            IN_ORIGINAL.store(library.rdma_create_id as *mut c_void, Ordering::Relaxed);
        }
        Ok(library)
    }

    pub(crate) fn status_name(&self, status: c_uint) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }

    pub(crate) fn event_name(&self, event: c_uint) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { CStr::from_ptr((self.ibv_event_type_str)(event)) }.to_string_lossy().into()
    }
}

/// The result of a call that fails with -1 and `errno`.
pub(crate) fn by_errno(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The result of a call that returns its error number. Providers differ on the sign, and siw's
/// doorbell follows the other convention.
#[inline]
pub(crate) fn by_result(result: c_int) -> io::Result<()> {
    match result {
        0 | -1 => by_errno(result),
        _ => Err(io::Error::from_raw_os_error(result.saturating_abs())),
    }
}

/// The result of a call that fails with a null pointer and `errno`.
pub(crate) fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}

#[inline]
pub(crate) fn flag(set: bool, flag: u32) -> u32 {
    if set { flag } else { 0 }
}

/// The path of a new copy of the loaded library that holds `symbol`.
fn copy_library(symbol: NonNull<c_void>) -> io::Result<String> {
    // SAFETY: zeros are a valid `Dl_info`, and the name lasts while the library is loaded: for good.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(symbol.as_ptr(), &mut info) == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())
    };
    let mut copy = File::from(memfd_create(c"librdmacm", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut File::open(path)?, &mut copy)?;
    // It stays open: the loader knows a library by its path, so a grandchild's must differ.
    Ok(format!("/proc/self/fd/{}", copy.into_raw_fd()))
}
