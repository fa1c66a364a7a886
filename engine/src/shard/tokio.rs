//! The task that drives a shard on a tokio runtime.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    sync::{Arc, Weak},
    task::Poll,
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    runtime::{Handle, Id, RuntimeFlavor},
};

use super::{
    driver::{Caller, Core},
    handle::{EventLoop, Shard},
};

/// Ends with the shard, or with the runtime.
struct Driver {
    events: AsyncFd<EventLoop>,
    runtime: Id,
}

/// The shard of the caller's runtime, if that has one thread. More would only cost it a turn for each, and
/// have it woken for the connections of other threads.
pub(super) fn own_shard_or(take: impl Fn() -> io::Result<Shard>) -> io::Result<Shard> {
    thread_local!(static OWN: RefCell<Option<(Id, Weak<Core>)>> = const { RefCell::new(None) });
    let runtime = Handle::try_current().ok();
    let Some(runtime) = runtime.filter(|it| it.runtime_flavor() == RuntimeFlavor::CurrentThread)
    else {
        return take();
    };
    let own = OWN.try_with(|own| {
        let mut own = own.borrow_mut();
        let former = own.as_ref().filter(|it| it.0 == runtime.id()).and_then(|it| it.1.upgrade());
        let shard = former.map(Shard).filter(|it| !it.is_inherited()).map_or_else(&take, Ok)?;
        *own = Some((runtime.id(), Arc::downgrade(&shard.0)));
        Ok(shard)
    });
    own.unwrap_or_else(|_| take())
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_with_one_thread_keeps_to_one_shard() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let take = || own_shard_or(Shard::without_worker).unwrap();
        let [first, second] = runtime.block_on(async { [take(), take()] });
        assert!(first.is(&second) && !first.is(&take()));
    }
}
