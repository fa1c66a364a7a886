//! A device's asynchronous events, as a task of each shard that has links on it.

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use iwarp_engine::{Events, Interest, Io, Next, PerProcess, Ran, Registration, Resume, Task, Turn};
use parking_lot::Mutex;

use crate::device::Rnic;

/// Held by each link, and ends the task as the last one lets go.
pub(crate) struct Watch(Arc<Watcher>);

struct Watcher {
    device: Arc<Rnic>,
    /// Copies of the device's, since the watch before may not yet have left epoll.
    descriptors: [OwnedFd; 2],
    registration: Registration,
    links: Mutex<Vec<Weak<dyn Resume>>>,
}

impl Watch {
    /// Has the link of `io` resumed if `device` fails.
    pub(crate) fn join(device: &Arc<Rnic>, io: &Io<'_>) -> io::Result<Arc<Self>> {
        static WATCHES: PerProcess<Mutex<Vec<Weak<Watch>>>> = PerProcess::new();
        let (shard, mut watches) = (io.registration.shard(), WATCHES.get().lock());
        watches.retain(|watch| watch.strong_count() > 0);
        let known = watches.iter().filter_map(Weak::upgrade).find(|watch| {
            Arc::ptr_eq(&watch.0.device, device) && watch.0.registration.shard().is(shard)
        });
        let watch = match known {
            Some(watch) => watch,
            None => {
                let (device, registration, links) =
                    (device.clone(), shard.register(), Mutex::default());
                let watch = Arc::new(Self(Arc::new(Watcher {
                    descriptors: device.descriptors()?,
                    device,
                    registration,
                    links,
                })));
                watch.0.start()?;
                watches.push(Arc::downgrade(&watch));
                watch
            }
        };
        let mut links = watch.0.links.lock();
        if links.len() == links.capacity() {
            links.retain(|link| link.strong_count() > 0);
        }
        links.push(io.queue_pair());
        drop(links);
        Ok(watch)
    }
}

impl Watcher {
    fn start(self: &Arc<Self>) -> io::Result<()> {
        self.registration.start(self.clone());
        self.descriptors.iter().try_for_each(|fd| self.registration.watch(fd, 0, Interest::Read))
    }
}

impl Task for Watcher {
    fn run(&self, _: Events, _: Turn) -> Ran {
        self.device.take_events();
        if self.device.failure().is_some() {
            let links = std::mem::take(&mut *self.links.lock());
            links.iter().filter_map(Weak::upgrade).for_each(|link| link.resume());
        }
        Ran { next: Next::Event, found_work: false }
    }

    fn is_auxiliary(&self) -> bool {
        true
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child shares the parent's epoll instance.
        if !self.0.device.library.is_inherited() {
            self.0.descriptors.iter().for_each(|fd| self.0.registration.unwatch(fd));
        }
        self.0.registration.stop();
    }
}
