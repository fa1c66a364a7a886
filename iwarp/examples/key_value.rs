//! A key-value lookup in which the server's application takes no part.
//!
//! The server exposes a hash table, and the client finds a key by Reading its slots. The table does
//! not change: one that did would need a version or checksum in each slot, as a Read is not atomic.

use std::{net::SocketAddr, thread};

use anyhow::Result;
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Listener, RemoteBuffer, SharedBuffer,
};

const SLOTS: usize = 8;
/// A slot is a key and a value, each padded with zeros to this length.
const FIELD: usize = 32;
const SLOT: usize = 2 * FIELD;

/// The first and third keys collide.
const PORTS: [(&str, &str); 3] = [("nvme", "4420"), ("rping", "7174"), ("smbd", "5445")];

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let address = listener.local_addr();
    let server = thread::spawn(move || serve(&listener, table(&PORTS)));

    let store = Store::connect(address)?;
    for (key, value) in PORTS {
        assert_eq!(store.get(key)?.as_deref(), Some(value));
        println!("{key} = {value}");
    }
    assert_eq!(store.get("http")?, None);
    store.connection.close()?;
    server.join().expect("the server does not panic")
}

/// Any number of connections could expose clones of the one `table`.
fn serve(listener: &Listener, table: SharedBuffer) -> Result<()> {
    let accepting = listener.accept()?.prepare(&CompletionQueue::new()?)?;
    let exposed = accepting.expose(table, Access::READ)?;
    let connection = accepting.accept(&exposed.remote().to_bytes())?;
    Ok(connection.closed(None)?)
}

struct Store {
    queue: CompletionQueue,
    connection: Connection,
    table: RemoteBuffer,
}

impl Store {
    fn connect(server: SocketAddr) -> Result<Self> {
        let queue = CompletionQueue::new()?;
        let connection = Connection::connect(server, &queue, &Config::default())?;
        let table = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
        Ok(Self { queue, connection, table })
    }

    fn get(&self, key: &str) -> Result<Option<String>> {
        let mut slot = Buffer::zeroed(SLOT);
        for offset in probe(key) {
            let remote = self.table.slice(offset as u64, SLOT as u64)?;
            self.connection.read(0, slot, remote)?;
            slot = self.queue.wait(None)?.into_buffer()?;
            match text(&slot[..FIELD])? {
                "" => break,
                found if found == key => return Ok(Some(text(&slot[FIELD..])?.into())),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn table(entries: &[(&str, &str)]) -> SharedBuffer {
    let mut table = Buffer::zeroed(SLOTS * SLOT);
    for (key, value) in entries {
        let free = probe(key).find(|&offset| table[offset] == 0);
        let slot = &mut table[free.expect("the table has room")..];
        slot[..key.len()].copy_from_slice(key.as_bytes());
        slot[FIELD..][..value.len()].copy_from_slice(value.as_bytes());
    }
    table.freeze()
}

/// The offsets of the slots where `key` may be, in the order to try them.
fn probe(key: &str) -> impl Iterator<Item = usize> {
    let hash: usize = key.bytes().map(usize::from).sum();
    (hash..hash + SLOTS).map(|index| index % SLOTS * SLOT)
}

fn text(field: &[u8]) -> Result<&str> {
    Ok(str::from_utf8(field)?.trim_end_matches('\0'))
}

#[test]
fn runs() -> Result<()> {
    main()
}
