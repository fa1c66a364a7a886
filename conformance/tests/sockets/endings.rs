//! A peer that is killed, resets, half-closes or goes silent, at each stage of a connection.

use std::{
    io::ErrorKind,
    os::fd::OwnedFd,
    process::Command,
    time::{Duration, Instant},
};

use iwarp::{
    Access, Blame, Buffer, CompletionQueue, Config, Connection, Error, Event, Outcome, RtrSet,
    State, Wait,
};
use iwarp_conformance::peer::{self, Flaws, FrameKind, Peer, Segment};
use socket2::SockRef;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Killed,
    Reset,
    HalfClosed,
    Silent,
}

use Ending::*;

const ENDINGS: [Ending; 4] = [Killed, Reset, HalfClosed, Silent];

#[test]
fn before_or_inside_the_request() {
    isolate!();
    let host = Host::new(&patient());
    let before = descriptors();
    let request = emit(&peer::request());
    // Silence is for the tests of the listener's deadline and cap.
    for ending in [Killed, Reset, HalfClosed] {
        for len in [0, 10, request.len() - 1] {
            let mut peer = host.knock();
            peer.write(&request[..len]).unwrap();
            until("it is accepted", || descriptors() == before + 2);
            host.healthy.round();
            ending.befall(peer).as_mut().map(assert_dropped);
            until("its socket is closed", || descriptors() == before);
        }
    }
}

#[test]
fn while_the_application_decides() {
    isolate!();
    let host = Host::new(&patient());
    for ending in [Killed, Reset, HalfClosed] {
        let mut peer = host.knock();
        peer.send_frame(&peer::request()).unwrap();
        let accepting = host.incoming().prepare(&host.queue).unwrap();
        accepting.receive(0, Buffer::zeroed(8)).unwrap();
        accepting.send(1, b"held").unwrap();
        let _open = ending.befall(peer);
        let connection = accepting.accept(&[]).unwrap();
        assert_eq!(connection.close().unwrap_err().blame(), Blame::Peer);
        assert_flushed(&host, &connection, &[0, 1]);
    }
}

#[test]
fn before_or_inside_the_reply() {
    isolate!();
    let host = Host::new(&patient());
    for ending in ENDINGS {
        for len in [0, 10, 23] {
            let (connection, mut peer) = dial_peer(&host.queue, &ending.hasten_startup());
            let request = peer.receive_frame(FrameKind::Request).unwrap();
            peer.write(&emit(&peer::reply_to(&request))[..len]).unwrap();
            connection.watch(0, Event::Established);
            let _open = ending.befall(peer);
            ending.check(connection.established(PATIENCE), Wait::Reply);
            assert_flushed(&host, &connection, &[0]);
        }
    }
}

#[test]
fn before_the_first_fpdu() {
    isolate!();
    let host = Host::new(&patient());
    for ending in ENDINGS {
        let (connection, peer) = host.answer(&peer::request(), ending.hasten_startup());
        connection.receive(0, Buffer::zeroed(8)).unwrap();
        connection.send(1, b"held").unwrap();
        let _open = ending.befall(peer);
        ending.check(connection.established(PATIENCE), Wait::FirstFpdu);
        assert_flushed(&host, &connection, &[0, 1]);
    }
}

#[test]
fn before_the_rtr() {
    isolate!();
    let host = Host::new(&patient());
    let mut request = peer::request();
    let enhanced = request.enhanced.as_mut().unwrap();
    (enhanced.peer_to_peer, enhanced.rtr) = (true, RtrSet::READ);
    let (connection, mut peer) = host.answer(&request, Silent.hasten_startup());
    Silent.check(connection.established(PATIENCE), Wait::FirstFpdu);
    assert_dropped(&mut peer);
}

#[test]
fn inside_an_fpdu() {
    isolate!();
    // Inside the length, the DDP header, the payload and the CRC.
    for len in [1, 7, 22, 31] {
        at_each_ending(Wait::Message, |_, peer| {
            let fpdu = peer.encode(Segment::send([1; 8]), Flaws::default());
            peer.write(&fpdu[..len]).unwrap();
            vec![]
        });
    }
}

#[test]
fn inside_a_send() {
    isolate!();
    at_each_ending(Wait::Message, |_, peer| {
        peer.send(Segment::send([1; 8]).split(4).remove(0)).unwrap();
        vec![]
    });
}

#[test]
fn inside_a_write() {
    isolate!();
    let mut regions = Vec::new();
    at_each_ending(Wait::Message, |connection, peer| {
        let region = connection.expose(Buffer::zeroed(8), Access::WRITE).unwrap();
        region.watch(2).unwrap();
        let write = Segment::write(start_of(region.remote()), [1; 8]);
        peer.send(write.split(4).remove(0)).unwrap();
        regions.push(region);
        vec![2]
    });
}

#[test]
fn with_reads_outstanding() {
    isolate!();
    for half_answered in [false, true] {
        at_each_ending(Wait::Response, |connection, peer| {
            // Eight fit the ORD, and the rest wait behind them.
            let ids: Vec<_> = (2..12).collect();
            for &id in &ids {
                connection.read(id, Buffer::zeroed(8), ANYWHERE).unwrap();
            }
            let requests = [(); 8].map(|()| peer.receive().unwrap().as_read_request().unwrap());
            if half_answered {
                let response = Segment::read_response(requests[0].sink, [1; 8]);
                peer.send(response.split(4).remove(0)).unwrap();
            }
            ids
        });
    }
}

