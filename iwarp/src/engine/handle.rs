//! The application's hold on one connection of an engine.

use std::sync::Arc;

use super::{Engine, Milestone};
use crate::{
    CompletionQueue, ConnectionId, Result,
    link::{Context, Link},
    reactor::{Io, Locked, Reactor},
};

/// A share in one connection. Its slot stays until the last share is gone and the link is finished.
#[derive(Clone)]
pub(crate) struct Handle(Arc<Share>);

struct Share {
    queue: CompletionQueue,
    key: usize,
}

impl Handle {
    /// Adds the link that `make` gives to the engine of `queue`.
    pub(crate) fn new(
        queue: &CompletionQueue,
        make: impl FnOnce(&mut Context<'_>) -> Result<Box<dyn Link>>,
    ) -> Result<(Self, ConnectionId)> {
        let mut locked = queue.reactor().lock();
        let inner = &mut *locked;
        let (key, id) = inner.state.insert(&mut inner.io, make)?;
        Ok((Self(Arc::new(Share { queue: queue.clone(), key })), id))
    }

    #[inline]
    pub(crate) fn reactor(&self) -> &Reactor<Engine> {
        self.0.queue.reactor()
    }

    /// The engine, and this connection's key in it.
    #[inline(always)]
    pub(crate) fn lock(&self) -> (Locked<'_, Engine>, usize) {
        (self.reactor().lock(), self.0.key)
    }

    /// Calls `f` with the engine and this connection's key.
    #[inline(always)]
    pub(crate) fn with<T>(&self, f: impl FnOnce(&mut Engine, &mut Io, usize) -> T) -> T {
        let (mut locked, key) = self.lock();
        let inner = &mut *locked;
        f(&mut inner.state, &mut inner.io, key)
    }

    /// For calls that make no work and complete none.
    #[inline]
    pub(crate) fn with_link<T>(&self, f: impl FnOnce(&mut dyn Link) -> T) -> T {
        self.with(|engine, _, key| f(&mut *engine.slots[key].link))
    }

    /// For calls that may make work or complete some.
    #[inline]
    pub(crate) fn change<T>(&self, f: impl FnOnce(&mut dyn Link, &mut Context<'_>) -> T) -> T {
        self.with(|engine, io, key| engine.change(io, key, f))
    }

    /// Lets `f` put another link in the place of an idle one.
    pub(crate) fn replace<T>(
        &self,
        f: impl FnOnce(&mut Box<dyn Link>, &mut Context<'_>) -> T,
    ) -> T {
        self.with(|engine, io, key| {
            engine.skimmed.clear();
            engine.change_boxed(io, key, f)
        })
    }

    /// Whether `event` has happened, or never will.
    pub(crate) fn reached(&self, engine: &mut Engine, event: Milestone) -> Option<Result<()>> {
        engine.slots[self.0.key].reached(event)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let engine = &mut self.queue.reactor().lock().state;
        engine.slots[self.key].released = true;
        engine.remove_if_done(self.key);
    }
}
