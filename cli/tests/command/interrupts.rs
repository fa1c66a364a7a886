//! Ctrl-C ends `conform` and `decode` with their summaries.

use std::{fs, io::Write};

use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::mkfifo,
};

use crate::running::Running;

#[test]
fn conform_reports_what_it_did_not_run() {
    let mut run = Running::start("conform --listen 127.0.0.1:0 crc/");
    let mut complaints = run.complaints();
    assert!(complaints.next().unwrap().starts_with("listening on"));
    run.signal(Signal::SIGINT);
    let exit = run.wait();
    assert_eq!(exit.code, Some(1));
    assert!(exit.stdout.ends_with(" not run)\n"), "{exit:?}");
    assert_eq!(Vec::from_iter(complaints), ["iwarp: interrupted"]);
}

#[test]
fn decode_leaves_an_endless_capture() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("live");
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    let mut run = Running::start(&format!("decode {}", path.display()));
    let mut live = fs::OpenOptions::new().write(true).open(&path).unwrap();
    live.write_all(&fs::read("tests/fixtures/rping.pcap").unwrap()).unwrap();
    run.await_line("Request");
    run.signal(Signal::SIGINT);
    // Each is the record of an empty packet.
    while live.write_all(&[0; 16]).is_ok() {}
    let exit = run.wait();
    assert_eq!(exit.code, Some(0), "{exit:?}");
    assert!(exit.stderr.contains("1 iWARP connection"), "{exit:?}");
}
