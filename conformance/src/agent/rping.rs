//! What the agent does on a connection that the suite does not direct: the exchange of rdma-core's
//! rping, with one buffer that is open to Reads and Writes. It stops at the first thing amiss.

use std::io;

use iwarp::{RemoteBuffer, Stag};
use iwarp_verbs_sys::*;

use super::{
    protocol::{Completion, Place},
    verbs::{Operation, QueuePair, Scratch},
};
use crate::rping::{self, DEFAULT_SIZE, MESSAGE_LEN};

pub(super) struct Rping {
    role: Role,
    buffer: Scratch,
    inbox: Scratch,
    /// An advertisement of the buffer. It is a server's go-ahead too, since the sink STag of its Read
    /// need not be the buffer's own.
    outbox: Scratch,
    /// Whether a server has read, so that the next advertisement is of a sink.
    has_read: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Client,
    Server,
}

/// Work to post, in order.
type Steps = Vec<(Operation, Scratch)>;

const SEND: Operation = Operation::Send { solicited: false, invalidate: None };

impl Rping {
    pub(super) fn new(role: Role, qp: &mut QueuePair) -> io::Result<Self> {
        let mut register =
            |len, rights| qp.register(len, IBV_ACCESS_LOCAL_WRITE | rights, usize::MAX);
        let size = DEFAULT_SIZE as usize;
        let buffer = register(size, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)?;
        let (inbox, outbox) = (register(MESSAGE_LEN, 0)?, register(MESSAGE_LEN, 0)?);
        qp.write(buffer, &rping::text(0, size));
        let Place(stag, offset) = qp.place(buffer)?;
        let remote = RemoteBuffer { stag: Stag(stag), offset, len: DEFAULT_SIZE.into() };
        qp.write(outbox, &rping::advertise(remote));
        Ok(Self { role, buffer, inbox, outbox, has_read: false })
    }

    pub(super) fn opening(&self) -> Steps {
        match self.role {
            Role::Client => vec![(Operation::Receive, self.inbox), (SEND, self.outbox)],
            Role::Server => vec![(Operation::Receive, self.inbox)],
        }
    }

    pub(super) fn step(&mut self, completion: &Completion) -> Steps {
        let (receive, send) = ((Operation::Receive, self.inbox), (SEND, self.outbox));
        let message = match completion {
            Completion::Read(_) => return vec![send],
            Completion::Received(message) => message[..].try_into(),
            _ => return Vec::new(),
        };
        let Ok(RemoteBuffer { stag, offset, .. }) = message.map(rping::advertised) else {
            return Vec::new();
        };
        let place = Place(stag.0, offset);
        match (self.role, std::mem::replace(&mut self.has_read, false)) {
            (Role::Client, _) => vec![receive, send],
            (Role::Server, true) => vec![receive, (Operation::Write(place), self.buffer), send],
            (Role::Server, false) => {
                self.has_read = true;
                vec![receive, (Operation::Read(place), self.buffer)]
            }
        }
    }
}
