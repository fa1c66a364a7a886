//! Against peers that are scripted by hand, on `iwarp` or on bare TCP.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use iwarp::{Buffer, CompletionQueue, Outgoing};
use iwarp_channel::{
    Cause, Channel, Error, HelloError, Violation,
    wire::{Frame, Hello, Limits},
};

use crate::{common::PATIENCE, join, listen, usual};

const HELLO: Hello<'_> = Hello {
    version: Hello::VERSION,
    early: false,
    limits: Limits { streams: 1, ..Limits::MINIMUM },
    first_call: None,
};

#[test]
fn the_responder_goes_early_only_if_both_ends_allow_it() {
    for (asked, allowed) in [(true, true), (true, false), (false, true)] {
        let hello = Hello { early: asked, first_call: Some((9, b"question")), ..HELLO };
        let eager = usual().transport(iwarp::Config::default().policy(iwarp::policy::Early));
        let (listener, hello) = (listen(&eager.early(allowed)), hello.emit());
        // An initiator that never sends an FPDU.
        let mut stream = TcpStream::connect(listener.local_addr()).unwrap();
        let head = [0x40, 1, 0, hello.len() as u8];
        let request = [&b"MPA ID Req Frame"[..], &head, &hello].concat();
        stream.write_all(&request).unwrap();
        let channel = listener.accept(PATIENCE).unwrap();
        let request = channel.request(Duration::ZERO).unwrap().unwrap();
        assert_eq!(request.body(), "question");
        request.respond("answer").unwrap();
        channel.abort();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let mut sent = Vec::new();
        stream.read_to_end(&mut sent).unwrap();
        assert!(sent.starts_with(b"MPA ID Rep Frame"));
        let answered = sent.windows(6).any(|it| it == b"answer");
        assert_eq!(answered, asked && allowed);
    }
}

#[test]
fn a_first_call_rides_in_the_request_if_it_fits() {
    let longest = Hello::MAX_FIRST_CALL;
    for (len, early) in [(0, true), (longest, true), (longest, false), (longest + 1, true)] {
        let listener = iwarp::Listener::bind("127.0.0.1:0", &Default::default()).unwrap();
        let (address, config) = (listener.local_addr(), usual().early(early));
        let (refused, ()) = join(
            || Channel::connect_and_call(address, &config, vec![1; len], PATIENCE),
            || {
                let incoming = listener.accept().unwrap();
                assert!(incoming.private_data().len() <= 251);
                let hello = Hello::parse(incoming.private_data()).unwrap();
                let carried = hello.first_call.map(|(_, request)| request.len());
                assert_eq!(carried, (len <= longest).then_some(len));
                assert_eq!(hello.early, early && len <= longest);
                incoming.reject(b"no\x1b").unwrap();
            },
        );
        let text = refused.unwrap_err().to_string();
        assert_eq!(text, r#"the peer rejected the channel: "no\x1b""#);
    }
}

#[test]
fn a_first_call_of_any_length_is_answered() {
    for (len, early) in [(1, true), (1, false), (100_000, true)] {
        let (listener, config) = (listen(&usual()), usual().early(early));
        let address = listener.local_addr();
        let ((_channel, call), ()) = join(
            || Channel::connect_and_call(address, &config, vec![1; len], PATIENCE).unwrap(),
            || {
                let request = listener.accept(PATIENCE).unwrap().request(PATIENCE);
                let request = request.unwrap().unwrap();
                let response = request.body().repeat(50);
                request.respond(response).unwrap();
            },
        );
        assert!(call.wait().unwrap() == vec![1; 50 * len]);
    }
}

#[test]
fn a_first_call_is_never_replayed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let (dropped, ()) = join(
        || Channel::connect_and_call(address, &usual(), "once", PATIENCE),
        // As a peer of revision 1 does, which would otherwise draw a second Request.
        || listener.accept().unwrap().0.read_exact(&mut [0; 20]).unwrap(),
    );
    assert!(matches!(dropped, Err(Error::Setup(_))));
    listener.set_nonblocking(true).unwrap();
    listener.accept().unwrap_err();
}

#[test]
fn a_stranger_is_rejected_and_a_newer_peer_is_met_at_our_version() {
    let (listener, queue) = (listen(&usual()), CompletionQueue::new().unwrap());
    let connect = |private_data: &[u8]| {
        Outgoing::new(listener.local_addr(), &queue, &Default::default())?.connect(private_data)
    };
    join(
        || {
            let error = Error::from(connect(b"NVMe").unwrap_err()).to_string();
            assert!(error.contains("not an iwarp-channel hello"), "{error}");
            let reply = connect(&Hello { version: 9, ..HELLO }.emit()).unwrap();
            assert_eq!(Hello::parse(&reply.peer_private_data()).unwrap().version, Hello::VERSION);
        },
        || listener.accept(PATIENCE).unwrap(),
    );
}

#[test]
fn a_responder_of_another_protocol_or_version_is_refused() {
    let newer = Hello { version: 3, ..HELLO }.emit();
    for (reply, expected) in [(vec![], HelloError::Foreign), (newer, HelloError::Version(3))] {
        let listener = iwarp::Listener::bind("127.0.0.1:0", &Default::default()).unwrap();
        let queue = CompletionQueue::new().unwrap();
        let (refused, _connection) = join(
            || Channel::connect(listener.local_addr(), &usual()),
            || listener.accept().unwrap().accept(&queue, &reply).unwrap(),
        );
        assert!(matches!(refused, Err(Error::Hello(error)) if error == expected));
    }
}

#[test]
fn a_peer_that_overruns_its_window_is_terminated() {
    let (listener, queue) = (listen(&usual().streams(1, 64)), CompletionQueue::new().unwrap());
    let outgoing = Outgoing::new(listener.local_addr(), &queue, &Default::default()).unwrap();
    outgoing.receive(0, Buffer::zeroed(64)).unwrap();
    for _ in 0..3 {
        let mut packet = Vec::new();
        Frame::Message(0, &[0; 20]).emit(0, &mut packet);
        outgoing.send(0, packet).unwrap();
    }
    let connection = outgoing.start(&HELLO.emit()).unwrap();
    let channel = listener.accept(PATIENCE).unwrap();
    let ended = connection.closed(PATIENCE);
    assert!(matches!(ended, Err(iwarp::Error::Terminated(_))), "{ended:?}");
    let Err(Error::Lost { cause, .. }) = channel.request(PATIENCE) else {
        panic!("no loss");
    };
    assert!(matches!(cause, Cause::Violation(Violation::Window(0))));
}
