//! `iwarp conform`.

mod show;

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use iwarp_conformance::{
    rping,
    suite::{self, Case, ExpectedFailures, Options, Outcome, Report, Role, Target},
};

use self::show::{capture_path, list, text};
use crate::{
    address::{self, Address},
    interrupt,
};

/// Test an iWARP implementation against the RFCs, a rule at a time
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp conform                        This stack, in both roles, on loopback
  iwarp conform --agent HOST           The device under `iwarp agent` there, in both roles
  iwarp conform --connect SERVER       A responder that runs `rping -s -P`
  iwarp conform --listen 0.0.0.0       An initiator that runs `rping -c` in a loop
  iwarp conform --list early 5044/4.3  The cases with that name or in that section

The exit status is 1 if a MUST fails unexpectedly, if the target dies or hangs, or on Ctrl-C.")]
pub(crate) struct Arguments {
    /// Run only these cases: part of a name, or a section such as 5044 or 5044/7.1
    #[arg(value_name = "CASE")]
    patterns: Vec<String>,
    /// Test the device under the `iwarp agent` there, in both roles [default port: 7174]
    #[arg(long, value_name = address::SYNTAX, conflicts_with_all = ["connect", "listen"])]
    agent: Option<Address>,
    /// Test the responder there, which runs `rping -s -P` [default port: 7174]
    #[arg(long, value_name = address::SYNTAX, conflicts_with = "listen")]
    connect: Option<Address>,
    /// Test the initiator that connects here, which runs `rping -c` in a loop [default port: 7174]
    #[arg(long, value_name = address::SYNTAX)]
    listen: Option<Address>,
    /// What the report calls the device under test, such as its model [default: what an agent says]
    #[arg(long, value_name = "TEXT")]
    device: Option<String>,
    /// List the cases, and run none
    #[arg(long)]
    list: bool,
    /// Send malformed lengths to a foreign target too. They can upset a kernel driver
    #[arg(long)]
    disruptive: bool,
    /// Names of cases, one on a line, whose failure leaves the exit status alone
    #[arg(long, value_name = "FILE")]
    expected_failures: Option<PathBuf>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// Also write the report as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Where to save a pcap of each failed or inconclusive case. It is made when needed
    #[arg(long, value_name = "DIR", default_value = "conform-pcaps")]
    pcap_dir: PathBuf,
    /// Save a pcap of every case that connects
    #[arg(long)]
    pcap_all: bool,
    /// How long the target may take over an answer
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    timeout: Duration,
    /// How many cases run at once
    #[arg(short, long, default_value_t = 16, value_parser = clap::value_parser!(u8).range(1..=64))]
    jobs: u8,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let cases = select(arguments)?;
    if arguments.list {
        print(&list(&cases, arguments.json))?;
        return Ok(ExitCode::SUCCESS);
    }
    let expected = match &arguments.expected_failures {
        Some(path) => read_expected(path).with_context(|| format!("reading {}", path.display()))?,
        None => ExpectedFailures::default(),
    };
    // A path that cannot be written is better found before the run than after it.
    let create = |path| File::create(path).with_context(|| format!("creating {path:?}"));
    let junit = arguments.junit.as_ref().map(create).transpose()?;
    interrupt::catch()?;
    let target = arguments.device.iter().fold(target(arguments)?, Target::device);
    let options = Options {
        timeout: arguments.timeout,
        jobs: arguments.jobs.into(),
        disruptive: arguments.disruptive,
        capture_all: arguments.pcap_all,
        interrupted: interrupt::happened,
        ..Options::default()
    };

    let template = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?;
    let bar = ProgressBar::new(cases.len() as u64).with_style(template);
    bar.enable_steady_tick(Duration::from_millis(500));
    let report = suite::run(&target, &cases, &options, |outcome| {
        bar.set_message(outcome.case.name());
        bar.inc(1);
    });
    bar.finish_and_clear();

    print(&match arguments.json {
        true => format!("{:#}\n", report.to_json()),
        false => text(&report, &expected, &arguments.pcap_dir)?,
    })?;
    if let Some(mut file) = junit {
        let xml = report.to_junit(&expected);
        file.write_all(xml.as_bytes()).context("writing the JUnit report")?;
    }
    if let Err(error) = save_captures(&report, &arguments.pcap_dir) {
        let dir = arguments.pcap_dir.display();
        _ = writeln!(io::stderr(), "iwarp: saving pcaps in {dir}: {error}");
    }
    if let Some(lost) = &report.lost {
        _ = writeln!(io::stderr(), "iwarp: {lost}");
    }
    Ok(ExitCode::from(u8::from(!report.is_success(&expected))))
}

fn select(arguments: &Arguments) -> Result<Vec<Case>> {
    let in_role = |case: &Case| match case.role() {
        Role::Responder => arguments.listen.is_none(),
        Role::Initiator => arguments.connect.is_none(),
    };
    let (mut cases, patterns): (Vec<_>, _) =
        (Case::all().filter(in_role).collect(), &arguments.patterns);
    for pattern in patterns {
        if cases.iter().any(|case| case.matches(pattern)) {
            continue;
        }
        match Case::all().find(|case| case.matches(pattern)).map(|case| case.role()) {
            Some(Role::Responder) => {
                bail!("{pattern:?} matches only cases for a responder: test one with --connect")
            }
            Some(Role::Initiator) => {
                bail!("{pattern:?} matches only cases for an initiator: test one with --listen")
            }
            None => bail!("no case matches {pattern:?} (see --list)"),
        }
    }
    cases.retain(|case| patterns.is_empty() || patterns.iter().any(|it| case.matches(it)));
    Ok(cases)
}

fn target(arguments: &Arguments) -> Result<Target> {
    if let Some(address) = &arguments.agent {
        let target = Target::agent(&address.resolve(rping::PORT)?, arguments.timeout);
        return target.context("reaching the agent");
    }
    if let Some(address) = &arguments.connect {
        return Ok(Target::responder(address.resolve(rping::PORT)?));
    }
    let Some(address) = &arguments.listen else {
        return Ok(Target::own());
    };
    let listener = address.listen(rping::PORT)?;
    let local = listener.local_addr()?;
    _ = writeln!(io::stderr(), "listening on {local} for `rping -c` in a loop");
    Ok(Target::initiator(listener))
}

fn read_expected(path: &Path) -> Result<ExpectedFailures> {
    Ok(ExpectedFailures::from_bytes(&fs::read(path)?)?)
}

fn save_captures(report: &Report, dir: &Path) -> io::Result<()> {
    for Outcome { case, capture, .. } in &report.outcomes {
        if let Some(capture) = capture {
            fs::create_dir_all(dir)?;
            fs::write(capture_path(dir, case), capture)?;
        }
    }
    Ok(())
}

/// A reader that has had enough must not turn a failed run into a success.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.01..=3600.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.01 to 3600")
}
