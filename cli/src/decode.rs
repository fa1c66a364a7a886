//! `iwarp decode`.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use iwarp_conformance::decode::{Error, Event, Kind, decode};

use crate::interrupt;

/// Print and check the iWARP connections in a pcap or pcapng capture
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp decode traffic.pcap                     One line for each frame and FPDU
  iwarp decode --problems --check big.pcapng    Only what is wrong; fail on a violation
  tcpdump -U -w - tcp | iwarp decode --json -   Live, as JSON")]
pub(crate) struct Arguments {
    /// The capture, or - for standard input
    file: PathBuf,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Print only gaps and violations
    #[arg(long)]
    problems: bool,
    /// Exit with status 3 if there is a violation
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<ExitCode> {
    let path = &arguments.file;
    let (name, input): (_, Box<dyn Read>) = if path.as_os_str() == "-" {
        ensure!(
            !io::stdin().is_terminal(),
            "standard input is a terminal: pipe a capture in, or name a file"
        );
        ("standard input".into(), Box::new(io::stdin().lock()))
    } else {
        let file = File::open(path).with_context(|| format!("opening {path:?}"))?;
        (format!("{path:?}"), Box::new(file))
    };
    interrupt::catch()?;
    let output = RefCell::new(BufWriter::with_capacity(64 << 10, io::stdout().lock()));
    let input = Flushing { input, output: &output };

    let result = decode(input, |event| print(&mut *output.borrow_mut(), event, arguments));
    let flushed = output.borrow_mut().flush();
    let summary = match flushed.map_err(Error::Write).and(result) {
        // A reader that has had enough must not turn an unfinished check into a success.
        Err(Error::Write(error)) if arguments.check && error.kind() == ErrorKind::BrokenPipe => {
            bail!("the output was closed before the check was complete")
        }
        Err(Error::Write(error)) => return Err(error.into()),
        result => result.context(name)?,
    };
    _ = writeln!(io::stderr(), "{summary}");
    if arguments.check && summary.violations > 0 {
        return Ok(ExitCode::from(3));
    }
    ensure!(
        !(arguments.check && interrupt::happened()),
        "interrupted before the check was complete"
    );
    Ok(ExitCode::SUCCESS)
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
