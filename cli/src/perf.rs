//! `iwarp perf`.

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    sync::atomic::AtomicBool,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use indicatif::ProgressBar;
use iwarp::{CompletionQueue, Config, Listener};
use iwarp_cli::workload::{self, Client, Figures, Op, Plan, Server};
use serde::Serialize;

use crate::{
    endpoint::{self, Endpoint},
    interrupt,
};

/// Measure throughput or latency against another `iwarp perf`
///
/// Only what reached the other side counts, and the data is checked after the timed part. The
/// server learns the test from the client.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp perf                                 Writes of many sizes, on loopback
  iwarp perf --op send --size 64 --latency
  iwarp perf -s -a 0.0.0.0                   On the server, and then:
  iwarp perf -c -a SERVER --op read --size 1MiB --json")]
pub(crate) struct Arguments {
    /// The operation
    #[arg(long, value_enum, default_value_t = Op::Write)]
    op: Op,
    /// The bytes in each operation, such as 64, 64K or 1MiB [default: a sweep]
    #[arg(long, value_parser = size)]
    size: Option<usize>,
    /// The operations in flight [default: 128, or 16 from 64K up]
    #[arg(long, conflicts_with = "latency", value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    depth: Option<usize>,
    /// How long to run each size
    #[arg(long, value_name = "F", default_value = "1", value_parser = seconds)]
    seconds: Duration,
    /// Time one operation after another: half a round trip for send and write, a whole one for read
    #[arg(long)]
    latency: bool,
    /// Print one JSON object for each size
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoint: Endpoint,
}

#[derive(Serialize)]
struct Report {
    op: Op,
    size: usize,
    depth: usize,
    #[serde(flatten)]
    figures: Figures,
}

const SWEEP: [usize; 8] = [64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    interrupt::catch()?;
    let endpoint = &arguments.endpoint;
    endpoint.with_config(|config| match (endpoint.server, endpoint.client) {
        (true, _) => server(&endpoint.listen(config)?, &interrupt::INTERRUPTED, io::stdout()),
        (_, true) => client(&endpoint.target()?, config, arguments),
        _ => {
            let listener = endpoint.listen_privately()?;
            let address = [listener.local_addr()];
            let [near, far] = workload::cores();
            // The client sees any failure of this server, and reports it.
            thread::spawn(move || {
                far.map(core_affinity::set_for_current);
                server(&listener, &AtomicBool::new(false), io::sink())
            });
            near.map(core_affinity::set_for_current);
            client(&address, config, arguments)
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Serves one client's run, which has a connection for each size. Whoever else connects is refused.
fn server(listener: &Listener, stop: &AtomicBool, mut out: impl Write) -> Result<()> {
    while let Some(incoming) = interrupt::accept(listener)? {
        let queue = CompletionQueue::new()?;
        let peer = incoming.peer_addr();
        let mut server = match Server::accept(incoming, &queue) {
            Ok(server) => server,
            Err(error) => {
                writeln!(out, "refused {peer}: {}", crate::chain::one_line(&error))?;
                continue;
            }
        };
        writeln!(out, "accepted {peer}")?;
        workload::spin(&mut server, &queue, stop)?;
        if server.finish()? {
            break;
        }
    }
    Ok(())
}

fn client(target: &[SocketAddr], config: &Config, arguments: &Arguments) -> Result<()> {
    let &Arguments { op, size, depth, seconds, latency, json, .. } = arguments;
    let sizes = size.as_ref().map_or(&SWEEP[..], std::slice::from_ref);
    let progress =
        if size.is_some() { ProgressBar::hidden() } else { ProgressBar::new(SWEEP.len() as u64) };
    for (index, &size) in sizes.iter().enumerate() {
        let depth =
            if latency { 1 } else { depth.unwrap_or(if size < 64 << 10 { 128 } else { 16 }) };
        let plan = Plan { op, size, depth, latency, more: index + 1 < sizes.len() };
        let queue = CompletionQueue::new()?;
        let mut client = Client::connect(target, &queue, config, plan, seconds)?;
        workload::spin(&mut client, &queue, &interrupt::INTERRUPTED)?;
        let report = Report { op, size, depth, figures: client.finish()? };
        let line = if json { serde_json::to_string(&report)? } else { report.row(index == 0) };
        progress.suspend(|| writeln!(io::stdout(), "{line}"))?;
        progress.inc(1);
        if interrupt::happened() {
            break;
        }
    }
    progress.finish_and_clear();
    Ok(())
}

impl Report {
    fn row(&self, with_heading: bool) -> String {
        let (heading, first, second) = match self.figures {
            Figures::Throughput { ops_per_second, bytes_per_second } => (
                ["ops/s", "MB/s"],
                format!("{ops_per_second:.0}"),
                format!("{:.1}", bytes_per_second / 1e6),
            ),
            Figures::Latency { latency_p50_ns, latency_p99_ns, .. } => (
                ["p50 us", "p99 us"],
                format!("{:.2}", latency_p50_ns as f64 / 1e3),
                format!("{:.2}", latency_p99_ns as f64 / 1e3),
            ),
        };
        let line = |cells: [&str; 5]| cells.map(|cell| format!("{cell:>12}")).concat();
        let (op, size) = (format!("{:?}", self.op), ByteSize(self.size as u64).to_string());
        let row = line([&op, &size, &self.depth.to_string(), &first, &second]);
        match with_heading {
            true => line(["op", "size", "depth", heading[0], heading[1]]) + "\n" + &row,
            false => row,
        }
    }
}

fn size(text: &str) -> Result<usize, String> {
    Some(endpoint::size(text)?)
        .filter(|size| (1..=1 << 30).contains(size))
        .ok_or("not a size from 1 byte to 1 GiB".into())
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("not a number from 0.001 to 86400")
}
