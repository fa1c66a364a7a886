//! The few files by which programs judge whether a device is usable. The kernel has none for ours, so
//! these functions of the C library are given a stand-in for each, and leave every other path alone.
//!
//! Any program may call them, from an allocator or a signal handler too. So for other paths they only
//! compare the name, and do not look at the settings.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int, c_uint, c_void},
    fs,
    mem::{self, MaybeUninit},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    ptr,
    sync::OnceLock,
};

use libc::AT_FDCWD;
use nix::errno::Errno;

use super::boundary::guard;
use crate::{
    device::attributes::{self, NAME},
    settings::Settings,
};

unsafe extern "C" {
    /// `realpath` by another name, which fails if `room` is less than `PATH_MAX`.
    fn __realpath_chk(path: *const c_char, out: *mut c_char, room: usize) -> *mut c_char;
}

/// Calls the definition of a function that ours hides, or gives `failure` if there is none.
macro_rules! next {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty, $failure:expr) => {{
        static NEXT: OnceLock<usize> = OnceLock::new();
        let find = || libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()).expose_provenance();
        let address = ptr::with_exposed_provenance::<c_void>(*NEXT.get_or_init(find));
        match mem::transmute::<*const c_void, Option<unsafe extern "C" fn($($type),*) -> $result>>(address) {
            Some(function) => function($($argument),*),
            None => {
                Errno::ENOSYS.set();
                $failure
            }
        }
    }};
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { libc::faccessat(AT_FDCWD, stand_in(path), mode, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_stat(path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { libc::fstatat(AT_FDCWD, stand_in(path), out, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_stat64(path: *const c_char, out: *mut libc::stat64) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { libc::fstatat64(AT_FDCWD, stand_in(path), out, 0) }
}

/// What `stat` compiles to before glibc 2.33. Only one version of the structure is in use.
#[unsafe(export_name = "iwarp___xstat")]
unsafe extern "C" fn xstat(_: c_int, path: *const c_char, out: *mut libc::stat) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { iwarp_stat(path, out) }
}

#[unsafe(export_name = "iwarp___xstat64")]
unsafe extern "C" fn xstat64(_: c_int, path: *const c_char, out: *mut libc::stat64) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { iwarp_stat64(path, out) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_statx(
    folder: c_int,
    path: *const c_char,
    flags: c_int,
    mask: c_uint,
    out: *mut c_void,
) -> c_int {
    // SAFETY: the contract is the same, and so is the signature.
    unsafe {
        next!(c"statx"(folder => c_int, stand_in(path) => *const c_char, flags => c_int,
            mask => c_uint, out => *mut c_void) -> c_int, -1)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_opendir(path: *const c_char) -> *mut libc::DIR {
    // SAFETY: the contract is the same, and so is the signature.
    unsafe { next!(c"opendir"(stand_in(path) => *const c_char) -> *mut libc::DIR, ptr::null_mut()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_realpath(path: *const c_char, out: *mut c_char) -> *mut c_char {
    // SAFETY: the contract is the same: `out` is null, or has that much room.
    unsafe { __realpath_chk(stand_in(path), out, libc::PATH_MAX as usize) }
}

/// What to use in place of `path`.
///
/// # Safety
///
/// It must be null, or a C string.
unsafe fn stand_in(path: *const c_char) -> *const c_char {
    // SAFETY: the caller says so.
    let given = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let under = |folder: &[u8]| given?.strip_prefix(folder)?.strip_prefix(NAME.as_bytes());
    let found = match (under(b"/dev/infiniband/"), under(b"/sys/class/infiniband/")) {
        // UCX and Mooncake want a character device that they may read and write.
        (Some(b""), _) => Some(c"/dev/null"),
        // Mooncake wants the bus, and this is where Linux has its own software devices.
        (_, Some(b"/../..")) => Some(c"/sys/devices/virtual"),
        // rdma-core's tests list this.
        (_, Some(b"/device/net" | b"/device/net/")) => interfaces(),
        _ => None,
    };
    found.map_or(path, CStr::as_ptr)
}

/// A folder whose one entry is named for the device's interface. It is made beside this library.
fn interfaces() -> Option<&'static CStr> {
    static FOLDER: OnceLock<Option<CString>> = OnceLock::new();
    let make = || {
        let name = attributes::interface(Settings::get().ok()?.address)?;
        let mut info = MaybeUninit::uninit();
        // SAFETY: a success fills `info`, with a name that lasts as long as the library.
        let library = unsafe {
            let found = libc::dladdr((&raw const FOLDER).cast(), info.as_mut_ptr()) != 0;
            found.then(|| CStr::from_ptr(info.assume_init().dli_fname))?
        };
        let folder = Path::new(OsStr::from_bytes(library.to_bytes())).with_file_name("net");
        let folder = folder.join(&name);
        fs::create_dir_all(folder.join(name)).ok()?;
        CString::new(folder.into_os_string().into_vec()).ok()
    };
    guard(|| Ok(FOLDER.get_or_init(make))).ok()?.as_deref()
}
