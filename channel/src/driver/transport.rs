//! A connection, as the machine sees it.

use bytes::Bytes;
use iwarp::{
    Access, Buffer, Connection, Error, Exposed, Memory, PostError, Refusal, RemoteBuffer,
    SharedBuffer, Work,
};
use smallvec::SmallVec;

use crate::machine::{self, Landed};

/// What the machine has handed over, and the driver has yet to act on.
#[derive(Default)]
pub(super) struct Posts {
    /// It leaves in one system call.
    list: Vec<Work<'static>>,
    /// How many lists have left.
    pub(super) count: u64,
    /// Memory to drop once no lock is held.
    pub(super) released: SmallVec<[Landed; 2]>,
    /// Why this end aborted the connection, if a post was refused.
    pub(super) refusal: Option<Error>,
}

pub(super) struct Transport<'a> {
    connection: &'a Connection,
    posts: &'a mut Posts,
}

impl Posts {
    #[inline]
    pub(super) fn to<'a>(&'a mut self, connection: &'a Connection) -> Transport<'a> {
        Transport { connection, posts: self }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }
}

impl Transport<'_> {
    pub(super) fn receive(&mut self, buffer: Buffer) {
        _ = self.connection.receive(0, buffer).map_err(|it| self.refused(it.error));
    }

    pub(super) fn post(&mut self) {
        self.posts.count += 1;
        if let Err(PostError { error, memory }) =
            self.connection.post_all(self.posts.list.drain(..))
        {
            let buffers = memory.into_iter().filter_map(Memory::into_buffer);
            self.posts.released.extend(buffers.map(Landed::Sink));
            self.refused(error);
        }
    }

    /// Sees to it that the connection ends if it refuses anything.
    #[cold]
    fn refused(&mut self, error: Error) {
        if !matches!(error, Error::Refused(Refusal::Closed)) && self.connection.error().is_none() {
            self.posts.refusal = Some(error);
            self.connection.abort();
        }
    }
}

impl machine::Transport for Transport<'_> {
    type Exposure = Exposed<SharedBuffer>;

    fn send(&mut self, packet: Buffer) {
        self.posts.list.push(Work::send(0, packet));
    }

    fn read(&mut self, id: u64, sink: Buffer, from: RemoteBuffer) {
        self.posts.list.push(Work::read(id, sink, from));
    }

    fn expose(&mut self, body: Bytes) -> Option<(Self::Exposure, RemoteBuffer)> {
        let exposed = self.connection.expose(body.into(), Access::READ);
        let exposed = exposed.map_err(|it| self.refused(it.error)).ok()?;
        let remote = exposed.remote();
        Some((exposed, remote))
    }

    fn release(&mut self, memory: Landed) {
        self.posts.released.push(memory);
    }

    fn shutdown(&mut self) {
        self.post();
        self.connection.shutdown();
    }

    fn abort(&mut self) {
        self.connection.abort();
    }
}
