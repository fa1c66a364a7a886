//! A peer that sends too much, asks for too much, or takes too long.

use std::{
    io::{ErrorKind, Write},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use iwarp::{
    Access, Buffer, CompletionQueue, Connection, Error, Fault, Outgoing, ReceiveQueue,
    SharedBuffer, State, Wait,
};
use iwarp_conformance::peer::{self, Flaws, Peer, Segment};

use crate::support::*;

/// The most that one peer may make the heap grow: a read's worth of input, and a batch of output.
const BOUND: usize = 2 << 20;

#[test]
fn a_peer_that_never_reads_holds_up_only_its_own_work() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, _peer) = host.admit(patient().close_timeout(BRIEF).queue_depths(256, 0));
    let data = SharedBuffer::from(pattern(1 << 20));
    let mut posted = 0;
    within_bound(|| {
        let refused = loop {
            match connection.write(posted, data.clone(), ANYWHERE) {
                Ok(()) => posted += 1,
                Err(refused) => break refused,
            }
        };
        assert_matches!(refused.error, Error::QueueFull);
        host.healthy.round();
        await_rest(0);
    });
    assert_matches!(connection.close(), Err(Error::TimedOut(Wait::Close)));
    let done = host.drain();
    assert!(done.iter().map(|done| done.id).eq(0..posted));
    assert!(done.is_sorted_by_key(|done| done.result.is_err()));
    assert!(done[done.len() - 1].result.is_err());
}

#[test]
fn a_peer_that_never_reads_is_given_up_after_ten_peer_timeouts() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, _peer) = host.admit(patient().peer_timeout(Duration::from_secs(1)));
    connection.write(0, sparse(1 << 30), ANYWHERE).unwrap();
    assert_matches!(
        host.next().result,
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::TimedOut
    );
}

#[test]
fn read_requests_beyond_the_ird_are_terminated() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    let region = connection.expose(sparse(1 << 30), Access::READ).unwrap();
    let request = read_request(start_of(region.remote()), 1 << 30);
    within_bound(|| peer.send_all(vec![request; 2000]).unwrap());
    assert_matches!(connection.closed(PATIENCE), Err(Error::Protocol(Fault::Ird(8))));
    assert_eq!(terminate_code(&mut peer), (1, 2, 2));
}

#[test]
fn reads_of_4_gib_are_streamed_or_refused() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    let huge = connection.expose(sparse(u32::MAX as usize), Access::READ);
    let huge = huge.unwrap();
    within_bound(|| {
        let request = read_request(start_of(huge.remote()), u32::MAX);
        peer.send_all(vec![request; 8]).unwrap();
        let mut offset = 0;
        while offset < 1 << 20 {
            let segment = peer.receive().unwrap();
            assert_eq!((segment.offset, segment.last), (offset, false));
            offset += segment.payload.len() as u64;
            host.healthy.round();
        }
        await_rest(0);
    });
    assert_eq!(connection.state(), State::Established);

    let (connection, mut peer) = host.admit(patient());
    let small = connection.expose(Buffer::zeroed(8), Access::READ).unwrap();
    let request = read_request(start_of(small.remote()), u32::MAX);
    peer.send(request).unwrap();
    assert_eq!(terminate_code(&mut peer), (0, 1, 1));
}

#[test]
fn a_flood_of_empty_writes_shares_the_queue() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    let burst = peer.encode(empty_write(), Flaws::default()).repeat(1000);
    within_bound(|| {
        flooding(&peer, &burst, || {
            until("many are in", || {
                host.healthy.round();
                connection.counters().fpdus_received > 100_000
            });
        });
    });
    assert_eq!(connection.state(), State::Established);
}

#[test]
fn a_flood_of_empty_sends_stops_at_the_last_receive() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient().receive_timeout(BRIEF));
    for id in 0..100 {
        connection.receive(id, Buffer::zeroed(0)).unwrap();
    }
    peer.send_all(vec![Segment::send([]); 20_000]).unwrap();
    assert_eq!(terminate_code(&mut peer), (1, 2, 2));
    let done = host.drain();
    assert_eq!(done.len(), 100);
    assert!(done.iter().all(|done| done.message() == Some(&[])));
}

#[test]
fn a_flood_of_sends_does_not_keep_a_shared_receive_queue_to_itself() {
    isolate!();
    // A helper would step in, and hide an application that never gets round to the other socket.
    let queue = CompletionQueue::without_helper().unwrap();
    let receives = ReceiveQueue::new(&queue, 1);
    let config = patient().receive_queue(&receives);
    let (_greedy, mut greedy) = with_peer(&queue, &config);
    let (modest, mut peer) = with_peer(&queue, &config);
    receives.receive(0, Buffer::zeroed(0)).unwrap();
    greedy.send_all(vec![Segment::send([]); 2000]).unwrap();
    let mut done = next(&queue);
    peer.send(Segment::send([])).unwrap();
    let overtaken = (0..1000).any(|_| {
        let buffer = std::mem::take(&mut done.memory).into_buffer().unwrap();
        receives.receive(0, buffer).unwrap();
        done = next(&queue);
        done.connection == modest.id()
    });
    assert!(overtaken);
}

