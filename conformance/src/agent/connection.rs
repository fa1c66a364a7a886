//! One iWARP connection, as an application sees it: its memory, its work and its events.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use iwarp_verbs_sys::*;

use super::{
    protocol::{Completion, Place, Rights, Setup, Terms, Work},
    rping::{self, Rping},
    verbs::{Event, Id, Operation, QueuePair, Scratch},
};

pub(super) struct Connection {
    qp: QueuePair,
    phase: Phase,
    /// What rdma_cm showed of the peer's frame.
    peer_terms: Terms,
    /// The event that ended startup, if it failed.
    failure: Option<String>,
    /// The application, unless the suite plays it.
    rping: Option<Rping>,
    /// What has been posted and has not completed, by `wr_id`.
    outstanding: Vec<(u64, Operation, Scratch)>,
    next_id: u64,
    /// For the send queue, once the connection is established.
    put_off: Vec<(Operation, Scratch)>,
    completions: VecDeque<Completion>,
    exposed: Vec<Scratch>,
    /// The suite has asked for a disconnect, which is yet to be made.
    closing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Starting,
    Established,
    Ended,
}

/// A Read's sink needs the remote right on iWARP.
const SINK: u32 = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

impl Connection {
    pub(super) fn connect(id: Id, setup: &Setup) -> io::Result<Self> {
        let connection = Self::new(id, setup, rping::Role::Client)?;
        connection.id().connect(&terms(setup)).map(|()| connection)
    }

    pub(super) fn accept(id: Id, setup: &Setup, peer_terms: Terms) -> io::Result<Self> {
        let connection = Self { peer_terms, ..Self::new(id, setup, rping::Role::Server)? };
        connection.id().accept(&terms(setup)).map(|()| connection)
    }

