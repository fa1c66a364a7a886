//! Telling what this process made from what it inherited.
//!
//! A forked child shares its parent's sockets and epoll instances, has none of its threads, and may
//! find any lock held for good. So it must leave inherited objects alone.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsRawFd, RawFd},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering},
    },
};

use nix::sys::socket::{Shutdown, shutdown};

/// The process that made an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

/// A static of which each process, parent or child, has its own.
#[derive(Debug)]
pub struct PerProcess<T>(AtomicPtr<(Process, T)>);

/// Ends a socket that a child may hold a copy of, which closing it would not. It must be dropped before
/// the socket is.
#[derive(Debug)]
pub(crate) struct Hangup(RawFd, Process);

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);
static HAS_FORKED: AtomicBool = AtomicBool::new(false);

impl Process {
    /// This process.
    pub fn current() -> Self {
        static HANDLERS: OnceLock<()> = OnceLock::new();
        extern "C" fn in_parent() {
            HAS_FORKED.store(true, Ordering::Relaxed);
        }
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Ordering::Relaxed);
        }
        HANDLERS.get_or_init(|| {
            // SAFETY: the handlers only store to atomics, which is safe even in a signal handler.
            unsafe { nix::libc::pthread_atfork(Some(in_parent), None, Some(in_child)) };
        });
        Self(DEPTH.load(Ordering::Relaxed))
    }

    /// Whether it is an ancestor of this process, so that what it made is inherited.
    #[inline(always)]
    pub fn is_ancestor(self) -> bool {
        self.0 != DEPTH.load(Ordering::Relaxed)
    }
}

impl Hangup {
    pub(crate) fn of(socket: &impl AsRawFd) -> Self {
        Self(socket.as_raw_fd(), Process::current())
    }
}

impl Drop for Hangup {
    fn drop(&mut self) {
        if HAS_FORKED.load(Ordering::Relaxed) && !self.1.is_ancestor() {
            _ = shutdown(self.0, Shutdown::Both);
        }
    }
}

impl<T: Default + Send + Sync> PerProcess<T> {
    /// A value that is made on first use.
    #[expect(clippy::new_without_default, reason = "it is only of use in a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: it is null, or points to a value that was leaked.
            if let Some((process, value)) = unsafe { seen.as_ref() }
                && !process.is_ancestor()
            {
                return value;
            }
            let fresh = Box::leak(Box::new((Process::current(), T::default())));
            _ = self.0.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }
}
