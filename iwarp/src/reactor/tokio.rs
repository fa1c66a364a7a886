//! Waiting on tokio. The task that waits drives the state, as a thread would.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

use mio::Registry;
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
        let mut signalled = false;
        loop {
            let changed = {
                let mut locked = self.lock();
                let value = match signalled {
                    // Whoever clears the readiness owes the other waiters a turn.
                    true => {
                        locked.turn();
                        ready(&mut locked.state)
                    }
                    false => locked.poll(&mut ready),
                };
                if let Some(value) = value {
                    return Ok(value);
                }
                (locked.tasks_waiting, locked.awaited) = (true, true);
                (!locked.is_busy()).then(|| self.tasks.notified())
            };
            let Some(changed) = changed else {
                tokio::task::yield_now().await;
                continue;
            };
            let (mut changed, mut readable) = (pin!(changed), pin!(epoll.readable()));
            let woken = poll_fn(|cx| match readable.as_mut().poll(cx) {
                Poll::Ready(guard) => Poll::Ready(guard.map(|mut it| it.clear_ready()).map(Some)),
                Poll::Pending => changed.as_mut().poll(cx).map(|()| Ok(None)),
            });
            signalled = woken.await.map_err(lost)?.is_some();
        }
    }

    fn registered(&self) -> std::io::Result<&AsyncFd<Arc<Registry>>> {
        if let Some(epoll) = self.tokio.get() {
            return Ok(epoll);
        }
        // The lock lets one at a time register.
        let mut locked = self.lock();
        locked.nested = true;
        match self.tokio.get() {
            Some(epoll) => Ok(epoll),
            None => {
                let fd = self.epoll.clone();
                #[allow(unsafe_code)]
                // SAFETY: a registry's descriptor stays open, and the same, for as long as it is held.
                let epoll = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
                Ok(self.tokio.get_or_init(|| epoll))
            }
        }
    }
}
