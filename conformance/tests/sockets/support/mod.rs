//! What the tests share.

macro_rules! assert_matches {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            ref other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}

#[macro_use]
mod process;
mod host;

use std::{
    net::{SocketAddr, TcpListener},
    thread,
    time::{Duration, Instant},
};

use iwarp::{
    Completion, CompletionQueue, Config, Connection, Listener, Nudge, Outgoing, RemoteBuffer,
    RtrSet, TerminateCode,
};
use iwarp_conformance::peer::{self, Address, Peer, ReadRequest, Segment, Stag};

pub(crate) use self::{host::Host, process::*};

/// Longer than anything takes on a loaded machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// For a deadline that is meant to pass.
pub(crate) const BRIEF: Duration = Duration::from_millis(100);

pub(crate) const ANY_PORT: &str = "127.0.0.1:0";

/// Settings under which no deadline passes unless a test shortens it, and nothing is sent unasked.
pub(crate) fn patient() -> Config {
    Config::default()
        .startup_timeout(10 * PATIENCE)
        .receive_timeout(10 * PATIENCE)
        .close_timeout(10 * PATIENCE)
        .peer_timeout(10 * PATIENCE)
        .rtr(RtrSet::empty())
        .nudge(Nudge::OFF)
        .reconnect(false)
}

/// Waits for something that has no event of its own.
#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub(crate) fn next(queue: &CompletionQueue) -> Completion {
    queue.wait(PATIENCE).unwrap()
}

/// Bytes in which a misplaced segment shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(1..=251).repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// A plain TCP listener.
pub(crate) fn tcp_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(ANY_PORT).unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub(crate) fn accept_peer(listener: &TcpListener) -> Peer {
    Peer::new(listener.accept().unwrap().0).unwrap()
}

/// An initiator that has sent its Request, and the scripted responder, which has yet to read it.
pub(crate) fn dial_peer(queue: &CompletionQueue, config: &Config) -> (Connection, Peer) {
    let (listener, address) = tcp_listener();
    let outgoing = Outgoing::new(address, queue, config).unwrap();
    let connection = outgoing.start(&[]).unwrap();
    let peer = accept_peer(&listener);
    until("the Request is out", || {
        // That drives a queue which has no helper.
        let waiting = connection.established(Duration::ZERO);
        connection.counters().bytes_sent > 0 || !waiting.is_err_and(|it| it.is_elapsed())
    });
    (connection, peer)
}

/// An established initiator, and the scripted responder.
pub(crate) fn with_peer(queue: &CompletionQueue, config: &Config) -> (Connection, Peer) {
    let (connection, mut peer) = dial_peer(queue, config);
    peer.respond(peer::reply_to).unwrap();
    connection.established(PATIENCE).unwrap();
    (connection, peer)
}

/// An initiator and its responder, both established. Their queues must have helpers.
pub(crate) fn pair(
    listener: &Listener,
    [near, far]: [&CompletionQueue; 2],
) -> (Connection, Connection) {
    let config = patient().rtr(RtrSet::READ);
    let outgoing = Outgoing::new(listener.local_addr(), near, &config).unwrap();
    let initiator = outgoing.start(&[]).unwrap();
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let responder = incoming.accept(far, &[]).unwrap();
    initiator.established(PATIENCE).unwrap();
    responder.established(PATIENCE).unwrap();
    (initiator, responder)
}

pub(crate) fn listener() -> Listener {
    Listener::bind(ANY_PORT, &patient()).unwrap()
}

pub(crate) fn start_of(buffer: RemoteBuffer) -> Address {
    Address { stag: buffer.stag, offset: buffer.offset }
}

/// Memory of the scripted peer's, which it never checks.
pub(crate) const ANYWHERE: RemoteBuffer =
    RemoteBuffer { stag: Stag(7), offset: 0, len: u32::MAX as u64 };

pub(crate) fn read_request(source: Address, len: u32) -> Segment {
    let sink = start_of(ANYWHERE);
    Segment::read_request(ReadRequest { sink, len, source })
}

pub(crate) fn empty_write() -> Segment {
    Segment::write(start_of(ANYWHERE), [])
}

/// Reads up to a Terminate, which must be the last thing before a FIN, and gives its code.
#[track_caller]
pub(crate) fn terminate_code(peer: &mut Peer) -> (u8, u8, u8) {
    let terminate = std::iter::repeat_with(|| peer.receive().unwrap().as_terminate());
    let TerminateCode { layer, error_type, code } = { terminate }.find_map(|it| it).unwrap().code;
    assert_matches!(peer.receive(), Err(peer::Error::Closed));
    (layer, error_type, code)
}

/// Waits for the other end to close a connection on which it has sent nothing.
#[track_caller]
pub(crate) fn assert_dropped(peer: &mut Peer) {
    assert_matches!(peer.peek(), Err(peer::Error::Closed | peer::Error::Reset));
}

pub(crate) fn emit(frame: &peer::Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.emit(&mut bytes);
    bytes
}
