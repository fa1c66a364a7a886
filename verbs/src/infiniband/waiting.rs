//! Matching connections to the queue pair that they name.

use std::net::{IpAddr, SocketAddr};

/// A queue pair, as a GID and a number name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// The address in its GID.
    pub address: IpAddr,
    /// Its number.
    pub number: u32,
}

/// The connections that have named one queue pair, until its program names one of their senders.
#[derive(Debug)]
pub struct Waiting<C>(Vec<(Endpoint, C)>);

/// How many connections wait for one queue pair.
pub const MAX_WAITING: usize = 4;

impl Endpoint {
    /// Where it listens.
    pub fn listener(self) -> SocketAddr {
        SocketAddr::new(self.address, (self.number >> 8) as u16)
    }

    /// Whether this end is the one that dials `peer`.
    pub fn dials(self, peer: Self) -> bool {
        self < peer
    }
}

impl<C> Waiting<C> {
    /// Adds a `connection`, and gives the one that makes way: an older one `from` the same queue pair,
    /// which has been reset since, or else the oldest.
    pub fn push(&mut self, from: Endpoint, connection: C) -> Option<C> {
        let displaced = self.take(from);
        self.0.push((from, connection));
        displaced.or_else(|| (self.0.len() > MAX_WAITING).then(|| self.0.remove(0).1))
    }

    /// The connection from `peer`.
    pub fn take(&mut self, peer: Endpoint) -> Option<C> {
        let index = self.0.iter().position(|(from, _)| *from == peer)?;
        Some(self.0.remove(index).1)
    }
}

impl<C> Default for Waiting<C> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QP {:#08x} at {}", self.number, self.listener())
    }
}
