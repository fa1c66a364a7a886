//! The ways to wait on a shard: polling, blocking, in a mio loop and on tokio.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Wake, Waker},
    time::Duration,
};

use iwarp_engine::{Caller, EventLoop, Shard, Signal, WaiterId};
use mio::{Interest, Registry, Token, unix::SourceFd};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{
    error::{Error, Result},
    proxy::Proxy,
    simulation,
};

/// A shard, as one completion queue or listener waits on it.
pub(crate) struct Waiting {
    pub(crate) shard: Shard,
    is_in_loop: AtomicBool,
    in_loop: Mutex<Option<InLoop>>,
    /// Started when a task waits on a shard that nothing else would drive.
    proxy: OnceLock<Proxy>,
}

/// Who does the I/O while a task waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    /// Another task of the same runtime.
    Task,
    Worker,
}

/// What is registered with the application's mio loop.
struct InLoop {
    registry: Registry,
    /// Tells the loop of what the shard's epoll cannot: results that are already in hand.
    bell: Arc<Bell>,
    waker: Waker,
    id: WaiterId,
    /// The shard's own events, through a copy of its descriptor, since other queues may share it.
    events: Option<(EventLoop, OwnedFd)>,
    /// The loop has been told that there is nothing, and will not ask again unprompted.
    asleep: bool,
}

struct Bell(EventFd);

/// Each event of a shard wakes every loop that has it. So the worker serves any further queues.
const LOOPS_OF_SHARD: usize = 4;

