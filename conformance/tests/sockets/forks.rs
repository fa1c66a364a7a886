//! What a forked child does with what it inherits, and what its copies do to the parent.

use std::{
    io::{PipeWriter, Read, Write, pipe},
    net::TcpStream,
};

use iwarp::{
    Access, Buffer, CompletionQueue, Connection, Error, Exposed, Incoming, Listener, Outgoing,
    ReceiveQueue, RemoteBuffer, State, Tap, Work,
};
use iwarp_conformance::peer::{self, Peer, Segment};
use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, Pid, alarm},
};

use crate::support::*;

#[test]
fn a_child_that_drops_its_copies_harms_nothing() {
    isolate!();
    for make in [CompletionQueue::new, CompletionQueue::without_helper] {
        let (handles, peers) = Handles::new(make().unwrap());
        let mut handles = Some(handles);
        reap(fork(|| drop(handles.take())));
        handles.unwrap().still_work(peers);
    }
}

#[test]
fn a_child_that_uses_its_copies_is_told_and_harms_nothing() {
    isolate!();
    let (handles, peers) = Handles::new(CompletionQueue::new().unwrap());
    let mut handles = Some(handles);
    reap(fork(|| {
        let Handles { queue, connection, exposed, listener, incoming } = handles.take().unwrap();
        let errors = [
            connection.send(0, b"child").unwrap_err().error,
            connection.receive(0, Buffer::zeroed(1)).unwrap_err().error,
            connection.expose(Buffer::zeroed(1), Access::READ).unwrap_err().error,
            connection.established(None).unwrap_err(),
            connection.close().unwrap_err(),
            connection.error().unwrap(),
            exposed.watch(0).unwrap_err(),
            queue.wait(None).unwrap_err(),
            queue.poll().unwrap().result.unwrap_err(),
            ReceiveQueue::new(&queue, 1).receive(0, Buffer::zeroed(1)).unwrap_err().error,
            Outgoing::new(listener.local_addr(), &queue, &patient()).unwrap_err(),
            listener.accept().unwrap_err(),
            incoming.accept(&CompletionQueue::new().unwrap(), &[]).unwrap_err(),
        ];
        for error in errors {
            assert!(
                matches!(error, Error::Forked) && error.to_string().contains("fork"),
                "{error}"
            );
        }
        connection.abort();
        queue.notify(0);
        assert!(queue.poll().is_none() && listener.try_accept().is_none());
        assert_eq!(connection.state(), State::Failed);
        // The memory is the child's own.
        exposed.write_at(0, b"child").unwrap();
        assert_eq!(*exposed.revoke(), *b"child");
    }));
    handles.unwrap().still_work(peers);
}

#[test]
fn a_child_can_make_new_ones() {
    isolate!();
    let (handles, peers) = Handles::new(CompletionQueue::new().unwrap());
    reap(fork(|| {
        let (handles, peers) = Handles::new(CompletionQueue::new().unwrap());
        handles.still_work(peers);
    }));
    handles.still_work(peers);
}

#[test]
fn the_parents_close_is_seen_though_a_child_holds_the_socket() {
    isolate!();
    let (handles, mut peers) = Handles::new(CompletionQueue::without_helper().unwrap());
    let Handles { queue, connection, exposed, listener, incoming } = handles;
    let (closing, mut its_peer) = with_peer(&queue, &patient());
    let mut stranger = Peer::connect(listener.local_addr()).unwrap();
    assert!(listener.try_accept().is_none());
    let (child, hold) = fork_and_hold();

    closing.shutdown();
    assert_dropped(&mut its_peer);

    // The Read is never answered, so the connection ends only with its queue.
    connection.read(0, Buffer::zeroed(1), ANYWHERE).unwrap();
    peers.connected.receive().unwrap();
    drop((queue, connection, exposed, closing));
    assert_dropped(&mut peers.connected);

    drop(incoming);
    assert!(peers.waiting.receive_frame(peer::FrameKind::Reply).unwrap().reject);
    assert_dropped(&mut peers.waiting);

    stranger.write(b"This is no MPA Request").unwrap();
    stranger.stream().set_nonblocking(true).unwrap();
    until("the stranger is dropped", || {
        assert!(listener.try_accept().is_none());
        matches!(stranger.stream().read(&mut [0]), Ok(0))
    });

    let address = listener.local_addr();
    let mut unaccepted = Peer::connect(address).unwrap();
    drop(listener);
    assert_dropped(&mut unaccepted);
    drop(hold);
    reap(child);
}

