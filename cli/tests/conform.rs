//! `iwarp conform` as a user runs it.

use std::{fs, net::TcpListener, path::Path, process::Command, thread, time::SystemTime};

use chrono::{DateTime, Utc};
use iwarp::{Config, Listener};
use iwarp_conformance::{
    peer::{self, Frame, Peer},
    rping,
};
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
    assert_eq!((code, &out.parse::<Value>().unwrap()["cases"]), (0, &json!([case])));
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

    fs::write(dir.path().join("known"), format!("\u{feff}{name}\r\n")).unwrap();
    let (code, out, _) =
        conform(dir.path(), &[&run[..], &["--expected-failures", "known"]].concat());
    assert!(code == 0 && out.contains("(expected)"), "{out}");
    assert!(!junit().contains("<failure"));
}

#[test]
fn a_report_says_what_was_tested_and_why_cases_were_skipped() {
    let (dir, address) = (tempfile::tempdir().unwrap(), rping_server(usize::MAX));
    let device = "Card <1> & \"co\"\x1b[2J";
    let options = ["--connect", &address, "--device", device, "--timeout", "60", "--pcap-all"];
    let cases = ["startup/completes", "fpdu/cut-off", "early/work-held-in", "read/answered"];
    let run = |more: &[&str]| conform(dir.path(), &[&options[..], &cases, more].concat()).1;
    let today = || DateTime::<Utc>::from(SystemTime::now()).timestamp();

    let before = today();
    let report: Value = run(&["--json", "--junit", "out.xml"]).parse().unwrap();
    let target = format!("a responder at {address}");
    assert_eq!([&report["target"], &report["device"]], [&target, device]);
    assert_eq!([&report["tool"], &report["version"]], ["iwarp conform", env!("CARGO_PKG_VERSION")]);
    let date = report["date"].as_str().unwrap();
    assert!((before..=today()).contains(&DateTime::parse_from_rfc3339(date).unwrap().timestamp()));
    let skips = report["skips"].as_array().unwrap();
    let counts = Vec::from_iter(skips.iter().map(|it| json!([it["reason"], it["count"]])));
    assert_eq!(json!(counts), json!([["disruptive", 1], ["closed-buffer", 2], ["application", 1]]));
    assert!(skips[0]["remedy"].as_str().unwrap().contains("--disruptive"));

    let junit = fs::read_to_string(dir.path().join("out.xml")).unwrap();
    let escaped = "Card &lt;1&gt; &amp; &quot;co&quot;";
    for (name, value) in [("target", &*target), ("device", escaped), ("date", date)] {
        assert!(
            junit.contains(&format!(r#"<property name="{name}" value="{value}"/>"#)),
            "{junit}"
        );
    }
    assert!(dir.path().join("conform-pcaps/responder.startup.completes.pcap").exists());

    let text = run(&[]);
    assert!(text.contains("1 skipped (disruptive). Pass --disruptive"), "{text}");
    assert!(text.contains(&target) && !text.contains('\x1b'), "{text}");
}

#[test]
fn a_server_that_ends_with_its_first_client_draws_a_hint() {
    let dir = tempfile::tempdir().unwrap();
    let (code, _, error) =
        conform(dir.path(), &["--connect", &rping_server(1), "--timeout", "10", "crc/checked"]);
    assert!(code == 1 && error.contains("without -P"), "{error}");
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
fn an_address_without_a_port_has_that_of_rping() {
    let dir = tempfile::tempdir().unwrap();
    // Bound and not listening, so that the attempt can reach nobody else.
    let deaf = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let address = std::net::SocketAddr::from(([127, a | 0x80, b, c], 7174));
    deaf.bind(&address.into()).unwrap();
    let host = address.ip().to_string();
    for arguments in [
        &["conform", "--timeout", "0.1", "--connect", &host][..],
        &["conform", "--listen", &host],
        &["ping", "-c", "-a", &host],
        &["perf", "-c", "-a", &address.to_string()],
    ] {
        let (code, _, error) = iwarp(dir.path(), arguments);
        assert!(code == 1 && error.contains(&address.to_string()), "{error}");
    }
    let (code, _, error) = iwarp(dir.path(), &["ping", "-a", "127.0.0.1:1", "-p", "2"]);
    assert!(code == 1 && error.contains("-a gives port 1 and -p gives 2"), "{error}");
}

#[test]
fn mistakes_are_named() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("known"), "no/such/case").unwrap();
    for (arguments, complaint) in [
        (&["nonsense"][..], "no case matches \"nonsense\""),
        (&["--expected-failures", "known"], "line 1: there is no case"),
        (&["--junit", "absent/out.xml"], "creating \"absent/out.xml\""),
        (&["--connect", "127.0.0.1:port"], "the port is not a number"),
        (
            &["--connect", "127.0.0.1:0", "initiator/crc"],
            "for an initiator: test one with --listen",
        ),
        (
            &["--listen", "127.0.0.1:0", "early/work-held"],
            "for a responder: test one with --connect",
        ),
        (&["--connect", "127.0.0.1:0", "--timeout", "0.1"], "cannot be reached"),
        (&["--timeout", "0"], "number of seconds"),
    ] {
        let (code, _, error) = conform(dir.path(), arguments);
        assert!(code != 0 && error.contains(complaint), "{error}");
    }
}

/// The address of a server that ends after so many clients.
fn rping_server(clients: usize) -> String {
    // An address of its own, where no other test can come to listen.
    let listener = Listener::bind("127.50.44.3:0", &Config::default()).unwrap();
    let address = listener.local_addr().to_string();
    thread::spawn(move || {
        for _ in 0..clients {
            let server = rping::Server::accept(listener.accept().unwrap()).unwrap();
            thread::spawn(move || while let Ok(Some(_)) = server.round() {});
        }
    });
    address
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
