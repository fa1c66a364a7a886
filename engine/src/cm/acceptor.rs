//! A listening socket, and the clients that have yet to send their Request.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::{Duration, Instant},
};

use iwarp_rdmap::{self as rdmap, Wait};
use nix::{
    libc::{SOCK_CLOEXEC, SOCK_NONBLOCK},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::resource::{Resource, getrlimit},
};
use socket2::Socket;

use super::request::{Greeting, Request};
use crate::{
    config::Config,
    fork::Hangup,
    shard::{Events, Interest, Readiness, Registration},
    transport::{ByteStream, prepare},
};

pub(super) struct Acceptor {
    /// Absent once it is closed.
    socket: Option<Socket>,
    config: Arc<Config>,
    alarm: Option<Instant>,
    /// The backlog may hold a client.
    readable: bool,
    /// The backlog waits for a pending client to leave.
    paused: bool,
    last_descriptor: u64,
    /// By token. Tokens only rise, so the first is the oldest and has the nearest deadline.
    pending: BTreeMap<u64, Pending>,
    /// Its lower half is the number by which the shard knows the client.
    last_token: u64,
    requests: VecDeque<Request>,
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

/// Also the most Requests that wait for the application before the backlog does.
const ACCEPTS_PER_TURN: usize = 16;
/// How long to leave the backlog alone when descriptors or memory have run out.
const BACKOFF: Duration = Duration::from_millis(100);

impl Acceptor {
    /// Listens on a socket that is bound.
    pub(super) fn new(socket: socket2::Socket, config: &Config) -> io::Result<(Self, SocketAddr)> {
        let address = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
        let socket = prepare(socket, address, config.peer_timeout)?;
        // Its connections inherit this, so that the next listener can bind past their TIME_WAIT.
        socket.set_reuse_address(true)?;
        // The kernel cuts this down to its own limit.
        socket.listen(i32::MAX)?;
        let acceptor = Self {
            socket: Some(socket),
            config: Arc::new(config.clone()),
            alarm: None,
            readable: false,
            paused: false,
            last_descriptor: 0,
            pending: BTreeMap::new(),
            last_token: 0,
            requests: VecDeque::new(),
        };
        Ok((acceptor, address))
    }

    pub(super) fn watch(&self, io: &Registration) -> io::Result<()> {
        self.socket.iter().try_for_each(|socket| io.watch(socket, 0, Interest::Read))
    }

