//! From an address to an established connection.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::Duration,
};

use iwarp::{
    Blame, Buffer, CompletionQueue, Config, Connection, Error, Incoming, Listener, Nudge, Outgoing,
    Reclaimed, Revision, RtrSet, State, Wait, policy,
};
use iwarp_conformance::peer::{self, Flaws, Frame, FrameKind, Opcode, Peer, Segment};
use socket2::{Domain, SockRef, Socket, Type};

use crate::support::*;

#[test]
fn ipv4_and_host_names() {
    isolate!();
    for host in ["127.0.0.1", "localhost"] {
        assert!(connect_by_name(host).ip().is_loopback());
    }
}

#[test]
#[ignore = "needs IPv6 on loopback"]
fn ipv6() {
    isolate!();
    assert!(connect_by_name("::1").is_ipv6());
}

#[test]
fn addresses_are_tried_in_order() {
    isolate!();
    // Bound and not listening, so that it refuses, and no other test can get its port.
    let deaf = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any: SocketAddr = ANY_PORT.parse().unwrap();
    deaf.bind(&any.into()).unwrap();
    let refusing = deaf.local_addr().unwrap().as_socket().unwrap();
    let error = connect(refusing, patient(), b"").join().unwrap().unwrap_err();
    assert!(error.to_string().contains(&refusing.to_string()), "{error}");
    assert_matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::ConnectionRefused);

    let (listener, address) = tcp_listener();
    let queue = CompletionQueue::new().unwrap();
    let outgoing = Outgoing::new(&[refusing, refusing, address][..], &queue, &patient());
    let connection = outgoing.unwrap().start(b"once").unwrap();
    let mut peer = accept_peer(&listener);
    assert_eq!(peer.respond(peer::reply_to).unwrap().private_data, "once");
    connection.established(PATIENCE).unwrap();
    assert_eq!(connection.peer_addr(), address);
}

#[test]
fn a_silent_address_leaves_time_for_the_next() {
    isolate!();
    // With its backlog full, the kernel drops each further SYN.
    let full = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    full.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    full.listen(0).unwrap();
    let silent = full.local_addr().unwrap().as_socket().unwrap();
    let _waiting = TcpStream::connect(silent).unwrap();

    // So many addresses make each one's share short, and leave the whole as patient as ever.
    let (listener, address) = tcp_listener();
    let mut addresses = [address; 600];
    addresses[0] = silent;
    let queue = CompletionQueue::new().unwrap();
    let connection = Outgoing::new(&addresses[..], &queue, &patient()).unwrap().start(b"").unwrap();
    let _peer = thread::spawn(move || {
        let mut peer = accept_peer(&listener);
        peer.respond(peer::reply_to).unwrap();
        peer
    });
    connection.established(PATIENCE).unwrap();
    assert_eq!(connection.peer_addr(), address);
}

#[test]
fn a_dropped_request_is_sent_once_more_in_revision_1() {
    isolate!();
    let (listener, address) = tcp_listener();
    let config = patient().reconnect(true).rtr(RtrSet::READ);
    let dialling = connect(address, config.clone(), b"again");
    assert_eq!(drop_request(&listener).revision, 2);
    let mut peer = accept_peer(&listener);
    let request = peer.respond(peer::reply_to).unwrap();
    assert_eq!((request.revision, request.enhanced), (1, None));
    assert_eq!(request.private_data, "again");
    let connection = dialling.join().unwrap().unwrap();
    assert_eq!(connection.negotiated().unwrap().revision, Revision::One);
    // This releases a server that speaks first.
    let opener = peer.receive().unwrap();
    assert!(opener.is(Opcode::Write) && opener.payload.is_empty());

    let dialling = connect(address, config, b"");
    assert_eq!([(); 2].map(|()| drop_request(&listener).revision), [2, 1]);
    assert_matches!(dialling.join().unwrap(), Err(Error::Cut(Wait::Reply)));
    assert_no_client(&listener);
}

#[test]
fn the_reconnect_can_be_forbidden() {
    isolate!();
    let (listener, address) = tcp_listener();
    let dialling = connect(address, patient().reconnect(false), b"only once");
    drop_request(&listener);
    assert_matches!(dialling.join().unwrap(), Err(Error::Cut(Wait::Reply)));
    assert_no_client(&listener);
}

