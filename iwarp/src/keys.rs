//! The STags of a connection over TCP. They are made and revoked without the connection's lock.
#![allow(unsafe_code)]

use std::sync::Arc;

use iwarp_engine::{
    Domain, KeyError, Region, Sharing, StreamId, TcpLink,
    rdmap::{
        Refusal,
        ddp::{Access, Grant, Stag},
    },
};

use crate::{
    error::{Error, Result},
    memory::{Posted, Range, RemoteBuffer},
};

pub(crate) struct Keys {
    domain: Arc<Domain>,
    stream: StreamId,
}

impl Keys {
    pub(crate) fn of(link: &TcpLink<Posted>) -> Self {
        Self { domain: link.domain().clone(), stream: link.id() }
    }

    /// Gives `range` a key that is valid on this connection alone: `stag` if there is one, from tagged
    /// offset `base`.
    ///
    /// # Safety
    ///
    /// The memory must stay as `range` describes it, and be lent to nobody, until it is revoked. Unless
    /// it is shared, it may be written only under the connection's lock.
    #[inline]
    pub(crate) unsafe fn register(
        &self,
        range: Range,
        access: Access,
        (stag, base): (Option<Stag>, u64),
    ) -> Result<RemoteBuffer> {
        let (start, len) = (range.bytes.cast(), range.bytes.len());
        let sharing = if range.is_shared() {
            Sharing::Stream(self.stream)
        } else {
            Sharing::Exclusive(self.stream)
        };
        // SAFETY: the caller's promise.
        match unsafe {
            self.domain
                .register(Region { start, grant: Grant { base, len, access }, sharing }, stag)
        } {
            Ok(stag) => Ok(RemoteBuffer { stag, offset: base, len: len as u64 }),
            Err(KeyError::Range(_)) => Err(Refusal::Wrap.into()),
            Err(_) => Err(Error::Invalid("a connection is limited to 2^23 exposed regions")),
        }
    }

    /// Waits out an access that is under way. Under the connection's lock there is none.
    #[inline]
    pub(crate) fn revoke(&self, stag: Stag) {
        self.domain.revoke(stag).expect("only its handle revokes a region");
    }
}
