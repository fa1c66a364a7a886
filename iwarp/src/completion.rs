//! How posted work ends.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering},
};

use iwarp_engine::{
    Entry,
    rdmap::{Kind, Received},
};

use crate::{
    error::{Error, Result},
    memory::{Buffer, Memory},
};

/// The end of one posted operation, with its memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// As posted.
    pub id: u64,
    /// The connection that it ran on.
    pub connection: ConnectionId,
    /// What was posted.
    pub kind: Kind,
    /// How it ended. An error is the first thing that went wrong on the connection.
    pub result: Result<Outcome>,
    /// What was posted with it, whatever the result.
    pub memory: Memory,
}

/// How an operation ended well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A Read has its data, or what a watch waited for has happened. For a Send, Write or Immediate
    /// Data it means that the memory is free again, and **not** that the peer has anything.
    Done,
    /// An atomic ran, and this was the value before it.
    Fetched(u64),
    /// A receive took a message.
    Received(Received),
    /// The peer closed cleanly, so a receive or watch will get nothing. Like a read of zero bytes
    /// from a socket, this is not an error.
    Closed,
}

/// A change in a connection that can be [watched](crate::Connection::watch) for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Both ends may send. It completes with [`Outcome::Done`].
    Established,
    /// The peer has closed cleanly. It completes with [`Outcome::Closed`],
    /// after every message that came before the close.
    Closed,
}

/// Tells the connections of a shared queue apart. No two in a process are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(u64);

impl Completion {
    /// The message, if this is a receive into one buffer that took one.
    #[inline]
    pub fn message(&self) -> Option<&[u8]> {
        self.received().and(self.memory.as_slice())
    }

    /// The flags, invalidated STag and Immediate Data, if this is a receive that took a message.
    #[inline]
    pub fn received(&self) -> Option<Received> {
        match self.result {
            Ok(Outcome::Received(received)) => Some(received),
            _ => None,
        }
    }

    /// Whether the outcome is [`Outcome::Closed`].
    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.result, Ok(Outcome::Closed))
    }

    /// The [`Buffer`] that was posted, if the operation did not fail. A receive that met a clean
    /// close gives an empty one. To keep the memory of a failed operation, use the fields.
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer> {
        self.result?;
        self.memory
            .into_buffer()
            .ok_or(Error::Invalid("the operation was not posted with one Buffer"))
    }

    pub(crate) const BLANK: Self = Self {
        id: 0,
        connection: ConnectionId::NONE,
        kind: Kind::Send,
        result: Ok(Outcome::Done),
        memory: Memory::None,
    };

    /// One that belongs to no connection. Its memory is empty.
    pub(crate) fn unattached(
        id: u64,
        kind: Kind,
        result: Result<Outcome>,
        mut memory: Memory,
    ) -> Self {
        memory.set_len(0);
        Self { id, connection: ConnectionId::NONE, kind, result, memory }
    }
}

impl Entry for Completion {
    #[inline]
    fn is_solicited(&self) -> bool {
        match self.result {
            Ok(Outcome::Received(received)) => received.solicited,
            Ok(Outcome::Done | Outcome::Fetched(_)) => false,
            Ok(Outcome::Closed) | Err(_) => true,
        }
    }
}

impl ConnectionId {
    /// In the completion of a receive that a [`ReceiveQueue`](crate::ReceiveQueue) still held when
    /// it was dropped.
    pub const NONE: Self = Self(0);

    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
