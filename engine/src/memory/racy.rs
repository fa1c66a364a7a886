//! Access to bytes that another thread, or a device, may be changing.
//!
//! No reference to them is ever made. A race may tear a copy, and is never undefined behaviour.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    ptr::NonNull,
    sync::{
        Mutex,
        atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering, fence},
    },
};

use crate::fork::PerProcess;

/// Copies `len` bytes from `from`, which others may be writing. The caller's later reads see all that
/// was written before what this one saw.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes, and the two must not overlap.
#[inline]
pub unsafe fn read_racy(from: NonNull<u8>, to: *mut u8, len: usize) {
    // SAFETY: that is the caller's promise.
    unsafe { copy(from.as_ptr(), to, len) };
    fence(Ordering::Acquire);
}

/// Copies `bytes` to `to`, which others may be reading or writing. The last aligned word is stored last
/// and whole, so whoever spins on it, or on the last byte, and sees it change has all the rest too.
///
/// # Safety
///
/// `to` must be writable for as many bytes, and no reference to those may exist.
#[inline]
pub unsafe fn write_racy(to: NonNull<u8>, bytes: &[u8]) {
    let end = to.addr().get() + bytes.len();
    macro_rules! end_with {
        ($($atomic:ty: $word:ty),*) => {$(
            if let Some((rest, last)) = bytes.split_last_chunk().filter(|_| end.is_multiple_of(size_of::<$word>())) {
                // SAFETY: both lie within the range that the caller vouches for, and the word is aligned.
                return unsafe {
                    copy(rest.as_ptr(), to.as_ptr(), rest.len());
                    let word = <$atomic>::from_ptr(to.as_ptr().add(rest.len()).cast());
                    word.store(<$word>::from_ne_bytes(*last), Ordering::Release);
                };
            }
        )*};
    }
    fence(Ordering::Release);
    end_with!(AtomicU64: u64, AtomicU32: u32, AtomicU16: u16, AtomicU8: u8);
}

/// Replaces the word at `at` with what `update` makes of it, and gives the value before.
///
/// # Safety
///
/// As for [`write_racy`], for 8 bytes.
pub(super) unsafe fn update_racy(at: NonNull<u8>, update: impl Fn(u64) -> u64) -> u64 {
    if at.cast::<AtomicU64>().is_aligned() {
        // SAFETY: it is aligned, and the caller vouches for the rest.
        let word = unsafe { AtomicU64::from_ptr(at.as_ptr().cast()) };
        return word.update(Ordering::SeqCst, Ordering::SeqCst, update);
    }
    // An aligned tagged offset need not be an aligned address. All atomics on such a word come here.
    static UNALIGNED: PerProcess<Mutex<()>> = PerProcess::new();
    let (_alone, mut word) = (UNALIGNED.get().lock(), [0; 8]);
    // SAFETY: that is the caller's promise.
    unsafe {
        read_racy(at, word.as_mut_ptr(), word.len());
        write_racy(at, &update(u64::from_ne_bytes(word)).to_ne_bytes());
    }
    u64::from_ne_bytes(word)
}

/// The C library's `memcpy`, where the compiler cannot recognise it and so assumes nothing of it. What
/// the machine then does is a run of relaxed atomic loads and stores, for which Rust has no call yet.
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        nix::libc::memcpy;
    // SAFETY: the static is initialised, and the callers vouch for the ranges.
    unsafe { (&raw const MEMCPY).read_volatile()(to.cast(), from.cast(), len) };
}
