//! What each of the engine's optimisations gains, on the work that it is for.

use anyhow::Result;
use iwarp_cli::workload::Op;
use iwarp_engine::Optimisation;

use crate::{
    bare::MIB,
    busy::reads_of_sleeper,
    measure::{Bench, Goal, Unit},
    ours::Run,
};

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    let round_trips = ("64 B Send, round trips", Run::latency(Op::Send, 64));
    let small = ("64 B Write, depth 128", Run::throughput(Op::Write, 64, 128));
    let bulk = ("1 MiB Write, depth 16", Run::throughput(Op::Write, MIB, 16));
    for ((name, run), optimisation, without) in [
        (&round_trips, Optimisation::Lease, "no lease"),
        (&small, Optimisation::Lease, "no lease"),
        (&bulk, Optimisation::Lease, "no lease"),
        (&round_trips, Optimisation::DirectRead, "asking epoll before each read"),
        (&round_trips, Optimisation::LeavingEpoll, "the socket staying in epoll"),
        (&small, Optimisation::Gathering, "a system call for each post"),
        (&small, Optimisation::Corking, "a segment for each system call"),
        (&bulk, Optimisation::LongBatches, "writes of 256 KiB at most"),
    ] {
        bench.compare(
            (name, without),
            (Unit::PerSecond, Goal::AtLeast(1.0)),
            |time| run.rate(time),
            |time| optimisation.without(|| run.rate(time)),
        )?;
    }
    bench.compare(
        ("64 B Reads of a sleeping application, one at a time", "a worker that sleeps at once"),
        (Unit::PerSecond, Goal::AtLeast(1.0)),
        reads_of_sleeper,
        |time| Optimisation::Lingering.without(|| reads_of_sleeper(time)),
    )
}
