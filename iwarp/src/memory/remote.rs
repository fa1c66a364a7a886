use bytes::{Buf, BufMut};
use iwarp_engine::rdmap::{ddp::Stag, wire::Address};

use crate::error::{Error, Result};

/// What a peer needs to reach exposed memory. It is plain data: how it travels is up to the ULP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteBuffer {
    /// The steering tag, which libibverbs calls `rkey`.
    pub stag: Stag,
    /// The tagged offset of the first byte. It is opaque: often an address, and seldom zero.
    pub offset: u64,
    /// The length in bytes.
    pub len: u64,
}

impl RemoteBuffer {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 20;

    /// No memory at all: the target of a zero-length Read or Write, which the peer does not check.
    pub const EMPTY: Self = Self { stag: Stag(1), offset: 0, len: 0 };

    /// The `len` bytes that start `start` bytes in.
    pub fn slice(self, start: u64, len: u64) -> Result<Self> {
        match (start.checked_add(len), self.offset.checked_add(start)) {
            (Some(end), Some(offset)) if end <= self.len => Ok(Self { offset, len, ..self }),
            _ => Err(Error::Invalid("the range lies outside the remote buffer")),
        }
    }

    /// An encoding for ULPs that have none of their own: STag, offset and length, big-endian.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let mut out = &mut bytes[..];
        out.put_u32(self.stag.0);
        out.put_u64(self.offset);
        out.put_u64(self.len);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        if bytes.len() != Self::LEN {
            return Err(Error::Invalid("an encoded remote buffer is 20 bytes long"));
        }
        Ok(Self { stag: Stag(bytes.get_u32()), offset: bytes.get_u64(), len: bytes.get_u64() })
    }

    #[inline]
    pub(crate) fn address(self) -> Address {
        Address { stag: self.stag, offset: self.offset }
    }
}
