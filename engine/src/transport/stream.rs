//! The byte stream under a connection.

use std::{
    fmt,
    io::{self, ErrorKind, IoSlice, Read, Write},
    net::{Shutdown, SocketAddr, TcpStream},
    time::Duration,
};

use iwarp_rdmap::Delivery;
use nix::libc::{EINPROGRESS, MSG_MORE, MSG_NOSIGNAL};
use socket2::SockRef;

use super::{
    info::Info,
    options::{retune, tune},
};
#[cfg(feature = "pcap")]
use crate::tap::{Direction, Flow, Tap};
use crate::{
    fork::Hangup,
    shard::{Interest, Registration},
};

/// One end of a byte stream that stands in for TCP.
///
/// Reads and writes must not block: they fail with `WouldBlock`, and are tried again at each turn.
/// Dropping it is the closing of the socket.
pub trait Transport: Read + Write + Send {
    /// Ends the outgoing half.
    fn shutdown(&mut self);

    /// The segment size that FPDUs must fit.
    fn mss(&self) -> usize;

    /// This end's address, and the other's.
    fn addresses(&self) -> (SocketAddr, SocketAddr);
}

/// A TCP stream that MPA has handed back after a rejection.
#[derive(Debug)]
pub struct Reclaimed {
    /// The stream, in blocking mode.
    pub stream: TcpStream,
    /// What was read from it beyond the startup frame.
    pub unread: Vec<u8>,
}

/// A non-blocking byte stream.
pub struct ByteStream {
    peer: SocketAddr,
    /// Dropped before the socket.
    hangup: Option<Hangup>,
    socket: Socket,
    /// Bytes to send before the segment size is looked up again, and the interval after that.
    until_mss: usize,
    mss_interval: usize,
    #[cfg(feature = "pcap")]
    flow: Option<Box<Flow>>,
}

enum Socket {
    Tcp(TcpStream),
    Simulated(Box<dyn Transport>),
}

/// What one read gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Input {
    /// So many bytes, and there are no more until the next edge.
    All(usize),
    /// So many bytes, and there may be more.
    Part(usize),
    Empty,
    /// The peer's FIN.
    End,
}

/// The kernel raises the segment size as the peer's window opens, and lowers it with the path MTU.
/// So it is looked up often at first, and then at the second of these intervals.
const FIRST_MSS_INTERVAL: usize = 4096;
const MSS_INTERVAL: usize = 4 << 20;

