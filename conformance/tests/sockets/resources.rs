//! Strangers, a shortage of descriptors, and signals.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use iwarp::{Access, Buffer, CompletionQueue, Error, Listener, State};
use iwarp_conformance::peer::{self, Peer};
use nix::{
    libc,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
};
use socket2::{Domain, Socket, Type};

use crate::support::*;

#[test]
fn a_silent_client_is_dropped_at_the_deadline() {
    isolate!();
    let listener = Listener::bind(ANY_PORT, &patient().startup_timeout(BRIEF)).unwrap();
    let (start, address) = (Instant::now(), listener.local_addr());
    thread::spawn(move || panic!("{:?}", listener.accept()));
    assert_dropped(&mut Peer::connect(address).unwrap());
    assert!(start.elapsed() >= BRIEF);
}

#[test]
fn a_client_that_is_no_iwarp_peer_is_never_seen() {
    isolate!();
    let host = Host::new(&patient());
    for greeting in [&b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"[..], b"MPA ID Rep Frame\x40\x01\0\0"] {
        let mut peer = host.knock();
        peer.write(greeting).unwrap();
        assert_dropped(&mut peer);
    }
}

#[test]
fn a_client_waits_out_a_shortage_of_descriptors() {
    isolate!();
    let host = Host::new(&patient());
    let socket = socket();
    let mut hoard = hoard_descriptors();
    let mut peer = connect(socket, &host);
    peer.send_frame(&peer::request()).unwrap();
    host.healthy.round();
    // The listener looks again now and then, and does not spin.
    await_rest(4);
    assert_matches!(CompletionQueue::new(), Err(Error::Io { .. }));
    hoard.pop();
    let connection = host.incoming().accept(&host.queue, &[]).unwrap();
    assert_eq!(connection.state(), State::AwaitingFirstFpdu);
}

#[test]
fn the_last_descriptor_is_taken_from_a_silent_client_only_for_another() {
    isolate!();
    let host = Host::new(&patient().startup_timeout(PATIENCE / 2));
    let [first, second] = [socket(), socket()];
    let mut hoard = hoard_descriptors();
    hoard.pop();
    let mut silent = connect(first, &host);
    await_rest(0);
    silent.stream().set_nonblocking(true).unwrap();
    let read = silent.stream().read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(read, Err(ErrorKind::WouldBlock));
    silent.stream().set_nonblocking(false).unwrap();

    let mut eager = connect(second, &host);
    eager.send_frame(&peer::request()).unwrap();
    assert_dropped(&mut silent);
    let address = eager.stream().local_addr().unwrap();
    assert_eq!(host.incoming().peer_addr(), address);
}

#[test]
#[allow(unsafe_code)]
fn signals_interrupt_nothing() {
    isolate!();
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, Ordering::Relaxed);
    }
    handle(Signal::SIGUSR1, SigHandler::Handler(count));
    let (host, done) = (Host::new(&patient()), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                for thread in threads() {
                    // SAFETY: it takes no pointer, and reaches only threads of this process.
                    unsafe {
                        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR1)
                    };
                }
                thread::sleep(Duration::from_micros(200));
            }
        });
        let (queue, listener) = (CompletionQueue::new().unwrap(), listener());
        let start = Instant::now();
        assert!(queue.wait(BRIEF).unwrap_err().is_elapsed());
        assert!(listener.accept_timeout(BRIEF).unwrap_err().is_elapsed());
        assert!(start.elapsed() >= 2 * BRIEF);

        let (data, goal) = (pattern(4 << 20), CAUGHT.load(Ordering::Relaxed) + 1000);
        until("many signals have come", || {
            let (near, far) = pair(&listener, [&queue, &host.queue]);
            let region = far.expose(Buffer::zeroed(data.len()), Access::all());
            let region = region.unwrap();
            near.write(0, data.clone(), region.remote()).unwrap();
            near.read(1, Buffer::zeroed(data.len()), region.remote()).unwrap();
            for _ in 0..2 {
                assert!(*next(&queue).into_buffer().unwrap() == data);
            }
            far.shutdown();
            near.close().unwrap();
            host.healthy.round();
            CAUGHT.load(Ordering::Relaxed) > goal
        });
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn sending_to_a_closed_socket_raises_no_sigpipe() {
    isolate!();
    // Rust's runtime ignores it, which a program in another language need not.
    handle(Signal::SIGPIPE, SigHandler::SigDfl);
    let host = Host::new(&patient());
    // A short message leaves in one piece, and a long one is gathered.
    for len in [1, 30_000] {
        let (connection, peer) = host.admit(patient());
        drop(peer);
        connection.closed(PATIENCE).unwrap();
        until("a send fails", || connection.send(0, vec![0; len]).is_err());
        assert_matches!(
            connection.error(),
            Some(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe
        );
    }
}

/// Sets what a signal does, and has it cut system calls short.
#[allow(unsafe_code)]
fn handle(signal: Signal, handler: SigHandler) {
    let action = SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the only handler of these tests adds to an atomic.
    unsafe { sigaction(signal, &action) }.unwrap();
}

/// Opens files until no descriptor is left.
fn hoard_descriptors() -> Vec<File> {
    limit_descriptors(128);
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn socket() -> Socket {
    Socket::new(Domain::IPV4, Type::STREAM, None).unwrap()
}

fn connect(socket: Socket, host: &Host) -> Peer {
    socket.connect(&host.address.into()).unwrap();
    Peer::new(socket.into()).unwrap()
}
