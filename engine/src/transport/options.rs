//! The options of a TCP socket.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{Domain, SockRef, TcpKeepalive, Type};

/// A socket that is to connect to `address`, or listen on it.
pub(crate) fn open(address: SocketAddr, peer_timeout: Duration) -> io::Result<socket2::Socket> {
    let socket =
        socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    prepare(socket, address, peer_timeout)
}

/// Makes the same of a `socket` that was opened elsewhere.
pub(crate) fn prepare(
    socket: socket2::Socket,
    address: SocketAddr,
    peer_timeout: Duration,
) -> io::Result<socket2::Socket> {
    tune(SockRef::from(&socket), peer_timeout)?;
    // Loopback has no congestion, and a pacing algorithm such as BBR can fall to one segment for
    // each timer interrupt there. Reno does not pace, and any user may choose it.
    if address.ip().to_canonical().is_loopback() {
        _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// Sets the options of a connection's socket, or of a listening one, which passes them on.
pub(super) fn tune(socket: SockRef<'_>, peer_timeout: Duration) -> io::Result<()> {
    // Probes find a host that vanishes while nothing is pending, and the state machine any other.
    // TCP's user timeout would do both, but it also drops a live peer that reads slowly.
    let idle = idle_time(peer_timeout);
    let interval = idle.as_secs().div_ceil(MAX_PROBES);
    let probes = TcpKeepalive::new()
        .with_time(idle)
        .with_interval(Duration::from_secs(interval))
        .with_retries(idle.as_secs().div_ceil(interval) as u32);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&probes)
}

/// Like [`tune`], unless the socket has those options already.
pub(super) fn retune(socket: SockRef<'_>, peer_timeout: Duration) -> io::Result<()> {
    match socket.tcp_keepalive_time()? == idle_time(peer_timeout) {
        true => Ok(()),
        false => tune(socket, peer_timeout),
    }
}

/// The silence before the first probe. The probes then last as long again.
fn idle_time(peer_timeout: Duration) -> Duration {
    Duration::from_secs(peer_timeout.as_secs().div_ceil(2))
}

/// The most that Linux allows.
const MAX_PROBES: u64 = 127;
