//! The `iwarp` command.

mod address;
mod agent;
mod chain;
mod conform;
mod decode;
mod devices;
mod endpoint;
mod interrupt;
mod perf;
mod ping;
mod run;
mod startup;

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

/// iWARP (RDMA over TCP) with no root, kernel module or special card
#[derive(Parser)]
#[command(name = "iwarp", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Log to standard error: off, warn, info or debug
    #[arg(long, global = true, value_name = "LEVEL", default_value = "warn", display_order = 900)]
    log: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    Ping(ping::Arguments),
    Perf(perf::Arguments),
    Run(run::Arguments),
    Env(run::EnvArguments),
    Devices(devices::Arguments),
    Decode(decode::Arguments),
    Conform(conform::Arguments),
    Agent(agent::Arguments),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(iwarp completions bash)")]
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

const EXAMPLES: &str = "\
Examples:
  iwarp ping                       Both ends on loopback
  iwarp perf --op write --size 1M  Throughput on loopback
  iwarp run -- ibv_devinfo         Any RDMA program, on a software device
  iwarp ping --help                The options of one command";

fn main() -> ExitCode {
    let Arguments { command, log } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return usage(&error),
    };
    tracing_subscriber::fmt()
        .with_max_level(log)
        .with_writer(io::stderr)
        // It would report a closed standard error there, and panic.
        .log_internal_errors(false)
        .init();
    let result = match command {
        Command::Ping(arguments) => ping::run(&arguments),
        Command::Perf(arguments) => perf::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Env(arguments) => run::env(&arguments),
        Command::Devices(arguments) => devices::run(&arguments),
        Command::Decode(arguments) => decode::run(&arguments),
        Command::Conform(arguments) => conform::run(&arguments),
        Command::Agent(arguments) => agent::run(&arguments),
        Command::Completions { shell } => completions(shell),
    };
    result.unwrap_or_else(|error| {
        // Whoever read the output has had enough, which is no failure.
        if error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        _ = writeln!(io::stderr(), "iwarp: {}", chain::one_line(&error));
        ExitCode::FAILURE
    })
}

/// Prints help as clap does, and a bad option as one line, with clap's guess at what was meant.
fn usage(error: &clap::Error) -> ExitCode {
    let text = error.to_string();
    let Some(text) = text.strip_prefix("error: ") else { error.exit() };
    let complaint: Vec<_> =
        text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    let tip = text
        .lines()
        .find_map(|line| line.trim().strip_prefix("tip: "))
        .filter(|tip| tip.contains("similar"))
        .unwrap_or("see --help");
    _ = writeln!(io::stderr(), "iwarp: {} ({tip})", complaint.join(" "));
    ExitCode::from(2)
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // clap_complete panics on a closed pipe, so it does not get to write to one.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "iwarp", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
