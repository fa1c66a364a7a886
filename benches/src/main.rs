//! Runs the benchmarks beside their baselines, and writes the tables of docs/performance.md.

mod applications;
mod bare;
mod busy;
mod channel;
mod congestion;
mod ends;
mod groups;
mod measure;
mod neighbours;
mod optimisations;
mod ours;
mod peers;
mod programs;
mod relay;
mod report;
mod scale;
mod service;
mod siw;
mod startup;
mod traffic;
mod ucx;
mod verbs;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;

use measure::Bench;

#[derive(Parser)]
struct Arguments {
    /// The groups to run [default: all]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(GROUPS.iter().map(|group| group.0)))]
    groups: Vec<String>,
    /// Run only the rows whose name contains this
    #[arg(long, conflicts_with = "write")]
    only: Option<String>,
    /// The pairs of runs behind each ratio
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of each run
    #[arg(long, default_value_t = 200)]
    millis: u64,
    /// Put the tables and the plot in docs/
    #[arg(long)]
    write: bool,
    /// Be the far end of this many idle connections
    #[arg(long, hide = true)]
    hold: Option<usize>,
}

type Group = (&'static str, fn(&mut Bench) -> Result<()>);

const GROUPS: &[Group] = &[
    ("loopback", groups::loopback),
    ("checksum", groups::checksum),
    ("peers", peers::run),
    ("styles", groups::styles),
    ("posting", groups::posting),
    ("sizes", groups::sizes),
    ("options", groups::options),
    ("links", groups::links),
    ("scale", scale::run),
    ("busy", busy::run),
    ("neighbours", neighbours::run),
    ("optimisations", optimisations::run),
    ("startup", startup::run),
    ("channel", channel::run),
    ("service", service::run),
    ("verbs", verbs::run),
    ("applications", applications::run),
    ("kernel", siw::kernel),
    ("offload", siw::offload),
    ("siw", siw::tcp),
];

fn main() -> Result<()> {
    let Arguments { groups, only, rounds, millis, write, hold } = Arguments::parse();
    if let Some(count) = hold {
        return scale::hold(count);
    }
    for (name, run) in GROUPS {
        if !groups.is_empty() && !groups.iter().any(|group| group == name) {
            continue;
        }
        let table = if siw::GROUPS.contains(name) && !siw::is_in_guest() {
            let rounds = rounds.min(siw::MAX_ROUNDS);
            let mut arguments =
                vec![name.to_string(), format!("--rounds={rounds}"), format!("--millis={millis}")];
            arguments.extend(only.iter().map(|only| format!("--only={only}")));
            siw::relay(&arguments)?
        } else {
            println!("\n{name}\n{}", report::HEADING);
            let mut bench = Bench::new(Duration::from_millis(millis), rounds, only.clone());
            run(&mut bench).with_context(|| format!("group {name}"))?;
            if write && *name == "loopback" {
                report::plot(&bench.rows)?;
            }
            bench.rows.iter().map(|row| format!("{row}\n")).collect()
        };
        if write {
            report::write(name, &table)?;
        }
    }
    Ok(())
}
