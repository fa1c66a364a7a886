//! What the names of `symbols.txt` lead to that have no function of their own.

use std::{ffi::c_void, sync::atomic::AtomicBool};

use nix::errno::Errno::EOPNOTSUPP;

use super::boundary::{Code, Convention};

/// A variable of libibverbs that providers refer to.
#[unsafe(export_name = "iwarp_verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn iwarp_stub_zero() -> isize {
    0
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_stub_null() -> *mut c_void {
    Convention::from_result(Err(EOPNOTSUPP))
}

/// Wide enough for those that return an `ssize_t`.
#[unsafe(no_mangle)]
extern "C" fn iwarp_stub_minus() -> isize {
    EOPNOTSUPP.set();
    -1
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_stub_code() -> Code {
    Convention::from_result(Err(EOPNOTSUPP))
}
