//! Each failure is one line that names the cause, and a non-zero exit.

use std::{
    net::TcpListener,
    process::{Command, Stdio},
};

use iwarp_conformance::peer::{self, Frame, FrameKind, Peer, Segment, Terminate, TerminateCode};
use socket2::{Domain, Socket, Type};

use crate::running::{Running, closed_pipe};

const COMMANDS: [&str; 2] = ["ping", "perf --size 64"];

#[test]
fn refused() {
    // Bound and not listening, so that no other test can get its port.
    let deaf = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any = std::net::SocketAddr::from(([127, 0, 0, 1], 0));
    deaf.bind(&any.into()).unwrap();
    let address = deaf.local_addr().unwrap().as_socket().unwrap();
    for command in COMMANDS {
        Running::client(command, address).fail(1, &format!("{address}: Connection refused"));
    }
}

#[test]
#[ignore = "needs the 10 s of the default startup deadline"]
fn timed_out() {
    for (client, _silent) in COMMANDS.map(against_peer) {
        client.fail(1, "timed out waiting for the MPA Reply");
    }
}

#[test]
fn not_an_iwarp_peer() {
    for (client, mut peer) in COMMANDS.map(against_peer) {
        peer.write(b"SSH-2.0-OpenSSH_9.2\r\n").unwrap();
        client.fail(1, "not an iWARP peer");
    }
}

#[test]
fn rejected_with_the_peers_bytes_escaped() {
    for (mut client, mut peer) in COMMANDS.map(against_peer) {
        let reject = |request: &Frame| Frame {
            reject: true,
            private_data: "go\naway\x1b[2J".into(),
            ..peer::reply_to(request)
        };
        peer.respond(reject).unwrap();
        let exit = client.wait();
        assert_eq!((exit.code, exit.stderr.lines().count()), (Some(1), 1));
        assert!(exit.stderr.contains("rejected"), "{exit:?}");
        assert!(exit.stderr.contains(r"go\naway\x1b[2J"), "{exit:?}");
    }
}

#[test]
fn terminated() {
    for (client, mut peer) in COMMANDS.map(against_peer) {
        let region = iwarp::RemoteBuffer { len: 64, ..iwarp::RemoteBuffer::EMPTY };
        let accept = |request: &Frame| Frame {
            private_data: region.to_bytes().to_vec().into(),
            ..peer::reply_to(request)
        };
        peer.respond(accept).unwrap();
        peer.receive().unwrap();
        let terminate = Terminate::new(TerminateCode::new(1, 1, 0));
        peer.send(Segment::terminate(terminate)).unwrap();
        client.fail(1, "terminated by the peer");
    }
}

#[test]
fn an_early_fpdu_under_the_strict_policy() {
    let (client, mut peer) = against_peer("ping --policy strict");
    let request = peer.receive_frame(FrameKind::Request).unwrap();
    let (reply, mut flight) = (peer::reply_to(&request), Vec::new());
    peer.settle(&reply, &request);
    reply.emit(&mut flight);
    flight.extend(peer.encode(Segment::send([0; 16]), Default::default()));
    peer.write(&flight).unwrap();
    client.fail(1, "early FPDU");
}

#[test]
fn the_other_command_at_the_other_end() {
    let (_server, address) = Running::server("ping");
    Running::client("perf", address).fail(1, "the server is not `iwarp perf`");
    let (_server, address) = Running::server("perf");
    Running::client("ping", address).fail(1, "the client is not `iwarp perf`");
}

#[test]
fn a_port_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    for command in COMMANDS {
        Running::start(&format!("{command} -s -p {port}")).fail(1, "Address already in use");
    }
}

#[test]
fn a_capture_that_cannot_be_made() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent/ping.pcap");
    Running::start(&format!("ping --pcap {}", path.display())).fail(1, "absent/ping.pcap");
}

#[test]
fn bad_options() {
    for (arguments, cause) in [
        ("pong", "pong"),
        ("ping --fast", "--fast"),
        ("ping --cuont 1", "'--count'"),
        ("ping -s -c", "cannot be used with"),
        ("ping -P", "--server"),
        ("ping -S 25", "26 to 65535"),
        ("ping -S 64K", "26 to 65535"),
        ("ping -C many", "--count"),
        ("ping -p 65536", "--port"),
        ("ping --mpa-rev 3", "--mpa-rev"),
        ("ping --policy lax", "strict, tolerant, early"),
        ("perf --op swap", "send, write, read"),
        ("perf --size big", "not a size"),
        ("perf --size 0", "size"),
        ("perf --size 2G", "1 GiB"),
        ("perf --depth 0", "depth"),
        ("perf --seconds NaN", "--seconds"),
        ("perf --latency --depth 2", "cannot be used with"),
    ] {
        Running::start(arguments).fail(2, cause);
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    for arguments in ["--help", "completions bash", "ping", "perf --seconds 0.01"] {
        Running::unheard(arguments).succeed();
    }
}

#[test]
fn a_closed_pipe_does_not_pass_a_check() {
    Running::unheard("decode --check tests/fixtures/terminate.pcapng").fail(1, "closed");
}

#[test]
fn a_closed_log_is_no_failure() {
    let status = Command::new(env!("CARGO_BIN_EXE_iwarp"))
        .args(["ping", "--log", "debug"])
        .stdout(Stdio::null())
        .stderr(closed_pipe())
        .status();
    assert_eq!(status.unwrap().code(), Some(0));
}

/// A client, and the scripted peer that it has connected to.
fn against_peer(command: &str) -> (Running, Peer) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Running::client(command, listener.local_addr().unwrap());
    (client, Peer::new(listener.accept().unwrap().0).unwrap())
}
