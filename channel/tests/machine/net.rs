//! A connection as hardware gives it: a Send that finds no receive, or a Read of revoked memory, is
//! fatal.

use std::{
    collections::VecDeque,
    rc::{Rc, Weak},
    time::Duration,
};

use bytes::Bytes;
use iwarp::{Buffer, RemoteBuffer, Stag};
use iwarp_channel::{
    machine::{Machine, Transport},
    wire::{Hello, Limits},
};

pub(crate) type End = Machine<Rc<Bytes>>;

pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(3600);

/// What one end has asked of the connection.
#[derive(Default)]
pub(crate) struct Port {
    /// On its way to the peer, in order.
    pub(crate) wire: VecDeque<Wire>,
    /// Sends that have yet to complete.
    pub(crate) unfinished: VecDeque<Buffer>,
    /// By STag.
    pub(crate) exposed: Vec<Weak<Bytes>>,
    pub(crate) shut: bool,
    pub(crate) aborted: bool,
}

#[derive(Debug)]
pub(crate) enum Wire {
    Send(Vec<u8>),
    Read(u64, Buffer, RemoteBuffer),
    Data(u64, Buffer),
    Fin,
}

impl Transport for Port {
    type Exposure = Rc<Bytes>;

    fn send(&mut self, packet: Buffer) {
        assert!(!self.shut, "a Send after the shutdown");
        self.wire.push_back(Wire::Send(packet.to_vec()));
        self.unfinished.push_back(packet);
    }

    fn read(&mut self, id: u64, sink: Buffer, from: RemoteBuffer) {
        assert!(!self.shut, "a Read after the shutdown");
        self.wire.push_back(Wire::Read(id, sink, from));
    }

    fn expose(&mut self, body: Bytes) -> Option<(Rc<Bytes>, RemoteBuffer)> {
        let remote = RemoteBuffer {
            stag: Stag(self.exposed.len() as u32),
            offset: 0,
            len: body.len() as u64,
        };
        let body = Rc::new(body);
        self.exposed.push(Rc::downgrade(&body));
        Some((body, remote))
    }

    fn shutdown(&mut self) {
        if !std::mem::replace(&mut self.shut, true) {
            self.wire.push_back(Wire::Fin);
        }
    }

    fn abort(&mut self) {
        self.aborted = true;
    }
}

/// That of release 0.1.0.
pub(crate) fn hello(limits: Limits) -> Hello<'static> {
    Hello { version: 1, early: false, limits, first_call: None }
}

pub(crate) fn pair(version: u8, [near, far]: [Limits; 2]) -> [End; 2] {
    let hello = |limits| Hello { version, ..hello(limits) };
    [
        End::initiator(&hello(near), &hello(far), None, CLOSE_TIMEOUT).0,
        End::responder(far, &hello(near), CLOSE_TIMEOUT),
    ]
}
