//! Clients draw tickets from one counter in the server's memory, with FetchAdd (RFC 7306).

use std::{net::SocketAddr, thread};

use iwarp::{
    Access, Atomic, Buffer, CompletionQueue, Config, Connection, Listener, Needs, Outcome,
    RemoteBuffer, Result, SharedRegion, Work,
};

const CLIENTS: u64 = 4;
const TICKETS_EACH: u64 = 250;

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &config())?;
    let address = listener.local_addr();
    let server = thread::spawn(move || serve(&listener));
    let clients: Vec<_> = (0..CLIENTS).map(|_| thread::spawn(move || draw(address))).collect();

    let mut tickets = Vec::new();
    for client in clients {
        tickets.extend(client.join().expect("a client does not panic")?);
    }
    let count = server.join().expect("the server does not panic")?;
    tickets.sort_unstable();
    assert_eq!(count, CLIENTS * TICKETS_EACH);
    assert!(tickets.into_iter().eq(0..count));
    println!("{CLIENTS} clients drew {count} tickets, no two the same");
    Ok(())
}

/// Keeps the connections off any card that lacks atomics.
fn config() -> Config {
    Config::default().needs(Needs::ATOMICS)
}

/// Gives the counter's value once all clients have left.
fn serve(listener: &Listener) -> Result<u64> {
    let counter = SharedRegion::new(Buffer::zeroed(8));
    // A worker thread serves the first clients while this one waits for the next.
    let queue = CompletionQueue::new()?;
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let accepting = listener.accept()?.prepare(&queue)?;
        let exposed = accepting.expose(counter.clone(), Access::ATOMIC)?;
        clients.push((accepting.accept(&exposed.remote().to_bytes())?, exposed));
    }
    for (connection, _exposed) in clients {
        connection.closed(None)?;
    }
    let mut value = [0; 8];
    counter.read_at(0, &mut value)?;
    Ok(u64::from_ne_bytes(value))
}

fn draw(server: SocketAddr) -> Result<Vec<u64>> {
    let queue = CompletionQueue::new()?;
    let connection = Connection::connect(server, &queue, &config())?;
    let counter = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
    // Those beyond ORD wait their turn in the send queue.
    let add = |id| Work::atomic(id, counter, Atomic::fetch_add(1));
    connection.post_all((0..TICKETS_EACH).map(add))?;
    let mut tickets = Vec::new();
    for _ in 0..TICKETS_EACH {
        if let Outcome::Fetched(ticket) = queue.wait(None)?.result? {
            tickets.push(ticket);
        }
    }
    connection.close()?;
    Ok(tickets)
}

#[test]
fn runs() -> Result<()> {
    main()
}