#[test]
fn between_messages_only_a_reset_is_an_error() {
    isolate!();
    let host = Host::new(&patient());
    for ending in [Killed, Reset, HalfClosed] {
        let (connection, mut peer) = host.admit(patient());
        for id in 0..2 {
            connection.receive(id, Buffer::zeroed(8)).unwrap();
        }
        peer.send(Segment::send(b"last")).unwrap();
        let open = ending.befall(peer);
        assert_eq!(host.next().message(), Some(&b"last"[..]));
        match (ending, host.next().result) {
            (Reset, result) => Reset.check(result.map(drop), Wait::Message),
            (_, result) => assert_matches!(result, Ok(Outcome::Closed)),
        }
        // RFC 5041 section 6.2.1: the other half goes on.
        if let Some(mut peer) = open {
            assert_eq!(connection.state(), State::PeerClosed);
            connection.send(2, b"still here").unwrap();
            connection.close().unwrap();
            assert_eq!(peer.receive().unwrap().payload, b"still here");
            assert_dropped(&mut peer);
            host.next().result.unwrap();
        }
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_vanished_host_is_noticed_within_the_peer_timeout() {
    isolate!("unshare", "--net");
    let run = |program, arguments: &str| {
        let status = Command::new(program).args(arguments.split(' ')).status();
        assert!(status.unwrap().success(), "{program} {arguments}");
    };
    run("ip", "link set lo up");
    let timeout = Duration::from_secs(3);
    let (queue, config) = (CompletionQueue::new().unwrap(), patient());
    let host = Host::new(&config.clone().peer_timeout(timeout));
    let config = config.peer_timeout(timeout);
    let ends = [
        with_peer(&queue, &config),
        with_peer(&queue, &config),
        host.admit(config.clone()),
        host.admit(config),
    ];
    run("nft", "add table ip cut");
    run("nft", "add chain ip cut wire { type filter hook input priority 0 ; }");
    for (connection, _) in &ends {
        let ports = [connection.local_addr().unwrap(), connection.peer_addr()].map(|it| it.port());
        for [from, to] in [ports, [ports[1], ports[0]]] {
            run("nft", &format!("add rule ip cut wire tcp sport {from} tcp dport {to} drop"));
        }
    }
    let start = Instant::now();
    // In each role, one connection has data in flight and one is idle.
    for (connection, _) in ends.iter().step_by(2) {
        connection.send(0, b"anyone there?").unwrap();
    }
    for (connection, _) in &ends {
        let error = connection.closed(PATIENCE).unwrap_err();
        println!("after {:.1?}: {error}", start.elapsed());
        assert_eq!(error.blame(), Blame::Network);
        assert_matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::TimedOut);
    }
    // Far from the default of 30 s, and with room for a loaded machine.
    assert!(start.elapsed() < 6 * timeout);
}

/// Has `reach` bring a connection to some stage, and give the ids of any work that it posted. After
/// each ending, all work must fail once, for want of `due`.
fn at_each_ending(due: Wait, mut reach: impl FnMut(&Connection, &mut Peer) -> Vec<u64>) {
    let host = Host::new(&patient());
    for ending in ENDINGS {
        let (connection, mut peer) = host.admit(patient().close_timeout(BRIEF));
        let mut ids = vec![0, 1];
        for &id in &ids {
            connection.receive(id, Buffer::zeroed(8)).unwrap();
        }
        ids.extend(reach(&connection, &mut peer));
        assert_matches!(host.drain()[..], []);
        let _open = ending.befall(peer);
        match ending {
            // A live host may take its time, until the application has had enough.
            Silent => ending.check(connection.close(), Wait::Close),
            _ => ending.check(connection.closed(PATIENCE), due),
        }
        assert_flushed(&host, &connection, &ids);
    }
}

/// Checks that exactly the work of `ids` has completed, all with the connection's error.
fn assert_flushed(host: &Host, connection: &Connection, ids: &[u64]) {
    let cause = connection.error().unwrap().to_string();
    let mut flushed = host.drain();
    flushed.sort_by_key(|done| done.id);
    assert_eq!(Vec::from_iter(flushed.iter().map(|done| done.id)), ids);
    for done in flushed {
        assert_eq!(done.result.unwrap_err().to_string(), cause);
        if let iwarp::Kind::Receive | iwarp::Kind::Read = done.kind {
            assert_eq!(done.memory.into_buffer().unwrap().capacity(), 8);
        }
    }
}

impl Ending {
    fn hasten_startup(self) -> Config {
        match self {
            Silent => patient().startup_timeout(BRIEF),
            _ => patient(),
        }
    }

    /// Gives the peer back if its socket is still open.
    fn befall(self, mut peer: Peer) -> Option<Peer> {
        match self {
            Killed => {
                let socket = OwnedFd::from(peer.stream().try_clone().unwrap());
                let heir = Command::new("sleep").arg("60").stdin(socket).spawn();
                let mut heir = heir.unwrap();
                drop(peer);
                heir.kill().unwrap();
                heir.wait().unwrap();
                return None;
            }
            Reset => {
                let socket = SockRef::from(peer.stream());
                socket.set_linger(Some(Duration::ZERO)).unwrap();
                return None;
            }
            HalfClosed => peer.shutdown().unwrap(),
            Silent => {}
        }
        Some(peer)
    }

    #[track_caller]
    fn check(self, result: iwarp::Result<()>, due: Wait) {
        let error = result.unwrap_err();
        assert_eq!(error.blame(), Blame::Peer, "{error}");
        match self {
            Killed | HalfClosed => assert_matches!(error, Error::Cut(wait) if wait == due),
            Silent => assert_matches!(error, Error::TimedOut(wait) if wait == due),
            Reset => assert_matches!(
                error,
                Error::Io { cause, .. } if cause.kind() == ErrorKind::ConnectionReset
            ),
        }
    }
}
