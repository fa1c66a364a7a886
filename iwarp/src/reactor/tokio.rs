//! Waiting on tokio. The task that waits drives the state, as a thread would.

use std::{future::poll_fn, os::fd::OwnedFd, pin::pin, task::Poll};

use tokio::io::{Interest, unix::AsyncFd};

use super::{Driven, Reactor};
use crate::{Error, Result};

impl<S: Driven> Reactor<S> {
    /// Drives the state until `ready` gives something. That is returned in the same step, so
    /// dropping the future loses nothing.
    pub(crate) async fn wait_async<T>(
        &self,
        mut ready: impl FnMut(&mut S) -> Option<T>,
    ) -> Result<T> {
        let lost = |cause| Error::io("waiting on the tokio runtime", cause);
        let epoll = self.registered().map_err(lost)?;
        tokio::task::coop::consume_budget().await;
        let mut readable = pin!(epoll.readable());
        poll_fn(|cx| {
            loop {
                let signalled = match readable.as_mut().poll(cx) {
                    Poll::Ready(guard) => {
                        guard.map_err(lost)?.clear_ready();
                        readable.set(epoll.readable());
                        true
                    }
                    Poll::Pending => false,
                };
                let mut locked = self.lock();
                // This task is awake, and need not be woken for what its own turn finds.
                locked.tasks.retain(|task| !task.will_wake(cx.waker()));
                if let Some(value) = locked.poll(&mut ready) {
                    return Poll::Ready(Ok(value));
                }
                if locked.is_busy() {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                if !signalled {
                    locked.tasks.push(cx.waker().clone());
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    fn registered(&self) -> std::io::Result<&AsyncFd<OwnedFd>> {
        if let Some(epoll) = self.tokio.get() {
            return Ok(epoll);
        }
        let _one_at_a_time = self.lock();
        match self.tokio.get() {
            Some(epoll) => Ok(epoll),
            None => {
                let fd = self.epoll.try_clone()?;
                #[allow(unsafe_code)]
                // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
                let epoll = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
                Ok(self.tokio.get_or_init(|| epoll))
            }
        }
    }
}
