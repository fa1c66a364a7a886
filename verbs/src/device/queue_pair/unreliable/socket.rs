//! A UD queue pair's socket, and when it is worth reading.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::Ordering::Relaxed,
};

use iwarp_engine::{Next, Readiness, Turn};
use socket2::{Domain, Type};

use crate::stats::Stats;

pub(super) struct Socket {
    udp: UdpSocket,
    local: SocketAddr,
    readable: bool,
    /// How many turns in a row have polled it since a datagram last came or went.
    idle_polls: Option<u32>,
}

/// The low byte of a UD queue pair's number. The rest is its port.
const INDEX: u32 = 0xff;
/// The kernel lowers this to `net.core.rmem_max`.
const RECEIVE_BUFFER: usize = 4 << 20;

/// A program may poll an idle UD queue beside a busy connection, as UCX does. After so many polls for
/// nothing, only one in [`IDLE_POLL_INTERVAL`] costs it a system call.
const EAGER_POLLS: u32 = 4096;
const IDLE_POLL_INTERVAL: u32 = 64;

impl Socket {
    pub(super) fn bind(address: IpAddr) -> io::Result<Self> {
        let address = SocketAddr::new(address, 0);
        let socket =
            socket2::Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
        socket.bind(&address.into())?;
        let udp = UdpSocket::from(socket);
        Ok(Self { local: udp.local_addr()?, udp, readable: false, idle_polls: None })
    }

    pub(super) fn address(&self) -> IpAddr {
        self.local.ip()
    }

    pub(super) fn number(&self) -> u32 {
        number_of(self.local)
    }

    /// Notes a run's events, and whether the socket is polled in it.
    pub(super) fn begin(&mut self, readiness: Readiness, turn: Turn) {
        self.readable |= readiness.contains(Readiness::READABLE);
        match turn {
            Turn::Call => {}
            Turn::Spinning(1) => {
                let polls = self.idle_polls.map_or(0, |polls| polls.wrapping_add(1));
                self.readable |= polls < EAGER_POLLS || polls.is_multiple_of(IDLE_POLL_INTERVAL);
                self.idle_polls = Some(polls);
            }
            // Epoll may not have been asked since the last poll.
            _ => self.readable |= self.idle_polls.take().is_some(),
        }
    }

    /// When to run again, if there is a use for input.
    pub(super) fn next(&self) -> Next {
        match (self.readable, self.idle_polls) {
            (true, _) => Next::Turn,
            (false, Some(_)) => Next::Poll,
            (false, None) => Next::Event,
        }
    }

    /// Takes a datagram, of which it gives the length and the sender.
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
        let received = self.readable.then(|| self.udp.recv_from(buffer).ok()).flatten();
        self.readable = received.is_some();
        let (len, from) = received?;
        self.note_traffic();
        Stats::get().bytes_received.fetch_add(len as u64, Relaxed);
        Some((len, SocketAddr::new(from.ip().to_canonical(), from.port())))
    }

    pub(super) fn send(&mut self, datagram: &[u8], to: IpAddr, number: u32) -> io::Result<()> {
        let port = u16::try_from(number >> 8).ok().filter(|_| number & INDEX == INDEX);
        let port = port.ok_or_else(|| io::Error::other("no UD queue pair has such a number"))?;
        let len = self.udp.send_to(datagram, (to, port))?;
        self.note_traffic();
        Stats::get().bytes_sent.fetch_add(len as u64, Relaxed);
        Ok(())
    }

    fn note_traffic(&mut self) {
        self.idle_polls = self.idle_polls.map(|_| 0);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

/// The number of the queue pair whose socket has `address`.
pub(super) fn number_of(address: SocketAddr) -> u32 {
    u32::from(address.port()) << 8 | INDEX
}
