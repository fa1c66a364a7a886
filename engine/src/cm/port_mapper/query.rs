//! Asking another host's port mapper.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    task::Poll,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, Socket, Type};

use super::message::{Datagram, Kind, Message, PORT};
use crate::transport::route_source;

/// A request that has been sent, once.
#[derive(Debug)]
pub(crate) struct Query {
    /// It is not connected, since a host with several addresses may answer from another.
    socket: UdpSocket,
    handle: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// The listener is on this port. The address that comes with it is ignored, so that nobody can
    /// send the initiator to a third host.
    Port(u16),
    NotMapped,
    /// The host has no port mapper, or it was silent.
    Nobody,
}

/// The most stray datagrams that are skipped in one look. A flood can spoil a query, but not prolong it.
const MAX_STRAYS: usize = 16;

/// Connects to `peer`, or to the port that its host has mapped it to. Blocks for up to `timeout` for each
/// of the two attempts, and for a tenth of it for the port mapper.
pub fn connect(peer: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let refusal = match TcpStream::connect_timeout(&peer, timeout) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => error,
        result => return result,
    };
    follow_mapping(peer, timeout)?.ok_or(refusal)
}

/// Like [`connect`], but asks first. That is for a port that rdma_cm chose, where the host's TCP may have
/// another listener.
pub fn connect_mapped(peer: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    follow_mapping(peer, timeout)?.map_or_else(|| TcpStream::connect_timeout(&peer, timeout), Ok)
}

/// Whether the host of `peer` has a port mapper. Blocks for up to a tenth of `startup_timeout`.
pub fn is_present(peer: SocketAddr, startup_timeout: Duration) -> bool {
    // Port 0 is never mapped, so the daemon keeps no record of the question.
    let query = route_source(peer).and_then(|source| Query::send(source, at_port(peer, 0), PORT));
    query.is_ok_and(|query| query.wait(Query::patience(startup_timeout)) != Answer::Nobody)
}

impl Query {
    /// Asks where `socket` is to connect in place of `peer`, if that is on another host. Binds the
    /// socket, since the peer's kernel keeps a record until a connection comes from the port named.
    pub(crate) fn for_dial(socket: &Socket, peer: SocketAddr) -> Option<Self> {
        let (peer_ip, mut source) = (peer.ip().to_canonical(), route_source(peer).ok()?);
        if peer_ip.is_loopback()
            || peer_ip.is_unspecified()
            || source.ip().to_canonical() == peer_ip
        {
            return None;
        }
        let local = || socket.local_addr().ok()?.as_socket();
        if local()?.port() == 0 {
            socket.bind(&source.into()).ok()?;
        }
        source = local()
            .map(|it| if it.ip().is_unspecified() { at_port(source, it.port()) } else { it })?;
        Self::send(source, peer, PORT).ok()
    }

    /// How long an answer is waited for.
    pub(crate) fn patience(startup_timeout: Duration) -> Duration {
        startup_timeout / 10
    }

    /// Never blocks.
    pub(crate) fn poll(&self) -> Poll<Answer> {
        let mut datagram: Datagram = [0; _];
        for _ in 0..MAX_STRAYS {
            let (len, from) = match self.socket.recv_from(&mut datagram) {
                Ok(received) => received,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                Err(_) => break,
            };
            match Message::parse(&datagram[..len]).filter(|it| it.handle == self.handle) {
                Some(accept @ Message { kind: Kind::Accept, .. }) => {
                    _ = self
                        .socket
                        .send_to(&Message { kind: Kind::Ack, ..accept }.to_bytes(), from);
                    return Poll::Ready(Answer::Port(accept.accepting.port()));
                }
                Some(Message { kind: Kind::Reject, .. }) => return Poll::Ready(Answer::NotMapped),
                _ => {}
            }
        }
        Poll::Ready(Answer::Nobody)
    }

    pub(super) fn send(
        connecting: SocketAddr,
        accepting: SocketAddr,
        port: u16,
    ) -> io::Result<Self> {
        let [connecting, accepting] = [connecting, accepting].map(canonical);
        let any = match accepting {
            SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.set_nonblocking(true)?;
        // So that a host with no port mapper says so at once.
        match any {
            IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
            IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
        }
        let handle = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let request = Message { kind: Kind::Request, handle, connecting, accepting };
        socket.send_to(&request.to_bytes(), at_port(accepting, port))?;
        Ok(Self { socket, handle })
    }

    pub(super) fn wait(&self, limit: Duration) -> Answer {
        let start = Instant::now();
        loop {
            match (self.poll(), limit.checked_sub(start.elapsed())) {
                (Poll::Ready(answer), _) => return answer,
                (Poll::Pending, None) => return Answer::Nobody,
                (Poll::Pending, Some(left)) => {
                    let left =
                        PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX);
                    _ = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], left);
                }
            }
        }
    }
}

impl AsFd for Query {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn follow_mapping(peer: SocketAddr, timeout: Duration) -> io::Result<Option<TcpStream>> {
    let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
    let answer = Query::for_dial(&socket, peer).map(|query| query.wait(Query::patience(timeout)));
    let Some(Answer::Port(port)) = answer else { return Ok(None) };
    socket.connect_timeout(&at_port(peer, port).into(), timeout).map(|()| Some(socket.into()))
}

fn at_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// An IPv4 address as such. Any other keeps its scope.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(120);

    /// A query about port 7174, and a stand-in for the daemon that has its request.
    fn asked() -> (Query, UdpSocket, Vec<u8>) {
        let daemon = UdpSocket::bind("127.0.0.1:0").unwrap();
        daemon.set_read_timeout(Some(PATIENCE)).unwrap();
        let [from, to] = [0x1234, 7174].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
        let query = Query::send(from, to, daemon.local_addr().unwrap().port()).unwrap();
        let mut request = vec![0; 100];
        let (len, client) = daemon.recv_from(&mut request).unwrap();
        daemon.connect(client).unwrap();
        request.truncate(len);
        (query, daemon, request)
    }

    #[test]
    fn only_the_answer_to_this_request_counts_and_is_acknowledged() {
        let (query, daemon, request) = asked();
        assert_eq!(request[..8], [0x04, 0, 0x12, 0x34, 0x1c, 0x06, 0x12, 0x34]);
        assert_eq!(request[16..], [[127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]; 3].concat());
        let accept = |port: u8| [&[0x14, 0, 0, 0, 0, port], &request[6..48]].concat();
        let mut other_handle = accept(1);
        other_handle[15] ^= 1;
        for datagram in [other_handle, accept(2)[..47].to_vec(), request.clone(), accept(3)] {
            daemon.send(&datagram).unwrap();
        }
        assert_eq!(query.wait(PATIENCE), Answer::Port(3));
        let mut ack = [0; 100];
        let len = daemon.recv(&mut ack).unwrap();
        assert_eq!(ack[..len], [&[0x24], &accept(3)[1..]].concat());
    }

    #[test]
    fn silence_and_a_closed_port_mean_that_nobody_is_there() {
        let (query, daemon, _) = asked();
        assert_eq!(query.wait(Duration::from_millis(1)), Answer::Nobody);
        // Being connected, it takes datagrams from no other socket.
        let address = daemon.local_addr().unwrap();
        assert_eq!(
            Query::send(address, address, address.port()).unwrap().wait(Duration::MAX),
            Answer::Nobody
        );
    }

    #[test]
    fn this_host_is_not_asked() {
        for peer in ["127.0.0.1:1", "127.0.0.2:1", "0.0.0.0:1"] {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            assert!(Query::for_dial(&socket, peer.parse().unwrap()).is_none(), "{peer}");
        }
    }
}
