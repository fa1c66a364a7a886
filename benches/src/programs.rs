//! Other projects' benchmark programs, which must be on the `PATH`.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use iwarp_cli::workload::cores;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::congestion;

/// Runs a server and a client, pinned as ours are unless `swapped`, and gives what the client printed.
/// Each gets its command line for a port at `address`.
pub(crate) fn pair(
    address: Ipv4Addr,
    swapped: bool,
    server: impl Fn(u16) -> String,
    client: impl Fn(u16) -> String,
) -> Result<String> {
    congestion::check_default(address.into())?;
    unchecked_pair(swapped, server, client)
}

/// The same, for programs that do not take the system's congestion control.
pub(crate) fn unchecked_pair(
    swapped: bool,
    server: impl Fn(u16) -> String,
    client: impl Fn(u16) -> String,
) -> Result<String> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let command = |end: usize, line: String| -> Result<Command> {
        let core =
            cores()[end ^ usize::from(swapped)].context("two cores are needed")?.id.to_string();
        let mut command = Command::new("taskset");
        command.args(["-c", &core, "timeout", "60", "env"]).args(line.split(' '));
        Ok(command)
    };
    let mut server = command(1, server(port))?.stdout(Stdio::null()).spawn()?;
    let (start, listening) = (Instant::now(), format!(":{port:04X} 00000000:0000 0A"));
    while !fs::read_to_string("/proc/thread-self/net/tcp")?.contains(&listening) {
        ensure!(
            server.try_wait()?.is_none() && start.elapsed().as_secs() < 60,
            "the server did not start"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    let output = command(0, client(port))?.output()?;
    if !output.status.success() {
        kill(Pid::from_raw(server.id() as i32), Signal::SIGTERM)?;
    }
    server.wait()?;
    ensure!(output.status.success(), "the client failed: {}", output.stderr.escape_ascii());
    Ok(String::from_utf8(output.stdout)?)
}

/// The start of a command line that gives a program our device.
pub(crate) fn iwarp_run(options: &str) -> Result<String> {
    let iwarp = env::current_exe()?.with_file_name("iwarp");
    ensure!(iwarp.exists(), "run `cargo build --release --bin iwarp` first");
    let iwarp = iwarp.to_str().context("a path that is not text")?;
    Ok(format!("{iwarp} run {options} --").replace("  ", " "))
}

/// What perftest printed for `size`: the median microseconds for half a round trip, or millions of
/// messages a second.
pub(crate) fn perftest_figure(output: &str, size: usize) -> Result<f64> {
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| row.first() == Some(&&*size.to_string())).unwrap_or_default();
    row.get(4).unwrap_or(&"").parse().with_context(|| output.to_owned())
}

/// How many operations at `rate` fill `duration`.
pub(crate) fn iterations(rate: f64, duration: Duration) -> u64 {
    (rate * duration.as_secs_f64()).max(100.0) as u64
}
