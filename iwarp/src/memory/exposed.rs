use std::{fmt, marker::PhantomData};

use super::{Buffer, Exposable, Region, RemoteBuffer};
use crate::{Access, Error, PostError, Result, engine::Handle};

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
    revoked: bool,
    memory: PhantomData<M>,
}

impl<M: Exposable> Exposed<M> {
    pub(crate) fn new(
        connection: &Handle,
        memory: M,
        access: Access,
        base: Option<u64>,
    ) -> Result<Self, PostError<M>> {
        let refuse = |error, region| PostError { error, memory: M::from_region(region) };
        let region = memory.into_region();
        if matches!(region, Region::ReadOnly(_)) && !Access::READ.contains(access) {
            let error = Error::Invalid("a SharedBuffer can be exposed for reading only");
            return Err(refuse(error, region));
        }
        let exposed = connection.with_link(|link| link.expose(region, access, base));
        let remote = exposed.map_err(|refused| refuse(refused.error, refused.memory))?;
        Ok(Self { connection: connection.clone(), remote, revoked: false, memory: PhantomData })
    }

    /// What to tell the peer.
    pub fn remote(&self) -> RemoteBuffer {
        self.remote
    }

    /// Copies the bytes at `offset`, counted from the start of the memory, into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.connection.with_link(|link| link.read_at(self.remote.stag, offset, out))
    }

    /// Copies `bytes` to `offset`, counted from the start of the memory.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.connection.with_link(|link| link.write_at(self.remote.stag, offset, bytes))
    }

    /// Asks for one completion when a whole Write or an atomic has changed the memory: at once, if
    /// one has since the last such completion. Revocation, a newer watch and the peer's clean close
    /// end it with [`Outcome::Closed`](crate::Outcome::Closed).
    pub fn watch(&self, id: u64) -> Result<()> {
        self.connection.change(|link, _| link.watch(self.remote.stag, id))
    }

    /// Takes the memory back, whether or not the peer has invalidated it. Once this returns, not
    /// one more byte is placed in it or read from it. A Read or Write that is still under way
    /// fails the connection.
    pub fn revoke(mut self) -> M {
        self.revoked = true;
        M::from_region(self.take().expect("only its handle revokes a region"))
    }
}

impl<M> Exposed<M> {
    fn take(&self) -> Option<Region> {
        self.connection.change(|link, _| link.revoke(self.remote.stag))
    }
}

impl<M> Drop for Exposed<M> {
    fn drop(&mut self) {
        if !self.revoked {
            self.take();
        }
    }
}

impl<M> fmt::Debug for Exposed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.remote).finish()
    }
}
