//! Crossing from C and back: panics, cancellation, `errno`, and blocking.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    os::fd::RawFd,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use nix::{Result, errno::Errno};

use crate::exit::IN_CALL;

/// How a function reports failure. All of them set `errno` too.
pub(super) trait Convention {
    type Success;

    fn from_result(result: Result<Self::Success>) -> Self;
}

/// Zero, or the error number.
#[repr(transparent)]
pub(super) struct Code(pub(super) c_int);

/// Zero, or -1.
#[repr(transparent)]
pub(super) struct Minus(pub(super) c_int);

/// Where to put a result.
pub(super) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, former: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

/// Runs the body of a function that never waits for a peer.
#[inline(always)]
pub(super) fn call<R: Convention>(body: impl FnOnce() -> Result<R::Success>) -> R {
    R::from_result(guard(body))
}

/// Runs `body` so that nothing unwinds out of it or through it. Cancellation would, from any system
/// call, and would abort the process.
#[inline(always)]
pub(super) fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut state = 0;
    // SAFETY: `state` is there to be written.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = IN_CALL.with(
        #[inline(always)]
        |in_call| {
            let outer = in_call.replace(true);
            let result = catch_unwind(AssertUnwindSafe(body));
            in_call.set(outer);
            result.unwrap_or(Err(Errno::EIO))
        },
    );
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// Reads tokens from `fd` until `take` gives something. The read can be cancelled, which unwinds this
/// frame and its callers. So those hold only what is `Copy`, and are `extern "C-unwind"`.
pub(super) fn block<T: Copy>(fd: RawFd, take: impl Fn() -> Result<Option<T>> + Copy) -> Result<T> {
    loop {
        let mut token = 0u64;
        // SAFETY: `token` is there to be written.
        Errno::result(unsafe { read(fd, (&raw mut token).cast(), size_of::<u64>()) })?;
        if let Some(value) = guard(take)? {
            return Ok(value);
        }
    }
}

/// A pointer that must not be null.
#[inline]
pub(super) fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(Errno::EINVAL)
}

pub(super) fn put<T>(out: Out<'_, T>, value: T) -> Result<()> {
    given(out).map(|out| _ = out.write(value))
}

/// Fills a structure of `len` bytes, which may be older or newer than `T`.
///
/// # Safety
///
/// `out` must be null, or have room for `len` bytes.
pub(super) unsafe fn put_sized<T>(out: *mut T, len: usize, value: T) -> Result<()> {
    let out = given(ptr::NonNull::new(out))?.cast::<u8>();
    // SAFETY: neither goes beyond `len`, nor the copy beyond `value`.
    unsafe {
        out.write_bytes(0, len);
        out.as_ptr().copy_from((&raw const value).cast(), len.min(size_of::<T>()));
    }
    Ok(())
}

/// A C array, which may be null if it is empty.
///
/// # Safety
///
/// Unless it is null, `start` must point to `len` elements that outlast the slice.
#[inline]
pub(super) unsafe fn array<'a, T>(start: *const T, len: impl TryInto<usize>) -> Result<&'a [T]> {
    match len.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller says so.
        Ok(len) if !start.is_null() => Ok(unsafe { slice::from_raw_parts(start, len) }),
        _ => Err(Errno::EINVAL),
    }
}

impl Convention for Code {
    type Success = ();

    #[inline]
    fn from_result(result: Result<()>) -> Self {
        Self(result.inspect_err(|errno| errno.set()).err().map_or(0, |errno| errno as c_int))
    }
}

impl Convention for Minus {
    type Success = ();

    fn from_result(result: Result<()>) -> Self {
        Self(c_int::from_result(result.map(|()| 0)))
    }
}

/// A number, or -1.
impl Convention for c_int {
    type Success = Self;

    #[inline]
    fn from_result(result: Result<Self>) -> Self {
        result.inspect_err(|errno| errno.set()).unwrap_or(-1)
    }
}

/// An object, or null.
impl<T> Convention for *mut T {
    type Success = Self;

    fn from_result(result: Result<Self>) -> Self {
        result.inspect_err(|errno| errno.set()).unwrap_or(ptr::null_mut())
    }
}

impl Convention for () {
    type Success = ();

    fn from_result(result: Result<()>) {
        Code::from_result(result);
    }
}
