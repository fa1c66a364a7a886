//! A run of the command.

use std::{
    io::{self, BufRead, BufReader, Read},
    net::{Shutdown, SocketAddr},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, ChildStdout, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// The command, which is killed if it outlasts its test or any reasonable time.
pub(crate) struct Running {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    /// Dropping it calls off the watchdog.
    watchdog: Option<mpsc::Sender<()>>,
}

#[derive(Debug)]
pub(crate) struct Exit {
    pub(crate) code: Option<i32>,
    /// What had not been read before.
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// Runs the command to a successful end, and gives its output.
#[track_caller]
pub(crate) fn run(arguments: &str) -> String {
    Running::start(arguments).succeed()
}

/// Where every write fails as it does on a closed pipe. A real one would stay open for as long as
/// a child that another test has just forked held its other end.
pub(crate) fn closed_pipe() -> Stdio {
    let (socket, _) = UnixStream::pair().unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    OwnedFd::from(socket).into()
}

impl Running {
    pub(crate) fn start(arguments: &str) -> Self {
        Self::writing_to(Stdio::piped(), arguments)
    }

    /// With nobody at the other end of its output.
    pub(crate) fn unheard(arguments: &str) -> Self {
        Self::writing_to(closed_pipe(), arguments)
    }

    /// A server on any port, once it listens.
    pub(crate) fn server(arguments: &str) -> (Self, SocketAddr) {
        let mut server = Self::start(&format!("{arguments} -s -p 0"));
        let line = server.await_line("listening on ");
        (server, line.split_whitespace().nth(2).unwrap().parse().unwrap())
    }

    /// A client of `server`, by the default address.
    pub(crate) fn client(arguments: &str, server: SocketAddr) -> Self {
        Self::start(&format!("{arguments} -c -p {}", server.port()))
    }

    /// Reads up to the next line that holds `text`, and gives it.
    #[track_caller]
    pub(crate) fn await_line(&mut self, text: &str) -> String {
        let mut lines = self.stdout.as_mut().unwrap().lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("no {text:?}: {:?}", self.wait()))
    }

    /// Takes over standard error.
    pub(crate) fn complaints(&mut self) -> impl Iterator<Item = String> + use<> {
        let stderr = BufReader::new(self.child.stderr.take().unwrap());
        stderr.lines().map(Result::unwrap)
    }

    pub(crate) fn close_pipe(&mut self) {
        self.stdout = None;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn succeed(mut self) -> String {
        let exit = self.wait();
        assert_eq!((exit.code, &*exit.stderr), (Some(0), ""), "{exit:?}");
        exit.stdout
    }

    /// Checks for an exit with `code`, and one line of complaint that holds `cause`.
    #[track_caller]
    pub(crate) fn fail(mut self, code: i32, cause: &str) {
        let exit = self.wait();
        assert_eq!(exit.code, Some(code), "{exit:?}");
        assert_eq!(exit.stderr.lines().count(), 1, "{exit:?}");
        assert!(exit.stderr.starts_with("iwarp: "), "{exit:?}");
        assert!(exit.stderr.contains(cause), "no {cause:?}: {exit:?}");
    }

    pub(crate) fn wait(&mut self) -> Exit {
        let (stdout, stderr) = (text(self.stdout.take()), text(self.child.stderr.take()));
        // Its id may go to another process once it has been waited for.
        self.watchdog = None;
        Exit { code: self.child.wait().unwrap().code(), stdout, stderr }
    }

    fn writing_to(stdout: Stdio, arguments: &str) -> Self {
        let mut child = Command::new(env!("CARGO_BIN_EXE_iwarp"))
            .args(arguments.split_whitespace())
            .stdout(stdout)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (pid, (watchdog, called_off)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
        thread::spawn(move || {
            let waited = called_off.recv_timeout(Duration::from_secs(120));
            if waited == Err(mpsc::RecvTimeoutError::Timeout) {
                _ = kill(pid, Signal::SIGKILL);
            }
        });
        Self { stdout: child.stdout.take().map(BufReader::new), child, watchdog: Some(watchdog) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn text(pipe: Option<impl Read>) -> String {
    pipe.map_or_else(String::new, |pipe| io::read_to_string(pipe).unwrap())
}
