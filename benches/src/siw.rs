//! Both back ends and `iwarp run` beside perftest on the kernel's software devices, in the emulated guest of the lab.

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
    programs::{iterations, iwarp_run, pair, perftest_figure},
};

/// The groups of this file.
pub(crate) const GROUPS: [&str; 3] = ["kernel", "offload", "siw"];

/// Each run in the guest takes seconds.
pub(crate) const MAX_ROUNDS: u32 = 3;

const SIW_CRC: &str = "/sys/module/siw/parameters/mpa_crc_required";

/// The guest is slow, so its runs last this many times as long.
const SLOWNESS: u32 = 5;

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

/// One binary under `iwarp run`, and on whichever of siw with CRC and rxe is faster for the row.
pub(crate) fn kernel(bench: &mut Bench) -> Result<()> {
    fs::write(SIW_CRC, "1")?;
    let add =
        "modprobe crc32_generic && modprobe rdma_rxe && rdma link add rxe0 type rxe netdev eth0";
    ensure!(Command::new("sh").args(["-c", add]).status()?.success(), "rxe did not start");
    let ours = iwarp_run(&format!("--address {}", GUEST.server))?;
    for (name, program, size, depth, goal) in [
        ("64 B", "ib_write_bw", 64, 128, 5.0),
        ("4 KiB", "ib_write_bw", 4 << 10, 128, 2.5),
        ("1 MiB", "ib_write_bw", 1 << 20, 16, 2.5),
        ("4 KiB", "ib_read_bw", 4 << 10, 128, 2.5),
        ("1 MiB", "ib_read_bw", 1 << 20, 16, 2.5),
        ("64 B, round trips", "ib_send_lat", 64, 1, 1.0),
        ("64 B, round trips", "ib_read_lat", 64, 1, 1.0),
    ] {
        let name = format!("`{program}`, {name}");
        if !bench.wants(&name) {
            continue;
        }
        let run = |command: &str, swapped| {
            perftest(command, (size, depth), swapped, Duration::from_secs(1))
        };
        // rdma_cm would take the first device that has the address, so rxe goes by its GID.
        let devices = [("siw", "-R -d siw0"), ("rxe", "-d rxe0 -x 1")];
        let mut best = (0.0, "", String::new(), false);
        for ((device, options), swapped) in
            devices.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let command = format!("{program} {options}");
            let rate = run(&command, swapped)?;
            if rate > best.0 {
                best = (rate, device, command, swapped);
            }
        }
        let (unit, scale) = Unit::of_messages(size);
        bench.compare(
            (&name, best.1),
            (unit, Goal::AtLeast(goal)),
            |_| Ok(run(&format!("{ours} {program} -R"), false)? * scale),
            |_| Ok(run(&best.2, best.3)? * scale),
        )?;
    }
    Ok(())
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
    fs::write(SIW_CRC, crc)?;
    for (name, run, goal) in rows {
        if !bench.wants(name) {
            continue;
        }
        let run = Run { network: &GUEST, config: Config::default().backend(backend), ..run };
        // siw sends on a kernel thread, which gets half a core if the spinning client is on its core.
        let (command, shape) =
            (format!("{} -R -d siw0", program(run.plan)), (run.plan.size, run.plan.depth));
        let trial = |swapped| perftest(&command, shape, swapped, bench.duration);
        let swapped = trial(true)? > trial(false)?;
        bench.compare(
            (name, &format!("`{} -R`", program(run.plan))),
            (Unit::PerSecond, Goal::AtLeast(goal)),
            |time| run.typical_rate(time * SLOWNESS),
            |time| perftest(&command, shape, swapped, time * SLOWNESS),
        )?;
    }
    Ok(())
}

fn program(plan: Plan) -> &'static str {
    if plan.latency { "ib_send_lat" } else { "ib_write_bw" }
}

/// Operations a second, or round trips a second at their median time.
fn perftest(
    command: &str,
    (size, depth): (usize, usize),
    swapped: bool,
    duration: Duration,
) -> Result<f64> {
    let latency = command.contains("_lat");
    let options = match latency {
        // Only a counted run reports a median.
        true => format!("-n {}", iterations(20e3, duration)),
        // A short counted run would be mostly warm-up. This leaves out a second at each end.
        false => format!("-t {depth} -f 1 -D {}", 2.0 + duration.as_secs_f64().ceil()),
    };
    let line = |port| format!("{command} -F -s {size} {options} -p {port}");
    let attempt =
        || pair(GUEST.server, swapped, line, |port| format!("{} {}", line(port), GUEST.server));
    // perftest connects twice, and its client can be there before its server listens again.
    let output = (1..8).fold(attempt(), |output, _| output.or_else(|_| attempt()))?;
    let figure = perftest_figure(&output, size)?;
    // It halves the time of a Send's round trip, and not that of a Read's.
    let legs = if command.contains("ib_read_lat") { 1.0 } else { 2.0 };
    Ok(if latency { 1e6 / (legs * figure) } else { 1e6 * figure })
}
