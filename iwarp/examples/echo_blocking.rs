//! Echo with Sends and receives, in blocking calls.

use std::{net::SocketAddr, thread};

use iwarp::{Buffer, CompletionQueue, Config, Connection, Incoming, Kind, Listener, Result, Work};

const MAX_MESSAGE: usize = 4096;

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let address = listener.local_addr();
    let server = thread::spawn(move || serve(listener.accept()?));
    client(address)?;
    server.join().expect("the server does not panic")
}

/// Each buffer goes round: from the receive queue to the send queue, and back.
fn serve(incoming: Incoming) -> Result<()> {
    let queue = CompletionQueue::new()?;
    let accepting = incoming.prepare(&queue)?;
    // Two, so that one is posted while the other is being sent.
    for id in 0..2 {
        accepting.receive(id, Buffer::zeroed(MAX_MESSAGE))?;
    }
    let connection = accepting.accept(&[])?;
    loop {
        let done = queue.wait(None)?;
        match done.kind {
            _ if done.is_closed() => return connection.close(),
            Kind::Receive => connection.send(done.id, done.into_buffer()?)?,
            _ => connection.receive(done.id, done.into_buffer()?)?,
        }
    }
}

fn client(server: SocketAddr) -> Result<()> {
    let queue = CompletionQueue::new()?;
    let connection = Connection::connect(server, &queue, &Config::default())?;
    let mut buffer = Buffer::zeroed(MAX_MESSAGE);
    for message in ["one", "two", "three"] {
        // The receive goes first, so that the answer finds it.
        connection.receive(0, buffer)?;
        connection.post(Work::send(0, message.as_bytes()).unsignalled())?;
        buffer = queue.wait(None)?.into_buffer()?;
        assert_eq!(&buffer[..], message.as_bytes());
        println!("echoed {message:?}");
    }
    connection.close()
}

#[test]
fn runs() -> Result<()> {
    main()
}
