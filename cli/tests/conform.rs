//! `iwarp conform` as a user runs it.

use std::{fs, net::TcpListener, path::Path, process::Command, thread};

use iwarp_conformance::peer::{self, Frame, Peer};
use serde_json::{Value, json};

#[test]
fn a_clean_run_prints_json_and_leaves_no_files() {
    let dir = tempfile::tempdir().unwrap();
    let (code, out, _) =
        conform(dir.path(), &["--json", "--timeout", "60", "responder/crc/covers-pad"]);
    let case = json!({
        "name": "responder/crc/covers-pad",
        "section": "RFC 5044 section 4.4",
        "level": "MUST",
        "verdict": "pass",
        "detail": "",
    });
    assert_eq!((code, out.parse::<Value>().unwrap()), (0, json!({ "cases": [case] })));
    assert_eq!(fs::read_dir(dir).unwrap().count(), 0);
}

#[test]
fn a_failed_must_sets_the_status_unless_it_is_expected() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for stream in listener.incoming() {
            let echo =
                |request: &Frame| Frame { reserved: request.reserved, ..peer::reply_to(request) };
            _ = Peer::new(stream.unwrap()).unwrap().respond(echo);
        }
    });
    let dir = tempfile::tempdir().unwrap();
    let name = "responder/startup/reserved-bits-zero";
    let run = ["--connect", &address, "--timeout", "60", "--junit", "out.xml", name];
    let junit = || fs::read_to_string(dir.path().join("out.xml")).unwrap();

    let (code, out, _) = conform(dir.path(), &run);
    assert_eq!(code, 1);
    for line in ["are sent as zero", "expected: reserved bits 0x0", "got: 0x7", "0 pass, 1 fail"] {
        assert!(out.contains(line), "{out}");
    }
    assert!(junit().contains("<failure") && junit().contains(name));
    let pcap = out.lines().find_map(|it| it.trim().strip_prefix("pcap: "));
    let (_, decoded, _) = iwarp(dir.path(), &["decode", "--json", pcap.unwrap()]);
    assert!(decoded.contains(r#""kind":"reply""#), "{decoded}");

    fs::write(dir.path().join("known"), name).unwrap();
    let (code, out, _) =
        conform(dir.path(), &[&run[..], &["--expected-failures", "known"]].concat());
    assert!(code == 0 && out.contains("(expected)"), "{out}");
    assert!(!junit().contains("<failure"));
}

#[test]
fn a_list_is_of_the_role_and_section_asked_for_and_connects_nowhere() {
    let (code, out, _) = conform(".".as_ref(), &["--list", "--connect", "127.0.0.1:0", "5044/4.2"]);
    let names: Vec<_> = out.lines().filter_map(|it| it.split(' ').next()).collect();
    let topics = ["reserved-zero", "reserved-ignored", "low-bits-ignored"];
    assert_eq!(names, topics.map(|it| format!("responder/markers/{it}")));
    assert_eq!(code, 0);
}

#[test]
fn mistakes_are_named() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("known"), "no/such/case").unwrap();
    for (arguments, complaint) in [
        (&["nonsense"][..], "no case matches \"nonsense\""),
        (&["--expected-failures", "known"], "line 1: there is no case"),
        (&["--junit", "absent/out.xml"], "creating \"absent/out.xml\""),
        (&["--connect", "127.0.0.1"], "resolving"),
        (&["--connect", "127.0.0.1:0", "--timeout", "0.1"], "cannot be reached"),
        (&["--timeout", "0"], "number of seconds"),
    ] {
        let (code, _, error) = conform(dir.path(), arguments);
        assert!(code != 0 && error.contains(complaint), "{error}");
    }
}

fn conform(dir: &Path, arguments: &[&str]) -> (i32, String, String) {
    iwarp(dir, &[&["conform"], arguments].concat())
}

fn iwarp(dir: &Path, arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_iwarp"));
    let output = command.args(arguments).current_dir(dir).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}
