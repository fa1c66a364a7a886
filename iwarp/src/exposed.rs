#![allow(unsafe_code)]

use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering},
};

use iwarp_engine::rdmap::ddp::Access;

use crate::{
    error::{Error, Result},
    handle::Handle,
    memory::{Buffer, Exposable, PostError, Range, RemoteBuffer},
};

/// Memory that one connection's peer may use, until it is revoked or dropped.
///
/// The peer may write at any moment, so the bytes are never lent. Copy them out and check the copy,
/// or [`revoke`](Self::revoke) first. A message that says "done" proves nothing (RFC 5042 section
/// 6.2.2).
///
/// ```compile_fail,E0608
/// fn misuse(exposed: &iwarp::Exposed) -> u8 {
///     exposed[0]
/// }
/// ```
///
/// ```compile_fail,E0382
/// fn misuse(exposed: iwarp::Exposed) {
///     let buffer = exposed.revoke();
///     exposed.write_at(0, b"late").unwrap();
/// }
/// ```
#[must_use = "dropping it revokes the peer's access"]
pub struct Exposed<M = Buffer> {
    connection: Handle,
    remote: RemoteBuffer,
    /// Absent once it is revoked.
    memory: Option<M>,
    watched: AtomicBool,
}

impl<M: Exposable> Exposed<M> {
    pub(crate) fn new(
        connection: &Handle,
        memory: M,
        access: Access,
        base: Option<u64>,
    ) -> Result<Self, PostError<M>> {
        let range = memory.range();
        let exposed = match range.is_read_only() && !Access::READ.contains(access) {
            true => Err(Error::Invalid("a SharedBuffer can be exposed for reading only")),
            false => {
                // SAFETY: the memory stays here, and is not lent, until it is revoked.
                unsafe {
                    match connection.keys() {
                        Some(keys) => keys.register(range, access, (None, base.unwrap_or(0))),
                        None => {
                            connection.lock().and_then(|mut link| link.expose(range, access, base))
                        }
                    }
                }
            }
        };
        match exposed {
            Ok(remote) => Ok(Self {
                connection: connection.clone(),
                remote,
                memory: Some(memory),
                watched: false.into(),
            }),
            Err(error) => Err(PostError { error, memory }),
        }
    }

    /// What to tell the peer.
    pub fn remote(&self) -> RemoteBuffer {
        self.remote
    }

    /// Copies the bytes at `offset`, counted from the start of the memory, into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        // SAFETY: the memory is here.
        self.access(|range| unsafe { range.read_at(offset, out) })
    }

    /// Copies `bytes` to `offset`, counted from the start of the memory.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the memory is here, and a Read Response borrows it only under the lock.
        self.access(|range| unsafe { range.write_at(offset, bytes) })
    }

    /// Asks for one completion when a whole Write or an atomic has changed the memory: at once, if
    /// one has since the last such completion. Revocation, a newer watch and the peer's clean close
    /// end it with [`Outcome::Closed`](crate::Outcome::Closed).
    pub fn watch(&self, id: u64) -> Result<()> {
        self.watched.store(true, Ordering::Relaxed);
        self.connection.change(|link, _| link.watch_memory(self.remote.stag, id))?
    }

    /// Takes the memory back, whether or not the peer has invalidated it. Once this returns, not
    /// one more byte is placed in it or read from it. A Read or Write that is still under way
    /// fails the connection.
    pub fn revoke(mut self) -> M {
        self.take().expect("only its handle revokes a region")
    }

    /// Calls `f` with the memory's place: under the connection's lock, unless anyone may change it.
    fn access(&self, f: impl FnOnce(Range) -> Result<()>) -> Result<()> {
        let range = self.memory.as_ref().expect("only its handle revokes a region").range();
        let _locked = (!range.is_shared()).then(|| self.connection.lock());
        f(range)
    }
}

impl<M> Exposed<M> {
    fn take(&mut self) -> Option<M> {
        self.memory.as_ref()?;
        match self.connection.keys().filter(|_| !*self.watched.get_mut()) {
            Some(keys) => keys.revoke(self.remote.stag),
            // That fails only in a forked child, where no thread serves the peer.
            None => _ = self.connection.change(|link, cx| link.revoke(self.remote.stag, cx)),
        }
        self.memory.take()
    }
}

impl<M> Drop for Exposed<M> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<M> fmt::Debug for Exposed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.remote).finish()
    }
}
