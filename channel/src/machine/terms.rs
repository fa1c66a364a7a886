//! What a machine asks of its connection, and tells its application.

use bytes::Bytes;
use iwarp::{Buffer, RemoteBuffer};

use super::{bodies::Landed, client::CallId, server::RequestId};
use crate::Error;

/// What a machine asks of its connection. A failure is reported with [`Machine::handle_end`](super::Machine::handle_end).
pub trait Transport {
    /// Keeps memory exposed until it is dropped.
    type Exposure;

    /// Posts a Send. The buffer goes back through [`Machine::handle_sent`](super::Machine::handle_sent).
    fn send(&mut self, packet: Buffer);

    /// Posts a Read. The buffer goes back through [`Machine::handle_read`](super::Machine::handle_read), in posting order.
    fn read(&mut self, id: u64, sink: Buffer, from: RemoteBuffer);

    /// Lets the peer read `body`, unless the connection has failed.
    fn expose(&mut self, body: Bytes) -> Option<(Self::Exposure, RemoteBuffer)>;

    /// Drops memory that the machine is done with. That may run the application's code, so a transport
    /// that holds a lock keeps it for later.
    fn release(&mut self, memory: Landed) {
        drop(memory);
    }

    /// Closes the connection once posted work is done.
    fn shutdown(&mut self);

    /// Fails the connection.
    fn abort(&mut self);
}

/// Why an operation has no result.
#[derive(Debug)]
pub enum Stop {
    /// Nothing was done. Try again once [`Machine::poll_topic`](super::Machine::poll_topic) gives this, or [`Topic::All`].
    Wait(Topic),
    /// It failed.
    Failed(Error),
}

/// Something that an operation can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// The channel is closing or over, which concerns every operation.
    All,
    /// A Send can be started.
    Room,
    /// Some stream has a message.
    AnyMessage,
    /// This stream has a message.
    Message(u16),
    /// The peer has taken messages from this stream.
    Taken(u16),
    /// A request can be taken, or none will come.
    Request,
    /// This request is cancelled, or has its body.
    Served(RequestId),
    /// The budget has room for a call.
    Budget,
    /// This call has its result.
    Answer(CallId),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