#[test]
fn fpdus_behind_the_request_wait_in_tcp() {
    isolate!();
    let host = Host::new(&patient());
    let mut peer = host.knock();
    peer.settle(&peer::request(), &peer::request());
    peer.send_frame(&peer::request()).unwrap();
    let sent = within_bound(|| fill_tcp(&mut peer));
    let accepting = host.incoming().prepare(&host.queue).unwrap();
    host.healthy.round();
    await_all(&accepting.accept(&[]).unwrap(), sent);
}

#[test]
fn early_fpdus_behind_the_reply_wait_in_tcp() {
    isolate!();
    let host = Host::new(&patient());
    let (listener, address) = tcp_listener();
    let outgoing = Outgoing::new(address, &host.queue, &patient()).unwrap();
    let asking = thread::spawn(|| outgoing.request(&[]).unwrap());
    let mut peer = accept_peer(&listener);
    peer.respond(peer::reply_to).unwrap();
    let replied = asking.join().unwrap();
    let sent = within_bound(|| {
        let sent = fill_tcp(&mut peer);
        host.healthy.round();
        await_rest(0);
        sent
    });
    assert!(replied.counters().bytes_received <= (64 + 256 + 1) << 10);
    assert_eq!(replied.counters().fpdus_received, 0);
    await_all(&replied.confirm().unwrap(), sent);
}

#[test]
fn a_request_at_one_byte_a_second_does_not_put_off_the_deadline() {
    isolate!();
    let config = patient().startup_timeout(Duration::from_millis(1500));
    let listener = iwarp::Listener::bind(ANY_PORT, &config).unwrap();
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    peer.set_timeout(Duration::ZERO);
    let open = |byte: &&u8| {
        let sent = peer.write(&[**byte]);
        assert_matches!(
            listener.accept_timeout(Duration::from_secs(1)),
            Err(Error::Elapsed { .. })
        );
        sent.is_ok() && matches!(peer.peek(), Err(peer::Error::TimedOut(_)))
    };
    let taken = b"MPA ID Req Frame".iter().take_while(open).count();
    assert!(taken < 8, "{taken} bytes");
}

#[test]
fn a_message_that_trickles_in_holds_up_no_other() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    connection.receive(0, Buffer::zeroed(8)).unwrap();
    for byte in peer.encode(Segment::send(b"slowly"), Flaws::default()) {
        assert_matches!(host.drain()[..], []);
        peer.write(&[byte]).unwrap();
    }
    assert_eq!(host.next().message(), Some(&b"slowly"[..]));
}

#[test]
fn a_terminate_reaches_a_peer_that_is_still_sending() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    let stray = Segment::write(start_of(ANYWHERE), [0; 60_000]);
    let stray = peer.encode(stray, Flaws::default());
    peer.write(&stray).unwrap();
    assert_matches!(connection.closed(PATIENCE), Err(Error::Protocol(_)));
    drop(connection);
    // Far more than TCP holds. Had the socket been closed, this would meet a reset.
    within_bound(|| (0..500).for_each(|_| peer.write(&stray).unwrap()));
    assert_eq!(terminate_code(&mut peer), (1, 1, 0));
}

#[test]
fn a_terminated_peer_that_never_stops_is_cut_off() {
    isolate!();
    let host = Host::new(&patient());
    let (_connection, mut peer) = host.admit(patient().close_timeout(BRIEF));
    let mut results = std::iter::repeat_with(|| peer.write(&[0xff; 60_000]));
    assert_matches!(results.find(Result::is_err), Some(Err(peer::Error::Reset)));
}

/// Runs `f` with the heap capped at [`BOUND`] above what it holds now.
fn within_bound<T>(f: impl FnOnce() -> T) -> T {
    let limit = HEAP.limit();
    HEAP.set_limit(HEAP.allocated() + BOUND).unwrap();
    let value = f();
    HEAP.set_limit(limit).unwrap();
    value
}

/// Runs `f` while `peer` sends `burst` over and over.
fn flooding(peer: &Peer, burst: &[u8], f: impl FnOnce()) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                peer.stream().write_all(burst).unwrap();
            }
        });
        f();
        done.store(true, Ordering::Relaxed);
    });
}

/// Sends empty Writes until TCP takes no more, and gives how many went whole.
fn fill_tcp(peer: &mut Peer) -> u64 {
    let fpdu = peer.encode(empty_write(), Flaws::default());
    let (burst, mut stream, mut sent) = (fpdu.repeat(1000), peer.stream(), 0);
    // Enough to pass the bound on held input, and few enough to be quick.
    let socket = socket2::SockRef::from(stream);
    socket.set_send_buffer_size(256 << 10).unwrap();
    stream.set_write_timeout(Some(BRIEF)).unwrap();
    loop {
        match stream.write(&burst[sent % burst.len()..]) {
            Ok(len) => sent += len,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                return (sent / fpdu.len()) as u64;
            }
        }
    }
}

fn await_all(connection: &Connection, fpdus: u64) {
    until("all that was held is in", || {
        assert_matches!(connection.error(), None);
        connection.counters().fpdus_received == fpdus
    });
}
