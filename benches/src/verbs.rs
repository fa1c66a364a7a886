//! perftest under `iwarp run`, beside the Rust API and bare TCP.

use std::time::Duration;

use anyhow::Result;
use iwarp_cli::workload::Op;

use crate::{
    bare::{self, MIB},
    busy::{PLACING, bare_write_to_spinner},
    ends::LOOPBACK,
    measure::{Bench, Goal, Unit},
    ours::{Run, Style},
    programs::{iterations, iwarp_run, perftest_figure, unchecked_pair},
};

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    for (op, program) in [(Op::Write, "ib_write_bw"), (Op::Read, "ib_read_bw")] {
        for (name, size, depth, goal) in
            [("64 B", 64, 128, 0.5), ("64 KiB", 64 << 10, 16, 0.9), ("1 MiB", MIB, 16, 0.9)]
        {
            let run = Run::throughput(op, size, depth);
            // Enough for about the time asked for. perftest counts only whole seconds itself.
            let rate = (7e9 / size as f64).min(if op == Op::Write { 8e6 } else { 2e6 });
            let reads = if op == Op::Read { " -o 32" } else { "" };
            let command = format!("{program} -N -t {depth}{reads}");
            bench.compare(
                (&format!("`{program}`, {name}, depth {depth}"), "the Rust API"),
                (Unit::PerSecond, Goal::AtLeast(goal)),
                |time| Ok(1e6 * perftest(&command, size, rate, time)?),
                |time| run.rate(time),
            )?;
        }
    }
    let one_way = |program, time| perftest(program, 64, 5e4, time).map(|micros| 1e-6 * micros);
    bench.compare(
        ("`ib_send_lat`, 64 B, round trip", "polling TCP"),
        (Unit::Seconds, Goal::AtMost(1.15)),
        |time| Ok(2.0 * one_way("ib_send_lat", time)?),
        |time| bare::round_trip(Style::Polling, 64, time),
    )?;
    bench.compare(
        ("`ib_write_lat`, 64 B, one way", PLACING),
        (Unit::Seconds, Goal::AtMost(1.3)),
        |time| one_way("ib_write_lat", time),
        bare_write_to_spinner,
    )
}

fn perftest(command: &str, size: usize, rate: f64, time: Duration) -> Result<f64> {
    let (device, count) = (iwarp_run("")?, iterations(rate, time));
    let line = |port| format!("{device} {command} -R -F -s {size} -n {count} -p {port}");
    // The library chooses its own congestion control, as the Rust API does.
    let output = unchecked_pair(false, line, |port| format!("{} {}", line(port), LOOPBACK.server))?;
    perftest_figure(&output, size)
}
