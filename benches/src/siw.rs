//! Both back ends beside perftest on siw, in the emulated guest of the lab.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use iwarp::{Backend, Config};
use iwarp_cli::workload::{Op, Plan};

use crate::{
    ends::GUEST,
    measure::{Bench, Goal, Unit},
    ours::Run,
    programs::{iterations, pair, perftest_figure},
};

/// The groups of this file.
pub(crate) const GROUPS: [&str; 2] = ["offload", "siw"];

/// The guest is slow, so its runs last this many times as long.
const SLOWNESS: u32 = 3;

/// The cost of our layer over libibverbs.
pub(crate) fn offload(bench: &mut Bench) -> Result<()> {
    let rows = [
        ("64 B Write, depth 128", Run::throughput(Op::Write, 64, 128), 0.95),
        ("4 KiB Write, depth 128", Run::throughput(Op::Write, 4 << 10, 128), 0.95),
        ("64 KiB Write, depth 16", Run::throughput(Op::Write, 64 << 10, 16), 0.95),
        ("64 B Send, round trips", Run::latency(Op::Send, 64), 0.95),
        ("4 KiB Send, round trips", Run::latency(Op::Send, 4 << 10), 0.95),
    ];
    compare(bench, Backend::Rnic, rows)
}

/// Our protocol code against siw's, both with CRC.
pub(crate) fn tcp(bench: &mut Bench) -> Result<()> {
    let rows = [
        ("64 B Write, depth 128", Run::throughput(Op::Write, 64, 128), 5.0),
        ("4 KiB Write, depth 128", Run::throughput(Op::Write, 4 << 10, 128), 2.0),
        ("64 B Send, round trips", Run::latency(Op::Send, 64), 1.0),
    ];
    compare(bench, Backend::Tcp, rows)
}

pub(crate) fn is_in_guest() -> bool {
    env::var_os("LAB_GUEST").is_some()
}

/// Runs this program with `arguments` in a new guest, and prints and gives the rows of its table.
pub(crate) fn relay(arguments: &[String]) -> Result<String> {
    let program = env::current_exe()?;
    let words = [program.to_str().context("this program's path is not text")?];
    let command = shlex::try_join(words.into_iter().chain(arguments.iter().map(String::as_str)))?;
    let mut lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../conformance/lab/run"))
        .args(["host", &shlex::try_join(["guest", &command])?])
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(lab.stdout.take().context("a pipe")?).lines();
    let lines = lines.map(|line| line.inspect(|line| println!("{line}")));
    let lines = lines.collect::<Result<Vec<_>, _>>()?;
    ensure!(lab.wait()?.success(), "the run in the guest failed");
    let rows = lines.iter().filter(|line| line.starts_with('|')).skip(2);
    Ok(rows.map(|row| format!("{row}\n")).collect())
}

fn compare<'a>(
    bench: &mut Bench,
    backend: Backend,
    rows: impl IntoIterator<Item = (&'a str, Run<'a>, f64)>,
) -> Result<()> {
    let crc = if backend == Backend::Tcp { "1" } else { "0" };
    fs::write("/sys/module/siw/parameters/mpa_crc_required", crc)?;
    for (name, run, goal) in rows {
        if !bench.wants(name) {
            continue;
        }
        let run = Run { network: &GUEST, config: Config::default().backend(backend), ..run };
        // siw sends on a kernel thread, which gets half a core if the spinning client is on its core.
        let trial = |swapped| perftest(run.plan, swapped, bench.duration);
        let swapped = trial(true)? > trial(false)?;
        bench.compare(
            (name, &format!("`{} -R`", program(run.plan))),
            (Unit::PerSecond, Goal::AtLeast(goal)),
            |time| run.typical_rate(time * SLOWNESS),
            |time| perftest(run.plan, swapped, time * SLOWNESS),
        )?;
    }
    Ok(())
}

fn program(plan: Plan) -> &'static str {
    if plan.latency { "ib_send_lat" } else { "ib_write_bw" }
}

/// Operations a second, or round trips a second at their median time.
fn perftest(plan: Plan, swapped: bool, duration: Duration) -> Result<f64> {
    let Plan { size, depth, latency, .. } = plan;
    let options = match latency {
        // Only a counted run reports a median.
        true => format!("-n {}", iterations(20e3, duration)),
        // A short counted run would be mostly warm-up. This leaves out a second at each end.
        false => format!("-t {depth} -f 1 -D {}", 2.0 + duration.as_secs_f64().ceil()),
    };
    let line = |port| format!("{} -R -F -d siw0 -s {size} {options} -p {port}", program(plan));
    let attempt =
        || pair(GUEST.server, swapped, line, |port| format!("{} {}", line(port), GUEST.server));
    // perftest connects twice, and its client can be there before its server listens again.
    let output = (1..8).fold(attempt(), |output, _| output.or_else(|_| attempt()))?;
    let figure = perftest_figure(&output, size)?;
    Ok(if latency { 1e6 / (2.0 * figure) } else { 1e6 * figure })
}
