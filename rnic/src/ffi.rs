//! libibverbs and librdmacm, loaded at run time.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, OsStr, c_void},
    fs::File,
    io,
    ops::Deref,
    os::{fd::IntoRawFd, unix::ffi::OsStrExt},
    ptr::{self, NonNull},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

use iwarp_engine::{PerProcess, Process};
pub(crate) use iwarp_verbs_sys::*;
use nix::{
    libc,
    sys::memfd::{MFdFlags, memfd_create},
};

use crate::error::Unavailable;

/// Checks that both libraries are there.
pub fn load_libraries() -> Result<(), Unavailable> {
    Library::load().map(drop)
}

/// The functions of both libraries, and the process that loaded them.
pub(crate) struct Library {
    functions: Functions,
    process: Process,
}

impl Deref for Library {
    type Target = Functions;

    #[inline]
    fn deref(&self) -> &Functions {
        &self.functions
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
        // SAFETY: it is a copy of librdmacm.
        let load_copy = |path| unsafe { Functions::load_with(path) };
        let functions = copy.as_deref().map_or_else(Functions::load, load_copy)?;
        if copy.is_none() {
            IN_ORIGINAL.store(functions.rdma_create_id as *mut c_void, Ordering::Relaxed);
        }
        Ok(Self { functions, process: Process::current() })
    }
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