#[test]
fn by_default_only_a_request_without_private_data_is_sent_again() {
    isolate!();
    let (listener, address) = tcp_listener();
    let config = Config::default().startup_timeout(PATIENCE);
    let dialling = connect(address, config.clone(), b"");
    assert_eq!([(); 2].map(|()| drop_request(&listener).revision), [2, 1]);
    dialling.join().unwrap().unwrap_err();
    for (linger, how) in [(None, "closed"), (Some(Duration::ZERO), "reset")] {
        let dialling = connect(address, config.clone(), b"pay once");
        let mut peer = accept_peer(&listener);
        peer.receive_frame(FrameKind::Request).unwrap();
        SockRef::from(peer.stream()).set_linger(linger).unwrap();
        drop(peer);
        let error = dialling.join().unwrap().unwrap_err();
        let text = error.to_string();
        assert!(text.contains(how) && text.contains("Config::reconnect(true)"), "{text}");
        assert_matches!(error, Error::Dropped { reset } if reset == linger.is_some());
    }
    assert_no_client(&listener);
}

#[test]
fn a_request_that_gets_no_answer_is_rejected() {
    isolate!();
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    let neglects: [&dyn Fn(Incoming); 5] = [
        &drop,
        &|incoming| drop(incoming.prepare(&queue)),
        &|incoming| incoming.prepare(&queue).unwrap().abort(),
        &|incoming| _ = incoming.accept(&queue, &pattern(252)).unwrap_err(),
        &|incoming| _ = incoming.reject(&pattern(252)).unwrap_err(),
    ];
    for neglect in neglects {
        let mut peer = Peer::connect(listener.local_addr()).unwrap();
        peer.send_frame(&peer::request()).unwrap();
        neglect(listener.accept_timeout(PATIENCE).unwrap());
        let reply = peer.receive_frame(FrameKind::Reply).unwrap();
        assert!(reply.reject && reply.private_data.is_empty());
        assert_dropped(&mut peer);
    }
}

#[test]
fn with_no_ird_from_the_peer_one_read_is_outstanding_until_the_ulp_says_more() {
    isolate!();
    let host = Host::new(&patient());
    let plain = Frame { revision: 1, enhanced: None, ..peer::request() };
    let fallen_back = || {
        let (listener, address) = tcp_listener();
        let dialling = connect(address, patient().reconnect(true), b"");
        drop_request(&listener);
        let mut peer = accept_peer(&listener);
        peer.respond(peer::reply_to).unwrap();
        (dialling.join().unwrap().unwrap(), peer)
    };
    let answered_plainly = || {
        let (connection, mut peer) = dial_peer(&host.queue, &patient());
        peer.respond(|_| peer::reply_to(&plain)).unwrap();
        connection.established(PATIENCE).unwrap();
        (connection, peer)
    };
    let asked_plainly = |config| {
        let (connection, mut peer) = host.answer(&plain, config);
        peer.send(empty_write()).unwrap();
        connection.established(PATIENCE).unwrap();
        (connection, peer)
    };
    for (connection, mut peer) in [fallen_back(), answered_plainly(), asked_plainly(patient())] {
        for id in 0..3 {
            connection.read(id, Buffer::zeroed(1), ANYWHERE).unwrap();
        }
        connection.flush();
        assert_eq!(connection.counters().operations_sent, 1);
        connection.set_read_limits(1, 3).unwrap();
        for _ in 0..3 {
            assert!(peer.receive().unwrap().is(Opcode::ReadRequest));
        }
    }
    // A ULP that never counted on negotiation keeps its own number.
    for config in [patient().revision(Revision::One), patient().negotiate_read_limits(false)] {
        assert_eq!(asked_plainly(config).0.negotiated().unwrap().ord, 32);
    }
}

