//! Many connections, many STags, and connections that come and go.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Listener, Outgoing, RemoteBuffer, Work,
};
use iwarp_cli::workload::Op;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{
    bare,
    ends::{LOOPBACK, dismiss, serve_each},
    measure::{Bench, Goal, Unit, time},
    traffic::Traffic,
};

const MILLION: usize = 1_000_000;

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    allow_descriptors()?;
    // Only the first run finds no freed memory to reuse.
    let mut memory = None;
    bench.measure(
        "Resident memory for each of 10,000 idle connections",
        (Unit::Bytes, Goal::AtMost(8192.0)),
        |_| {
            if memory.is_none() {
                let before = resident()?;
                memory = Some(among_idle(10_000, |_| Ok((resident()? - before) / 10_000.0))?);
            }
            memory.context("measured above")
        },
    )?;
    let poll = |count, duration| {
        among_idle(count, |queue| {
            per_call(duration, || {
                ensure!(queue.poll().is_none(), "a stray completion");
                Ok(())
            })
        })
    };
    let names = ("An empty poll among 10,000 idle connections", "among 10");
    bench.compare(
        names,
        (Unit::Seconds, Goal::None),
        |time| poll(10_000, time),
        |time| poll(10, time),
    )?;

    let busy = Traffic {
        connections: 1000,
        op: Op::Write,
        sizes: &[64 << 10],
        depth: 1,
        both_ways: false,
    };
    bench.compare(
        ("1,000 busy connections, 64 KiB Writes", "bare TCP on as many"),
        (Unit::BytesPerSecond, Goal::AtLeast(0.7)),
        |time| busy.bytes(time),
        |time| bare::many(1000, 64 << 10, false, time),
    )?;
    let names = ("64 B Writes to one of a million STags", "one of ten");
    bench.compare(
        names,
        (Unit::PerSecond, Goal::None),
        |time| among_stags(MILLION, time),
        |time| among_stags(10, time),
    )?;
    bench.measure("Expose and revoke", (Unit::Seconds, Goal::AtMost(200e-9)), expose_and_revoke)?;
    bench.compare(
        ("Connect, RTR and close", "bare TCP, same trips"),
        (Unit::PerSecond, Goal::AtLeast(0.7)),
        |time| Ok(setup(time)?.recip()),
        |time| Ok(bare::setup(time)?.recip()),
    )
}

/// The far ends of [`among_idle`]. A process of their own halves the descriptors that each needs.
pub(crate) fn hold(count: usize) -> Result<()> {
    allow_descriptors()?;
    let (listener, queue) =
        (Listener::bind("127.0.0.1:0", &Config::default())?, CompletionQueue::new()?);
    println!("{}", listener.local_addr());
    let connections =
        (0..count).map(|_| listener.accept_timeout(Duration::from_secs(10))?.accept(&queue, &[]));
    let connections = connections.collect::<iwarp::Result<Vec<_>>>()?;
    Ok(connections.into_iter().try_for_each(|connection| connection.closed(None))?)
}

/// Calls `f` with the address of another process, which takes `count` connections and waits for their close.
pub(crate) fn with_far_ends(count: usize, f: impl FnOnce(&str) -> Result<f64>) -> Result<f64> {
    allow_descriptors()?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut holder = command.args(["--hold", &count.to_string()]).stdout(Stdio::piped()).spawn()?;
    let address = BufReader::new(holder.stdout.take().context("a pipe")?).lines().next();
    let value = f(&address.context("the holder did not start")??)?;
    holder.wait()?;
    Ok(value)
}

/// Calls `measure` with a queue that has `count` established, idle connections.
fn among_idle(count: usize, measure: impl FnOnce(&CompletionQueue) -> Result<f64>) -> Result<f64> {
    with_far_ends(count, |address| {
        let queue = CompletionQueue::new()?;
        let connections =
            (0..count).map(|_| Connection::connect(address, &queue, &Config::default()));
        let connections = connections.collect::<iwarp::Result<Vec<_>>>()?;
        for connection in &connections {
            connection.post(Work::confirm(0))?;
            queue.wait(None)?.result?;
        }
        let value = measure(&queue);
        connections.iter().try_for_each(Connection::close)?;
        value
    })
}

fn allow_descriptors() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// Writes a second, to one of the `count` regions that the server has exposed.
fn among_stags(count: usize, duration: Duration) -> Result<f64> {
    let config = Config::default();
    LOOPBACK.run_iwarp(
        &config,
        |listener| {
            let queue = CompletionQueue::new()?;
            let accepting = listener.accept()?.prepare(&queue)?;
            // Both sides of the comparison allocate alike, since that disturbs the machine.
            let mut buffers: Vec<_> = (0..MILLION).map(|_| Buffer::zeroed(64)).collect();
            let regions =
                buffers.drain(MILLION - count..).map(|it| accepting.expose(it, Access::WRITE));
            let regions = regions.collect::<Result<Vec<_>, _>>()?;
            let connection = accepting.accept(&regions[count / 2].remote().to_bytes())?;
            connection.watch(0, iwarp::Event::Closed);
            while queue.poll().is_none() {}
            Ok(connection.close()?)
        },
        |address| {
            let queue = CompletionQueue::new()?;
            let connection = Connection::connect(address, &queue, &config)?;
            let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
            let each = time(duration, || {
                connection.post_all(
                    (0..127)
                        .map(|_| Work::write(0, &[1; 64], remote).unsignalled())
                        .chain([Work::write(0, &[1; 64], remote)]),
                )?;
                Ok(queue.wait(None)?.result.map(drop)?)
            })?;
            connection.close()?;
            Ok(128.0 / each)
        },
    )
}

fn expose_and_revoke(duration: Duration) -> Result<f64> {
    // Never connected: exposing needs no peer.
    let outgoing = Outgoing::new("127.0.0.1:1", &CompletionQueue::new()?, &Config::default())?;
    let mut buffer = Some(Buffer::zeroed(4096));
    per_call(duration, || {
        buffer =
            Some(outgoing.expose(buffer.take().context("the buffer")?, Access::WRITE)?.revoke());
        Ok(())
    })
}

/// The seconds to connect and close. The close waits for the answer to the RTR.
fn setup(duration: Duration) -> Result<f64> {
    let config = Config::default();
    LOOPBACK.run_iwarp(
        &config,
        |listener| {
            let queue = CompletionQueue::new()?;
            serve_each(&listener, |incoming| Ok(incoming.accept(&queue, &[])?.closed(None)?))
        },
        |address| {
            let queue = CompletionQueue::new()?;
            let each =
                time(duration, || Ok(Connection::connect(address, &queue, &config)?.close()?));
            dismiss(address, &queue, &config)?;
            each
        },
    )
}

/// The seconds for a call that is too quick to time singly.
fn per_call(duration: Duration, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(time(duration, || (0..1000).try_for_each(|_| call()))? / 1000.0)
}

fn resident() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
    Ok(kib.context("no VmRSS")?.parse::<f64>()? * 1024.0)
}
