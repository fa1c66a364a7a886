use bytes::Bytes;
use iwarp::{
    Access, Buffer, Connection, Error, Exposed, Refusal, RemoteBuffer, SharedBuffer, Work,
};

use crate::machine;

/// A connection, as the machine sees it.
pub(super) struct Transport<'a> {
    connection: &'a Connection,
    refusal: &'a mut Option<Error>,
}

impl<'a> Transport<'a> {
    #[inline]
    pub(super) fn new(connection: &'a Connection, refusal: &'a mut Option<Error>) -> Self {
        Self { connection, refusal }
    }

    pub(super) fn receive(&mut self, buffer: Buffer) {
        self.check(self.connection.receive(0, buffer));
    }

    /// The channel does its own gathering, and a list leaves at once.
    fn post(&mut self, work: Work<'_>) {
        self.check(self.connection.post_all([work]));
    }

    /// Sees to it that the connection ends if it refuses anything.
    fn check<T>(&mut self, result: Result<T, impl Into<Error>>) -> Option<T> {
        match result.map_err(Into::into) {
            Ok(value) => return Some(value),
            Err(Error::Refused(Refusal::Closed)) => {}
            Err(_) if self.connection.error().is_some() => {}
            Err(error) => {
                *self.refusal = Some(error);
                self.connection.abort();
            }
        }
        None
    }
}

impl machine::Transport for Transport<'_> {
    type Exposure = Exposed<SharedBuffer>;

    fn send(&mut self, packet: Buffer) {
        self.post(Work::send(0, packet));
    }

    fn read(&mut self, id: u64, sink: Buffer, from: RemoteBuffer) {
        self.post(Work::read(id, sink, from));
    }

    fn expose(&mut self, body: Bytes) -> Option<(Self::Exposure, RemoteBuffer)> {
        let exposed = self.check(self.connection.expose(body.into(), Access::READ))?;
        let remote = exposed.remote();
        Some((exposed, remote))
    }

    fn shutdown(&mut self) {
        self.connection.shutdown();
    }

    fn abort(&mut self) {
        self.connection.abort();
    }
}
