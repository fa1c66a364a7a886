//! An initiator's attempts to reach its peer, one address after another, and then where its port
//! mapper says.

use std::{
    io,
    net::SocketAddr,
    task::Poll,
    time::{Duration, Instant},
};

use socket2::Socket;

use crate::{
    cm::port_mapper::{Answer, Query},
    config::Config,
    queue_pair::Io,
    shard::Interest,
    transport::{open, prepare},
};

#[derive(Debug)]
pub(super) struct Dial {
    /// The addresses not yet tried, last first.
    others: Vec<SocketAddr>,
    /// How long an address may stay silent while there are others, and when the present one's time is up.
    share: Duration,
    share_end: Option<Instant>,
    source: Option<Source>,
    mapping: Mapping,
}

/// The one question to a port mapper. It comes last, so that no other address waits for it.
#[derive(Debug)]
enum Mapping {
    /// With the first address that refused, if one has.
    Unasked(Option<SocketAddr>),
    /// With the socket that the port mapper was told of.
    Asking(SocketAddr, Query, Socket),
    /// With that socket, until it is used.
    Asked(Option<Socket>),
}

/// What came of asking about an address that refused.
pub(super) enum Mapped {
    To(SocketAddr),
    Not(SocketAddr),
}

/// A local address that the application has chosen.
#[derive(Debug)]
struct Source {
    /// The socket for the first attempt. Later ones take after it.
    socket: Option<Socket>,
    address: SocketAddr,
    type_of_service: u32,
    /// How much longer a refusal is retried, and the next pause.
    patience: Duration,
    pause: Duration,
}

const FIRST_PAUSE: Duration = Duration::from_millis(1);

/// Enough for any host that is there, but for a lost SYN.
const MIN_SHARE: Duration = Duration::from_secs(1);

impl Dial {
    /// `addresses` share `timeout` among them.
    pub(super) fn new(mut addresses: Vec<SocketAddr>, timeout: Duration) -> Self {
        addresses.reverse();
        let share = (timeout / addresses.len().max(1) as u32).max(MIN_SHARE);
        Self {
            others: addresses,
            share,
            share_end: None,
            source: None,
            mapping: Mapping::Unasked(None),
        }
    }

    /// Has every attempt come from the address of `socket`, and refusals retried for `patience`.
    pub(super) fn set_source(&mut self, socket: Socket, patience: Duration) -> io::Result<()> {
        let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        let type_of_service = if address.is_ipv4() { socket.tos_v4() } else { socket.tclass_v6() };
        let (socket, type_of_service) = (Some(socket), type_of_service.unwrap_or(0));
        self.source =
            Some(Source { socket, address, type_of_service, patience, pause: FIRST_PAUSE });
        Ok(())
    }

    /// The socket for an attempt on `peer`.
    pub(super) fn socket(&mut self, peer: SocketAddr, config: &Config) -> io::Result<Socket> {
        let peer_timeout = config.peer_timeout;
        if let Mapping::Asked(socket) = &mut self.mapping
            && let Some(socket) = socket.take()
        {
            return Ok(socket);
        }
        let Some(Source { socket, address, type_of_service, .. }) = &mut self.source else {
            let socket = open(peer, peer_timeout)?;
            config
                .source
                .map(|source| socket.bind(&SocketAddr::new(source, 0).into()))
                .transpose()?;
            return Ok(socket);
        };
        if let Some(socket) = socket.take() {
            return prepare(socket, peer, peer_timeout);
        }
        let socket = open(peer, peer_timeout)?;
        _ = match address {
            SocketAddr::V4(_) => socket.set_tos_v4(*type_of_service),
            SocketAddr::V6(_) => socket.set_tclass_v6(*type_of_service),
        };
        socket.set_reuse_address(true)?;
        socket.bind(&(*address).into()).map(|()| socket)
    }

    /// Plans another attempt on `peer`, which has refused, unless patience has run out.
    pub(super) fn retry(&mut self, peer: SocketAddr, now: Instant) -> bool {
        let Some(source) = self.source.as_mut().filter(|it| !it.patience.is_zero()) else {
            return false;
        };
        let pause = source.pause.min(source.patience);
        (source.patience, source.pause) = (source.patience - pause, 2 * pause);
        self.others.push(peer);
        self.share_end = Some(now + pause);
        true
    }

    pub(super) fn note_refusal(&mut self, peer: SocketAddr) {
        if let Mapping::Unasked(first) = &mut self.mapping {
            first.get_or_insert(peer);
        }
    }

    pub(super) fn has_question(&self) -> bool {
        matches!(self.mapping, Mapping::Unasked(Some(_)))
    }

    /// Asks the port mapper about the first address that refused. `None` means that it was not asked.
    pub(super) fn ask(&mut self, config: &Config, io: &Io<'_>) -> Option<()> {
        let Mapping::Unasked(Some(peer)) = self.mapping else { return None };
        self.mapping = Mapping::Asked(None);
        let socket = self.socket(peer, config).ok()?;
        let query = Query::for_dial(&socket, peer)?;
        io.registration.watch(&query, 0, Interest::Read).ok()?;
        self.share_end = Some(io.now() + Query::patience(config.protocol.startup_timeout));
        self.mapping = Mapping::Asking(peer, query, socket);
        Some(())
    }

    /// The port mapper's answer, once it is in or overdue.
    pub(super) fn poll_answer(&mut self, io: &Io<'_>) -> Option<Mapped> {
        let Mapping::Asking(_, query, _) = &self.mapping else { return None };
        let answer = match query.poll() {
            Poll::Ready(answer) => answer,
            Poll::Pending => {
                self.share_end.filter(|&end| end <= io.now()).map(|_| Answer::Nobody)?
            }
        };
        io.registration.unwatch(query);
        self.share_end = None;
        match (std::mem::replace(&mut self.mapping, Mapping::Asked(None)), answer) {
            (Mapping::Asking(mut peer, _, socket), Answer::Port(port)) => {
                self.mapping = Mapping::Asked(Some(socket));
                peer.set_port(port);
                Some(Mapped::To(peer))
            }
            (Mapping::Asking(peer, ..), _) => Some(Mapped::Not(peer)),
            _ => None,
        }
    }

    pub(super) fn next_address(&mut self) -> Option<SocketAddr> {
        self.others.pop()
    }

    pub(super) fn begin_attempt(&mut self, now: Instant) {
        self.share_end = now.checked_add(self.share).filter(|_| !self.others.is_empty());
    }

    /// When to give up the present address for the next.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.share_end
    }
}