    pub(super) fn id(&self) -> &Id {
        self.qp.id()
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn is_directed(&self) -> bool {
        self.rping.is_none()
    }

    /// The bytes of scratch memory that it holds.
    pub(super) fn memory(&self) -> usize {
        self.qp.memory()
    }

    pub(super) fn peer_terms(&self) -> io::Result<Terms> {
        match (self.phase, &self.failure) {
            (Phase::Starting, _) => Err(io::Error::other("no event says that it is established")),
            (_, Some(event)) => Err(io::Error::other(event.clone())),
            (_, None) => Ok(self.peer_terms.clone()),
        }
    }

    /// `room` is how much more scratch memory there may be, here and below.
    pub(super) fn expose(
        &mut self,
        bytes: &[u8],
        rights: Rights,
        room: usize,
    ) -> io::Result<Place> {
        let scratch = self.filled(bytes, IBV_ACCESS_LOCAL_WRITE | access(rights), room)?;
        self.exposed.push(scratch);
        self.qp.place(scratch)
    }

    /// Gives `None` if the device has no type 2 windows. The window is of no use while it
    /// [is binding](Self::is_binding).
    pub(super) fn expose_window(
        &mut self,
        bytes: &[u8],
        rights: Rights,
        room: usize,
    ) -> io::Result<Option<Place>> {
        if !self.qp.has_windows()? {
            return Ok(None);
        }
        let scratch = self.filled(bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, room)?;
        let place = self.qp.add_window(scratch)?;
        self.submit(Operation::Bind { rkey: place.0, access: access(rights) }, scratch)?;
        self.exposed.push(scratch);
        Ok(Some(place))
    }

    pub(super) fn is_binding(&self) -> bool {
        let posted = self.outstanding.iter().map(|it| it.1);
        posted
            .chain(self.put_off.iter().map(|it| it.0))
            .any(|it| matches!(it, Operation::Bind { .. }))
    }

    pub(super) fn revoke(&mut self) -> io::Result<Vec<u8>> {
        if self.is_binding() {
            return Err(io::Error::other("a window is being bound"));
        }
        let scratch = self.exposed.pop().ok_or_else(|| io::Error::other("nothing is exposed"))?;
        self.qp.deregister(scratch)?;
        Ok(self.qp.read(scratch))
    }

    pub(super) fn post(&mut self, work: Work, room: usize) -> io::Result<()> {
        if !self.is_directed() {
            return Err(io::Error::other("the connection is rping's"));
        }
        let local = IBV_ACCESS_LOCAL_WRITE;
        let (operation, scratch) = match work {
            Work::Receive(len) => (Operation::Receive, self.qp.register(len as usize, local, room)),
            Work::Send { data, solicited, invalidate } => {
                (Operation::Send { solicited, invalidate }, self.filled(&data, local, room))
            }
            Work::Write(data, to) => (Operation::Write(to), self.filled(&data, local, room)),
            Work::Immediate(data, to) => {
                (Operation::Immediate(data, to), self.qp.register(0, local, room))
            }
            Work::Read(len, from) => {
                (Operation::Read(from), self.qp.register(len as usize, SINK, room))
            }
            Work::FetchAdd(add, at) => {
                (Operation::FetchAdd(add, at), self.qp.register(8, SINK, room))
            }
            Work::BadKey => (Operation::BadKey, self.qp.register(8, local, room)),
        };
        self.submit(operation, scratch?)
    }

    pub(super) fn has_completion(&self) -> bool {
        !self.completions.is_empty()
    }

    pub(super) fn next_completion(&mut self) -> Option<Completion> {
        self.completions.pop_front()
    }

    pub(super) fn error_event(&self) -> io::Result<Option<String>> {
        self.qp.error_event()
    }

    /// `rdma_disconnect` may flush the send queue, so the call waits until that is empty.
    pub(super) fn disconnect(&mut self) {
        self.closing = true;
        self.close_if_due();
    }

    pub(super) fn handle(&mut self, event: Event) {
        match (event.kind, self.phase) {
            (RDMA_CM_EVENT_ESTABLISHED, Phase::Starting) => {
                self.phase = Phase::Established;
                if self.id().is_initiator() {
                    self.peer_terms = event.terms;
                }
                for (operation, scratch) in std::mem::take(&mut self.put_off) {
                    self.submit_unasked(operation, scratch);
                }
                self.close_if_due();
            }
            (RDMA_CM_EVENT_DISCONNECTED, Phase::Established) => {
                self.phase = Phase::Ended;
                self.id().disconnect();
            }
            (_, Phase::Starting) => {
                (self.phase, self.failure) = (Phase::Ended, Some(event.summary))
            }
            _ => {}
        }
    }

    pub(super) fn take_completions(&mut self) -> io::Result<()> {
        for done in self.qp.poll()? {
            let Some(at) = self.outstanding.iter().position(|it| it.0 == done.wr_id) else {
                continue;
            };
            let (_, operation, scratch) = self.outstanding.remove(at);
            let completion = self.completion(&done, operation, scratch);
            match (&mut self.rping, operation) {
                (Some(rping), _) => {
                    for (operation, scratch) in rping.step(&completion) {
                        self.submit_unasked(operation, scratch);
                    }
                }
                (None, Operation::Bind { .. }) if completion == Completion::Sent => {}
                (None, _) => self.completions.push_back(completion),
            }
        }
        self.close_if_due();
        Ok(())
    }

    fn new(id: Id, setup: &Setup, role: rping::Role) -> io::Result<Self> {
        let mut connection = Self {
            qp: QueuePair::new(id)?,
            phase: Phase::Starting,
            peer_terms: Terms::default(),
            failure: None,
            rping: None,
            outstanding: Vec::new(),
            next_id: 0,
            put_off: Vec::new(),
            completions: VecDeque::new(),
            exposed: Vec::new(),
            closing: false,
        };
        if !setup.directed {
            let rping = Rping::new(role, &mut connection.qp)?;
            for (operation, scratch) in rping.opening() {
                connection.submit(operation, scratch)?;
            }
            connection.rping = Some(rping);
        }
        Ok(connection)
    }

    fn filled(&mut self, bytes: &[u8], access: u32, room: usize) -> io::Result<Scratch> {
        self.qp.register(bytes.len(), access, room).inspect(|&it| self.qp.write(it, bytes))
    }

    fn submit(&mut self, operation: Operation, scratch: Scratch) -> io::Result<()> {
        if self.phase == Phase::Starting && operation != Operation::Receive {
            if self.put_off.len() == QueuePair::DEPTH {
                return Err(io::Error::other("the send queue is full"));
            }
            self.put_off.push((operation, scratch));
            return Ok(());
        }
        // Both queues share a completion queue, which must not overflow.
        if self.outstanding.len() == 2 * QueuePair::DEPTH {
            return Err(io::Error::other("the queues are full"));
        }
        self.next_id += 1;
        self.qp.post(self.next_id, operation, scratch)?;
        self.outstanding.push((self.next_id, operation, scratch));
        Ok(())
    }

    /// Submits work for which no request waits, so that a refusal has to show as its completion.
    fn submit_unasked(&mut self, operation: Operation, scratch: Scratch) {
        if let (Err(error), None) = (self.submit(operation, scratch), &self.rping) {
            self.completions.push_back(Completion::Failed(error.to_string()));
        }
    }

    fn completion(&self, done: &ibv_wc, operation: Operation, scratch: Scratch) -> Completion {
        let bytes = || self.qp.read(scratch);
        match (done.status, operation) {
            (IBV_WC_WR_FLUSH_ERR, _) => Completion::Flushed,
            (status @ 1.., _) => Completion::Failed(self.id().library().status_name(status)),
            (_, Operation::Receive) if done.wc_flags & IBV_WC_WITH_IMM != 0 => {
                Completion::Immediate(done.imm_data.to_ne_bytes())
            }
            (_, Operation::Receive) => match bytes().get(..done.byte_len as usize) {
                Some(message) => Completion::Received(message.to_vec()),
                None => Completion::Failed(format!("a byte_len of {}", done.byte_len)),
            },
            (_, Operation::Read(_)) => Completion::Read(bytes()),
            (_, Operation::FetchAdd(..)) => {
                Completion::Fetched(bytes().try_into().map_or(0, u64::from_ne_bytes))
            }
            _ => Completion::Sent,
        }
    }

    fn close_if_due(&mut self) {
        let drained = self.outstanding.iter().all(|it| it.1 == Operation::Receive);
        if self.closing && drained && self.phase == Phase::Established {
            self.closing = false;
            self.id().disconnect();
        }
    }
}

impl AsFd for Connection {
    /// Readable when there are completions to take.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.qp.as_fd()
    }
}

fn terms(Setup { private_data, ird, ord, .. }: &Setup) -> Terms {
    Terms { private_data: private_data.clone(), responder_resources: *ird, initiator_depth: *ord }
}

fn access(Rights { read, write, atomic }: Rights) -> u32 {
    (u32::from(read) * IBV_ACCESS_REMOTE_READ)
        | (u32::from(write) * IBV_ACCESS_REMOTE_WRITE)
        | (u32::from(atomic) * IBV_ACCESS_REMOTE_ATOMIC)
}
