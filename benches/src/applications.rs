//! UCX and Mooncake under `iwarp run`, beside the same programs on their own TCP transports.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::{
    bare::MIB,
    congestion,
    measure::{Bench, Goal, Unit},
    programs::{iterations, iwarp_run},
    ucx::{self, OVER_TCP},
};

const BASELINE: &str = "its TCP transport";

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    congestion::with_equal_default(|| compare(bench))
}

fn compare(bench: &mut Bench) -> Result<()> {
    let device = iwarp_run("--device-type roce")?;
    // That is rc_verbs, with ud_verbs to set its connections up.
    let over_us = format!("{device} env UCX_TLS=rc_v");
    for (name, test, size, goal) in [
        ("UCX `tag_bw`, 64 B", "tag_bw", 64, 5.0),
        ("UCX `tag_bw`, 4 KiB", "tag_bw", 4 << 10, 2.0),
        ("UCX `tag_bw`, 1 MiB", "tag_bw", MIB, 0.85),
        ("UCX `tag_lat`, 64 B, round trips", "tag_lat", 64, 0.85),
    ] {
        if !bench.wants(name) {
            continue;
        }
        let (unit, scale) = Unit::of_messages(size);
        let timed = |setting| -> Result<_> {
            let run = move |count| ucx::rate(setting, test, &format!("-s {size}"), count);
            let guess = run(iterations(run(500)?, Duration::from_millis(100)))?;
            Ok(move |time| Ok(run(iterations(guess, time))? * scale))
        };
        let (ours, baseline) = (timed(&over_us)?, timed(OVER_TCP)?);
        bench.compare((name, BASELINE), (unit, Goal::AtLeast(goal)), ours, baseline)?;
    }
    for (name, size) in [("Mooncake, 4 KiB Writes", 4 << 10), ("Mooncake, 16 MiB Writes", 16 * MIB)]
    {
        bench.compare(
            (name, BASELINE),
            (Unit::BytesPerSecond, Goal::AtLeast(2.0)),
            |time| mooncake(&device, "rdma", size, time),
            |time| mooncake("env", "tcp", size, time),
        )?;
    }
    Ok(())
}

/// Bytes a second, one Write at a time. It has threads of its own, so it is not pinned.
fn mooncake(launcher: &str, protocol: &str, size: usize, time: Duration) -> Result<f64> {
    let output = Command::new("timeout")
        .arg("60")
        .args(launcher.split(' '))
        .args(["python3", concat!(env!("CARGO_MANIFEST_DIR"), "/mooncake_writes.py"), protocol])
        .args([size.to_string(), time.as_secs_f64().to_string()])
        // Its TCP transport otherwise connects anew for each transfer.
        .env("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        .output()?;
    ensure!(output.status.success(), "Mooncake failed: {}", output.stderr.escape_ascii());
    let output = String::from_utf8(output.stdout)?;
    output.lines().last().unwrap_or_default().parse().context(output)
}
