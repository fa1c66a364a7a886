//! What the objects of both libraries have in common.

use std::{ffi::c_int, io, ops::Deref, ptr::NonNull};

use iwarp_verbs_sys::{by_result, created};

/// An object, and the function that destroys it. Its owner drops what depends on it first.
pub(super) struct Object<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Object<T> {
    /// Takes what `function` returned.
    ///
    /// # Safety
    ///
    /// `raw` must be null, or a new object that `destroy` destroys.
    pub(super) unsafe fn new(
        function: &str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        Ok(Self { raw: called(function, created(raw))?, destroy })
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Like dropping it, with the result. An object that the device will not let go of is leaked.
    pub(super) fn destroy(self) -> io::Result<()> {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: it is live, and this is its last use.
        by_result(unsafe { (this.destroy)(this.as_ptr()) })
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it is live. No reference is kept across a call that changes it.
        unsafe { self.raw.as_ref() }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is live, and this is its last use.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// Names `function` in its error, which goes into the suite's report.
pub(super) fn called<T>(function: &str, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{function}: {error}")))
}

/// Whether a call on a descriptor that does not block found an event.
pub(super) fn found(function: &str, result: c_int) -> io::Result<bool> {
    match iwarp_verbs_sys::by_errno(result) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        other => called(function, other).map(|()| true),
    }
}
