//! A listening socket, and the clients that have yet to send their Request.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use mio::{Interest, Token, net::TcpListener};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::resource::{Resource, getrlimit},
};

use super::{Greeting, Stream, stream};
use crate::{
    Config, Error, Incoming, Result, Wait,
    reactor::{Driven, Io},
};

pub(crate) struct Acceptor {
    socket: TcpListener,
    config: Config,
    /// The backlog may hold a client.
    readable: bool,
    /// The backlog waits for a pending client to leave.
    paused: bool,
    last_descriptor: u64,
    /// By token. Tokens only rise, so the first is the oldest and has the nearest deadline.
    pending: BTreeMap<usize, Pending>,
    last_token: usize,
    stirred: Vec<usize>,
    greeted: VecDeque<Incoming>,
}

struct Pending {
    greeting: Greeting,
    /// From when it may be dropped for another.
    grace_end: Instant,
    deadline: Instant,
}

/// The grace is the startup timeout divided by this. It runs from the handshake, so all in the
/// backlog use theirs up together, and silent ones hold up nobody for longer.
const GRACE_DIVISOR: u32 = 10;
/// This many pending clients, or more, leave the application a reserve of descriptors.
const CROWD: usize = 16;
const RESERVE: u64 = 128;

const SOCKET: Token = Token(0);
const ACCEPTS_PER_TURN: usize = 16;
/// How long to leave the backlog alone when descriptors or memory have run out.
const BACKOFF: Duration = Duration::from_millis(100);

impl Acceptor {
    pub(crate) fn bind(address: SocketAddr, config: &Config) -> Result<(Self, SocketAddr)> {
        let (socket, address) = listen(address, config)
            .map_err(|cause| Error::io(format_args!("listening on {address}"), cause))?;
        let acceptor = Self {
            socket,
            config: config.clone(),
            readable: false,
            paused: false,
            last_descriptor: 0,
            pending: BTreeMap::new(),
            last_token: SOCKET.0,
            stirred: Vec::new(),
            greeted: VecDeque::new(),
        };
        Ok((acceptor, address))
    }

    pub(crate) fn register(&self, io: &Io) -> io::Result<()> {
        io.register(&self.socket, SOCKET, Interest::READABLE)
    }

    pub(crate) fn pop(&mut self) -> Option<Incoming> {
        self.greeted.pop_front()
    }

