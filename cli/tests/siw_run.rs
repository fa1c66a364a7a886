//! Programs under `iwarp run` against the same programs on siw, in both roles.

use std::fs;

use iwarp_conformance::lab::{self, GUEST, HOST, Lab, Process};

/// Starts `command` on our device, with its statistics in `stats`.
fn ours(lab: &Lab, options: &str, command: &str) -> Process {
    let (program, dir) = (lab::quote(env!("CARGO_BIN_EXE_iwarp")), lab.dir().display());
    _ = fs::remove_file(lab.dir().join("stats"));
    lab.host(format!("{program} run --address {HOST} --stats {dir}/stats {options} -- {command}"))
}

/// Runs `server` and `client`, which is given the server's address, with siw at each end in turn. At
/// least `bytes` must go through our device.
fn both_ways(server: &str, client: &str, bytes: u64) {
    let lab = Lab::enter();
    for we_serve in [true, false] {
        let (port, address) = (lab.port(), if we_serve { HOST } else { GUEST });
        let start = |on_ours, command: &str| {
            let command =
                command.replace("PORT", &port.to_string()).replace("IP", &address.to_string());
            if on_ours { ours(&lab, "", &command) } else { lab.guest(command) }
        };
        let mut server = start(we_serve, server);
        server.await_port(port);
        let output = start(!we_serve, client).succeed() + &server.succeed();
        let stats: serde_json::Value =
            serde_json::from_slice(&fs::read(lab.dir().join("stats")).unwrap()).unwrap();
        let moved =
            stats["bytes_sent"].as_u64().unwrap() + stats["bytes_received"].as_u64().unwrap();
        assert!(moved > bytes, "{stats}: {output}");
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn rping() {
    let common = "rping -V -C 5 -S 30000 -a IP -p PORT";
    both_ways(&format!("{common} -s"), &format!("{common} -c"), 2 * 5 * 30_000);
}

#[test]
#[ignore = "needs the siw lab"]
fn perftest() {
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_send_lat"] {
        let common = format!("{program} -R -F -n 50 -s 8192 -p PORT");
        both_ways(&common, &format!("{common} IP"), 50 * 8192);
    }
}

/// ucmatose's server sends first, and siw offers no RTR.
#[test]
#[ignore = "needs the siw lab"]
fn a_server_that_speaks_first_says_what_it_needs() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = ours(&lab, "", &format!("ucmatose -b {HOST} -p {port}"));
    server.await_port(port);
    let _client = lab.guest(format!("ucmatose -s {HOST} -p {port}"));
    server.await_output("use --policy early");
}