#[test]
fn an_initiator_that_gives_up_sends_its_rtr_and_lets_it_be_answered_first() {
    isolate!();
    let (listener, address) = tcp_listener();
    let queue = CompletionQueue::new().unwrap();
    let nudge = Nudge { count: 1, delay: 10 * PATIENCE };
    let config = patient().rtr(RtrSet::READ).nudge(nudge);
    for way in ["dropped", "strict", "aborted"] {
        let outgoing = Outgoing::new(address, &queue, &config.clone().policy(policy::Strict));
        let giving_up = thread::spawn(move || match way {
            "aborted" => outgoing.unwrap().connect(&[]).unwrap().abort(),
            _ => assert_eq!(outgoing.unwrap().request(&[]).is_err(), way == "strict"),
        });
        let mut peer = accept_peer(&listener);
        let reply = peer::reply_to(&peer.receive_frame(FrameKind::Request).unwrap());
        let flight = with_early_send(&mut peer, &reply);
        peer.write(if way == "strict" { &flight } else { &flight[..emit(&reply).len()] }).unwrap();
        giving_up.join().unwrap();
        // All that it would have sent at once is here by now.
        assert_eq!(peer.peek().unwrap().len(), 52, "{way}: the RTR alone");
        let rtr = peer.receive().unwrap().as_read_request().unwrap();
        peer.send(Segment::read_response(rtr.sink, [])).unwrap();
        terminate_code(&mut peer);
    }
}

#[test]
fn private_data_that_linux_would_cut_is_refused_by_default() {
    isolate!();
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    let start =
        |len| Outgoing::new(listener.local_addr(), &queue, &patient())?.start(&pattern(len));
    let error = start(252).unwrap_err().to_string();
    assert!(error.contains("`max_private_data` allows 251"), "{error}");
    let _initiator = start(251).unwrap();
    assert_eq!(listener.accept_timeout(PATIENCE).unwrap().private_data(), pattern(251));
}

#[test]
fn a_responder_begins_on_a_stream_in_use() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    // The application has read nothing, part of the Request, all of it, or part of an FPDU too.
    for over_read in [0, 5, 24, 30, 52] {
        let (stream, mut peer, unread) = stream_in_use(&peer::request(), over_read);
        let incoming = Incoming::from_stream(stream, &unread, &patient()).unwrap();
        let accepting = incoming.prepare(&queue).unwrap();
        accepting.receive(0, Buffer::zeroed(8)).unwrap();
        let connection = accepting.accept(b"yes").unwrap();
        let reply = peer.receive_frame(FrameKind::Reply).unwrap();
        assert_eq!(reply.private_data, "yes");
        assert_converses(&connection, &queue, &mut peer);
    }
}

#[test]
fn an_initiator_begins_on_a_stream_in_use() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    for over_read in [0, 5, 24, 30, 52] {
        let reply = peer::reply_to(&peer::request());
        let (stream, mut peer, unread) = stream_in_use(&reply, over_read);
        let outgoing = Outgoing::from_stream(stream, &unread, &queue, &patient()).unwrap();
        outgoing.receive(0, Buffer::zeroed(8)).unwrap();
        let connection = outgoing.connect(b"may I").unwrap();
        let request = peer.receive_frame(FrameKind::Request).unwrap();
        assert_eq!(request.private_data, "may I");
        assert_converses(&connection, &queue, &mut peer);
    }
}

#[test]
fn a_responder_on_a_stream_in_use_has_a_deadline() {
    isolate!();
    let (listener, address) = tcp_listener();
    let _silent = TcpStream::connect(address).unwrap();
    let (stream, config) = (listener.accept().unwrap().0, patient());
    let result = Incoming::from_stream(stream, b"MPA", &config.startup_timeout(BRIEF));
    assert_matches!(result, Err(Error::TimedOut(Wait::Request)));
}

#[test]
fn a_rejecting_responder_gets_its_stream_back() {
    isolate!();
    let listener = listener();
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    peer.write(&[&emit(&peer::request())[..], b"plain "].concat()).unwrap();
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let reclaimed = incoming.reject(b"no").unwrap().unwrap();
    let reply = peer.receive_frame(FrameKind::Reply).unwrap();
    assert_eq!((reply.reject, &reply.private_data[..]), (true, &b"no"[..]));
    assert_plain_tcp(reclaimed, peer);
}

#[test]
fn a_rejected_initiator_gets_its_stream_back() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = dial_peer(&queue, &patient());
    connection.receive(0, Buffer::zeroed(8)).unwrap();
    let reply = Frame {
        reject: true,
        private_data: "no".into(),
        ..peer::reply_to(&peer.receive_frame(FrameKind::Request).unwrap())
    };
    peer.write(&[&emit(&reply)[..], b"plain "].concat()).unwrap();
    let Err(Error::Rejected(rejection)) = next(&queue).result else {
        panic!("not rejected");
    };
    drop(connection);
    assert_eq!(rejection.reply, reply);
    assert_plain_tcp(rejection.take_stream().unwrap(), peer);
    assert!(rejection.take_stream().is_none());
}

