//! One connection beside bare TCP.

use std::time::Duration;

use anyhow::Result;
use iwarp::Config;
use iwarp_cli::workload::Op;

use crate::{
    bare::{self, MIB},
    ends::{LOOPBACK, Network},
    measure::{Bench, Goal, Unit},
    ours::{Run, Style},
    traffic::Traffic,
};

const BARE: &str = "bare TCP";

/// The headline rows: each with its goal beside bare TCP, and beside UCX.
pub(crate) fn headline() -> [(&'static str, Run<'static>, f64, f64); 7] {
    [
        ("64 B Send, round trips", Run::latency(Op::Send, 64), 0.95, 1.1),
        ("64 B Send, depth 128", Run::throughput(Op::Send, 64, 128), 0.6, 20.0),
        ("64 B Write, depth 128", Run::throughput(Op::Write, 64, 128), 0.6, 20.0),
        ("4 KiB Write, depth 128", Run::throughput(Op::Write, 4 << 10, 128), 0.75, 5.0),
        ("64 KiB Write, depth 16", Run::throughput(Op::Write, 64 << 10, 16), 0.92, 1.5),
        ("1 MiB Write, depth 16", Run::throughput(Op::Write, MIB, 16), 0.92, 1.0),
        ("1 MiB Read, depth 16", Run::throughput(Op::Read, MIB, 16), 0.92, 2.0),
    ]
}

pub(crate) fn loopback(bench: &mut Bench) -> Result<()> {
    headline()
        .into_iter()
        .try_for_each(|(name, run, goal, _)| beside_bare(bench, name, &run, Goal::AtLeast(goal)))
}

/// What a CRC and a copy cost bare TCP, and how far we are from what is left.
pub(crate) fn checksum(bench: &mut Bench) -> Result<()> {
    const CHECKED: &str = "TCP with CRC and a copy";
    let kind = (Unit::BytesPerSecond, Goal::None);
    let bare = |time| bare::stream(&LOOPBACK, Style::Polling, MIB, time);
    bench.compare((CHECKED, BARE), kind, bare::checked_stream, bare)?;
    for (name, run, ..) in headline().into_iter().filter(|row| row.1.plan.size >= 64 << 10) {
        bench.compare((name, CHECKED), kind, |time| run.bytes(time), bare::checked_stream)?;
    }
    let both_ways = |time| bare::many(1, MIB, true, time);
    bench.compare(
        (&format!("{CHECKED}, both ways"), "bare TCP both ways"),
        kind,
        bare::checked_both_ways,
        both_ways,
    )?;
    let traffic =
        Traffic { connections: 1, op: Op::Write, sizes: &[MIB], depth: 16, both_ways: true };
    let names = ("1 MiB Writes both ways at once", &*format!("{CHECKED}, both ways"));
    bench.compare(names, kind, |time| traffic.bytes(time), bare::checked_both_ways)
}

pub(crate) fn styles(bench: &mut Bench) -> Result<()> {
    for style in [Style::Blocking, Style::Mio, Style::Tokio] {
        let name = style.name();
        let run = Run { style, ..Run::latency(Op::Send, 64) };
        bench.compare(
            (&format!("{name}: 64 B Send, round trip"), &format!("{name} TCP")),
            (Unit::Seconds, Goal::AtMost(1.2)),
            |time| run.round_trip(time),
            |time| bare::round_trip(style, 64, time),
        )?;
        let run = Run { style, ..Run::throughput(Op::Write, MIB, 16) };
        beside_bare(bench, &format!("{name}: 1 MiB Write, depth 16"), &run, Goal::AtLeast(0.9))?;
        let run = Run { style, ..Run::throughput(Op::Send, 64, 128) };
        beside_bare(bench, &format!("{name}: 64 B Send, depth 128"), &run, Goal::AtLeast(0.55))?;
    }
    Ok(())
}

pub(crate) fn posting(bench: &mut Bench) -> Result<()> {
    for (name, size) in [("64 B", 64), ("4 KiB", 4 << 10)] {
        let singly = Run::throughput(Op::Write, size, 128);
        let lists = Run { lists: true, ..singly.clone() };
        bench.compare(
            (&format!("{name} Write, posted one at a time"), "lists of 128"),
            (Unit::PerSecond, Goal::None),
            |time| singly.rate(time),
            |time| lists.rate(time),
        )?;
    }
    Ok(())
}

