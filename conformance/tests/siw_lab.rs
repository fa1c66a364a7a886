//! The lab itself: what other tests rely on.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;

use iwarp_conformance::lab::{self, GUEST, Lab};

#[test]
#[ignore = "needs the siw lab"]
fn a_guest_command_gives_its_output_and_status() {
    let lab = Lab::enter();
    let exit = lab.guest("echo out; echo error >&2; exit 3").wait();
    assert_eq!((exit.code, exit.output.as_str()), (3, "out\nerror\n"));
}

#[test]
#[ignore = "needs the siw lab"]
fn a_killed_server_is_gone() {
    let lab = Lab::enter();
    let port = lab.port();
    let mut server = lab.guest(format!("echo up; rping -s -a {GUEST} -p {port}"));
    server.await_output("up");
    server.await_port(port);
    assert_eq!(server.kill().code, 128 + 9);
    assert!(TcpStream::connect((GUEST, port)).is_err());
}

#[test]
#[ignore = "needs the siw lab"]
fn parameters_last_for_one_test() {
    let read = "cat /sys/module/siw/parameters/mpa_version";
    let lab = Lab::enter();
    lab.set_siw("mpa_version=1");
    assert_eq!(lab.guest(read).succeed(), "1\n");
    drop(lab);
    assert_eq!(Lab::enter().guest(read).succeed(), "2\n");
}

#[test]
#[ignore = "needs the siw lab"]
fn a_test_can_run_in_the_guest() {
    lab::in_guest(|| assert!(Path::new("/sys/class/infiniband/siw0").exists()));
}

#[test]
#[ignore = "needs the siw lab"]
fn a_twin_talks_to_the_host_and_its_failure_shows() {
    if let Some(port) = lab::twin_argument() {
        let listener = TcpListener::bind((GUEST, port.parse().unwrap())).unwrap();
        let release = fs::read("/proc/sys/kernel/osrelease").unwrap();
        listener.accept().unwrap().0.write_all(&release).unwrap();
        panic!("on purpose");
    }
    let lab = Lab::enter();
    let port = lab.port();
    let mut twin = lab.twin(port);
    twin.await_port(port);
    let mut release = String::new();
    let mut stream = TcpStream::connect((GUEST, port)).unwrap();
    stream.read_to_string(&mut release).unwrap();
    assert!(release.starts_with("6.12."), "{release}");
    let exit = twin.wait();
    assert!(exit.code != 0 && exit.output.contains("on purpose"));
}
