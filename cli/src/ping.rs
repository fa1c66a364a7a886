//! `iwarp ping`.

use std::{
    fmt,
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use iwarp::{Backend, Config, Connection, Incoming, Listener};
use iwarp_conformance::rping::{self, Client, Server};

use crate::{
    chain::one_line,
    endpoint::{self, Endpoint},
    interrupt,
};

/// Exchange Sends, Reads and Writes with rdma-core's rping, or with another `iwarp ping`
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp ping                                 Both ends on loopback
  iwarp ping -s -P -a 0.0.0.0                Serve any number of `rping -c`
  iwarp ping -c -a SERVER -C 10 -S 4K -V -v  Ten checked rounds with `rping -s -S 4096`")]
pub(crate) struct Arguments {
    /// The client's rounds, or 0 for no end [default: 0, or 3 when running both ends]
    #[arg(short = 'C', long)]
    count: Option<u64>,
    /// The client's bytes in each round, from 26 to 65535. This server takes any of those
    #[arg(short = 'S', long, default_value = "64", value_parser = text_size)]
    size: usize,
    /// Check the data that comes back
    #[arg(short = 'V', long)]
    validate: bool,
    /// Print the data
    #[arg(short, long)]
    verbose: bool,
    /// Keep serving, and serve clients concurrently
    #[arg(short = 'P', long, requires = "server")]
    persistent: bool,
    #[command(flatten)]
    endpoint: Endpoint,
}

/// Each client has a thread.
const MAX_CLIENTS: usize = 128;

/// Marks the failure of a client that never showed itself to be an rping.
#[derive(Debug)]
struct Stray;

impl fmt::Display for Stray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("it began no rping round")
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    interrupt::catch()?;
    let Arguments { endpoint, count, validate, .. } = arguments;
    endpoint.with_config(|config| match (endpoint.server, endpoint.client) {
        (true, _) => server(&endpoint.listen(config)?, arguments),
        (_, true) => client(&endpoint.target()?, config, count.unwrap_or(0), *validate, arguments),
        _ => {
            let listener = endpoint.listen_privately()?;
            let address = [listener.local_addr()];
            // The client sees any failure of this server, and reports it.
            thread::spawn(move || serve(listener.accept()?, &AtomicU64::new(0), None));
            client(&address, config, count.unwrap_or(3), true, arguments)
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn client(
    target: &[SocketAddr],
    config: &Config,
    count: u64,
    validate: bool,
    arguments: &Arguments,
) -> Result<()> {
    let client = Client::connect(target, config, arguments.size)?;
    announce("connected to", client.connection())?;
    let (start, mut rounds) = (Instant::now(), 0);
    while (count == 0 || rounds < count) && !interrupt::happened() {
        let text = rping::text(rounds, arguments.size);
        let echo = client.round(&text).with_context(|| format!("round {rounds}"))?;
        ensure!(!validate || echo == text, "round {rounds}: other data came back than was sent");
        if arguments.verbose {
            show("ping data", &echo)?;
        }
        rounds += 1;
    }
    let each = start.elapsed().div_f64(rounds.max(1) as f64);
    let bytes = rounds * arguments.size as u64;
    let checked = if validate { ", all checked" } else { "" };
    client.connection().close().context("closing")?;
    Ok(writeln!(
        io::stdout(),
        "{} of {each:.1?}: {bytes} bytes read and {bytes} written back{checked}",
        counted(rounds, "round")
    )?)
}

fn server(listener: &Listener, arguments: &Arguments) -> Result<()> {
    let (rounds, verbose) = (Arc::new(AtomicU64::new(0)), Some(arguments.verbose));
    let mut clients = 0;
    while let Some(incoming) = interrupt::accept(listener)? {
        let peer = incoming.peer_addr();
        if Arc::strong_count(&rounds) > MAX_CLIENTS {
            _ = incoming.reject(b"too many clients");
            continue;
        }
        clients += 1;
        let rounds = rounds.clone();
        let session =
            move || serve(incoming, &rounds, verbose).with_context(|| format!("client {peer}"));
        if arguments.persistent {
            thread::spawn(|| {
                session().map_err(|error| writeln!(io::stderr(), "iwarp: {}", one_line(&error)))
            });
            continue;
        }
        match interrupt::run(session) {
            Some(Err(error)) if error.is::<Stray>() => {
                clients -= 1;
                writeln!(io::stdout(), "refused {}", one_line(&error))?;
            }
            ending => {
                ending.transpose()?;
                break;
            }
        }
    }
    let rounds = counted(rounds.load(Ordering::Relaxed), "round");
    Ok(writeln!(io::stdout(), "served {rounds} to {}", counted(clients, "client"))?)
}

/// Serves one client. It prints nothing if `verbose` is `None`.
fn serve(incoming: Incoming, rounds: &AtomicU64, verbose: Option<bool>) -> Result<()> {
    let server = Server::accept(incoming).context(Stray)?;
    if verbose.is_some() {
        announce("accepted", server.connection())?;
    }
    match serve_rounds(&server, rounds, verbose) {
        ending if server.has_begun() => ending,
        Ok(()) => Err(anyhow!("it closed the connection").context(Stray)),
        Err(error) => Err(error.context(Stray)),
    }
}

fn serve_rounds(server: &Server, rounds: &AtomicU64, verbose: Option<bool>) -> Result<()> {
    while let Some(text) = server.round()? {
        rounds.fetch_add(1, Ordering::Relaxed);
        if verbose == Some(true) {
            show("server ping data", &text)?;
        }
    }
    Ok(server.connection().close()?)
}

fn announce(what: &str, connection: &Connection) -> io::Result<()> {
    let terms = match (connection.negotiated(), connection.backend()) {
        (None, _) => String::new(),
        (Some(terms), Backend::Rnic) => {
            let (ird, ord, reason) = (terms.ird, terms.ord, connection.backend_reason());
            format!(": IRD {ird}, ORD {ord}, offloaded because {reason}")
        }
        (Some(terms), _) => format!(": {terms}"),
    };
    writeln!(io::stdout(), "{what} {}{terms}", connection.peer_addr())
}

fn show(label: &str, text: &[u8]) -> io::Result<()> {
    let text = text.strip_suffix(&[0]).unwrap_or(text);
    writeln!(io::stdout(), "{label}: {}", text.escape_ascii())
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn text_size(text: &str) -> Result<usize, String> {
    let size = endpoint::size(text)?;
    rping::SIZES.contains(&size).then_some(size).ok_or("rping takes 26 to 65535 bytes".into())
}
