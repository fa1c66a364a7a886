//! A reactor as a source of events in the application's own mio loop.

use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::{Driven, Reactor};

impl<S: Driven> Reactor<S> {
    /// Adds this reactor to the application's own loop, or changes or ends that.
    pub(crate) fn register(
        &self,
        mut apply: impl FnMut(&mut SourceFd<'_>) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let mut locked = self.lock();
        locked.nested = true;
        let bell = match &mut locked.bell {
            Some(bell) => bell,
            none => {
                none.insert(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)
            }
        };
        apply(&mut SourceFd(&bell.as_raw_fd()))?;
        // Results may be in hand already.
        bell.write(1)?;
        apply(&mut SourceFd(&self.epoll.as_raw_fd()))
    }
}

/// Implements [`mio::event::Source`] for a handle with a `reactor()` method.
macro_rules! mio_source {
    ($(#[$doc:meta])* $handle:ty) => {
        $(#[$doc])*
        impl mio::event::Source for $handle {
            fn register(&mut self, registry: &mio::Registry, token: mio::Token, _: mio::Interest) -> std::io::Result<()> {
                self.reactor().register(|fd| registry.register(fd, token, mio::Interest::READABLE))
            }

            fn reregister(&mut self, registry: &mio::Registry, token: mio::Token, _: mio::Interest) -> std::io::Result<()> {
                self.reactor().register(|fd| registry.reregister(fd, token, mio::Interest::READABLE))
            }

            fn deregister(&mut self, registry: &mio::Registry) -> std::io::Result<()> {
                self.reactor().register(|fd| registry.deregister(fd))
            }
        }
    };
}

pub(crate) use mio_source;