#[test]
fn private_data_goes_up_to_512_bytes_with_the_enhanced_word() {
    isolate!();
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    let allowed = |config: Config| config.max_private_data(usize::MAX);
    for (revision, max) in [(Revision::One, 512), (Revision::Two, 508)] {
        let (address, config) = (listener.local_addr(), allowed(patient()).revision(revision));
        let outgoing = || Outgoing::new(address, &queue, &config).unwrap();
        let (data, error) = (pattern(max), outgoing().start(&pattern(max + 1)));
        assert_eq!(error.unwrap_err().blame(), Blame::Local);

        let initiator = outgoing().start(&data).unwrap();
        let incoming = listener.accept_timeout(PATIENCE).unwrap();
        assert_eq!(incoming.private_data(), data);
        let _responder =
            incoming.configure(allowed).accept(&queue, &pattern(max + 1)[1..]).unwrap();
        initiator.established(PATIENCE).unwrap();
        assert_eq!(initiator.peer_private_data(), pattern(max + 1)[1..]);
    }
}

#[test]
fn early_work_leaves_in_the_same_write_as_the_reply() {
    isolate!();
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    peer.send_frame(&peer::request()).unwrap();
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let accepting = incoming.policy(policy::Early).prepare(&queue).unwrap();
    accepting.send(0, b"one").unwrap();
    accepting.send(1, b"two").unwrap();
    assert_eq!(accepting.counters().transmits, 0);
    let connection = accepting.accept(&[]).unwrap();
    let reply = peer.receive_frame(FrameKind::Reply).unwrap();
    peer.settle(&peer::request(), &reply);
    for expected in [b"one", b"two"] {
        assert_eq!(peer.receive().unwrap().payload, expected);
    }
    assert_eq!(connection.counters().transmits, 1);
}

#[test]
fn a_request_holds_what_follows_the_reply_until_it_is_confirmed() {
    isolate!();
    // With no wait for a receive, a Send that was not held would be fatal.
    let config = patient().receive_timeout(Duration::ZERO).rtr(RtrSet::WRITE);
    let (listener, address) = tcp_listener();
    let queue = CompletionQueue::new().unwrap();
    for confirm in [true, false] {
        let outgoing = Outgoing::new(address, &queue, &config).unwrap();
        let asking = thread::spawn(|| outgoing.request(&[]).unwrap());
        let mut peer = accept_peer(&listener);
        let mut reply = peer::reply_to(&peer.receive_frame(FrameKind::Request).unwrap());
        reply.private_data = "terms".into();
        let flight = with_early_send(&mut peer, &reply);
        peer.write(&flight).unwrap();
        let replied = asking.join().unwrap();
        assert_eq!(replied.peer_private_data(), "terms");
        assert!(queue.wait(BRIEF).unwrap_err().is_elapsed());
        assert_eq!(replied.state(), State::Replied);
        assert_eq!(replied.counters().fpdus_sent, 0);
        if confirm {
            replied.receive(0, Buffer::zeroed(8)).unwrap();
            assert_converses(&replied.confirm().unwrap(), &queue, &mut peer);
        } else {
            drop(replied);
            assert!(peer.receive().unwrap().is(Opcode::Write));
            assert_eq!(terminate_code(&mut peer), (2, 0, 5));
        }
    }
}

#[test]
fn a_strict_initiator_names_an_early_fpdu() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = dial_peer(&queue, &patient().policy(policy::Strict));
    let reply = peer::reply_to(&peer.receive_frame(FrameKind::Request).unwrap());
    let flight = with_early_send(&mut peer, &reply);
    peer.write(&flight).unwrap();
    let error = connection.closed(PATIENCE).unwrap_err().to_string();
    assert!(error.contains("early FPDU"), "{error}");
}

