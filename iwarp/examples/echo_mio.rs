//! Echo inside the application's own mio loop. The server and its clients all run on one thread,
//! and the library starts none.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use iwarp::{
    Buffer, Completion, CompletionQueue, Config, Connection, ConnectionId, Incoming, Kind,
    Listener, Outgoing, Work,
};
use mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(0);
const SERVER: Token = Token(1);
const CLIENTS: Token = Token(2);
const MAX_MESSAGE: usize = 4096;

fn main() -> Result<()> {
    let mut listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let mut server =
        Server { queue: CompletionQueue::without_helper()?, connections: HashMap::new() };
    let mut client_queue = CompletionQueue::without_helper()?;
    let mut clients = HashMap::new();
    for message in ["one", "two", "three"] {
        let outgoing = Outgoing::new(listener.local_addr(), &client_queue, &Config::default())?;
        outgoing.receive(0, Buffer::zeroed(MAX_MESSAGE))?;
        outgoing.post(Work::send(0, message.as_bytes()).unsignalled())?;
        // Unlike `connect`, this does not wait. If startup fails, so does the posted work.
        clients.insert(outgoing.id(), (outgoing.start(&[])?, message));
    }

    let mut poll = Poll::new()?;
    let registry = poll.registry();
    registry.register(&mut listener, LISTENER, Interest::READABLE)?;
    registry.register(&mut server.queue, SERVER, Interest::READABLE)?;
    registry.register(&mut client_queue, CLIENTS, Interest::READABLE)?;
    let mut events = Events::with_capacity(16);
    while !clients.is_empty() || !server.connections.is_empty() {
        // The library keeps its own deadlines, so the loop needs no timeout.
        poll.poll(&mut events, None)?;
        // Events are edge-triggered: empty each source that has one.
        for event in &events {
            match event.token() {
                LISTENER => {
                    while let Some(incoming) = listener.try_accept() {
                        server.accept(incoming)?;
                    }
                }
                SERVER => {
                    while let Some(done) = server.queue.poll() {
                        server.handle(done);
                    }
                }
                _ => {
                    while let Some(done) = client_queue.poll() {
                        // Dropping the connection closes it, as long as its queue is polled.
                        let (_connection, message) =
                            clients.remove(&done.connection).expect("a client has one completion");
                        ensure!(&done.into_buffer()?[..] == message.as_bytes(), "a bad echo");
                        println!("echoed {message:?}");
                    }
                }
            }
        }
    }
    Ok(())
}

/// One completion queue serves all connections.
struct Server {
    queue: CompletionQueue,
    connections: HashMap<ConnectionId, Connection>,
}

impl Server {
    fn accept(&mut self, incoming: Incoming) -> iwarp::Result<()> {
        let accepting = incoming.prepare(&self.queue)?;
        // Two, so that one is posted while the other is being sent.
        for id in 0..2 {
            accepting.receive(id, Buffer::zeroed(MAX_MESSAGE))?;
        }
        let connection = accepting.accept(&[])?;
        self.connections.insert(connection.id(), connection);
        Ok(())
    }

    fn handle(&mut self, done: Completion) {
        let id = done.connection;
        // A connection that is gone still hands back each buffer that it held.
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        if done.is_closed() {
            self.connections.remove(&id);
        } else if let Err(error) = echo(connection, done) {
            eprintln!("dropping {}: {error}", connection.peer_addr());
            self.connections.remove(&id);
        }
    }
}

/// Each buffer goes round: from the receive queue to the send queue, and back.
fn echo(connection: &Connection, done: Completion) -> iwarp::Result<()> {
    match done.kind {
        Kind::Receive => Ok(connection.send(done.id, done.into_buffer()?)?),
        _ => Ok(connection.receive(done.id, done.into_buffer()?)?),
    }
}

#[test]
fn runs() -> Result<()> {
    main()
}