#[test]
fn a_child_writes_nothing_to_the_parents_capture() {
    isolate!();
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = patient().tap(&Tap::create(file.path()).unwrap());
    let (connection, mut peer) = with_peer(&CompletionQueue::without_helper().unwrap(), &config);
    // A capture keeps the start of an FPDU back, until the rest comes or the connection goes.
    let before = connection.counters().bytes_received;
    peer.write(&[0, 100]).unwrap();
    until("the bytes are in", || {
        _ = connection.closed(std::time::Duration::ZERO);
        connection.counters().bytes_received > before
    });
    let (len, mut connection) = (file.as_file().metadata().unwrap().len(), Some(connection));
    reap(fork(|| drop(connection.take())));
    assert_eq!(file.as_file().metadata().unwrap().len(), len);
}

#[test]
fn a_daemon_is_told_of_its_old_queue_and_serves_on_a_new_one() {
    isolate!();
    let (listener, address) = tcp_listener();
    let (mut report, mut reporter) = pipe().unwrap();
    reap(fork(|| {
        let early = CompletionQueue::new().unwrap();
        // Its parent exits at once.
        fork(|| {
            assert_matches!(Outgoing::new(address, &early, &patient()), Err(Error::Forked));
            let queue = CompletionQueue::new().unwrap();
            let outgoing = Outgoing::new(address, &queue, &patient()).unwrap();
            let exposed = outgoing.expose(Buffer::from(pattern(9)), Access::READ).unwrap();
            let connection = outgoing.connect(&exposed.remote().stag.0.to_be_bytes()).unwrap();
            // It makes no call that would serve the Read.
            until("the peer has closed", || connection.state() == State::PeerClosed);
            reporter.write_all(b"served").unwrap();
        });
    }));
    drop(reporter);
    let (mut peer, mut stag) = (accept_peer(&listener), [0; 4]);
    peer.respond(|request| {
        stag.copy_from_slice(&request.private_data);
        peer::reply_to(request)
    })
    .unwrap();
    let remote = RemoteBuffer { stag: iwarp::Stag(u32::from_be_bytes(stag)), offset: 0, len: 9 };
    peer.send(read_request(start_of(remote), 9)).unwrap();
    assert_eq!(peer.receive().unwrap().payload, pattern(9));
    TcpStream::shutdown(peer.stream(), std::net::Shutdown::Write).unwrap();
    assert_eq!(std::io::read_to_string(&mut report).unwrap(), "served");
}

/// One of each thing that a child may inherit.
struct Handles {
    queue: CompletionQueue,
    connection: Connection,
    exposed: Exposed,
    listener: Listener,
    incoming: Incoming,
}

/// The other ends of [`Handles::connection`] and [`Handles::incoming`].
struct Peers {
    connected: Peer,
    waiting: Peer,
}

impl Handles {
    fn new(queue: CompletionQueue) -> (Self, Peers) {
        let (connection, connected) = with_peer(&queue, &patient());
        let exposed = connection.expose(Buffer::zeroed(5), Access::WRITE).unwrap();
        let listener = listener();
        let (incoming, waiting) = knock(&listener);
        (Self { queue, connection, exposed, listener, incoming }, Peers { connected, waiting })
    }

    fn still_work(self, Peers { mut connected, mut waiting }: Peers) {
        let Self { queue, connection, exposed, listener, incoming } = self;
        connection.post(Work::send(0, b"ping").unsignalled()).unwrap();
        assert_eq!(connected.receive().unwrap().payload, b"ping"[..]);
        connection.receive(1, Buffer::zeroed(4)).unwrap();
        connected.send(Segment::write(start_of(exposed.remote()), *b"write")).unwrap();
        connected.send(Segment::send(*b"pong")).unwrap();
        assert_eq!(next(&queue).message(), Some(&b"pong"[..]));
        assert_eq!(*exposed.revoke(), *b"write");

        let _accepted = incoming.accept(&queue, &[]).unwrap();
        assert!(!waiting.receive_frame(peer::FrameKind::Reply).unwrap().reject);
        let (incoming, client) = knock(&listener);
        assert_eq!(incoming.peer_addr(), client.stream().local_addr().unwrap());
    }
}

fn knock(listener: &Listener) -> (Incoming, Peer) {
    let mut peer = Peer::connect(listener.local_addr()).unwrap();
    peer.send_frame(&peer::request()).unwrap();
    (listener.accept_timeout(PATIENCE).unwrap(), peer)
}

/// Runs `code` in a child, which a panic ends with a failure.
#[allow(unsafe_code)]
fn fork(code: impl FnOnce()) -> Pid {
    // SAFETY: the C library keeps its allocator usable, and the rest is what is being tested.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            alarm::set(3 * PATIENCE.as_secs() as u32);
            code();
            // SAFETY: it runs nothing more.
            unsafe { nix::libc::_exit(0) }
        }
    }
}

/// A child that keeps its copies until the writer is dropped.
fn fork_and_hold() -> (Pid, PipeWriter) {
    let (mut reader, writer) = pipe().unwrap();
    let mut writer = Some(writer);
    let child = fork(|| {
        writer.take();
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    });
    (child, writer.unwrap())
}

#[track_caller]
fn reap(child: Pid) {
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
}
