//! Has a worker thread drive a shard that has none, for a task whose executor does not.

use std::{
    io,
    sync::{Arc, Weak},
    task::{Wake, Waker},
};

use iwarp_engine::{
    Caller, EventLoop, Events, Interest, Next, Ran, Registration, Shard, Task, Turn,
};

/// The driving ends when it is dropped.
pub(crate) struct Proxy(Arc<Nested>);

/// One shard as a task of another.
struct Nested {
    events: EventLoop,
    registration: Registration,
    waker: Waker,
}

struct Prompt(Weak<Nested>);

impl Proxy {
    pub(crate) fn start(shard: &Shard) -> io::Result<Self> {
        let events = shard.attach().ok_or(io::ErrorKind::Unsupported)?;
        let registration = Shard::shared()?.register();
        let proxy = Self(Arc::new_cyclic(|this| {
            let waker = Arc::new(Prompt(this.clone())).into();
            Nested { events, registration, waker }
        }));
        let Nested { events, registration, .. } = &*proxy.0;
        registration.start(proxy.0.clone());
        registration.watch(events, 0, Interest::Read)?;
        registration.wake();
        Ok(proxy)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let Nested { events, registration, .. } = &*self.0;
        if !registration.shard().is_inherited() {
            registration.unwatch(events);
            registration.stop();
        }
    }
}

impl Task for Nested {
    fn run(&self, _: Events, _: Turn) -> Ran {
        if let Some(shard) = self.events.shard() {
            shard.poll(Caller::Prompted);
            self.events.wake_for_work(&self.waker);
        }
        Ran { next: Next::Event, found_work: false }
    }
}

impl Wake for Prompt {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|nested| nested.registration.wake());
    }
}