impl ByteStream {
    /// Starts to connect. A failure may show only in the first read or write.
    pub(crate) fn dial(socket: socket2::Socket, peer: SocketAddr) -> io::Result<Self> {
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(EINPROGRESS) => Err(error),
            _ => Ok(Self::tcp(socket.into(), peer)),
        }
    }

    /// Takes over the application's stream.
    pub fn adopt(socket: TcpStream, peer_timeout: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        tune(SockRef::from(&socket), peer_timeout)?;
        let peer = socket.peer_addr()?;
        Ok(Self::tcp(socket, peer))
    }

    /// A stream for a [simulated](crate::Shard::simulated) shard.
    pub fn simulated(transport: Box<dyn Transport>) -> Self {
        Self::new(transport.addresses().1, Socket::Simulated(transport))
    }

    pub(crate) fn tcp(socket: TcpStream, peer: SocketAddr) -> Self {
        Self { hangup: Some(Hangup::of(&socket)), ..Self::new(peer, Socket::Tcp(socket)) }
    }

    fn new(peer: SocketAddr, socket: Socket) -> Self {
        Self {
            peer,
            hangup: None,
            socket,
            until_mss: 0,
            mss_interval: FIRST_MSS_INTERVAL,
            #[cfg(feature = "pcap")]
            flow: None,
        }
    }

    /// Records the stream from here on, behind `read`: what it has yielded so far. This end `sends` one of
    /// the two startup frames.
    #[cfg(feature = "pcap")]
    pub(crate) fn tap(
        &mut self,
        tap: Option<&Tap>,
        sends: iwarp_rdmap::mpa::FrameKind,
        read: &[u8],
    ) {
        if let (Some(tap), Some(local)) = (tap, self.local_addr()) {
            let mut flow =
                tap.flow(local, self.peer, sends == iwarp_rdmap::mpa::FrameKind::Request);
            flow.record(Direction::Received, read);
            self.flow = Some(Box::new(flow));
        }
    }

    pub(crate) fn socket(&self) -> Option<&TcpStream> {
        match &self.socket {
            Socket::Tcp(socket) => Some(socket),
            Socket::Simulated(_) => None,
        }
    }

    /// Has the task of `registration` hear of the stream's edges, as its descriptor number `source`.
    pub(crate) fn watch(&self, registration: &Registration, source: u32) -> io::Result<()> {
        self.socket()
            .map_or(Ok(()), |socket| registration.watch(socket, source, Interest::ReadWrite))
    }

    pub(crate) fn unwatch(&self, registration: &Registration) {
        self.socket().inspect(|socket| registration.unwatch(socket));
    }

    /// Closes a socket that is watched.
    pub(crate) fn close(self, registration: &Registration) {
        self.unwatch(registration);
    }

    /// Gives a socket that has its listener's options another `peer_timeout`, if that differs.
    pub(crate) fn retune(&self, peer_timeout: Duration) -> io::Result<()> {
        self.socket().map_or(Ok(()), |socket| retune(SockRef::from(socket), peer_timeout))
    }

    pub(crate) fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        match &self.socket {
            Socket::Tcp(socket) => socket.local_addr().ok(),
            Socket::Simulated(transport) => Some(transport.addresses().0),
        }
    }

    /// The segment size, if it is time to look again.
    #[inline]
    pub(crate) fn refresh_mss(&mut self) -> Option<usize> {
        if self.until_mss > 0 {
            return None;
        }
        (self.until_mss, self.mss_interval) =
            (self.mss_interval, MSS_INTERVAL.min(2 * self.mss_interval));
        match &self.socket {
            Socket::Tcp(socket) => SockRef::from(socket).tcp_mss().ok().map(|mss| mss as usize),
            Socket::Simulated(transport) => Some(transport.mss()),
        }
    }

    pub(crate) fn delivery(&self) -> Option<Delivery> {
        Some(Info::of(self.socket()?)?.delivery())
    }

    /// The time since the handshake, for a connection on which this end has sent nothing.
    pub(crate) fn age(&self) -> Duration {
        self.socket().and_then(Info::of).map(|info| info.age()).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> io::Result<Input> {
        let len = attempt(|| match &mut self.socket {
            Socket::Tcp(socket) => socket.read(buffer),
            Socket::Simulated(transport) => transport.read(buffer),
        })?;
        #[cfg(feature = "pcap")]
        match (&mut self.flow, len) {
            (Some(flow), Some(0)) => flow.finish(Direction::Received),
            (Some(flow), Some(len)) => flow.record(Direction::Received, &buffer[..len]),
            _ => {}
        }
        Ok(match len {
            None => Input::Empty,
            Some(0) => Input::End,
            // TCP gives all that it has.
            Some(len) if len < buffer.len() => Input::All(len),
            Some(len) => Input::Part(len),
        })
    }

    /// Writes once, and gives how much there was room for. If `corked`, the kernel keeps a last
    /// short segment back until the next write or [`push`](Self::push).
    #[inline]
    pub(crate) fn write(&mut self, slices: &[IoSlice<'_>], corked: bool) -> io::Result<usize> {
        let flags = MSG_NOSIGNAL | if corked { MSG_MORE } else { 0 };
        let len = attempt(|| match (&mut self.socket, slices) {
            (Socket::Tcp(socket), [one]) => SockRef::from(&*socket).send_with_flags(one, flags),
            (Socket::Tcp(socket), _) => {
                SockRef::from(&*socket).send_vectored_with_flags(slices, flags)
            }
            (Socket::Simulated(transport), _) => transport.write_vectored(slices),
        })?
        .unwrap_or(0);
        self.until_mss = self.until_mss.saturating_sub(len);
        #[cfg(feature = "pcap")]
        if let Some(flow) = &mut self.flow {
            slices.iter().fold(len, |left, slice| {
                flow.record(Direction::Sent, &slice[..slice.len().min(left)]);
                left.saturating_sub(slice.len())
            });
        }
        Ok(len)
    }

    /// Sends what a write kept back.
    pub(crate) fn push(&self) {
        // Setting the option again is how Linux is asked. A dead socket shows in the next read.
        _ = self.socket().map(|socket| socket.set_nodelay(true));
    }

    pub(crate) fn shutdown(&mut self) {
        match &mut self.socket {
            // If the connection is gone already, the next read says so.
            Socket::Tcp(socket) => _ = socket.shutdown(Shutdown::Write),
            Socket::Simulated(transport) => transport.shutdown(),
        }
        #[cfg(feature = "pcap")]
        if let Some(flow) = &mut self.flow {
            flow.finish(Direction::Sent);
        }
    }

    pub(crate) fn reclaim(self, unread: Vec<u8>) -> Option<Reclaimed> {
        std::mem::forget(self.hangup);
        let Socket::Tcp(stream) = self.socket else {
            return None;
        };
        stream.set_nonblocking(false).ok()?;
        Some(Reclaimed { stream, unread })
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.peer).finish()
    }
}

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
