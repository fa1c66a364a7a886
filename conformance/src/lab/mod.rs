//! Drives the siw lab from tests: the Linux Soft-iWARP driver in a QEMU guest.
//!
//! `conformance/lab/run` boots the guest and runs the ignored tests of every integration test
//! file named `siw*.rs` beside it. Like assertions, these functions panic on failure, and every
//! wait ends by [`DEADLINE`].
//!
//! ```no_run
//! use iwarp_conformance::lab::{GUEST, Lab};
//!
//! let lab = Lab::enter();
//! lab.set_siw("mpa_crc_required=1");
//! let port = lab.port();
//! let mut server = lab.guest(format!("rping -s -a {GUEST} -p {port}"));
//! server.await_port(port);
//! lab.host(format!("iwarp ping -c -a {GUEST} -p {port} -C 3")).succeed();
//! server.succeed();
//! ```

mod addresses;
mod capture;
mod process;

use std::cell::Cell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, thread};

pub use addresses::{GUEST, HOST};
pub use capture::Capture;
use process::Side;
pub use process::{DEADLINE, Exit, Process};

const TWIN_ARGUMENT: &str = "LAB_TWIN_ARGUMENT";
const SIW_DEFAULTS: &str =
    "mpa_version=2 mpa_crc_required=0 mpa_crc_strict=0 peer_to_peer=0 try_gso=0 port_map=0";

/// Sole use of the lab, for one test. Dropping it restores siw's default parameters.
#[derive(Debug)]
pub struct Lab {
    dir: PathBuf,
    siw_changed: Cell<bool>,
    _lock: File,
}

impl Lab {
    /// Waits until no other test is using the lab. Call it once in a test.
    #[track_caller]
    pub fn enter() -> Self {
        let dir = env::var_os("LAB").expect("this test needs the siw lab: use conformance/lab/run");
        let dir = PathBuf::from(dir);
        let lock = File::create(dir.join("lock")).expect("creating the lab's lock");
        lock.lock().expect("locking the lab");
        Self { dir, siw_changed: Cell::new(false), _lock: lock }
    }

    /// Starts a bash command in the guest, in the current folder.
    ///
    /// The guest sees the host's files read-only, so whatever was built here runs there.
    pub fn guest(&self, command: impl Into<String>) -> Process {
        Process::spawn(Side::Guest, command.into())
    }

    /// Starts a bash command on the host.
    pub fn host(&self, command: impl Into<String>) -> Process {
        Process::spawn(Side::Host, command.into())
    }

    /// Starts the calling test again in the guest, where [`twin_argument`] gives it `argument`.
    pub fn twin(&self, argument: impl ToString) -> Process {
        let program = env::current_exe().expect("finding the test program");
        let thread = thread::current();
        let test = thread.name().expect("a test's thread bears its name");
        // A name that matches no test would pass.
        self.guest(format!(
            "set -o pipefail; {TWIN_ARGUMENT}={} {} --exact {} --include-ignored --nocapture \
             --quiet 2>&1 | tee /run/twin.$$ && grep -q ' 1 passed' /run/twin.$$",
            quote(&argument.to_string()),
            quote(&program.to_string_lossy()),
            quote(test),
        ))
    }

    /// Sets parameters of siw for connections made from now on, such as
    /// `"mpa_version=1 mpa_crc_required=1"`.
    ///
    /// The others are `mpa_crc_strict`, `peer_to_peer`, `try_gso` and `port_map`.
    #[track_caller]
    pub fn set_siw(&self, parameters: &str) {
        self.siw_changed.set(true);
        self.write_parameters(parameters).succeed();
    }

    /// A TCP port that this lab has not given out before, free on both sides.
    pub fn port(&self) -> u16 {
        let counter = self.dir.join("port");
        let last = fs::read_to_string(&counter).map_or(Ok(20_000), |text| text.parse::<u16>());
        let port = last.expect("reading the last port") + 1;
        fs::write(counter, port.to_string()).expect("recording the port");
        port
    }

    /// Starts recording the traffic between host and guest on TCP port `port`.
    #[track_caller]
    pub fn capture(&self, port: u16) -> Capture {
        Capture::start(self.dir(), port, |command| self.host(command))
    }

    /// A folder that both sides can write, at the same path. It lasts as long as the guest.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn write_parameters(&self, parameters: &str) -> Process {
        self.guest(format!(
            "cd /sys/module/siw/parameters; \
             for p in {parameters}; do echo ${{p#*=}} >${{p%=*}} || exit; done"
        ))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.siw_changed.get() {
            self.write_parameters(SIW_DEFAULTS).wait();
        }
    }
}

/// Runs the body of a test inside the guest, where there is an iWARP device.
#[track_caller]
pub fn in_guest(body: impl FnOnce()) {
    match twin_argument() {
        Some(_) => body(),
        None => drop(Lab::enter().twin("").succeed()),
    }
}

/// In a test that [`Lab::twin`] started, the argument it was given. On the host, `None`.
pub fn twin_argument() -> Option<String> {
    env::var(TWIN_ARGUMENT).ok()
}

/// Makes `text` one word of a bash command.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
