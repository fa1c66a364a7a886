//! `iwarp ping` against rdma-core's `rping` on siw.

use iwarp_conformance::lab::{self, GUEST, HOST, Lab, Process};

/// The ends of rping's range, every pad, and both sides of one FPDU on an Ethernet link.
const SIZES: [usize; 8] = [26, 64, 1427, 1428, 1429, 4097, 32768, 65535];

fn ping(lab: &Lab, options: String) -> Process {
    let program = lab::quote(env!("CARGO_BIN_EXE_iwarp"));
    lab.host(format!("{program} ping {options}"))
}

/// Runs our client with `options` against `rping -s`, once for each size. Gives its output.
fn ping_siw(lab: &Lab, options: &str, sizes: &[usize]) -> Vec<String> {
    let port = lab.port();
    let mut server = lab.guest(format!("rping -s -P -V -S 65535 -a {GUEST} -p {port}"));
    server.await_port(port);
    let run = |size| {
        let output =
            ping(lab, format!("-c -V -C 3 -S {size} -a {GUEST} -p {port} {options}")).succeed();
        let moved = format!("{0} bytes read and {0} written back, all checked", 3 * size);
        assert!(output.contains(&moved), "{output}");
        output
    };
    sizes.iter().map(run).collect()
}

/// Runs `rping -c` against our server with `options`, once for each size. Gives the terms of each.
fn serve_siw(lab: &Lab, options: &str, sizes: &[usize]) -> Vec<String> {
    let port = lab.port();
    let mut server = ping(lab, format!("-s -P -a {HOST} -p {port} {options}"));
    server.await_output("listening");
    let run = |size| {
        let client = lab.guest(format!("rping -c -V -v -C 3 -S {size} -a {HOST} -p {port}"));
        let output = client.succeed();
        // It prints a round's data only after checking it.
        assert_eq!(output.matches("ping data: rdma-ping-").count(), 3, "{output}");
        server.await_output("accepted")
    };
    let terms = sizes.iter().map(run).collect();
    let output = server.kill().output;
    assert!(!output.contains("iwarp:"), "{output}");
    terms
}

#[track_caller]
fn assert_all_say(outputs: Vec<String>, words: &str) {
    for output in outputs {
        assert!(output.contains(words), "{output}");
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn client_at_every_size_with_crc_on_and_off() {
    let lab = Lab::enter();
    assert_all_say(ping_siw(&lab, "", &SIZES), "revision 2, CRC on");
    assert_all_say(ping_siw(&lab, "--no-crc", &SIZES), "revision 2, CRC off");
}

#[test]
#[ignore = "needs the siw lab"]
fn server_at_every_size_with_crc_on_and_off() {
    let lab = Lab::enter();
    assert_all_say(serve_siw(&lab, "", &SIZES), "revision 2, CRC on");
    assert_all_say(serve_siw(&lab, "--no-crc", &SIZES), "revision 2, CRC off");
}

/// Without the nudge, siw leaves some of these unanswered.
#[test]
#[ignore = "needs the siw lab"]
fn a_hundred_connections_in_a_row_all_complete() {
    assert_eq!(ping_siw(&Lab::enter(), "", &[64; 100]).len(), 100);
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_that_requires_crc_gets_it() {
    let lab = Lab::enter();
    lab.set_siw("mpa_crc_required=1 mpa_crc_strict=1");
    // As a responder siw never asks for CRC, whatever its parameters say.
    assert_all_say(ping_siw(&lab, "", &[4097]), "CRC on");
    assert_all_say(serve_siw(&lab, "--no-crc", &[4097]), "CRC on");
}

/// `rping -s` cannot Read in revision 1, where siw sets its ORD to 0, so this has one role.
#[test]
#[ignore = "needs the siw lab"]
fn server_for_siw_in_revision_1() {
    let lab = Lab::enter();
    lab.set_siw("mpa_version=1");
    assert_all_say(serve_siw(&lab, "", &[4097]), "revision 1, CRC on");
}

#[test]
#[ignore = "needs the siw lab"]
fn each_rtr_that_siw_has_works_in_both_roles() {
    let lab = Lab::enter();
    assert_all_say(ping_siw(&lab, "--rtr none", &[64]), "no RTR");
    lab.set_siw("peer_to_peer=1");
    for (option, terms) in [("--rtr read", "Read RTR"), ("--rtr write", "Write RTR")] {
        assert_all_say(ping_siw(&lab, option, &[64]), terms);
        assert_all_say(serve_siw(&lab, option, &[64]), terms);
    }
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_rejects_a_request_for_markers() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("rping -s -a {GUEST} -p {port}"));
    server.await_port(port);
    let exit = ping(&lab, format!("-c -C 1 -a {GUEST} -p {port} --markers")).wait();
    assert!(exit.code == 1 && exit.output.contains("rejected"), "{exit:?}");
}
