//! What the conformance cases cannot show of the peer's Reads and atomics.

use std::{sync::Barrier, thread};

use iwarp::{Access, Buffer, CompletionQueue, Config, Connection, Listener, SharedRegion};
use iwarp_conformance::peer::{
    self, Address, Atomic, AtomicRequest, AtomicResponse, Opcode, Peer, ReadRequest, Segment, Stag,
    TerminateCode,
};

#[test]
fn atomics_of_several_connections_lose_no_update() {
    const PEERS: u64 = 4;
    const ADDS: u64 = 2000;
    let (region, start) = (SharedRegion::new(Buffer::zeroed(8)), Barrier::new(PEERS as usize));
    let count = || {
        // A queue of its own, so that another thread serves each connection.
        let (mut peer, connection, _queue) = accepted(&Config::default());
        let exposed = connection.expose_at(region.clone(), Access::ATOMIC, 0).unwrap();
        let target = Address { stag: exposed.remote().stag, offset: 0 };
        let add =
            Segment::atomic_request(AtomicRequest { id: 0, target, atomic: Atomic::fetch_add(1) });
        start.wait();
        let mut originals = Vec::new();
        for _ in 0..ADDS / 8 {
            peer.send_all(vec![add.clone(); 8]).unwrap();
            let mut next = || AtomicResponse::parse(&peer.receive().unwrap().payload).unwrap();
            originals.extend([(); 8].map(|()| next().original));
        }
        originals
    };
    let mut originals = thread::scope(|scope| {
        let threads = [(); PEERS as usize].map(|()| scope.spawn(count));
        threads.map(|it| it.join().unwrap()).concat()
    });
    originals.sort_unstable();
    assert!(originals.into_iter().eq(0..PEERS * ADDS));
}

#[test]
fn an_ird_of_three_admits_four_reads_and_not_five() {
    let (mut peer, _connection, _queue) = accepted(&Config::default().read_limits(3, 0));
    let at = Address { stag: Stag(1), offset: 0 };
    let read = Segment::read_request(ReadRequest { sink: at, len: 0, source: at });
    peer.send_all(vec![read.clone(); 4]).unwrap();
    assert!((0..4).all(|_| peer.receive().unwrap().is(Opcode::ReadResponse)));
    peer.send_all(vec![read; 5]).unwrap();
    let terminate = peer.receive().unwrap().as_terminate().unwrap();
    assert_eq!(terminate.code, TerminateCode::new(1, 2, 2));
}

fn accepted(config: &Config) -> (Peer, Connection, CompletionQueue) {
    let listener = Listener::bind("127.0.0.1:0", config).unwrap();
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    let queue = CompletionQueue::new().unwrap();
    let connection = thread::scope(|scope| {
        scope.spawn(|| peer.initiate(&peer::request()).unwrap());
        listener.accept().unwrap().accept(&queue, &[]).unwrap()
    });
    (peer, connection, queue)
}
