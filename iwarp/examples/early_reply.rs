//! A startup policy that answers early, but only to initiators that ask for it.
//!
//! The question travels in the private data of the Request, behind a byte of flags. An early answer
//! leaves with the Reply and saves a round trip, but Linux siw and others fail such a connection.
//! So each initiator says whether it can take one. See `docs/startup.md`.

use std::{net::SocketAddr, thread};

use iwarp::{
    Buffer, CompletionQueue, Config, Incoming, Listener, Needs, Outgoing, Result,
    policy::{FirstSend, Peer, StartupPolicy},
};

/// The flag is this ULP's own. A reserved bit of MPA would not do, because siw echoes those.
const TAKES_EARLY: u8 = 1;

#[derive(Debug)]
struct EarlyOnRequest;

impl StartupPolicy for EarlyOnRequest {
    fn responder(&self, initiator: Peer<'_>) -> FirstSend {
        match initiator.frame.private_data.first() {
            Some(flags) if flags & TAKES_EARLY != 0 => FirstSend::Early,
            _ => FirstSend::Hold,
        }
    }
}

fn main() -> Result<()> {
    let listener = Listener::bind("127.0.0.1:0", &Config::default().policy(EarlyOnRequest))?;
    let address = listener.local_addr();
    let server = thread::spawn(move || (0..2).try_for_each(|_| answer(listener.accept()?)));
    for flags in [TAKES_EARLY, 0] {
        let (answer, early) = ask(address, flags, b"hello")?;
        println!("flags {flags}: \"{}\", early: {early}", answer.escape_ascii());
        assert_eq!((&answer[..], early), (&b"HELLO"[..], flags == TAKES_EARLY));
    }
    server.join().expect("the server does not panic")
}

/// The same code serves both kinds of initiator: the policy decides when the Send leaves.
fn answer(incoming: Incoming) -> Result<()> {
    let question = incoming.private_data().get(1..).unwrap_or_default();
    let answer = question.to_ascii_uppercase();
    let accepting = incoming.prepare(&CompletionQueue::new()?)?;
    accepting.send(0, answer)?;
    accepting.accept(&[])?.close()
}

/// Gives the answer, and whether it came before this end had sent an FPDU.
fn ask(server: SocketAddr, flags: u8, question: &[u8]) -> Result<(Buffer, bool)> {
    let queue = CompletionQueue::new()?;
    let outgoing = Outgoing::new(server, &queue, &Config::default().needs(Needs::EARLY_FPDUS))?;
    outgoing.receive(0, Buffer::zeroed(512))?;
    let connection = outgoing.connect(&[&[flags], question].concat())?;
    let answer = queue.wait(None)?.into_buffer()?;
    connection.close()?;
    Ok((answer, connection.counters().early_fpdu))
}

#[test]
fn runs() -> Result<()> {
    main()
}
