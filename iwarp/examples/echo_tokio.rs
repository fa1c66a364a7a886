//! Echo on tokio, with a task and a completion queue for each connection.

use std::net::SocketAddr;

use iwarp::{Buffer, CompletionQueue, Config, Incoming, Kind, Listener, Outgoing, Result, Work};
use tokio::task::JoinSet;

const CLIENTS: usize = 3;
const MAX_MESSAGE: usize = 4096;

#[tokio::main]
async fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let mut tasks = JoinSet::new();
    for number in 0..CLIENTS {
        tasks.spawn(client(listener.local_addr(), number));
    }
    for _ in 0..CLIENTS {
        tasks.spawn(serve(listener.accept_async().await?));
    }
    tasks.join_all().await.into_iter().collect()
}

/// Each buffer goes round: from the receive queue to the send queue, and back.
async fn serve(incoming: Incoming) -> Result<()> {
    // This task awaits nothing but its queue, so it needs no thread to stand in for it.
    let queue = CompletionQueue::without_helper()?;
    let accepting = incoming.prepare(&queue)?;
    // Two, so that one is posted while the other is being sent.
    for id in 0..2 {
        accepting.receive(id, Buffer::zeroed(MAX_MESSAGE))?;
    }
    let connection = accepting.accept(&[])?;
    loop {
        let done = queue.wait_async().await?;
        match done.kind {
            _ if done.is_closed() => return connection.close_async().await,
            Kind::Receive => connection.send(done.id, done.into_buffer()?)?,
            _ => connection.receive(done.id, done.into_buffer()?)?,
        }
    }
}

async fn client(server: SocketAddr, number: usize) -> Result<()> {
    let queue = CompletionQueue::without_helper()?;
    let outgoing = Outgoing::new(server, &queue, &Config::default())?;
    let connection = outgoing.connect_async(&[]).await?;
    let mut buffer = Buffer::zeroed(MAX_MESSAGE);
    for round in 0..3 {
        let message = format!("round {round} of client {number}");
        // The receive goes first, so that the answer finds it.
        connection.receive(0, buffer)?;
        connection.post(Work::send(0, message.as_bytes()).unsignalled())?;
        buffer = queue.wait_async().await?.into_buffer()?;
        assert_eq!(&buffer[..], message.as_bytes());
        println!("echoed {message:?}");
    }
    connection.close_async().await
}

#[test]
fn runs() -> Result<()> {
    main()
}
