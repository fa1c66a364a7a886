//! `iwarp perf`. Its figures are checked for sense, and never for speed.

use std::{io::Write, net::TcpStream};

use iwarp_conformance::peer::{self, Frame, Peer};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::running::{Running, run};

#[test]
fn throughput_as_json() {
    for (op, size, bytes) in
        [("send", "100", 100), ("write", "1MiB", 1 << 20), ("read", "64K", 1 << 16)]
    {
        let report =
            json(&run(&format!("perf --op {op} --size {size} --depth 4 --seconds 0.05 --json")));
        assert_eq!((&report["op"], &report["size"]), (&op.into(), &bytes.into()));
        assert_eq!(report["depth"], 4);
        let [ops, moved] =
            ["ops_per_second", "bytes_per_second"].map(|it| report[it].as_f64().unwrap());
        assert!(ops > 0.0 && (moved / ops - f64::from(bytes)).abs() < 0.01, "{report}");
    }
}

#[test]
fn latency_as_json() {
    for op in ["send", "write", "read"] {
        let report =
            json(&run(&format!("perf --op {op} --size 64 --latency --seconds 0.05 --json")));
        let [p50, p99] =
            ["latency_p50_ns", "latency_p99_ns"].map(|it| report[it].as_u64().unwrap());
        assert!(0 < p50 && p50 <= p99, "{report}");
        assert_eq!(report.get("ops_per_second"), None);
    }
}

#[test]
fn connection_options_and_odd_sizes_keep_the_data_intact() {
    for options in [
        "--op write --size 70000 --markers",
        "--op read --size 1500 --no-crc --mpa-rev 1",
        "--op send --size 1 --rtr send --policy strict",
        "--op send --size 1 --depth 1 --rtr none --policy early",
    ] {
        assert_eq!(run(&format!("perf {options} --seconds 0.02")).lines().count(), 2);
    }
}

#[test]
fn a_sweep_is_a_table_and_one_server_serves_it_all() {
    let (server, address) = Running::server("perf");
    let table = Running::client("perf --seconds 0.01", address).succeed();
    server.succeed();
    let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(rows[0], ["op", "size", "depth", "ops/s", "MB/s"]);
    assert_eq!(rows[1][..4], ["Write", "64", "B", "128"]);
    assert_eq!(rows[rows.len() - 1][..4], ["Write", "1.0", "MiB", "16"]);
}

#[test]
fn a_server_outlasts_strays_and_serves_its_client() {
    let (mut server, address) = Running::server("perf");
    drop(TcpStream::connect(address).unwrap());
    TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    Running::client("ping", address).fail(1, "rejected");
    assert!(server.await_line("refused").ends_with("the client is not `iwarp perf`"));
    let cut_short = Frame { private_data: "iwarp perf 1".into(), ..peer::request() };
    assert!(Peer::connect(address).unwrap().initiate(&cut_short).unwrap().reject);
    Running::client("perf --size 64 --seconds 0.01", address).succeed();
    assert_eq!(server.succeed().matches("accepted").count(), 1);
}

#[test]
fn ctrl_c_ends_a_run_with_its_figures() {
    for options in ["--op send", "--op write --latency"] {
        let (mut server, address) = Running::server("perf");
        let arguments = format!("perf {options} --size 64 --seconds 3600 --json");
        let client = Running::client(&arguments, address);
        server.await_line("accepted");
        client.signal(Signal::SIGINT);
        assert_eq!(json(&client.succeed())["size"], 64);
        server.succeed();
    }
}

#[test]
fn ctrl_c_ends_a_server_and_its_client_is_told() {
    let (mut server, address) = Running::server("perf");
    let client = Running::client("perf --size 64 --seconds 3600", address);
    server.await_line("accepted");
    server.signal(Signal::SIGINT);
    server.succeed();
    client.fail(1, "terminated by the peer");
}

/// The one object that `output` must be.
fn json(output: &str) -> Value {
    serde_json::from_str(output).unwrap()
}