    fn accept(&mut self, io: &mut Io) {
        let short = self.is_short_of_descriptors();
        if (short || self.pending.len() >= self.config.max_pending) && !self.make_room(io, short) {
            return;
        }
        match self.socket.accept() {
            Ok((socket, peer)) => {
                self.last_descriptor = socket.as_raw_fd() as u64;
                let greeting = Greeting::new(Stream::tcp(socket.into(), peer), &[]);
                if let Some(greeting) = self.advance(io, greeting, false) {
                    self.park(io, greeting);
                }
            }
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock => self.readable = false,
                ErrorKind::Interrupted | ErrorKind::ConnectionAborted => {}
                // Linux runs out of descriptors before it looks for a client.
                _ if !self.has_backlog() => self.readable = false,
                _ if self.make_room(io, true) => {}
                _ => {
                    tracing::warn!(%error, "cannot accept for now");
                    io.set_alarm(io.now() + BACKOFF);
                }
            },
        }
    }

    /// Whether a crowd of pending clients has come near the descriptors that the application needs
    /// to serve anyone. Linux gives out the lowest free one, so all below the last are in use.
    fn is_short_of_descriptors(&self) -> bool {
        self.pending.len() >= CROWD
            && getrlimit(Resource::RLIMIT_NOFILE)
                .is_ok_and(|(limit, _)| self.last_descriptor >= limit - RESERVE.min(limit / 2))
    }

    /// For a client in the backlog, drops the oldest pending one, or `all`, that has had its grace.
    /// If there is none, the backlog waits until there is, or one leaves.
    fn make_room(&mut self, io: &mut Io, all: bool) -> bool {
        let (before, now) = (self.pending.len(), io.now());
        if self.has_backlog() {
            while let Some((_, oldest)) = self.pending.first_key_value()
                && (all || self.pending.len() == before)
            {
                if oldest.grace_end > now {
                    io.set_alarm(oldest.grace_end);
                    break;
                }
                self.drop_oldest(io, &"it has yet to send its Request, and others are waiting");
            }
        }
        self.readable = self.pending.len() < before;
        self.paused = !self.readable;
        self.readable
    }

    fn has_backlog(&self) -> bool {
        let socket = PollFd::new(self.socket.as_fd(), PollFlags::POLLIN);
        poll(&mut [socket], PollTimeout::ZERO) != Ok(0)
    }

    /// Reads on, and gives the greeting back if it is still incomplete.
    fn advance(
        &mut self,
        io: &mut Io,
        mut greeting: Greeting,
        registered: bool,
    ) -> Option<Greeting> {
        match greeting.poll(&self.config) {
            Ok(None) => return Some(greeting),
            Ok(Some(request)) => {
                if let (true, Some(socket)) = (registered, greeting.stream.socket()) {
                    io.deregister(socket);
                }
                self.greeted.push_back(Incoming::new(greeting.finish(request), &self.config));
                io.changed = true;
            }
            Err(error) => dropped(&greeting, &error),
        }
        None
    }

    fn park(&mut self, io: &mut Io, greeting: Greeting) {
        self.last_token += 1;
        let token = Token(self.last_token);
        if let Some(Err(error)) =
            greeting.stream.socket().map(|it| io.register(it, token, Interest::READABLE))
        {
            return dropped(&greeting, &error);
        }
        let (now, timeout) = (io.now(), self.config.protocol.startup_timeout);
        let age = greeting.stream.info().map(|info| info.age()).unwrap_or_default();
        let (grace_end, deadline) =
            (now + (timeout / GRACE_DIVISOR).saturating_sub(age), now + timeout);
        io.set_alarm(deadline);
        self.pending.insert(token.0, Pending { greeting, grace_end, deadline });
    }

    /// Lets it in after all if its Request has come since the last event.
    fn drop_oldest(&mut self, io: &mut Io, why: &dyn std::fmt::Display) {
        if let Some((_, oldest)) = self.pending.pop_first()
            && let Some(greeting) = self.advance(io, oldest.greeting, true)
        {
            dropped(&greeting, why);
        }
    }
}

impl Driven for Acceptor {
    fn handle_event(&mut self, event: &mio::event::Event) {
        match event.token() {
            SOCKET => self.readable = true,
            Token(token) => self.stirred.push(token),
        }
    }

    fn run(&mut self, io: &mut Io) {
        while let Some(token) = self.stirred.pop() {
            let Some(pending) = self.pending.remove(&token) else { continue };
            match self.advance(io, pending.greeting, true) {
                Some(greeting) => _ = self.pending.insert(token, Pending { greeting, ..pending }),
                None => self.readable |= std::mem::take(&mut self.paused),
            }
        }
        if let Some(now) = io.take_alarm() {
            self.readable = true;
            while let Some((_, &Pending { deadline, .. })) = self.pending.first_key_value() {
                if deadline > now {
                    io.set_alarm(deadline);
                    break;
                }
                self.drop_oldest(io, &Error::TimedOut(Wait::Request));
            }
        }
        for _ in 0..ACCEPTS_PER_TURN.min(self.config.max_pending) {
            if self.readable {
                self.accept(io);
            }
        }
    }

    fn is_busy(&self) -> bool {
        self.readable
    }
}

fn listen(address: SocketAddr, config: &Config) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = stream::open(address, config.peer_timeout)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // The kernel cuts this down to its own limit.
    socket.listen(i32::MAX)?;
    let socket = TcpListener::from_std(socket.into());
    let address = socket.local_addr()?;
    Ok((socket, address))
}

fn dropped(greeting: &Greeting, why: &dyn std::fmt::Display) {
    tracing::info!(peer = %greeting.stream.peer, "dropped a client: {why}");
}
