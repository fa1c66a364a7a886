//! Tests a small protocol on a network that flips bits and cuts connections.
//!
//! The client makes ten deposits, and reconnects to repeat any that is not acknowledged. The server
//! must count each once. With `--naive` it forgets that an acknowledgement can be lost, and the
//! harness finds a seed that shows it:
//!
//! ```text
//! cargo run -p iwarp-harness --example retry -- --naive
//! ```

use std::time::Duration;

use iwarp::{Buffer, CompletionQueue, Config, Connection, Error, Incoming, Kind, Result};
use iwarp_harness::{Host, explore};

const DEPOSITS: u8 = 10;

fn main() {
    check(std::env::args().any(|it| it == "--naive"));
    println!("each deposit was counted once");
}

fn check(naive: bool) {
    explore(0..100, |network| {
        let network = network.corrupt_every(600).cut_every(400);
        let ((), balance) = network.run(client, |host| server(host, naive));
        assert_eq!(balance, DEPOSITS);
    });
}

fn client(host: &Host) {
    let mut next = 0;
    while deposit(host, &mut next).is_err() {
        host.sleep(Duration::from_secs(1));
    }
}

fn deposit(host: &Host, next: &mut u8) -> Result<()> {
    let connection = host.outgoing(&Config::default())?.connect(b"")?;
    while *next < DEPOSITS {
        connection.send(0, &[*next])?;
        receive(&connection, host.queue())?;
        *next += 1;
    }
    Ok(())
}

fn server(host: &Host, naive: bool) -> u8 {
    let mut balance = 0;
    let mut session = |incoming: Result<Incoming>| -> Result<()> {
        let connection = incoming?.accept(host.queue(), b"")?;
        loop {
            let number = receive(&connection, host.queue())?;
            balance += u8::from(naive || number == balance);
            connection.send(0, &[number])?;
        }
    };
    while let Some(incoming) = host.accept(&Config::default()) {
        // However a session ends, the client comes back if it has more.
        _ = session(incoming);
    }
    balance
}

/// The next message of one byte. Completions left from earlier connections are passed over.
fn receive(connection: &Connection, queue: &CompletionQueue) -> Result<u8> {
    connection.receive(0, Buffer::zeroed(1))?;
    loop {
        let completion = queue.wait(Duration::from_secs(5))?;
        if (completion.connection, completion.kind) == (connection.id(), Kind::Receive) {
            let message = completion.into_buffer()?;
            return message.first().copied().ok_or(Error::Invalid("no message"));
        }
    }
}

#[test]
fn the_protocol_holds() {
    check(false);
}

#[test]
#[should_panic = "left == right"]
fn the_naive_server_is_caught() {
    check(true);
}
