//! `iwarp ping`.

use std::{fs, net::SocketAddr};

use iwarp_conformance::peer::{self, Flaws, Peer, Segment};
use nix::sys::signal::Signal;

use crate::running::{Running, run};

#[test]
fn alone_it_runs_both_ends_and_says_what_was_agreed_and_moved() {
    let output = run("ping");
    let terms = "MPA revision 2, CRC on, markers off, IRD 1, ORD 1, Read RTR";
    assert!(output.contains(terms), "{output}");
    let moved = "192 bytes read and 192 written back, all checked\n";
    assert!(output.contains("3 rounds") && output.ends_with(moved), "{output}");
}

#[test]
fn each_connection_option_takes_effect() {
    for (options, terms) in [
        ("--markers", "markers both ways"),
        ("--no-crc", "CRC off"),
        ("--mpa-rev 1", "MPA revision 1"),
        ("--rtr none", "no RTR"),
        ("--rtr send", "Send RTR"),
        ("--rtr write --policy strict", "Write RTR"),
        ("--policy early --no-nudge -a localhost", "Read RTR"),
        ("-C 2 -S 26", "52 bytes read"),
        ("-C 2 -S 4K", "8192 bytes read"),
        ("-C 1 -S 65535 --markers", "65535 bytes read"),
    ] {
        let output = run(&format!("ping {options}"));
        assert!(output.contains(terms), "{options}: {output}");
    }
}

#[test]
fn a_server_and_a_client_print_the_same_data() {
    let mut server = Running::start("ping -s -p 0 -v");
    let line = server.await_line("listening on 127.0.0.1:");
    assert!(line.contains("loopback only"), "{line}");
    let address = line.split(' ').nth(2).unwrap().parse().unwrap();
    let client = Running::client("ping -C 2 -S 26 -V -v", address).succeed();
    let server = server.succeed();
    for text in ["rdma-ping-0: ABCDEFGHIJKL\n", "rdma-ping-1: BCDEFGHIJKLM\n"] {
        assert!(client.contains(&format!("\nping data: {text}")), "{client}");
        assert!(server.contains(&format!("server ping data: {text}")), "{server}");
    }
    assert!(server.ends_with("served 2 rounds to 1 client\n"), "{server}");
}

#[test]
fn a_capture_holds_the_startup_and_the_data() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ping.pcap");
    run(&format!("ping --pcap {}", path.display()));
    let capture = fs::read(path).unwrap().escape_ascii().to_string();
    for text in ["MPA ID Req Frame", "MPA ID Rep Frame", "rdma-ping-2: "] {
        assert!(capture.contains(text), "{text}");
    }
}

#[test]
fn a_persistent_server_outlives_bad_clients_and_serves_others_meanwhile() {
    let (mut server, address) = Running::server("ping -P");
    let mut stranger = Peer::connect(address).unwrap();
    stranger.write(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    let _silent = (Peer::connect(address).unwrap(), initiated(address));

    let mut corrupt = initiated(address);
    let flaws = Flaws { crc: 1, ..Flaws::default() };
    let fpdu = corrupt.encode(Segment::send([0; 16]), flaws);
    corrupt.write(&fpdu).unwrap();
    let mut confused = initiated(address);
    confused.send(Segment::send(b"hello")).unwrap();
    let mut greedy = initiated(address);
    greedy.send(Segment::send([0xff; 16])).unwrap();
    for mut peer in [stranger, corrupt, confused, greedy] {
        let mut results = std::iter::repeat_with(|| peer.receive());
        let end = results.find_map(Result::err).unwrap();
        assert!(matches!(end, peer::Error::Closed | peer::Error::Reset), "{end}");
    }
    let mut complaints = server.complaints();
    let text = String::from_iter(complaints.by_ref().take(3));
    for cause in ["bad CRC", "not 16 bytes", "more than 65535 bytes"] {
        assert!(text.contains(cause), "{text}");
    }
    let mut killed = Running::client("ping -v", address);
    killed.await_line("ping data");
    drop(killed);

    let clients = [(); 3].map(|()| Running::client("ping -C 20 -V", address));
    for client in clients {
        assert!(client.succeed().contains("20 rounds"));
    }
    server.signal(Signal::SIGINT);
    let exit = server.wait();
    assert_eq!(exit.code, Some(0), "{exit:?}");
    assert!(exit.stdout.ends_with("to 8 clients\n"), "{exit:?}");
}

#[test]
fn a_server_for_one_client_refuses_strays_and_waits_for_an_rping() {
    let (mut server, address) = Running::server("ping");
    Running::client("perf", address).fail(1, "the server is not `iwarp perf`");
    server.await_line("began no rping round");
    initiated(address).shutdown().unwrap();
    server.await_line("began no rping round");
    let mut confused = initiated(address);
    confused.send(Segment::send(b"hello")).unwrap();
    let line = server.await_line("not 16 bytes");
    assert!(line.starts_with("refused client 127.0.0.1:"), "{line}");

    Running::client("ping -C 2 -V", address).succeed();
    assert!(server.succeed().ends_with("served 2 rounds to 1 client\n"));
}

#[test]
fn a_server_for_one_client_fails_with_an_rping_that_leaves_in_mid_round() {
    let (server, address) = Running::server("ping");
    let mut client = initiated(address);
    // An advertisement ends with its length.
    client.send(Segment::send(64_u128.to_be_bytes())).unwrap();
    assert!(client.receive().unwrap().as_read_request().is_some());
    drop(client);
    server.fail(1, "client 127.0.0.1:");
}

#[test]
fn ctrl_c_ends_a_client_with_its_summary() {
    let (server, address) = Running::server("ping");
    let mut client = Running::client("ping -v", address);
    client.await_line("ping data");
    client.signal(Signal::SIGINT);
    let (client, server) = (client.succeed(), server.succeed());
    let (rounds, _) = client.lines().last().unwrap().split_once(" of ").unwrap();
    assert!(server.contains(&format!("served {rounds} to")), "{server}");
}

#[test]
fn ctrl_c_ends_a_server_with_its_summary() {
    let (server, _) = Running::server("ping");
    server.signal(Signal::SIGINT);
    assert_eq!(server.succeed(), "served 0 rounds to 0 clients\n");

    let (mut server, address) = Running::server("ping");
    let _silent = initiated(address);
    server.await_line("accepted");
    server.signal(Signal::SIGINT);
    assert_eq!(server.succeed(), "served 0 rounds to 1 client\n");
}

#[test]
fn a_pipe_that_closes_ends_an_endless_run() {
    let mut endless = Running::start("ping -C 0 -v");
    endless.await_line("ping data");
    endless.close_pipe();
    endless.succeed();
}

fn initiated(server: SocketAddr) -> Peer {
    let mut peer = Peer::connect(server).unwrap();
    peer.initiate(&peer::request()).unwrap();
    peer
}
