//! Copies a file through a channel. The destination appears only when it is whole.
//!
//! ```sh
//! file_copy FROM TO                    # over loopback
//! file_copy --listen 0.0.0.0:7000 TO   # on one host,
//! file_copy --connect HOST:7000 FROM   # and on another
//! ```
//!
//! The first call holds the file's mode. Each later one holds an offset and the bytes there, and
//! one with no bytes marks the end. A response is empty, or says what went wrong.

use std::{
    collections::VecDeque,
    fs::{File, Permissions},
    io::Read,
    net::ToSocketAddrs,
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Buf;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use iwarp_channel::{Call, Channel, Config, Error, Listener, Request};

/// Copies a file through an iWARP channel.
#[derive(Parser)]
#[command(override_usage = "file_copy FROM TO
       file_copy --listen ADDRESS TO
       file_copy --connect ADDRESS FROM")]
struct Arguments {
    /// Only receive, from the first host that connects. It is not authenticated
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["connect", "to"])]
    listen: Option<String>,
    /// Only send, to a host that listens
    #[arg(long, value_name = "ADDRESS", conflicts_with = "to")]
    connect: Option<String>,
    /// The file to read or, with --listen, to write
    #[arg(value_name = "FROM")]
    path: PathBuf,
    /// The file to write
    #[arg(required_unless_present_any = ["listen", "connect"])]
    to: Option<PathBuf>,
}

const CHUNK: usize = 1 << 20;
const IN_FLIGHT: usize = 8;
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match (arguments.listen, arguments.connect, arguments.to) {
        (Some(address), ..) => {
            check_destination(&arguments.path)?;
            let listener = Listener::bind(address, &Config::default())?;
            eprintln!("listening on {}", listener.local_addr());
            receive(&listener, &arguments.path)
        }
        (_, Some(address), _) => send(&open(&arguments.path)?, address),
        (.., to) => copy(&arguments.path, &to.context("TO is missing")?),
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    let (file, to) = (open(from)?, to.to_owned());
    check_destination(&to)?;
    let listener = Listener::bind("127.0.0.1:0", &Config::default())?;
    let address = listener.local_addr();
    let receiver = thread::spawn(move || receive(&listener, &to));
    let sent = send(&file, address);
    // The sender hears of the receiver's errors. A receiver that was reached must still tidy up.
    let error = sent.as_ref().err().and_then(|error| error.downcast_ref());
    if !matches!(error, Some(Error::Setup(_))) {
        _ = receiver.join();
    }
    sent
}

fn send(file: &File, address: impl ToSocketAddrs) -> Result<()> {
    let metadata = file.metadata()?;
    let mode = metadata.permissions().mode().to_be_bytes().to_vec();
    let (channel, first) = Channel::connect_and_call(address, &Config::default(), mode, PATIENCE)?;
    check(first)?;
    let style = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}";
    let bar = ProgressBar::new(metadata.len()).with_style(ProgressStyle::with_template(style)?);
    let (mut offset, mut calls) = (0_u64, VecDeque::new());
    loop {
        let mut request = Vec::with_capacity(8 + CHUNK);
        request.extend(offset.to_be_bytes());
        let read = file.take(CHUNK as u64).read_to_end(&mut request);
        let len = read.context("reading the file")? as u64;
        // Calls may overtake each other, so the end waits for all the rest.
        while calls.len() >= if len == 0 { 1 } else { IN_FLIGHT } {
            let (call, end) = calls.pop_front().context("no call is under way")?;
            check(call)?;
            bar.set_position(end);
        }
        let call = channel.call(request, PATIENCE)?;
        if len == 0 {
            check(call)?;
            bar.finish();
            // The copy is safe by now, however the close goes.
            _ = channel.close();
            return Ok(());
        }
        offset += len;
        calls.push_back((call, offset));
    }
}

fn check(call: Call) -> Result<()> {
    let response = call.wait()?;
    let text = response.escape_ascii();
    ensure!(response.is_empty(), "the receiver failed: {text}");
    Ok(())
}

fn receive(listener: &Listener, to: &Path) -> Result<()> {
    let channel = listener.accept(None)?;
    let mut request = None;
    let stored = store(&channel, &mut request, to);
    let report = stored.as_ref().err().map(|error| format!("{error:#}"));
    // After an error, the sender may be waiting for any of its calls.
    while let Some(unanswered) = request.take() {
        _ = unanswered.respond(report.clone().unwrap_or_default());
        request = channel.request(PATIENCE).ok().flatten();
    }
    _ = channel.close();
    stored
}

/// Leaves in `request` the one that ended the copy.
fn store(channel: &Channel, request: &mut Option<Request>, to: &Path) -> Result<()> {
    let mut next = || {
        if let Some(done) = request.take() {
            done.respond("")?;
        }
        let next = channel.request(PATIENCE)?.context("the sender left")?;
        anyhow::Ok(request.insert(next).body().clone())
    };
    let mode = Permissions::from_mode(next()?.try_get_u32()? & 0o777);
    let folder = std::path::absolute(to)?.with_file_name("");
    let file = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    let mut written = 0;
    loop {
        let mut bytes = next()?;
        let offset = bytes.try_get_u64()?;
        if bytes.is_empty() {
            ensure!(offset == written, "{written} of {offset} bytes came");
            file.as_file().sync_all()?;
            return Ok(file.persist(to).map(drop).map_err(|it| it.error)?);
        }
        file.as_file().write_all_at(&bytes, offset)?;
        written += bytes.len() as u64;
    }
}

fn open(from: &Path) -> Result<File> {
    File::open(from).with_context(|| format!("opening {from:?}"))
}

/// The finished copy is renamed into place, which would do away with a device or a link.
fn check_destination(to: &Path) -> Result<()> {
    match to.symlink_metadata() {
        Ok(metadata) if !metadata.is_file() => bail!("{to:?} exists, and is not a regular file"),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn copies_files_of_any_length() {
        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        for len in [0, 1, CHUNK, (IN_FLIGHT + 1) * CHUNK + 5] {
            let bytes: Vec<u8> = (0..251).cycle().take(len).collect();
            fs::write(&from, &bytes).unwrap();
            fs::set_permissions(&from, Permissions::from_mode(0o600)).unwrap();
            copy(&from, &to).unwrap();
            assert!(fs::read(&to).unwrap() == bytes);
            assert_eq!(to.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        }
    }

    #[test]
    fn a_sender_that_dies_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let listener = Listener::bind("127.0.0.1:0", &Config::default()).unwrap();
        let (address, to) = (listener.local_addr(), folder.path().join("to"));
        thread::scope(|scope| {
            let receiver = scope.spawn(|| receive(&listener, &to));
            let channel = Channel::connect(address, &Config::default()).unwrap();
            for request in [&b"\0\0\x01\x80"[..], b"\0\0\0\0\0\0\0\0some"] {
                check(channel.call(request, PATIENCE).unwrap()).unwrap();
            }
            assert!(!to.exists());
            channel.abort();
            receiver.join().unwrap().unwrap_err();
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn a_failure_at_either_end_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let (program, folder) = (std::env::current_exe().unwrap(), folder.path());
        for (from, to, expected) in [
            (&*program, &*folder.join("no/to"), "the receiver failed: "),
            (&*program, folder, "not a regular file"),
            (folder, &*folder.join("to"), "reading the file"),
        ] {
            let error = copy(from, to).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        }
    }
}
