//! `iwarp decode`.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use iwarp_conformance::decode::{Decoder, Error, Event, Kind, Summary};

use crate::interrupt;

/// Print and check the iWARP connections in a pcap or pcapng capture
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp decode traffic.pcap                     One line for each frame and FPDU
  iwarp decode --problems --check big.pcapng    Only what is wrong; fail on a violation
  iwarp decode monday.pcap.gz tuesday.pcap.gz   Rotated files, as one capture
  tcpdump -U -w - tcp | iwarp decode --json -   Live, as JSON")]
pub(crate) struct Arguments {
    /// The capture, or - for standard input. Several files are read as one; gzip and zstd are read too
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print only gaps and violations
    #[arg(long)]
    problems: bool,
    /// Exit with status 3 if there is a violation, and 1 if there is no iWARP or a file is cut off
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    interrupt::catch()?;
    let output = RefCell::new(BufWriter::with_capacity(64 << 10, io::stdout().lock()));
    let mut decoder = Decoder::new(|event| print(&mut *output.borrow_mut(), event, arguments));
    let read = arguments.files.iter().take_while(|_| !interrupt::happened()).try_for_each(|path| {
        let input = Flushing { input: open(path)?, output: &output };
        match decoder.read(input) {
            Err(Error::Write(error)) => Err(error.into()),
            // An interrupt can end a file before it shows what it is.
            Err(Error::Format) if interrupt::happened() => Ok(()),
            result => result.with_context(|| name(path)),
        }
    });
    let finished = decoder.finish();
    let flushed = output.borrow_mut().flush();
    let summary = match flushed.map_err(Error::Write).and(finished) {
        Err(Error::Write(error)) => Err(error.into()),
        result => read.and_then(|()| result.with_context(|| name(&arguments.files[0]))),
    };
    let summary = match summary {
        // A reader that has had enough must not turn an unfinished check into a success.
        Err(error) if arguments.check && is_broken_pipe(&error) => {
            bail!("the output was closed before the check was complete")
        }
        result => result?,
    };
    _ = writeln!(io::stderr(), "{summary}");
    if arguments.check { verdict(&summary) } else { Ok(ExitCode::SUCCESS) }
}

fn verdict(summary: &Summary) -> Result<ExitCode> {
    if summary.violations > 0 {
        return Ok(ExitCode::from(3));
    }
    ensure!(!interrupt::happened(), "interrupted before the check was complete");
    ensure!(summary.cut_off == 0, "the capture is cut off, so the check is not complete");
    ensure!(summary.connections > 0, "found no iWARP to check");
    Ok(ExitCode::SUCCESS)
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path != "-" {
        return Ok(Box::new(File::open(path).with_context(|| format!("opening {path:?}"))?));
    }
    ensure!(
        !io::stdin().is_terminal(),
        "standard input is a terminal: pipe a capture in, or name a file"
    );
    Ok(Box::new(io::stdin().lock()))
}

fn name(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { format!("{path:?}") }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe)
}

fn print(output: &mut impl Write, event: &Event, arguments: &Arguments) -> io::Result<()> {
    if arguments.problems && matches!(event.kind, Kind::Frame(_) | Kind::Fpdu(_)) {
        return Ok(());
    }
    if !arguments.json {
        return writeln!(output, "{event}");
    }
    serde_json::to_writer(&mut *output, event)?;
    writeln!(output)
}

/// Flushes the output before each read, which may block: a live capture shows at once.
/// An interrupt ends the input.
struct Flushing<'a, W> {
    input: Box<dyn Read>,
    output: &'a RefCell<W>,
}

impl<W: Write> Read for Flushing<'_, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.output.borrow_mut().flush()?;
        if interrupt::happened() {
            return Ok(0);
        }
        self.input.read(buffer)
    }
}