    pub(super) fn pop(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    pub(super) fn has_request(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether [`run`](Self::run) has work without any event.
    pub(super) fn is_busy(&self) -> bool {
        self.readable && self.requests.len() < ACCEPTS_PER_TURN && self.socket.is_some()
    }

    pub(super) fn run(&mut self, events: &Events, io: &Registration) {
        self.readable |= events.readiness.intersects(Readiness::READABLE | Readiness::DEADLINE);
        for &source in &events.others {
            let token =
                self.last_token.wrapping_sub((self.last_token as u32).wrapping_sub(source).into());
            let Some(pending) = self.pending.remove(&token) else { continue };
            match self.advance(io, pending.greeting, true) {
                Some(greeting) => _ = self.pending.insert(token, Pending { greeting, ..pending }),
                None => self.readable |= std::mem::take(&mut self.paused),
            }
        }
        if events.readiness.contains(Readiness::DEADLINE) {
            self.alarm = None;
            let now = Instant::now();
            while let Some((_, &Pending { deadline, .. })) = self.pending.first_key_value() {
                if deadline > now {
                    self.set_alarm(io, deadline);
                    break;
                }
                self.drop_oldest(io, &rdmap::Error::TimedOut(Wait::Request));
            }
        }
        for _ in 0..ACCEPTS_PER_TURN.min(self.config.max_pending) {
            if self.is_busy() {
                self.accept(io);
            }
        }
    }

    /// Stops listening, and gives the Requests that nobody took.
    pub(super) fn close(&mut self, io: &Registration) -> VecDeque<Request> {
        if let Some(socket) = self.socket.take() {
            io.unwatch(&socket);
            // A forked child's copy would otherwise keep the port.
            drop(Hangup::of(&socket));
        }
        std::mem::take(&mut self.pending).into_values().for_each(|it| it.greeting.stream.close(io));
        std::mem::take(&mut self.requests)
    }

    /// Has the task run at `deadline`, unless it does sooner.
    fn set_alarm(&mut self, io: &Registration, deadline: Instant) {
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            self.alarm = Some(deadline);
            io.set_deadline(self.alarm);
        }
    }

    fn accept(&mut self, io: &Registration) {
        let short = self.is_short_of_descriptors();
        if (short || self.pending.len() >= self.config.max_pending) && !self.make_room(io, short) {
            return;
        }
        let Some(listening) = &self.socket else { return };
        match listening.accept4(SOCK_NONBLOCK | SOCK_CLOEXEC) {
            Ok((socket, peer)) => {
                self.last_descriptor = socket.as_raw_fd() as u64;
                let Some(peer) = peer.as_socket() else { return };
                let greeting =
                    Greeting::new(ByteStream::tcp(socket.into(), peer), &[], self.config.clone());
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
                    tracing::warn!(target: "iwarp", %error, "cannot accept for now");
                    self.set_alarm(io, Instant::now() + BACKOFF);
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
    fn make_room(&mut self, io: &Registration, all: bool) -> bool {
        let (before, now) = (self.pending.len(), Instant::now());
        if self.has_backlog() {
            while let Some((_, oldest)) = self.pending.first_key_value()
                && (all || self.pending.len() == before)
            {
                if oldest.grace_end > now {
                    let grace_end = oldest.grace_end;
                    self.set_alarm(io, grace_end);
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
        let socket =
            self.socket.as_ref().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        socket.is_some_and(|socket| poll(&mut [socket], PollTimeout::ZERO) != Ok(0))
    }

    /// Reads on, and gives the greeting back if it is still incomplete.
    fn advance(
        &mut self,
        io: &Registration,
        greeting: Greeting,
        watched: bool,
    ) -> Option<Greeting> {
        let peer = greeting.stream.peer_addr();
        match greeting.poll() {
            Ok(Err(greeting)) => return Some(greeting),
            Ok(Ok(request)) => {
                request.stream().filter(|_| watched).inspect(|stream| stream.unwatch(io));
                self.requests.push_back(request);
            }
            Err(error) => dropped(peer, &error),
        }
        None
    }

    fn park(&mut self, io: &Registration, greeting: Greeting) {
        // Number 0 is the listening socket's.
        self.last_token += 1 + u64::from(self.last_token as u32 == u32::MAX);
        let token = self.last_token;
        if let Some(Err(error)) =
            greeting.stream.socket().map(|it| io.watch(it, token as u32, Interest::Read))
        {
            return dropped(greeting.stream.peer_addr(), &error);
        }
        let (now, timeout) = (Instant::now(), self.config.protocol.startup_timeout);
        let age = greeting.stream.age();
        let (grace_end, deadline) =
            (now + (timeout / GRACE_DIVISOR).saturating_sub(age), now + timeout);
        self.set_alarm(io, deadline);
        self.pending.insert(token, Pending { greeting, grace_end, deadline });
    }

    /// Lets it in after all if its Request has come since the last event.
    fn drop_oldest(&mut self, io: &Registration, why: &dyn std::fmt::Display) {
        if let Some((_, oldest)) = self.pending.pop_first()
            && let Some(greeting) = self.advance(io, oldest.greeting, true)
        {
            dropped(greeting.stream.peer_addr(), why);
            greeting.stream.close(io);
        }
    }
}

fn dropped(peer: SocketAddr, why: &dyn std::fmt::Display) {
    tracing::info!(target: "iwarp", %peer, "dropped a client: {why}");
}
