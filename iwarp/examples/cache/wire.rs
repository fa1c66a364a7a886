//! The protocol. A client sends requests, and the server answers each with one Send, in their order.
//!
//! A short value travels behind the request or the answer. For a longer one, the request names the client's
//! memory, and the server Reads or Writes that.

use std::io::{self, ErrorKind};

use iwarp::RemoteBuffer;

/// The requests that a client may have unanswered, and so the receives that the server keeps posted.
pub(crate) const DEPTH: usize = 128;
pub(crate) const MAX_INLINE: usize = 256;

/// An answer starts with the value's length, or one of these.
pub(crate) const ANSWER_LEN: usize = 8;
pub(crate) const MISSING: u64 = u64::MAX;
pub(crate) const NO_ROOM: u64 = u64::MAX - 1;

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) is_put: bool,
    pub(crate) key: u64,
    /// The value of a put, or the room for a get. If that is inline, only the length counts.
    pub(crate) memory: RemoteBuffer,
}

impl Request {
    pub(crate) const LEN: usize = 9 + RemoteBuffer::LEN;

    pub(crate) fn is_inline(self) -> bool {
        self.memory.len <= MAX_INLINE as u64
    }

    pub(crate) fn emit(self) -> [u8; Self::LEN] {
        let mut bytes = [self.is_put.into(); Self::LEN];
        bytes[1..9].copy_from_slice(&self.key.to_be_bytes());
        bytes[9..].copy_from_slice(&self.memory.to_bytes());
        bytes
    }

    pub(crate) fn parse(message: &[u8]) -> io::Result<Self> {
        let bytes = message.get(..Self::LEN).ok_or(ErrorKind::InvalidData)?;
        Ok(Self {
            is_put: bytes[0] != 0,
            key: number(&bytes[1..])?,
            memory: RemoteBuffer::from_bytes(&bytes[9..])?,
        })
    }
}

pub(crate) fn number(bytes: &[u8]) -> io::Result<u64> {
    Ok(u64::from_be_bytes(*bytes.first_chunk().ok_or(ErrorKind::InvalidData)?))
}
