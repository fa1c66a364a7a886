//! The API suite on every pairing of back ends, in the guest of the siw lab.

#[macro_use]
mod suite;
#[path = "suite/table.rs"]
mod table;

use std::io::Write;

use iwarp::Backend::{self, Rnic, Tcp};
use iwarp_conformance::lab::{self, GUEST, Lab};

/// What cases need of both ends, of the initiator and of the responder, and siw lacks.
const EITHER: [&str; 4] = ["atomics", "early_fpdus", "half_close", "immediate_data"];
const INITIATOR: [&str; 1] = ["pauses_after_reply"];
const RESPONDER: [&str; 6] = [
    "chosen_offsets",
    "memory_watches",
    "reports_invalidation",
    "reports_solicited",
    "reports_terminate",
    "waits_for_receives",
];

#[test]
#[ignore = "needs the siw lab"]
fn tcp_to_tcp() {
    run(Tcp, Tcp, &[]);
}

#[test]
#[ignore = "needs the siw lab"]
fn rnic_to_rnic() {
    run(Rnic, Rnic, &[&EITHER, &INITIATOR, &RESPONDER]);
}

#[test]
#[ignore = "needs the siw lab"]
fn tcp_to_rnic() {
    run(Tcp, Rnic, &[&EITHER, &RESPONDER]);
}

#[test]
#[ignore = "needs the siw lab"]
fn rnic_to_tcp() {
    run(Rnic, Tcp, &[&EITHER, &INITIATOR]);
}

/// Runs every case in one process, since starting one is slow in the guest.
fn run(a: Backend, b: Backend, lacking: &[&[&str]]) {
    if lab::twin_argument().is_none() {
        let output = Lab::enter().twin("").succeed();
        // Past the test harness, which shows nothing of a test that passes.
        for line in output.lines().filter(|line| line.contains("skipped")) {
            _ = writeln!(std::io::stderr(), "{line}");
        }
        return;
    }
    table::run(a, b, GUEST, &lacking.concat());
}
