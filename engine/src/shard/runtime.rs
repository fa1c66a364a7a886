//! Waiting in a task.
//!
//! Any executor can wait, since the worker wakes tasks as it wakes threads. A tokio runtime also gets a
//! task that drives the shard, which saves the hand-off.

use std::{future::poll_fn, task::Poll};

use super::{driver::Caller, handle::Shard};
use crate::signal::{Signal, WaiterId};

impl Shard {
    /// Like [`wait`](Self::wait), in a task. What `ready` gives is returned in the same step, so
    /// dropping the future loses nothing.
    pub async fn wait_async<T>(&self, signal: &Signal, mut ready: impl FnMut() -> Option<T>) -> T {
        let mut waiting = None;
        poll_fn(|cx| {
            let mut value = ready();
            if value.is_none() {
                let waiting =
                    waiting.get_or_insert_with(|| Waiting(self, signal, WaiterId::unique()));
                self.poll(if self.is_driven_by_runtime() {
                    Caller::Polling
                } else {
                    Caller::Passing
                });
                value = ready().or_else(|| {
                    signal.register(waiting.2, cx.waker());
                    ready()
                });
            }
            value.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Whether the caller's runtime drives the shard, as a tokio runtime does from the first call on.
    pub fn is_driven_by_runtime(&self) -> bool {
        #[cfg(feature = "tokio")]
        return super::tokio::drives(self);
        #[cfg(not(feature = "tokio"))]
        false
    }
}

struct Waiting<'a>(&'a Shard, &'a Signal, WaiterId);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.1.unregister(self.2);
        }
    }
}
