//! A host of a test's own, where programs run as an ordinary user under a copy of the command.

use std::{
    cell::Cell,
    fs::{self, File, Permissions},
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde::Deserialize;
use tempfile::TempDir;

/// Network and mount namespaces, with loopback and one Ethernet interface that leads nowhere.
pub(crate) struct Host {
    holder: Child,
    dir: TempDir,
    started: Cell<usize>,
}

/// It is killed when it is dropped.
pub(crate) struct Program<'a> {
    host: &'a Host,
    child: Child,
    files: PathBuf,
}

pub(crate) struct Exit {
    pub(crate) status: ExitStatus,
    pub(crate) output: String,
    pub(crate) stats: Vec<Stats>,
}

#[derive(Deserialize)]
pub(crate) struct Stats {
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    pub(crate) connections: u64,
}

pub(crate) const ETHERNET: &str = "192.0.2.1";
const DEADLINE: Duration = Duration::from_secs(240);

impl Host {
    pub(crate) fn new() -> Self {
        Self::prepared_by("true")
    }

    /// `script` runs as root in the namespaces first.
    pub(crate) fn prepared_by(script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
        let (built, copy) = (env!("CARGO_BIN_EXE_iwarp"), dir.path().join("iwarp"));
        // A file that one of our threads has open for writing could be inherited, and then not be run.
        let script = format!(
            "ip link set lo up; ip link add eth0 type veth peer name eth1; ip link set eth0 up
            ip link set eth1 up; ip address add {ETHERNET}/24 dev eth0; cp \"$0\" \"$1\"
            {script}; echo ready; exec cat"
        );
        let mut holder = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-ec", &script, built])
            .arg(copy)
            .current_dir(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "ready"), "setting the host up");
        Self { holder, dir, started: Cell::new(0) }
    }

    /// Has `c/{file}.c` built as `./cases`.
    pub(crate) fn with_cases(file: &str) -> Self {
        let source = shlex::try_quote(env!("CARGO_MANIFEST_DIR")).unwrap();
        Self::prepared_by(&format!(
            "cc -Wall -Werror -pthread -o cases {source}/tests/run/c/{file}.c -libverbs -lrdmacm"
        ))
    }

    /// Joins two hosts by a cable, with an interface of this name at each end.
    pub(crate) fn link(&self, other: &Self, name: &str) {
        let far = other.holder.id();
        self.as_root(&format!("ip link add {name} type veth peer name {name} netns {far}"));
    }

    /// Runs `script` in the host's network, and gives its output.
    pub(crate) fn as_root(&self, script: &str) -> String {
        let target = format!("--target={}", self.holder.id());
        let mut command = Command::new("nsenter");
        let output = command.args(["--net", &target, "sh", "-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Starts `iwarp run` with `line`, which is split as a shell would.
    pub(crate) fn start(&self, line: &str) -> Program<'_> {
        let files = self.dir().join(self.started.replace(self.started.get() + 1).to_string());
        let log = File::create(files.with_extension("log")).unwrap();
        let child = Command::new("nsenter")
            .args(["--net", "--mount", &format!("--target={}", self.holder.id())])
            .arg(format!("--wd={}", self.dir().display()))
            .args([
                "setpriv",
                "--reuid=65534",
                "--regid=65534",
                "--clear-groups",
                "--pdeathsig=KILL",
            ])
            .args([
                self.dir().join("iwarp"),
                "run".into(),
                "--stats".into(),
                files.with_extension("json"),
            ])
            .args(shlex::split(line).unwrap())
            .env_clear()
            .env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin")
            .env("HOME", self.dir())
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        Program { host: self, child, files }
    }

    /// Runs a server that listens on `port`, and then its client. Both must succeed without a word from
    /// us, and have had a connection through the device. Gives the client's end first.
    pub(crate) fn pair(&self, port: u16, server: &str, client: &str) -> [Exit; 2] {
        let mut server = self.start(server);
        server.await_port(port);
        let ends = [self.start(client).succeed(), server.succeed()];
        for Exit { output, stats, .. } in &ends {
            assert!(!output.contains("iwarp["), "{output}");
            assert!(stats.iter().any(|it| it.connections > 0 && it.bytes_received > 0), "{output}");
        }
        ends
    }
}

impl Program<'_> {
    pub(crate) fn await_port(&mut self, port: u16) {
        let (pid, port) = (self.host.holder.id(), format!(":{port:04X}"));
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&port) && fields[3] == "0A"
        };
        self.until("listen", |program| {
            assert!(program.child.try_wait().unwrap().is_none(), "{}", program.output());
            let table = |name| fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap();
            (table("tcp") + &table("tcp6")).lines().any(listens).then_some(())
        });
    }

    pub(crate) fn wait(mut self) -> Exit {
        let status = self.until("exit", |program| program.child.try_wait().unwrap());
        let stats = fs::read_to_string(self.files.with_extension("json")).unwrap_or_default();
        let stats = stats.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Exit { status, output: self.output(), stats }
    }

    pub(crate) fn succeed(self) -> Exit {
        let exit = self.wait();
        assert!(exit.status.success(), "{}\n{}", exit.status, exit.output);
        exit
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.files.with_extension("log")).unwrap()).into()
    }

    fn until<T>(&mut self, what: &str, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = look(self) {
                return value;
            }
            assert!(start.elapsed() < DEADLINE, "it did not {what}:\n{}", self.output());
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Exit {
    /// The bytes that went through the device, either way.
    pub(crate) fn bytes(&self) -> u64 {
        self.stats.iter().map(|it| it.bytes_sent + it.bytes_received).sum()
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        _ = self.holder.kill();
        _ = self.holder.wait();
    }
}
