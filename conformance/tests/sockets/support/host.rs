//! A server that has a healthy client, whatever else a test does to it.

use std::{
    cell::Cell,
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use iwarp::{
    Access, Buffer, Completion, CompletionQueue, Config, Connection, ConnectionId, Exposed, Frame,
    Incoming, Kind, Listener, Outgoing, RemoteBuffer,
};
use iwarp_conformance::peer::{self, FrameKind, Peer};

use super::{ANY_PORT, PATIENCE, empty_write, next, patient};

/// One listener and one completion queue, each with a thread that waits on it. They serve healthy
/// clients themselves, and hand the rest to the test.
///
/// Dropping it checks that the healthy client still works, and that a new one can connect.
pub(crate) struct Host {
    pub(crate) address: SocketAddr,
    pub(crate) queue: CompletionQueue,
    pub(crate) healthy: Client,
    requests: mpsc::Receiver<Incoming>,
    completions: mpsc::Receiver<Completion>,
}

pub(crate) struct Client {
    pub(crate) region: RemoteBuffer,
    connection: Connection,
    queue: CompletionQueue,
    /// Every byte of the region holds this.
    rounds: Cell<u8>,
}

type Sessions = Mutex<HashMap<ConnectionId, (Connection, Exposed)>>;

const HEALTHY: &[u8] = b"healthy";
const LEN: usize = 4096;

impl Host {
    pub(crate) fn new(config: &Config) -> Self {
        let listener = Listener::bind(ANY_PORT, config).unwrap();
        let (address, queue) = (listener.local_addr(), CompletionQueue::new().unwrap());
        let shared = Arc::new((queue.clone(), Sessions::default()));
        let ((request, requests), (completion, completions)) = (mpsc::channel(), mpsc::channel());
        let accepting = shared.clone();
        thread::spawn(move || accept(&listener, &accepting, &request));
        thread::spawn(move || echo(&shared, &completion));
        Self { address, queue, healthy: Client::connect(address), requests, completions }
    }

    /// A client that has sent nothing.
    pub(crate) fn knock(&self) -> Peer {
        Peer::connect(self.address).unwrap()
    }

    /// The next Request that is not a healthy client's.
    #[track_caller]
    pub(crate) fn incoming(&self) -> Incoming {
        self.requests.recv_timeout(PATIENCE).unwrap()
    }

    /// A responder with `config` that has answered `request`, and its scripted initiator.
    pub(crate) fn answer(&self, request: &Frame, config: Config) -> (Connection, Peer) {
        let mut peer = self.knock();
        peer.send_frame(request).unwrap();
        let incoming = self.incoming().configure(|_| config);
        let connection = incoming.accept(&self.queue, &[]).unwrap();
        let reply = peer.receive_frame(FrameKind::Reply).unwrap();
        peer.settle(request, &reply);
        (connection, peer)
    }

    /// An established responder with `config`, and its scripted initiator.
    pub(crate) fn admit(&self, config: Config) -> (Connection, Peer) {
        let (connection, mut peer) = self.answer(&peer::request(), config);
        peer.send(empty_write()).unwrap();
        connection.established(PATIENCE).unwrap();
        (connection, peer)
    }

    /// The next completion that is not a healthy client's.
    #[track_caller]
    pub(crate) fn next(&self) -> Completion {
        self.completions.recv_timeout(PATIENCE).unwrap()
    }

    /// Drops those that have come.
    pub(crate) fn discard(&self) {
        self.completions.try_iter().for_each(drop);
    }

    /// Every such completion so far. An echo through the same queue shows that there are no more.
    pub(crate) fn drain(&self) -> Vec<Completion> {
        self.healthy.round();
        self.completions.try_iter().collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.healthy.round();
        Client::connect(self.address).round();
        assert_matches!(self.requests.try_recv(), Err(_));
    }
}

impl Client {
    fn connect(address: SocketAddr) -> Self {
        let queue = CompletionQueue::new().unwrap();
        let outgoing = Outgoing::new(address, &queue, &patient()).unwrap();
        let connection = outgoing.connect(HEALTHY).unwrap();
        Self {
            region: RemoteBuffer::from_bytes(&connection.peer_private_data()).unwrap(),
            connection,
            queue,
            rounds: Cell::new(0),
        }
    }

    /// Reads back the last round's Write, writes anew, and has a Send echoed.
    pub(crate) fn round(&self) {
        let Self { connection, .. } = self;
        let before = self.rounds.replace(self.rounds.get().wrapping_add(1));
        let data = vec![self.rounds.get(); LEN];
        connection.read(0, Buffer::zeroed(LEN), self.region).unwrap();
        assert_eq!(*next(&self.queue).into_buffer().unwrap(), [before; LEN]);
        connection.receive(0, Buffer::zeroed(LEN)).unwrap();
        connection.write(0, data.clone(), self.region).unwrap();
        connection.send(0, data.clone()).unwrap();
        for _ in 0..3 {
            assert_eq!(*next(&self.queue).into_buffer().unwrap(), data);
        }
    }
}

fn accept(
    listener: &Listener,
    (queue, sessions): &(CompletionQueue, Sessions),
    others: &mpsc::Sender<Incoming>,
) {
    loop {
        let incoming = listener.accept().unwrap();
        if incoming.private_data() != HEALTHY {
            _ = others.send(incoming);
            continue;
        }
        let accepting = incoming.configure(|_| patient()).prepare(queue).unwrap();
        let region = accepting.expose(Buffer::zeroed(LEN), Access::all());
        let region = region.unwrap();
        accepting.receive(0, Buffer::zeroed(LEN)).unwrap();
        let mut sessions = sessions.lock().unwrap();
        let connection = accepting.accept(&region.remote().to_bytes()).unwrap();
        sessions.insert(connection.id(), (connection, region));
    }
}

fn echo((queue, sessions): &(CompletionQueue, Sessions), others: &mpsc::Sender<Completion>) {
    loop {
        let done = queue.wait(None).unwrap();
        match (sessions.lock().unwrap().get(&done.connection), done.kind) {
            (None, _) => _ = others.send(done),
            _ if done.is_closed() => {}
            (Some((it, _)), Kind::Receive) => it.send(0, done.into_buffer().unwrap()).unwrap(),
            (Some((it, _)), _) => it.receive(0, done.into_buffer().unwrap()).unwrap(),
        }
    }
}
