//! Writes to a server's memory and Reads it back. The server's application sees neither.

use std::{net::SocketAddr, thread};

use iwarp::{Access, Buffer, CompletionQueue, Config, Connection, Listener, RemoteBuffer, Result};

fn client(server: SocketAddr) -> Result<()> {
    let queue = CompletionQueue::new()?;
    let connection = Connection::connect(server, &queue, &Config::default())?;
    // This server advertises its memory as it accepts.
    let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;

    // Posting never blocks. The first argument comes back in the completion.
    connection.write(1, b"hello, iWARP", remote)?;
    connection.read(2, Buffer::zeroed(12), remote)?;

    // Completions come in posting order, and hand the buffers back.
    queue.wait(None)?.result?;
    let read = queue.wait(None)?.into_buffer()?;
    assert_eq!(&read[..], b"hello, iWARP");
    println!("read back \"{}\"", read.escape_ascii());
    connection.close()
}

fn server(listener: Listener) -> Result<()> {
    let accepting = listener.accept()?.prepare(&CompletionQueue::new()?)?;
    let memory = accepting.expose(Buffer::zeroed(4096), Access::READ | Access::WRITE)?;
    let connection = accepting.accept(&memory.remote().to_bytes())?;
    connection.closed(None)
}

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let address = listener.local_addr();
    let server = thread::spawn(|| server(listener));
    client(address)?;
    server.join().expect("the server does not panic")
}

#[test]
fn runs() -> Result<()> {
    main()
}
