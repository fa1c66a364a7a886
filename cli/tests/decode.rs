//! `iwarp decode`, on captures recorded in the siw lab.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

const RPING: &str = "tests/fixtures/rping.pcap";
const TERMINATE: &str = "tests/fixtures/terminate.pcapng";

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_iwarp"));
    command.arg("decode").args(arguments);
    command
}

/// The exit status, standard output and standard error.
fn decode(arguments: &[&str]) -> (i32, String, String) {
    let output = command(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let code = output.status.code().unwrap();
    (code, text(output.stdout), text(output.stderr))
}

fn saved(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

#[test]
fn prints_a_line_for_each_frame_and_fpdu() {
    let (code, lines, summary) = decode(&["--check", RPING]);
    assert_eq!(lines, include_str!("fixtures/rping.txt"));
    let counts = "26 packets, 1 iWARP connection, 12 FPDUs, 0 gaps, 0 violations\n";
    assert_eq!((code, summary.as_str()), (0, counts));
}

#[test]
fn json_gives_a_mirrored_terminate_its_real_meaning() {
    let (code, lines, _) = decode(&["--json", TERMINATE]);
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let events = Vec::from_iter(lines.lines().map(parse));
    let kinds = Vec::from_iter(events.iter().map(|it| it["kind"].as_str().unwrap()));
    assert_eq!(kinds, [&["request", "reply"][..], &["fpdu"; 6], &["violation"]].concat());
    let pick =
        |at: usize, keys: &[&str]| Value::from_iter(keys.iter().map(|it| events[at][it].clone()));
    assert_eq!(
        pick(0, &["packet", "source", "ird", "rtr"]),
        json!([4, "192.0.2.1:58062", 32, ["read"]])
    );
    assert_eq!(pick(6, &["message", "msn", "length", "crc"]), json!(["Send", 1, 17, "good"]));
    assert_eq!(pick(7, &["layer", "error_type", "code", "mirrored"]), json!([1, 2, 2, true]));
    assert_eq!((code, &events[8]["section"]), (0, &json!("RFC 5040 section 4.8")));
}

#[test]
fn check_fails_on_a_violation_and_problems_shows_only_that() {
    let (code, lines, _) = decode(&["--check", "--problems", TERMINATE]);
    assert_eq!((code, lines.lines().count()), (3, 1));
    assert!(lines.contains("VIOLATION of RFC 5040 section 4.8"));
}

#[test]
fn standard_input_is_decoded_as_it_comes() {
    let mut command = command(&["-"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::null()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();

    input.write_all(&fs::read(RPING).unwrap()[..2000]).unwrap();
    assert!(lines.next().unwrap().unwrap().contains("Request"));
    drop(input);
    assert!(lines.last().unwrap().unwrap().contains("cut off"));
    assert!(child.wait().unwrap().success());
}

#[test]
fn what_is_no_capture_gets_one_line() {
    for (path, cause) in [
        ("Cargo.toml", "not a pcap or pcapng capture"),
        ("tests", "Is a directory"),
        ("absent.pcap", "No such file"),
    ] {
        let (code, lines, error) = decode(&[path]);
        assert_eq!((code, lines.as_str(), error.lines().count()), (1, "", 1));
        assert!(error.contains(path) && error.contains(cause), "{error}");
    }
}

#[test]
fn rotated_files_are_one_capture() {
    let file = fs::read(RPING).unwrap();
    // The ninth record is in the middle of the connection.
    let skip = |at: usize, _| {
        at + 16 + u32::from_le_bytes(file[at + 8..][..4].try_into().unwrap()) as usize
    };
    let (first, rest) = file.split_at((0..8).fold(24, skip));
    let files = [saved(first), saved(&[&file[..24], rest].concat())];
    let paths = files.each_ref().map(|it| it.path().to_str().unwrap());
    assert_eq!(decode(&paths), decode(&[RPING]));

    let (code, lines, error) = decode(&[paths[0], "Cargo.toml"]);
    assert!(code == 1 && lines.contains("Request") && error.contains("Cargo.toml"), "{error}");
}

#[test]
fn check_fails_without_iwarp_or_without_the_end() {
    let file = fs::read(RPING).unwrap();
    for (len, cause) in [(24, "found no iWARP"), (2000, "cut off, so the check is not complete")] {
        let part = saved(&file[..len]);
        let path = part.path().to_str().unwrap();
        let (code, _, error) = decode(&["--check", path]);
        assert!(code == 1 && error.contains(cause), "{error}");
        assert_eq!(decode(&[path]).0, 0);
    }
}

/// A zstd frame whose raw blocks hold the headers of the file and of each
/// packet, and whose run-length blocks hold 128 KiB of zeros each.
#[test]
fn a_file_that_expands_to_a_gigabyte_is_streamed() {
    const LEN: u32 = 128 << 10;
    const PACKETS: usize = 8192;
    let block = |len: u32, kind: u32, bytes: &[u8]| {
        [&(len << 3 | kind << 1).to_le_bytes()[..3], bytes].concat()
    };
    let record = [0, 0, LEN, LEN].map(u32::to_le_bytes).concat();
    let file = saved(
        &[
            b"\x28\xb5\x2f\xfd\x00\x38".to_vec(),
            block(24, 0, &fs::read(RPING).unwrap()[..24]),
            [block(16, 0, &record), block(LEN, 1, &[0])].concat().repeat(PACKETS),
            vec![1, 0, 0],
        ]
        .concat(),
    );
    let output = Command::new("sh")
        .args(["-c", r#"ulimit -d 65536 && exec "$0" decode "$1""#, env!("CARGO_BIN_EXE_iwarp")])
        .arg(file.path())
        .output()
        .unwrap();
    let summary = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && summary.starts_with("8192 packets, 0 iWARP"), "{summary}");
    assert!(!summary.contains("cut off"), "{summary}");
}
