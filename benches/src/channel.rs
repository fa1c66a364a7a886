//! `iwarp-channel` beside plain `iwarp`. Both block, and both have their default settings.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use iwarp_channel::{Bytes, Channel, Config, Listener};
use iwarp_cli::workload::Op;

use crate::{
    bare::MIB,
    ends::LOOPBACK,
    measure::{Bench, Goal, Unit, median, time},
    ours::{Run, Style},
    relay::relay,
};

const DEPTH: usize = 16;
const GOODBYE: &str = "goodbye";

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    let blocking = |run| Run { style: Style::Blocking, ..run };
    let sends = blocking(Run::throughput(Op::Send, 64, 128));
    for (name, streams, goal) in [
        ("64 B messages on one stream", 1, Goal::AtLeast(0.7)),
        ("64 B messages on 10,000 streams in turn", 10_000, Goal::None),
    ] {
        bench.compare(
            (name, "64 B Send, depth 128"),
            (Unit::PerSecond, goal),
            |time| messages(streams, time),
            |time| sends.rate(time),
        )?;
    }
    let reads = blocking(Run::throughput(Op::Read, MIB, DEPTH));
    for (name, request, response) in [
        ("Calls with 1 MiB requests, depth 16", MIB, 0),
        ("Calls with 1 MiB responses, depth 16", 0, MIB),
    ] {
        bench.compare(
            (name, "1 MiB Read, depth 16"),
            (Unit::BytesPerSecond, Goal::AtLeast(0.9)),
            |time| Ok(MIB as f64 / calls(request, response, DEPTH, time)?),
            |time| reads.bytes(time),
        )?;
    }
    bench.compare(
        ("64 B call, round trip", "64 B Send, round trip"),
        (Unit::Seconds, Goal::AtMost(1.15)),
        |time| calls(64, 64, 1, time),
        |time| blocking(Run::latency(Op::Send, 64)).round_trip(time),
    )?;
    // The relay does not delay TCP's handshake, so this is one round trip against two.
    bench.compare(
        ("First call, 10 ms added", "connect, then call"),
        (Unit::Seconds, Goal::AtMost(0.6)),
        |time| first_call(true, time),
        |time| first_call(false, time),
    )
}

/// The messages a second that the receiver takes.
fn messages(streams: u16, duration: Duration) -> Result<f64> {
    let config = Config::default().streams(streams.into(), 256 << 10);
    let server = |listener: Listener| {
        let channel = listener.accept(None)?;
        while channel.receive_any(None)?.is_some() {}
        Ok(())
    };
    between(&config, server, |address| {
        let channel = Channel::connect(address, &config)?;
        let (start, mut count, mut turns) = (Instant::now(), 0, (0..streams).cycle());
        while start.elapsed() < duration {
            for stream in turns.by_ref().take(1000) {
                channel.send(stream, &[1; 64], None)?;
            }
            count += 1000;
        }
        channel.confirm(channel.send(0, &[1; 64], None)?, None)?;
        let rate = f64::from(count) / start.elapsed().as_secs_f64();
        channel.close()?;
        Ok(rate)
    })
}

/// The seconds from one response to the next.
fn calls(request: usize, response: usize, depth: usize, duration: Duration) -> Result<f64> {
    let [request, response] = [request, response].map(|len| Bytes::from(vec![1; len]));
    let server = |listener: Listener| {
        let channel = listener.accept(None)?;
        while let Some(request) = channel.request(None)? {
            // The client closes with calls under way.
            _ = request.respond(response.clone());
        }
        Ok(())
    };
    between(&Config::default(), server, |address| {
        let channel = Channel::connect(address, &Config::default())?;
        let mut calls = VecDeque::new();
        let seconds = time(duration, || {
            while calls.len() < depth {
                calls.push_back(channel.call(request.clone(), None)?);
            }
            let oldest = calls.pop_front().expect("the depth is not zero");
            ensure!(oldest.wait()?.len() == response.len(), "a wrong response");
            Ok(())
        })?;
        channel.close()?;
        Ok(seconds)
    })
}

/// The seconds from connecting to the first response.
fn first_call(in_request: bool, duration: Duration) -> Result<f64> {
    let config = Config::default();
    let server = |listener: Listener| {
        while let Some(request) = listener.accept(None)?.request(None)? {
            let last = request.body() == GOODBYE;
            request.respond("answer")?;
            if last {
                break;
            }
        }
        Ok(())
    };
    between(&config, server, |address| {
        let address = relay(address, Duration::from_millis(10))?;
        let ask = |request: &'static str| {
            let asked = Instant::now();
            let (channel, call) = if in_request {
                Channel::connect_and_call(address, &config, request, None)?
            } else {
                let channel = Channel::connect(address, &config)?;
                let call = channel.call(request, None)?;
                (channel, call)
            };
            call.wait()?;
            let seconds = asked.elapsed().as_secs_f64();
            channel.close()?;
            anyhow::Ok(seconds)
        };
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < duration {
            times.push(ask("question")?);
        }
        times.push(ask(GOODBYE)?);
        Ok(median(times))
    })
}

fn between(
    config: &Config,
    server: impl FnOnce(Listener) -> Result<()> + Send,
    client: impl FnOnce(SocketAddr) -> Result<f64> + Send,
) -> Result<f64> {
    let listen = |address| {
        let listener = Listener::bind(address, config)?;
        let address = listener.local_addr();
        Ok((listener, address))
    };
    LOOPBACK.run(listen, server, client)
}
