//! Events behind a descriptor: those of completion channels, of the device and of rdma_cm.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    os::fd::{AsRawFd, RawFd},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use nix::{
    Result,
    sys::eventfd::{EfdFlags, EventFd},
};

use crate::report::say;

/// A queue whose descriptor holds one token for each event. A consumer reads a token, and then pops.
///
/// The read is the program's to block in, so `O_NONBLOCK`, signals and cancellation act on it as they
/// do on the kernel's own descriptors.
pub(crate) struct EventQueue<T> {
    tokens: EventFd,
    events: Mutex<VecDeque<(Arc<Subject>, T)>>,
}

/// An object that events are about. It cannot be destroyed while the program holds one of them.
#[derive(Default)]
pub(crate) struct Subject {
    /// Where the program knows the object to be.
    address: AtomicUsize,
    closed: AtomicBool,
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

/// After this long, a wait for acknowledgements is probably a bug in the program.
const SUSPICIOUS: Duration = Duration::from_secs(2);

/// A panic under one of our locks has been reported, and leaves nothing that is unsafe to use.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        let tokens = EventFd::from_flags(EfdFlags::EFD_SEMAPHORE | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { tokens, events: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.tokens.as_raw_fd()
    }

    pub(crate) fn push(&self, subject: &Arc<Subject>, event: T) {
        let mut events = lock(&self.events);
        if !subject.closed.load(Ordering::Relaxed) {
            events.push_back((subject.clone(), event));
            _ = self.tokens.write(1);
        }
    }

    /// The oldest event, to be [acknowledged](Subject::acknowledge). There is none if the token that
    /// was read belonged to one that has been withdrawn.
    pub(crate) fn pop(&self) -> Option<(Arc<Subject>, T)> {
        let mut events = lock(&self.events);
        events.pop_front().inspect(|(subject, _)| *lock(&subject.unacknowledged) += 1)
    }

    /// Takes out the events about `subject`.
    pub(crate) fn withdraw(&self, subject: &Arc<Subject>) -> Vec<T> {
        let mut events = lock(&self.events);
        let mut withdrawn = Vec::new();
        while let Some(index) = events.iter().position(|(it, _)| Arc::ptr_eq(it, subject)) {
            withdrawn.extend(events.remove(index).map(|(_, event)| event));
            self.take_token();
        }
        withdrawn
    }

    /// Ends the events about `subject`, and waits for those that the program holds. `call` is how it
    /// acknowledges them.
    pub(crate) fn retire(&self, subject: &Arc<Subject>, call: &str) {
        subject.closed.store(true, Ordering::Relaxed);
        drop(self.withdraw(subject));
        let (count, held) = (lock(&subject.unacknowledged), |count: &mut u32| *count > 0);
        if let Ok((count, waited)) =
            subject.acknowledged.wait_timeout_while(count, SUSPICIOUS, held)
            && waited.timed_out()
        {
            say(format_args!("destroying an object waits for {call} on {count} of its events"));
            drop(subject.acknowledged.wait_while(count, held));
        }
    }

    /// Never blocks, whatever mode the program has given the descriptor.
    fn take_token(&self) {
        let mut token = 0u64;
        let part = libc::iovec { iov_base: (&raw mut token).cast(), iov_len: size_of::<u64>() };
        // SAFETY: `part` describes `token`.
        unsafe { libc::preadv2(self.fd(), &part, 1, -1, libc::RWF_NOWAIT) };
    }
}

impl Subject {
    pub(crate) fn set_address<C>(&self, address: *mut C) {
        self.address.store(address.expose_provenance(), Ordering::Release);
    }

    pub(crate) fn address<C>(&self) -> *mut C {
        std::ptr::with_exposed_provenance_mut(self.address.load(Ordering::Acquire))
    }

    pub(crate) fn acknowledge(&self, count: u32) {
        let mut unacknowledged = lock(&self.unacknowledged);
        *unacknowledged = unacknowledged.saturating_sub(count);
        if self.closed.load(Ordering::Relaxed) {
            self.acknowledged.notify_all();
        }
    }
}
