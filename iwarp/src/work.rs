use iwarp_engine::rdmap::{self, Operation, ddp::Stag, wire::Atomic};

use crate::{
    error::Error,
    exposed::Exposed,
    memory::{Exposable, Memory, Payload, PostError, Posted, RemoteBuffer, Sink},
};

/// An operation for [`Connection::post`](crate::Connection::post).
///
/// `id` comes back in the completion, and means nothing to the library.
///
/// ```
/// # fn reply(connection: &iwarp::Connection, data: iwarp::Buffer, to: iwarp::RemoteBuffer)
/// # -> iwarp::Result<()> {
/// use iwarp::Work;
///
/// connection.post_all([
///     Work::write(1, data, to).unsignalled(),
///     Work::send(2, b"done").invalidate(to.stag),
/// ])?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
pub struct Work<'a> {
    inner: rdmap::Work<Posted>,
    copied: &'a [u8],
    /// Reported by the post, so that building needs no error handling of its own.
    flaw: Option<&'static str>,
}

impl<'a> Work<'a> {
    /// A Send, which fills the peer's next receive.
    #[inline(always)]
    pub fn send(id: u64, payload: impl Into<Payload<'a>>) -> Self {
        Self::new(id, Operation::SEND, payload.into())
    }

    /// An RDMA Write of `payload` to the start of `to`.
    #[inline(always)]
    pub fn write(id: u64, payload: impl Into<Payload<'a>>, to: RemoteBuffer) -> Self {
        let payload = payload.into();
        let fits = payload.len() as u64 <= to.len;
        Self::new(id, Operation::Write(to.address()), payload)
            .require(fits, "the Write is longer than the remote buffer")
    }

    /// An RDMA Read from the start of `from`, of as many bytes as `sink` is long.
    #[inline(always)]
    pub fn read(id: u64, sink: impl Into<Sink>, from: RemoteBuffer) -> Self {
        let memory = sink.into().0;
        let fits = memory.len() as u64 <= from.len;
        Self::new(id, Operation::Read(from.address()), memory.into())
            .require(fits, "the Read is longer than the remote buffer")
    }

    /// An RDMA Read of all of `from` into `sink`, starting `offset` bytes in. The sink must be
    /// exposed on the same connection with [`Access::WRITE`](crate::Access::WRITE).
    ///
    /// On a card this saves the registration that [`read`](Self::read) needs each time.
    pub fn read_into(
        id: u64,
        sink: &Exposed<impl Exposable>,
        offset: u64,
        from: RemoteBuffer,
    ) -> Self {
        let part = sink.remote().slice(offset, from.len);
        let fits = part.is_ok();
        let sink = part.unwrap_or(RemoteBuffer::EMPTY).address();
        let operation = Operation::ReadInto { source: from.address(), sink, len: from.len as u32 };
        Self::bare(id, operation)
            .require(fits, "the Read is longer than its sink")
            .require(from.len <= u32::MAX.into(), "a message is limited to 2^32-1 bytes")
    }

    /// A zero-length Read. Its completion proves that the peer's stack has placed every Write and
    /// delivered every Send posted before it. It does not prove that the application has looked.
    ///
    /// siw of Linux 6.12.122 answers an empty Read wrongly if it is sending anything when that
    /// arrives, which ends the connection. Where the peer may be siw, read one byte instead.
    pub fn confirm(id: u64) -> Self {
        Self::bare(id, Operation::Read(RemoteBuffer::EMPTY.address()))
    }

    /// An atomic on the first 8 bytes of `target`, whose offset must be a multiple of 8
    /// (RFC 7306). It completes with [`Outcome::Fetched`](crate::Outcome::Fetched).
    pub fn atomic(id: u64, target: RemoteBuffer, atomic: Atomic) -> Self {
        Self::bare(id, Operation::Atomic(target.address(), atomic))
            .require(target.len >= 8, "an atomic needs 8 bytes of the remote buffer")
            .require(
                target.offset.is_multiple_of(8),
                "the target of an atomic must be aligned to 8 bytes",
            )
    }

    /// Immediate Data (RFC 7306). It uses up one of the peer's receives, and leaves its buffer
    /// empty. Behind a Write, it does the job of "Write with immediate".
    pub fn immediate(id: u64, data: u64) -> Self {
        Self::bare(id, Operation::Immediate { data, solicited: false })
    }

    /// Makes a Send or Immediate Data wake a peer that
    /// [waits for solicited events](crate::CompletionQueue::wait_solicited).
    pub fn solicited(mut self) -> Self {
        match &mut self.inner.operation {
            Operation::Send { solicited, .. } | Operation::Immediate { solicited, .. } => {
                *solicited = true;
                self
            }
            _ => self.require(false, "only a Send or Immediate Data can be solicited"),
        }
    }

    /// Makes a Send invalidate one of the peer's STags as it is delivered.
    pub fn invalidate(mut self, stag: Stag) -> Self {
        match &mut self.inner.operation {
            Operation::Send { invalidate, .. } => {
                *invalidate = Some(stag);
                self
            }
            _ => self.require(false, "only a Send can invalidate"),
        }
    }

    /// Holds the operation until all earlier Reads and atomics have been answered.
    pub fn fence(mut self) -> Self {
        self.inner.fence = true;
        self
    }

    /// Asks for no completion on success: the memory is then dropped, which returns a pool's buffer
    /// to the pool. A failure still completes.
    ///
    /// In a long run of posts, leave some signalled: after [`Error::QueueFull`], only a completion
    /// tells that there is room again.
    #[inline(always)]
    pub fn unsignalled(mut self) -> Self {
        self.inner.signalled = false;
        self
    }

    /// What a back end takes, and the borrowed payload that must yet be copied into it.
    #[inline(always)]
    pub(crate) fn check(self) -> Result<(rdmap::Work<Posted>, &'a [u8]), PostError> {
        match self.flaw {
            Some(flaw) => {
                Err(PostError { error: Error::Invalid(flaw), memory: self.into_memory() })
            }
            None => Ok((self.inner, self.copied)),
        }
    }

    pub(crate) fn into_memory(self) -> Memory {
        self.inner.buffer.into_memory()
    }

    #[inline(always)]
    fn new(id: u64, operation: Operation, Payload { memory, copied }: Payload<'a>) -> Self {
        let flaw = memory.flaw();
        Self { inner: rdmap::Work::new(id, operation, memory.into()), copied, flaw }.require(
            copied.len() <= Payload::MAX_COPIED,
            "a borrowed payload is limited to 512 bytes: pass a Buffer or a Vec",
        )
    }

    fn bare(id: u64, operation: Operation) -> Self {
        Self::new(id, operation, Memory::None.into())
    }

    #[inline(always)]
    fn require(mut self, holds: bool, flaw: &'static str) -> Self {
        if !holds {
            self.flaw.get_or_insert(flaw);
        }
        self
    }
}
