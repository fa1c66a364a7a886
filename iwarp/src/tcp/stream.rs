//! The byte stream under a connection, and its socket options.

use std::{
    fmt,
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::Duration,
};

use mio::{Interest, Token};
use nix::libc::{EINPROGRESS, MSG_MORE, MSG_NOSIGNAL};
use socket2::{Domain, SockRef, TcpKeepalive, Type};

use super::info::Info;
use crate::{Config, Error, Result, reactor::Io, sim::Transport};

/// A TCP stream that MPA has handed back after a rejection.
#[derive(Debug)]
pub struct Reclaimed {
    /// The stream, in blocking mode.
    pub stream: TcpStream,
    /// What was read from it beyond the startup frame.
    pub unread: Vec<u8>,
}

/// A non-blocking byte stream.
pub(crate) struct Stream {
    pub(crate) peer: SocketAddr,
    socket: Socket,
    #[cfg(feature = "pcap")]
    flow: Option<Box<crate::Flow>>,
}

enum Socket {
    Tcp(TcpStream),
    Simulated(Box<dyn Transport>),
}

impl Stream {
    /// Starts to connect. A failure may show only in the first read or write.
    pub(super) fn dial(peer: SocketAddr, peer_timeout: Duration) -> io::Result<Self> {
        let socket = open(peer, peer_timeout)?;
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(EINPROGRESS) => Err(error),
            _ => Ok(Self::tcp(socket.into(), peer)),
        }
    }

    /// Takes over the application's stream.
    pub(crate) fn adopt(socket: TcpStream, config: &Config) -> Result<Self> {
        let peer = socket
            .set_nonblocking(true)
            .and_then(|()| tune(SockRef::from(&socket), config.peer_timeout))
            .and_then(|()| socket.peer_addr());
        let peer = peer.map_err(|cause| Error::io("taking over the TCP stream", cause))?;
        Ok(Self::tcp(socket, peer))
    }

    pub(crate) fn simulated(transport: Box<dyn Transport>) -> Self {
        Self::new(transport.addresses().1, Socket::Simulated(transport))
    }

    pub(super) fn tcp(socket: TcpStream, peer: SocketAddr) -> Self {
        Self::new(peer, Socket::Tcp(socket))
    }

    fn new(peer: SocketAddr, socket: Socket) -> Self {
        Self {
            peer,
            socket,
            #[cfg(feature = "pcap")]
            flow: None,
        }
    }

    /// Records the stream from here on, behind `read`: what it has yielded so far.
    #[cfg(feature = "pcap")]
    pub(super) fn tap(&mut self, tap: Option<&crate::Tap>, initiator: bool, read: &[u8]) {
        if let (Some(tap), Some(local)) = (tap, self.local_addr()) {
            let mut flow = tap.flow(local, self.peer, initiator);
            flow.record(crate::Direction::Received, read);
            self.flow = Some(Box::new(flow));
        }
    }

    pub(super) fn socket(&self) -> Option<&TcpStream> {
        match &self.socket {
            Socket::Tcp(socket) => Some(socket),
            Socket::Simulated(_) => None,
        }
    }

    pub(super) fn register(&self, io: &Io, token: Token) -> io::Result<()> {
        self.socket()
            .map_or(Ok(()), |it| io.register(it, token, Interest::READABLE | Interest::WRITABLE))
    }

    pub(super) fn deregister(&self, io: &Io) {
        self.socket().inspect(|socket| io.deregister(socket));
    }

    pub(super) fn local_addr(&self) -> Option<SocketAddr> {
        match &self.socket {
            Socket::Tcp(socket) => socket.local_addr().ok(),
            Socket::Simulated(transport) => Some(transport.addresses().0),
        }
    }

    pub(super) fn mss(&self) -> Option<usize> {
        match &self.socket {
            Socket::Tcp(socket) => SockRef::from(socket).tcp_mss().ok().map(|mss| mss as usize),
            Socket::Simulated(transport) => Some(transport.mss()),
        }
    }

    pub(super) fn info(&self) -> Option<Info> {
        Info::of(self.socket()?)
    }

    /// Reads once. `None` means that nothing is there yet, and zero the peer's FIN.
    #[inline]
    pub(super) fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let len = attempt(|| match &mut self.socket {
            Socket::Tcp(socket) => socket.read(buffer),
            Socket::Simulated(transport) => transport.read(buffer),
        })?;
        #[cfg(feature = "pcap")]
        match (&mut self.flow, len) {
            (Some(flow), Some(0)) => flow.finish(crate::Direction::Received),
            (Some(flow), Some(len)) => flow.record(crate::Direction::Received, &buffer[..len]),
            _ => {}
        }
        Ok(len)
    }

    /// Writes once, and gives how much there was room for. With `more`, the kernel keeps a last
    /// short segment back until the next write or [`push`](Self::push).
    #[inline]
    pub(super) fn write(&mut self, slices: &[IoSlice<'_>], more: bool) -> io::Result<usize> {
        let flags = MSG_NOSIGNAL | if more { MSG_MORE } else { 0 };
        let len = attempt(|| match (&mut self.socket, slices) {
            (Socket::Tcp(socket), [one]) => SockRef::from(&*socket).send_with_flags(one, flags),
            (Socket::Tcp(socket), _) => {
                SockRef::from(&*socket).send_vectored_with_flags(slices, flags)
            }
            (Socket::Simulated(transport), _) => transport.write_vectored(slices),
        })?
        .unwrap_or(0);
        #[cfg(feature = "pcap")]
        if let Some(flow) = &mut self.flow {
            slices.iter().fold(len, |left, slice| {
                flow.record(crate::Direction::Sent, &slice[..slice.len().min(left)]);
                left.saturating_sub(slice.len())
            });
        }
        Ok(len)
    }

    /// Sends what a write kept back.
    pub(super) fn push(&self) {
        // Setting the option again is how Linux is asked. A dead socket shows in the next read.
        _ = self.socket().map(|socket| socket.set_nodelay(true));
    }

    pub(super) fn shutdown(&mut self) {
        match &mut self.socket {
            // If the connection is gone already, the next read says so.
            Socket::Tcp(socket) => _ = socket.shutdown(Shutdown::Write),
            Socket::Simulated(transport) => transport.shutdown(),
        }
        #[cfg(feature = "pcap")]
        if let Some(flow) = &mut self.flow {
            flow.finish(crate::Direction::Sent);
        }
    }

    pub(super) fn reclaim(self, unread: Vec<u8>) -> Option<Reclaimed> {
        let Socket::Tcp(stream) = self.socket else {
            return None;
        };
        stream.set_nonblocking(false).ok()?;
        Some(Reclaimed { stream, unread })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.peer).finish()
    }
}

/// A socket that is to connect to `address`, or listen on it.
pub(super) fn open(address: SocketAddr, peer_timeout: Duration) -> io::Result<socket2::Socket> {
    let socket =
        socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    tune(SockRef::from(&socket), peer_timeout)?;
    // Loopback has no congestion, and a pacing algorithm such as BBR can fall to one segment for
    // each timer interrupt there. Reno does not pace, and any user may choose it.
    if address.ip().to_canonical().is_loopback() {
        _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// Sets the options of a connection's socket, or of a listening one, which passes them on.
fn tune(socket: SockRef<'_>, peer_timeout: Duration) -> io::Result<()> {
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

/// Gives a socket that has its listener's options another `peer_timeout`, if that differs.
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

#[inline]
fn attempt(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<Option<usize>> {
    loop {
        return match call() {
            Ok(len) => Ok(Some(len)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => Err(error),
        };
    }
}