#[test]
fn a_held_responder_says_what_it_waits_for() {
    isolate!();
    let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
    let hold = |config| {
        let mut peer = Peer::connect(listener.local_addr()).unwrap();
        peer.send_frame(&peer::request()).unwrap();
        let incoming = listener.accept_timeout(PATIENCE).unwrap();
        let connection = incoming.configure(|_| config).accept(&queue, &[]).unwrap();
        peer.receive_frame(FrameKind::Reply).unwrap();
        assert_eq!(connection.state(), State::AwaitingFirstFpdu);
        connection.send(0, b"held").unwrap();
        (connection, peer)
    };
    let names_it = |error: Error| assert!(error.to_string().contains("the first FPDU"), "{error}");

    let (connection, mut peer) = hold(patient());
    names_it(connection.established(BRIEF).unwrap_err());
    names_it(queue.wait(Duration::ZERO).unwrap_err());
    assert_eq!(connection.counters().fpdus_sent, 0);
    peer.settle(&peer::request(), &peer::request());
    peer.send(empty_write()).unwrap();
    assert_eq!(peer.receive().unwrap().payload, b"held");
    next(&queue).result.unwrap();
    assert_matches!(queue.wait(Duration::ZERO), Err(Error::Elapsed { held: false }));

    let _silent = hold(patient().startup_timeout(BRIEF));
    names_it(next(&queue).result.unwrap_err());

    // With no work held the close is clean, but the connection never was established.
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    peer.send_frame(&peer::request()).unwrap();
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let connection = incoming.accept(&queue, &[]).unwrap();
    peer.shutdown().unwrap();
    connection.closed(PATIENCE).unwrap();
    names_it(connection.established(PATIENCE).unwrap_err());
}

/// Connects a listener and an initiator that are both given `host`, and gives the address used.
fn connect_by_name(host: &'static str) -> SocketAddr {
    let listener = Listener::bind((host, 0), &patient()).unwrap();
    let dialling = connect((host, listener.local_addr().port()), patient(), b"");
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let responder = incoming.accept(&CompletionQueue::new().unwrap(), &[]);
    let (responder, initiator) = (responder.unwrap(), dialling.join().unwrap().unwrap());
    assert_eq!(initiator.local_addr(), Some(responder.peer_addr()));
    assert_eq!(responder.local_addr(), Some(initiator.peer_addr()));
    initiator.peer_addr()
}

fn connect(
    address: impl ToSocketAddrs + Send + 'static,
    config: Config,
    private_data: &'static [u8],
) -> thread::JoinHandle<iwarp::Result<Connection>> {
    thread::spawn(move || {
        Outgoing::new(address, &CompletionQueue::new()?, &config)?.connect(private_data)
    })
}

fn drop_request(listener: &TcpListener) -> Frame {
    let request = accept_peer(listener).receive_frame(FrameKind::Request);
    request.unwrap()
}

fn assert_no_client(listener: &TcpListener) {
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// The bytes of `frame`, with a Send of "ping" behind it.
fn with_early_send(peer: &mut Peer, frame: &Frame) -> Vec<u8> {
    peer.settle(frame, frame);
    let send = peer.encode(Segment::send(b"ping"), Flaws::default());
    [emit(frame), send].concat()
}

/// A stream on which the peer has sent a line, `frame` and a Send, and the application has read the
/// line and `over_read` bytes more.
fn stream_in_use(frame: &Frame, over_read: usize) -> (TcpStream, Peer, Vec<u8>) {
    let (listener, address) = tcp_listener();
    let mut stream = TcpStream::connect(address).unwrap();
    let mut peer = accept_peer(&listener);
    let flight = with_early_send(&mut peer, frame);
    peer.write(&[&b"upgrade\n"[..], &flight].concat()).unwrap();
    let mut read = vec![0; 8 + over_read];
    stream.read_exact(&mut read).unwrap();
    (stream, peer, read.split_off(8))
}

/// Takes the peer's "ping", and answers it.
fn assert_converses(connection: &Connection, queue: &CompletionQueue, peer: &mut Peer) {
    assert_eq!(next(queue).message(), Some(&b"ping"[..]));
    connection.send(0, b"pong").unwrap();
    next(queue).result.unwrap();
    assert_eq!(peer.receive_skipping_nudges().unwrap().payload, b"pong");
}

/// Checks that the stream carries plain bytes both ways, and has lost none of the peer's "plain ".
fn assert_plain_tcp(Reclaimed { mut stream, unread }: Reclaimed, mut peer: Peer) {
    let answering = thread::spawn(move || {
        assert_eq!(peer.peek().unwrap(), b"?");
        peer.write(b"text").unwrap();
    });
    stream.write_all(b"?").unwrap();
    let mut text = unread;
    stream.read_to_end(&mut text).unwrap();
    assert_eq!(text, b"plain text");
    answering.join().unwrap();
}
