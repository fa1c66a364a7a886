//! A peer that aims at memory which it was not given.

use iwarp::{Access, Atomic, Buffer, Connection, Error, State};
use iwarp_conformance::peer::{Address, AtomicRequest, Flaws, Opcode, Segment, Stag};

use crate::support::*;

#[test]
fn another_connections_stag() {
    isolate!();
    refused_as_invalid(|host, _| host.healthy.region.stag);
}

#[test]
fn a_revoked_stag() {
    isolate!();
    refused_as_invalid(|_, connection| {
        let region = connection.expose(Buffer::zeroed(8), Access::all());
        region.unwrap().remote().stag
    });
}

#[test]
fn a_guessed_stag() {
    isolate!();
    let mut regions = Vec::new();
    // The neighbours in each of the two fields that cards divide an STag into.
    for step in [1, 0x100] {
        refused_as_invalid(|_, connection| {
            regions.extend([(); 2].map(|()| connection.expose(Buffer::zeroed(8), Access::all())));
            let first = regions[regions.len() - 2].as_ref().unwrap().remote();
            Stag(first.stag.0.wrapping_add(step))
        });
    }
    refused_as_invalid(|_, _| Stag(0));
}

#[test]
fn an_offset_that_wraps() {
    isolate!();
    let host = Host::new(&patient());
    for (index, code) in [(1, 1, 3), (0, 1, 4), (0, 1, 4)].into_iter().enumerate() {
        let (connection, mut peer) = host.admit(patient());
        let region = connection.expose(Buffer::zeroed(64), Access::all());
        let region = region.unwrap();
        // The end comes round to within the region.
        let (stag, offset) = (region.remote().stag, u64::MAX - 7);
        let segment = accesses(Address { stag, offset })[index].clone();
        peer.send(segment).unwrap();
        assert_eq!(terminate_code(&mut peer), code);
        assert_eq!(*region.revoke(), [0; 64]);
    }
}

#[test]
fn revocation_stops_a_write_inside_a_message_or_an_fpdu() {
    isolate!();
    let host = Host::new(&patient());
    for head in [0, 20] {
        let (connection, mut peer) = host.admit(patient());
        let region = connection.expose(Buffer::zeroed(16), Access::WRITE);
        let region = region.unwrap();
        let halves = Segment::write(start_of(region.remote()), [1; 16]).split(8);
        let [first, second] = [0, 1].map(|i| peer.encode(halves[i].clone(), Flaws::default()));
        let due = connection.counters().bytes_received + (first.len() + head) as u64;
        peer.write(&[&first, &second[..head]].concat()).unwrap();
        until("that is in", || connection.counters().bytes_received == due);
        let buffer = region.revoke();
        peer.write(&second[head..]).unwrap();
        assert_eq!(terminate_code(&mut peer), (1, 1, 0));
        assert_eq!(*buffer, [[1; 8], [0; 8]].concat());
    }
}

#[test]
fn revocation_stops_a_read_response() {
    isolate!();
    let host = Host::new(&patient());
    let (connection, mut peer) = host.admit(patient());
    socket2::SockRef::from(peer.stream()).set_recv_buffer_size(64 << 10).unwrap();
    let region = connection.expose(sparse(32 << 20), Access::READ).unwrap();
    let request = read_request(start_of(region.remote()), 32 << 20);
    peer.send(request).unwrap();
    peer.peek().unwrap();
    assert_eq!(connection.state(), State::Established);
    let mut buffer = region.revoke();
    buffer.fill(0xff);
    let mut received = 0;
    let terminate = loop {
        let segment = peer.receive().unwrap();
        if !segment.is(Opcode::ReadResponse) {
            break segment.as_terminate().unwrap();
        }
        assert!(!segment.last && !segment.payload.contains(&0xff));
        received += segment.payload.len() as u32;
    };
    assert_eq!(terminate.code, iwarp::TerminateCode::new(0, 1, 0));
    // RFC 5040 section 4.8: it quotes what is left of the request.
    assert_eq!(terminate.read_request.unwrap().len, (32 << 20) - received);
}

/// Tries each use of the STag that `choose` gives, on a connection of its own.
fn refused_as_invalid(mut choose: impl FnMut(&Host, &Connection) -> Stag) {
    let host = Host::new(&patient());
    let codes = [(1, 1, 0), (0, 1, 0), (0, 1, 0), (0, 1, 9)];
    for (index, code) in codes.into_iter().enumerate() {
        let (connection, mut peer) = host.admit(patient());
        connection.receive(0, Buffer::zeroed(8)).unwrap();
        let (stag, offset) = (choose(&host, &connection), 0);
        let segment = accesses(Address { stag, offset })[index].clone();
        peer.send(segment).unwrap();
        assert_eq!(terminate_code(&mut peer), code);
        assert_matches!(host.next().result, Err(Error::Protocol(_)));
        // This also shows that the healthy client's region is as it was, and still open to it.
        host.healthy.round();
    }
}

/// A Write, a Read, an atomic and a Send with Invalidate.
fn accesses(target: Address) -> [Segment; 4] {
    let (id, atomic) = (1, Atomic::fetch_add(1));
    [
        Segment::write(target, [0xee; 16]),
        read_request(target, 16),
        Segment::atomic_request(AtomicRequest { id, target, atomic }),
        Segment::send_invalidate(target.stag, []),
    ]
}