impl Waiting {
    pub(crate) fn new(shard: Shard) -> Self {
        Self {
            shard,
            is_in_loop: AtomicBool::new(false),
            in_loop: Mutex::new(None),
            proxy: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        if self.shard.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    /// What `ready` gives after one turn. The caller has found nothing before it.
    #[inline]
    pub(crate) fn poll<T>(
        &self,
        signal: &Signal,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        if !self.is_in_loop.load(Ordering::Relaxed) {
            self.shard.poll(Caller::Polling);
            return ready();
        }
        let caller = self.in_loop().as_mut().map_or(Caller::Polling, |it| it.wake_up(signal));
        self.shard.poll(caller);
        ready().or_else(|| {
            self.in_loop().as_mut()?.lie_down(signal);
            ready()
        })
    }

    /// Waits until `ready` gives something. `None` means that `timeout` passed.
    #[inline]
    pub(crate) fn wait<T>(
        &self,
        signal: &Signal,
        timeout: Option<Duration>,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        self.prepare()?;
        Ok(ready().or_else(|| self.shard.wait(signal, timeout, ready)))
    }

    pub(crate) async fn wait_async<T>(
        &self,
        signal: &Signal,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        #[cfg(feature = "tokio")]
        tokio::task::coop::consume_budget().await;
        self.prepare()?;
        if let Some(value) = ready() {
            return Ok(value);
        }
        if !self.shard.has_worker() {
            self.driver()?;
        }
        Ok(self.shard.wait_async(signal, ready).await)
    }

    /// Sees to it that the shard is driven while the calling task waits.
    #[inline]
    pub(crate) fn driver(&self) -> Result<Driver> {
        if let Some(clock) = self.shard.clock() {
            clock.suspend();
        } else if !self.shard.is_driven_by_runtime() {
            if !self.shard.has_worker() && self.proxy.get().is_none() {
                let proxy = Proxy::start(&self.shard);
                _ = self.proxy.set(proxy.map_err(|cause| Error::io("starting a worker", cause))?);
            }
            return Ok(Driver::Worker);
        }
        Ok(Driver::Task)
    }

    pub(crate) fn register(
        &self,
        registry: &Registry,
        token: Token,
        signal: &Signal,
    ) -> io::Result<()> {
        self.check().map_err(io::Error::other)?;
        let mut slot = self.in_loop();
        // It may be moving from another loop, or to another token.
        slot.take().inspect(|former| signal.unregister(former.id));
        let bell =
            Arc::new(Bell(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?));
        let events =
            (self.shard.event_loops() < LOOPS_OF_SHARD).then(|| self.shard.attach()).flatten();
        let events =
            events.map(|it| it.as_fd().try_clone_to_owned().map(|copy| (it, copy))).transpose()?;
        let (registry, waker, id) =
            (registry.try_clone()?, bell.clone().into(), WaiterId::unique());
        let in_loop = InLoop { registry, bell, waker, id, events, asleep: false };
        for fd in in_loop.descriptors() {
            in_loop.registry.register(&mut SourceFd(&fd), token, Interest::READABLE)?;
        }
        // Results may be in hand already.
        in_loop.waker.wake_by_ref();
        *slot = Some(in_loop);
        self.is_in_loop.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn deregister(&self, signal: &Signal) -> io::Result<()> {
        self.check().map_err(io::Error::other)?;
        self.is_in_loop.store(false, Ordering::Relaxed);
        let former = self.in_loop().take().ok_or(io::ErrorKind::NotFound)?;
        signal.unregister(former.id);
        Ok(())
    }

    #[inline(always)]
    fn prepare(&self) -> Result<()> {
        self.check()?;
        if self.shard.is_poll_overdue() {
            self.shard.poll(Caller::Polling);
        }
        Ok(())
    }

    fn in_loop(&self) -> MutexGuard<'_, Option<InLoop>> {
        self.in_loop.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.shard.is_inherited() {
            // The parent shares the loop's epoll instance too.
            std::mem::forget((self.shard.clone(), self.in_loop.get_mut().map(Option::take)));
        } else if simulation::current().is_none_or(|it| !it.shard.is(&self.shard)) {
            self.shard.abandon();
        }
    }
}

impl InLoop {
    /// What the loop's own turn brings need not ring the bell.
    fn wake_up(&mut self, signal: &Signal) -> Caller {
        let slept = std::mem::take(&mut self.asleep);
        if slept {
            signal.unregister(self.id);
            self.events.as_ref().inspect(|(events, _)| events.forget_waker());
        }
        match self.events {
            None => Caller::Passing,
            Some(_) if slept => Caller::Prompted,
            Some(_) => Caller::Polling,
        }
    }

    fn lie_down(&mut self, signal: &Signal) {
        self.asleep = true;
        signal.register(self.id, &self.waker);
        self.events.as_ref().inspect(|(events, _)| events.wake_for_work(&self.waker));
    }

    fn descriptors(&self) -> impl Iterator<Item = i32> {
        std::iter::once(self.bell.0.as_raw_fd())
            .chain(self.events.iter().map(|it| it.1.as_raw_fd()))
    }
}

impl Drop for InLoop {
    fn drop(&mut self) {
        // Closing a copy of a descriptor does not take it out of epoll.
        self.descriptors().for_each(|fd| _ = self.registry.deregister(&mut SourceFd(&fd)));
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // It is never read: each write is an edge, and the count is far from overflow.
        _ = self.0.write(1);
    }
}

/// Implements [`mio::event::Source`] for a handle whose `waiting()` gives its [`Waiting`] and its signal.
macro_rules! mio_source {
    ($(#[$doc:meta])* $handle:ty) => {
        $(#[$doc])*
        impl mio::event::Source for $handle {
            fn register(&mut self, registry: &mio::Registry, token: mio::Token, _: mio::Interest) -> std::io::Result<()> {
                let (waiting, signal) = self.waiting();
                waiting.register(registry, token, signal)
            }

            fn reregister(&mut self, registry: &mio::Registry, token: mio::Token, interest: mio::Interest) -> std::io::Result<()> {
                self.register(registry, token, interest)
            }

            fn deregister(&mut self, _: &mio::Registry) -> std::io::Result<()> {
                let (waiting, signal) = self.waiting();
                waiting.deregister(signal)
            }
        }
    };
}

pub(crate) use mio_source;