pub(crate) fn sizes(bench: &mut Bench) -> Result<()> {
    let sizes = [
        ("1 B", 1, 128),
        ("100 B", 100, 128),
        ("1,500 B", 1500, 128),
        ("70,000 B", 70_000, 16),
        ("64 MiB", 64 * MIB, 2),
    ];
    for (name, size, depth) in sizes {
        for op in [Op::Send, Op::Write, Op::Read] {
            let name = format!("{name} {op:?}, depth {depth}");
            beside_bare(bench, &name, &Run::throughput(op, size, depth), Goal::None)?;
        }
    }
    let reads = Run::throughput(Op::Read, 64, 128);
    beside_bare(bench, "64 B Read, depth 128", &reads, Goal::AtLeast(0.35))?;
    let window = |time| Ok(128.0 / bare::round_trip(Style::Polling, 128 * frame_len(64), time)?);
    let names = ("64 B Read, depth 128", "bare TCP, 128 frames there and back");
    bench.compare(names, (Unit::PerSecond, Goal::None), |time| reads.rate(time), window)?;
    let sizes = &[1, 70_000, 100, 1500, 64, MIB, 4096, 9000];
    let mix = Traffic { connections: 1, op: Op::Write, sizes, depth: 32, both_ways: false };
    let bulk = |time| bare::stream(&LOOPBACK, Style::Polling, MIB, time);
    bench.compare(
        ("Writes of 1 B to 1 MiB, mixed", BARE),
        (Unit::BytesPerSecond, Goal::None),
        |time| mix.bytes(time),
        bulk,
    )?;
    for (name, op, size) in [
        ("64 B Read", Op::Read, 64),
        ("1,500 B Send", Op::Send, 1500),
        ("70,000 B Send", Op::Send, 70_000),
    ] {
        beside_bare(bench, &format!("{name}, round trips"), &Run::latency(op, size), Goal::None)?;
    }
    Ok(())
}

pub(crate) fn options(bench: &mut Bench) -> Result<()> {
    let plain = Run::throughput(Op::Write, MIB, 16);
    for (name, config, goal) in [
        ("markers on", Config::default().markers(true), Goal::AtLeast(0.8)),
        ("CRC off", Config::default().crc(false), Goal::None),
    ] {
        let run = Run { config, ..plain.clone() };
        let names = (&*format!("1 MiB Write, {name}"), "the defaults");
        bench.compare(
            names,
            (Unit::BytesPerSecond, goal),
            |time| run.bytes(time),
            |time| plain.bytes(time),
        )?;
    }
    for op in [Op::Write, Op::Read] {
        let traffic = Traffic { connections: 1, op, sizes: &[MIB], depth: 16, both_ways: true };
        bench.compare(
            (&format!("1 MiB {op:?}s both ways at once"), "bare TCP both ways"),
            (Unit::BytesPerSecond, if op == Op::Write { Goal::AtLeast(0.75) } else { Goal::None }),
            |time| traffic.bytes(time),
            |time| bare::many(1, MIB, true, time),
        )?;
    }
    Ok(())
}

pub(crate) fn links(bench: &mut Bench) -> Result<()> {
    for mtu in [1500, 9000] {
        let network = &Network::veth(mtu)?;
        for op in [Op::Write, Op::Read] {
            let run = Run { network, ..Run::throughput(op, MIB, 16) };
            beside_bare(
                bench,
                &format!("MTU {mtu}: 1 MiB {op:?}, depth 16"),
                &run,
                Goal::AtLeast(0.8),
            )?;
        }
    }
    Ok(())
}

/// Compares `run` with the same kind of work on bare TCP, waiting the same way on the same network.
fn beside_bare(bench: &mut Bench, name: &str, run: &Run<'_>, goal: Goal) -> Result<()> {
    let (size, style) = (run.plan.size, run.style);
    let against = format!("{} TCP", style.name());
    let stream = |size, time: Duration| bare::stream(run.network, style, size, time);
    let frame = frame_len(size);
    let (names, rate) = ((name, &*against), |time| run.rate(time));
    if run.plan.latency {
        bench.compare(names, (Unit::PerSecond, goal), rate, |time| {
            Ok(bare::round_trip(style, size, time)?.recip())
        })
    } else if size < 1024 {
        bench.compare(names, (Unit::PerSecond, goal), rate, |time| {
            Ok(stream(128 * frame, time)? / frame as f64)
        })
    } else {
        bench.compare(
            names,
            (Unit::BytesPerSecond, goal),
            |time| run.bytes(time),
            |time| stream(size.max(MIB), time),
        )
    }
}

/// The length of our FPDU for a Write of `size` bytes.
fn frame_len(size: usize) -> usize {
    (size + 20).next_multiple_of(4)
}
