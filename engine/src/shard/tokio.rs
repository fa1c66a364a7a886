//! The task that drives a shard on a tokio runtime.
#![allow(unsafe_code)]

use std::{future::poll_fn, task::Poll};

use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::{Handle, Id},
};

use super::{
    driver::Caller,
    handle::{EventLoop, Shard},
};

/// Ends with the shard, or with the runtime.
struct Driver {
    events: AsyncFd<EventLoop>,
    runtime: Id,
}

/// Whether the caller is on a tokio runtime that drives `shard`, as one does from the first call on.
pub(super) fn drives(shard: &Shard) -> bool {
    let Ok(runtime) = Handle::try_current() else {
        return false;
    };
    let mut runtimes = shard.0.runtimes.lock();
    if runtimes.contains(&runtime.id()) {
        return true;
    }
    // SAFETY: an event loop's descriptor stays open, and the same, for as long as it is held.
    let register =
        |events| unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }.ok();
    let Some(events) = shard.attach().and_then(register) else {
        return false;
    };
    runtimes.push(runtime.id());
    drop(runtimes);
    let driver = Driver { events, runtime: runtime.id() };
    runtime.spawn(async move { driver.run().await });
    true
}

impl Driver {
    async fn run(&self) {
        // Each poll is one turn, so the runtime's other tasks get theirs in between.
        poll_fn(|cx| {
            // Until the readiness is cleared and asked for again, no edge would wake this task.
            while let Poll::Ready(ready) = self.events.poll_read_ready(cx) {
                let Ok(mut ready) = ready else { return Poll::Ready(()) };
                ready.clear_ready();
            }
            let Some(shard) = self.events.get_ref().shard().filter(|shard| !shard.is_inherited())
            else {
                return Poll::Ready(());
            };
            shard.poll(Caller::Prompted);
            self.events.get_ref().wake_for_work(cx.waker());
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(shard) = self.events.get_ref().shard().filter(|shard| !shard.is_inherited()) {
            shard.0.runtimes.lock().retain(|&runtime| runtime != self.runtime);
        }
    }
}
