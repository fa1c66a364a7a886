//! The RDMA Read Request header (RFC 5040 section 4.4).

use bytes::{Buf, BufMut};
use iwarp_ddp::{Stag, Target};

use super::{
    fault::{Fault, exactly},
    opcode::Opcode,
};

/// A place in a tagged buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The buffer.
    pub stag: Stag,
    /// The tagged offset.
    pub offset: u64,
}

/// The whole payload of a Read Request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    /// Where the response goes, in the requester's memory.
    pub sink: Address,
    /// How many bytes.
    pub len: u32,
    /// Where they come from.
    pub source: Address,
}

impl ReadRequest {
    /// The length on the wire.
    pub const LEN: usize = 28;

    /// Reads the payload of a Read Request.
    #[inline]
    pub fn parse(payload: &[u8]) -> Result<Self, Fault> {
        let bytes = &mut exactly(Self::LEN, Opcode::ReadRequest, payload)?;
        Ok(Self { sink: Address::get(bytes), len: bytes.get_u32(), source: Address::get(bytes) })
    }

    /// The payload's bytes.
    #[inline]
    pub fn emit(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let out = &mut &mut bytes[..];
        self.sink.put(out);
        out.put_u32(self.len);
        self.source.put(out);
        bytes
    }

    /// What is left of the request once `done` bytes are answered (RFC 5040 section 4.8).
    #[inline]
    pub(crate) fn after(&self, done: u32) -> Self {
        let advance = |at: Address| Address { offset: at.offset.wrapping_add(done.into()), ..at };
        Self { sink: advance(self.sink), len: self.len - done, source: advance(self.source) }
    }
}

impl Address {
    pub(super) fn get(bytes: &mut impl Buf) -> Self {
        Self { stag: Stag(bytes.get_u32()), offset: bytes.get_u64() }
    }

    pub(super) fn put(self, out: &mut impl BufMut) {
        out.put_u32(self.stag.0);
        out.put_u64(self.offset);
    }
}

impl From<Address> for Target {
    #[inline]
    fn from(Address { stag, offset }: Address) -> Self {
        Self::Tagged { stag, offset }
    }
}
