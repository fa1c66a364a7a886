//! UCX and libfabric over TCP, through their own benchmark programs.

use anyhow::{Context, Result};
use iwarp::Config;
use iwarp_cli::workload::{Op, Plan};

use crate::{
    bare::MIB,
    congestion,
    ends::LOOPBACK,
    groups::headline,
    measure::{Bench, Goal, Unit},
    ours::Run,
    programs::{iterations, pair},
    ucx::{self, OVER_TCP},
};

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    congestion::with_equal_default(|| compare(bench))
}

fn compare(bench: &mut Bench) -> Result<()> {
    let unchecked =
        Run { config: Config::default().crc(false), ..Run::throughput(Op::Write, MIB, 16) };
    for (name, run, _, goal) in
        headline().into_iter().chain([("1 MiB Write, CRC off", unchecked, 0.0, 1.0)])
    {
        if !bench.wants(name) {
            continue;
        }
        let tests: &[_] = match run.plan {
            Plan { latency: true, .. } => &["ucp_am_lat", "tag_lat", "stream_lat"],
            Plan { op: Op::Read, .. } => &["ucp_get"],
            _ => &["ucp_put_bw", "ucp_am_bw", "tag_bw", "stream_bw"],
        };
        let mut best = (tests[0], 0.0);
        for test in tests {
            let rate = ucx(test, run.plan, iterations(ucx(test, run.plan, 500)?, bench.duration))?;
            best = if rate > best.1 { (test, rate) } else { best };
        }
        let (unit, scale) = Unit::of_messages(run.plan.size);
        bench.compare(
            (name, &format!("UCX `{}`", best.0)),
            (unit, Goal::AtLeast(goal)),
            |time| Ok(run.rate(time)? * scale),
            |time| Ok(ucx(best.0, run.plan, iterations(best.1, time))? * scale),
        )?;
    }
    let run = Run::latency(Op::Send, 64);
    let names = ("64 B Send, round trips", "libfabric `fi_pingpong`");
    bench.compare(
        names,
        (Unit::PerSecond, Goal::None),
        |time| run.rate(time),
        |time| libfabric(iterations(1e5, time)),
    )
}

fn ucx(test: &str, Plan { size, depth, .. }: Plan, iterations: u64) -> Result<f64> {
    ucx::rate(OVER_TCP, test, &format!("-s {size} -O {depth}"), iterations)
}

/// Round trips a second.
fn libfabric(iterations: u64) -> Result<f64> {
    let common = format!("FI_TCP_IFACE=lo fi_pingpong -p tcp -e msg -S 64 -I {iterations}");
    let output = pair(
        LOOPBACK.server,
        false,
        |port| format!("{common} -B {port}"),
        |port| format!("{common} -P {port} 127.0.0.1"),
    )?;
    // The last column but one is the microseconds for half a round trip.
    let half: f64 =
        output.split_whitespace().nth_back(1).unwrap_or_default().parse().context(output)?;
    Ok(1e6 / (2.0 * half))
}
