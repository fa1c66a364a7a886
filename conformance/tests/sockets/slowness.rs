//! A deadline measures silence, and lets a slow peer finish.
//!
//! Each peer here moves in steps of a fiftieth of the timeout, for longer than the timeout.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    thread,
    time::Duration,
};

use iwarp::{Access, Buffer, CompletionQueue, Config, Connection, Outgoing, RtrSet, SharedBuffer};
use iwarp_conformance::peer::{self, Flaws, Segment};
use socket2::{Domain, Socket, Type};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(3);
const STEP: Duration = Duration::from_millis(60);
const STEPS: usize = 100;
const CHUNK: usize = 4096;

#[test]
fn a_close_waits_for_sends_that_tcp_is_still_delivering() {
    isolate!();
    let (near, far) = (CompletionQueue::new().unwrap(), CompletionQueue::new().unwrap());
    let (sender, receiver) = across_slow_link([&near, &far]);
    let message = SharedBuffer::from(pattern(CHUNK));
    for _ in 0..STEPS {
        receiver.receive(0, Buffer::zeroed(CHUNK)).unwrap();
        sender.send(0, message.clone()).unwrap();
    }
    sender.shutdown();
    for _ in 0..STEPS {
        assert_eq!(next(&far).message(), Some(&message[..]));
    }
    receiver.close().unwrap();
    sender.close().unwrap();
}

#[test]
fn a_close_waits_for_a_read_that_it_is_serving() {
    isolate!();
    let (near, far) = (CompletionQueue::new().unwrap(), CompletionQueue::new().unwrap());
    let (server, reader) = across_slow_link([&near, &far]);
    let data = pattern(STEPS * CHUNK);
    let region = server.expose(Buffer::from(data.clone()), Access::READ).unwrap();
    reader.read(0, Buffer::zeroed(data.len()), region.remote()).unwrap();
    until("the response has begun", || server.counters().bytes_sent > CHUNK as u64);
    server.shutdown();
    assert!(*next(&far).into_buffer().unwrap() == data);
    reader.close().unwrap();
    server.close().unwrap();
}

#[test]
fn a_close_waits_for_input_that_trickles() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, mut peer) = with_peer(&queue, &hasty());
    connection.receive(0, Buffer::zeroed(STEPS)).unwrap();
    connection.shutdown();
    let fpdu = peer.encode(Segment::send(pattern(STEPS)), Flaws::default());
    trickle(&mut peer, &fpdu);
    peer.shutdown().unwrap();
    connection.close().unwrap();
    assert_eq!(next(&queue).message(), Some(&pattern(STEPS)[..]));
}

#[test]
fn a_held_responder_waits_for_a_first_fpdu_that_trickles() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.answer(&peer::request(), patient().startup_timeout(TIMEOUT));
    connection.receive(0, Buffer::zeroed(STEPS)).unwrap();
    connection.send(1, b"held").unwrap();
    let fpdu = peer.encode(Segment::send(pattern(STEPS)), Flaws::default());
    trickle(&mut peer, &fpdu);
    assert_eq!(peer.receive().unwrap().payload, b"held");
}

#[test]
fn a_reader_whose_window_stays_shut_is_not_taken_for_gone() {
    isolate!();
    let queue = CompletionQueue::new().unwrap();
    let (connection, peer) = with_peer(&queue, &hasty());
    connection.write(0, sparse(16 << 20), ANYWHERE).unwrap();
    connection.shutdown();
    // Too little for TCP to open the window.
    for _ in 0..STEPS {
        peer.stream().read_exact(&mut [0; 16]).unwrap();
        thread::sleep(STEP);
    }
    assert!(std::io::copy(&mut peer.stream(), &mut std::io::sink()).unwrap() > 16 << 20);
    drop(peer);
    connection.close().unwrap();
}

fn hasty() -> Config {
    patient().close_timeout(TIMEOUT).peer_timeout(TIMEOUT)
}

fn trickle(peer: &mut peer::Peer, bytes: &[u8]) {
    for byte in bytes {
        peer.write(&[*byte]).unwrap();
        thread::sleep(STEP);
    }
}

/// A hasty initiator, whose bytes are slow to reach its patient responder.
fn across_slow_link([near, far]: [&CompletionQueue; 2]) -> (Connection, Connection) {
    let listener = listener();
    let outgoing = Outgoing::new(relay(listener.local_addr()), near, &hasty().rtr(RtrSet::READ));
    let initiator = outgoing.unwrap().start(&[]).unwrap();
    let responder = listener.accept_timeout(PATIENCE).unwrap().accept(far, &[]).unwrap();
    until("the RTR is answered", || initiator.counters().fpdus_received > 0);
    (initiator, responder)
}

/// Forwards one connection to `target`, a chunk at each step, and the answers at once.
fn relay(target: SocketAddr) -> SocketAddr {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    // What the relay has acknowledged moves unseen, so it holds little.
    socket.set_recv_buffer_size(2 * CHUNK).unwrap();
    socket.bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into()).unwrap();
    socket.listen(1).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let forward = |mut from: &TcpStream, mut to: &TcpStream, pause| {
        let mut chunk = [0; CHUNK];
        while let Ok(len @ 1..) = from.read(&mut chunk) {
            to.write_all(&chunk[..len]).unwrap();
            thread::sleep(pause);
        }
        _ = to.shutdown(Shutdown::Write);
    };
    thread::spawn(move || {
        let near = TcpStream::from(socket.accept().unwrap().0);
        let far = TcpStream::connect(target).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| forward(&far, &near, Duration::ZERO));
            forward(&near, &far, STEP);
        });
    });
    address
}
