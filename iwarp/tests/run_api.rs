//! The API suite on the offload back end, with the device of `iwarp run` for its card.

#[macro_use]
mod suite;
#[path = "suite/table.rs"]
mod table;

use std::{env, fs, net::Ipv4Addr, process::Command, thread};

use iwarp::Backend::{self, Rnic, Tcp};

/// What cases need of both ends, of the initiator and of the responder, and verbs do not offer.
const EITHER: [&str; 2] = ["early_fpdus", "half_close"];
const INITIATOR: [&str; 1] = ["pauses_after_reply"];
const RESPONDER: [&str; 5] = [
    "chosen_offsets",
    "memory_watches",
    "reports_solicited",
    "reports_terminate",
    "waits_for_receives",
];

/// The back end passes over loopback, and looks for devices in sysfs.
const SETUP: &str = r#"
    ip link set lo up; ip link add eth0 type veth peer name eth1; ip address add 192.0.2.1/24 dev eth0
    ip link set eth0 up; ip link set eth1 up
    mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/iwarp0
    echo '4: RNIC' >/sys/class/infiniband/iwarp0/node_type
    cp "$0" suite; cp "${0%/deps/*}/iwarp" .; chmod 777 .; export HOME=$PWD TMPDIR=$PWD INSIDE=1
    exec setpriv --reuid=65534 --regid=65534 --clear-groups ./iwarp run --quiet --stats stats \
        --address 0.0.0.0 ./suite --ignored --exact "$1" --nocapture"#;

#[test]
#[ignore = "needs root, and the iwarp command built"]
fn rnic_to_rnic() {
    run(Rnic, Rnic, &[&EITHER[..], &INITIATOR, &RESPONDER].concat());
}

#[test]
#[ignore = "needs root, and the iwarp command built"]
fn tcp_to_rnic() {
    run(Tcp, Rnic, &[&EITHER[..], &RESPONDER].concat());
}

#[test]
#[ignore = "needs root, and the iwarp command built"]
fn rnic_to_tcp() {
    run(Rnic, Tcp, &[&EITHER[..], &INITIATOR].concat());
}

fn run(a: Backend, b: Backend, lacking: &[&str]) {
    if env::var_os("INSIDE").is_some() {
        return table::run(a, b, Ipv4Addr::new(192, 0, 2, 1), lacking);
    }
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "sh", "-ec", SETUP]).arg(env::current_exe().unwrap());
    let output = command.arg(thread::current().name().unwrap()).current_dir(&dir).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    let stats = fs::read_to_string(dir.path().join("stats")).unwrap();
    assert!(stats.contains("bytes_sent") && !stats.contains("\"bytes_sent\":0"), "{stats}");
}
