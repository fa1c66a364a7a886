//! A command running on one side of the lab.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

/// The longest that any one wait lasts. An emulated guest on a busy machine is very slow.
pub const DEADLINE: Duration = Duration::from_secs(180);

/// A running command. Dropping it kills the command and its children.
///
/// If the test is failing by then, what the command printed is shown.
#[derive(Debug)]
#[must_use = "dropping a process kills it"]
pub struct Process {
    side: Side,
    command: String,
    child: Child,
    chunks: Receiver<Vec<u8>>,
    output: Vec<u8>,
    /// How much of `output` earlier calls of `await_output` have passed.
    seen: usize,
    ended: bool,
}

/// How a command ended.
#[derive(Debug, Clone)]
pub struct Exit {
    /// The exit status, or 128 plus the number of the signal that killed it.
    pub code: i32,
    /// Standard output and standard error, together.
    pub output: String,
}

impl Process {
    /// Waits for the command to end with status 0, and returns its output.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        let Exit { code, output } = self.exit();
        assert!(code == 0, "`{}` exited with {code}", self.command);
        output
    }

    /// Waits for the command to end, in whatever way.
    #[track_caller]
    pub fn wait(mut self) -> Exit {
        self.exit()
    }

    /// Kills the command and its children, and waits until they are gone.
    #[track_caller]
    pub fn kill(mut self) -> Exit {
        self.signal();
        self.exit()
    }

    /// Waits until `port` has a TCP listener on the command's side, as siw's listeners do.
    #[track_caller]
    pub fn await_port(&mut self, port: u16) {
        let mut probe = Self::spawn(self.side, format!("await-port {port}"));
        while !probe.ended {
            probe.read_until(Instant::now() + Duration::from_millis(200), |_| false);
            self.read_until(Instant::now(), |_| false);
            assert!(
                probe.ended || !self.ended,
                "`{}` ended before listening on port {port}",
                self.command
            );
        }
        probe.succeed();
    }

    /// Waits for the next whole line of output that contains `text`, and returns it.
    ///
    /// A C program writes to a pipe in blocks: start it with `stdbuf -oL`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) -> String {
        let deadline = Instant::now() + DEADLINE;
        loop {
            let seen = self.seen;
            let line_end = |output: &[u8]| output[seen..].iter().position(|&byte| byte == b'\n');
            self.read_until(deadline, |output| line_end(output).is_some());
            let Some(length) = line_end(&self.output) else {
                panic!("`{}` never printed {text:?}", self.command);
            };
            self.seen += length + 1;
            let line = String::from_utf8_lossy(&self.output[seen..seen + length]);
            if line.contains(text) {
                return line.into_owned();
            }
        }
    }

    pub(super) fn spawn(side: Side, command: String) -> Self {
        let (mut reader, writer) = io::pipe().expect("making a pipe");
        let (program, options): (_, &[&str]) = match side {
            Side::Host => ("bash", &["-c"]),
            Side::Guest => ("guest", &[]),
        };
        let child = Command::new(program)
            .args(options)
            .arg(&command)
            .stdin(Stdio::null())
            .stdout(writer.try_clone().expect("sharing a pipe"))
            .stderr(writer)
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {program}: {error}"));

        let (sender, chunks) = mpsc::channel();
        thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(length @ 1..) = reader.read(&mut chunk) {
                if sender.send(chunk[..length].to_vec()).is_err() {
                    break;
                }
            }
        });
        Self { side, command, child, chunks, output: Vec::new(), seen: 0, ended: false }
    }

    #[track_caller]
    fn exit(&mut self) -> Exit {
        self.read_until(Instant::now() + DEADLINE, |_| false);
        assert!(self.ended, "`{}` did not end in {DEADLINE:?}", self.command);
        let status = self.child.wait().expect("waiting for a child");
        Exit {
            code: status.code().unwrap_or(128 + status.signal().unwrap_or(0)),
            output: String::from_utf8_lossy(&self.output).into_owned(),
        }
    }

    /// Collects output until `enough` holds, the output ends or the deadline passes.
    fn read_until(&mut self, deadline: Instant, enough: impl Fn(&[u8]) -> bool) {
        while !self.ended && !enough(&self.output) {
            let left = deadline.saturating_duration_since(Instant::now());
            match self.chunks.recv_timeout(left) {
                Ok(chunk) => self.output.extend(chunk),
                Err(RecvTimeoutError::Disconnected) => self.ended = true,
                Err(RecvTimeoutError::Timeout) => return,
            }
            if left.is_zero() {
                return;
            }
        }
    }

    fn signal(&self) {
        // `guest` must live to pass the kill on.
        let signal = match self.side {
            Side::Host => Signal::SIGKILL,
            Side::Guest => Signal::SIGTERM,
        };
        // Fails only when the group is already gone.
        let _ = killpg(Pid::from_raw(self.child.id().cast_signed()), signal);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.ended {
            self.signal();
            self.read_until(Instant::now() + DEADLINE, |_| false);
        }
        if self.ended {
            let _ = self.child.wait();
        }
        if thread::panicking() {
            let output = String::from_utf8_lossy(&self.output);
            eprintln!("--- {:?}: {}\n{output}", self.side, self.command);
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Side {
    Host,
    Guest,
}
