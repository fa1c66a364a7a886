//! Our traffic as tshark sees it, and `iwarp decode` beside tshark.

use std::path::Path;

use iwarp_conformance::lab::{self, GUEST, Lab};
use serde_json::Value;

/// The opcode and the ULPDU length of an FPDU, and whether the server sent it.
type Fpdu = (bool, u64, u64);

const ROUNDS: usize = 3;

#[test]
#[ignore = "needs the siw lab"]
fn every_crc_is_good_in_traffic_with_siw() {
    examine("rping -s -S 65535", "-S 5001", false);
}

/// siw has no markers, so the guest runs our own server.
#[test]
#[ignore = "needs the siw lab"]
fn every_crc_and_marker_is_good_with_markers_both_ways() {
    let server = format!("{} ping -s --markers", iwarp());
    examine(&server, "-S 1001 --markers", true);
}

#[test]
#[ignore = "needs the siw lab"]
fn the_fixture_decodes_as_in_tshark() {
    let file = Path::new("tests/fixtures/rping.pcap");
    assert_eq!(compare(&Lab::enter(), file, 7174).0, 12);
}

fn examine(server: &str, options: &str, markers: bool) {
    let lab = Lab::enter();
    let port = lab.port();
    let capture = lab.capture(port);
    let mut server = lab.guest(format!("{server} -a {GUEST} -p {port}"));
    server.await_port(port);
    let client = format!("{} ping -c -V -C {ROUNDS} -a {GUEST} -p {port} {options}", iwarp());
    lab.host(client).succeed();
    let (fpdus, marker_count) = compare(&lab, &capture.finish(), port);
    // A round has four Sends, a Read Request, a Read Response and a Write.
    assert!(fpdus >= 7 * ROUNDS, "{fpdus}");
    assert_eq!(marker_count > 0, markers);
}

/// Gives the numbers of FPDUs and markers, on which both decoders must agree.
fn compare(lab: &Lab, file: &Path, port: u16) -> (usize, u64) {
    let (ours, theirs) = (decode(lab, file, port), tshark(lab, file, port));
    assert_eq!(ours, theirs);
    (ours.0.len(), ours.1)
}

/// The FPDUs that tshark finds, each with a good CRC, and the number of markers in them.
fn tshark(lab: &Lab, file: &Path, port: u16) -> (Vec<Fpdu>, u64) {
    let tree = lab.host(format!(
        "tshark -n -r {} -o tcp.try_heuristic_first:TRUE --disable-protocol rpcordma \
         -O iwarp_mpa,iwarp_ddp_rdmap -Y tcp",
        file.display()
    ));
    let tree = tree.succeed();
    let (mut fpdus, mut from_server, mut len, mut markers) = (Vec::new(), false, 0, 0);
    for line in tree.lines().map(str::trim) {
        if line.starts_with("Transmission Control Protocol") {
            from_server = line.contains(&format!("Src Port: {port},"));
        } else if let Some(rest) = line.strip_prefix("ULPDU length: ") {
            len = rest.trim_end_matches(" bytes").parse().unwrap();
        } else if line.contains("OpCode: ") {
            let (_, digits) = line.trim_end_matches(')').rsplit_once("0x").unwrap();
            fpdus.push((from_server, u64::from_str_radix(digits, 16).unwrap(), len));
        }
        markers += u64::from(line.starts_with("FPDU back pointer"));
    }
    assert_eq!(tree.matches("Good CRC32").count(), fpdus.len(), "{tree}");
    (fpdus, markers)
}

/// The same from `iwarp decode`, which must find nothing amiss in what our client sent.
fn decode(lab: &Lab, file: &Path, port: u16) -> (Vec<Fpdu>, u64) {
    let lines = lab.host(format!("{} decode --json {} 2>/dev/null", iwarp(), file.display()));
    let (mut fpdus, mut markers) = (Vec::new(), 0);
    for line in lines.succeed().lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        let from_server = event["source"] == format!("{GUEST}:{port}");
        let number = |key: &str| event[key].as_u64().unwrap();
        match event["kind"].as_str().unwrap() {
            "request" | "reply" => {}
            "fpdu" => {
                assert_eq!(event["crc"], "good");
                fpdus.push((from_server, number("opcode"), number("ulpdu_length")));
                markers += number("markers");
            }
            _ => assert!(from_server && line.contains("the pad is not zero"), "{line}"),
        }
    }
    (fpdus, markers)
}

fn iwarp() -> String {
    lab::quote(env!("CARGO_BIN_EXE_iwarp"))
}
