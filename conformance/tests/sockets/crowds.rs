//! More clients at once than a listener holds.

use std::{io::Write, net::TcpStream, thread, time::Duration};

use iwarp::{CompletionQueue, Config, Listener, Outgoing, Revision};
use iwarp_conformance::peer::{self, Peer};

use crate::support::*;

/// A client has a tenth of this to send its Request before it must make way.
const TIMEOUT: Duration = Duration::from_secs(20);

#[test]
fn clients_that_send_their_request_late_all_get_in() {
    isolate!();
    // Under the default cap, and far beyond a small one.
    for config in [patient(), patient().max_pending(4)] {
        let listener = Listener::bind(ANY_PORT, &config).unwrap();
        let connect = |_| {
            let stream = TcpStream::connect(listener.local_addr()).unwrap();
            assert!(listener.try_accept().is_none());
            stream
        };
        let mut crowd = Vec::from_iter((0..400).map(connect));
        for stream in &mut crowd {
            stream.write_all(&emit(&peer::request())).unwrap();
        }
        for _ in &crowd {
            drop(listener.accept_timeout(PATIENCE).unwrap());
        }
    }
}

#[test]
#[ignore = "needs 16,000 descriptors"]
fn a_storm_gets_in_with_revision_2() {
    isolate!();
    const COUNT: usize = 7500;
    HEAP.set_limit(1 << 30).unwrap();
    let config = Config::default().startup_timeout(PATIENCE);
    let listener = Listener::bind(ANY_PORT, &config).unwrap();
    let queue = CompletionQueue::without_helper().unwrap();
    let address = listener.local_addr();
    let dial = |_| Outgoing::new(address, &queue, &config).unwrap().start(&[]).unwrap();
    let clients = Vec::from_iter((0..COUNT).map(dial));
    let server = thread::spawn(move || {
        let queue = CompletionQueue::new().unwrap();
        let accept = |_| listener.accept_timeout(PATIENCE).unwrap().accept(&queue, &[]).unwrap();
        Vec::from_iter((0..COUNT).map(accept))
    });
    for client in &clients {
        client.established(PATIENCE).unwrap();
        assert_eq!(client.negotiated().unwrap().revision, Revision::Two);
    }
    server.join().unwrap();
}

#[test]
fn silent_clients_beyond_the_cap_make_way() {
    isolate!();
    let host = Host::new(&patient().startup_timeout(TIMEOUT).max_pending(4));
    let (before, heap) = (descriptors(), HEAP.allocated());
    let knock = |count: usize| {
        let mut peer = host.knock();
        peer.write(&b"MPA ID Req"[..count % 11]).unwrap();
        peer
    };
    // If each four had their grace in turn, this would take minutes.
    let mut crowd = Vec::from_iter((0..400).map(knock));
    let mut eager = host.knock();
    eager.send_frame(&peer::request()).unwrap();
    let incoming = host.incoming();
    assert_eq!(incoming.peer_addr(), eager.stream().local_addr().unwrap());
    assert!(descriptors() <= before + crowd.len() + 4 + 2);
    assert!(HEAP.allocated() < heap + (1 << 20));
    crowd[..396].iter_mut().for_each(assert_dropped);
}

#[test]
fn silent_clients_leave_descriptors_to_serve_others_with() {
    isolate!();
    let listener = Listener::bind(ANY_PORT, &patient().startup_timeout(TIMEOUT)).unwrap();
    // These lie above the limit that is set next, as another process's would not count against it.
    let low = Vec::from_iter((0..200).map(|_| std::fs::File::open("/dev/null").unwrap()));
    let _crowd = [(); 300].map(|()| TcpStream::connect(listener.local_addr()).unwrap());
    let mut eager = Peer::connect(listener.local_addr()).unwrap();
    eager.send_frame(&peer::request()).unwrap();
    drop(low);
    limit_descriptors(200);
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let queues = [(); 10].map(|()| CompletionQueue::new().unwrap());
    let _connection = incoming.accept(&queues[0], &[]).unwrap();
    assert!(!eager.receive_frame(peer::FrameKind::Reply).unwrap().reject);
}
