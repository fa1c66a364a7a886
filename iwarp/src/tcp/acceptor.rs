//! A listening socket, and the clients that have yet to send their Request.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use mio::{Interest, Token, net::TcpListener};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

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
    /// By token. Tokens only rise, so the first is the oldest and has the nearest deadline.
    pending: BTreeMap<usize, (Greeting, Instant)>,
    last_token: usize,
    stirred: Vec<usize>,
    greeted: VecDeque<Incoming>,
}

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
        match self.socket.accept() {
            Ok((socket, peer)) => {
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
                // Dropping a dawdler frees a descriptor for someone who may mean it.
                _ if self.drop_oldest(&error) => {}
                _ => {
                    tracing::warn!(%error, "cannot accept for now");
                    self.readable = false;
                    io.set_alarm(io.now() + BACKOFF);
                }
            },
        }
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
        if self.pending.len() >= self.config.max_pending {
            self.drop_oldest(&"too many clients have yet to send their Request");
        }
        self.last_token += 1;
        let token = Token(self.last_token);
        if let Some(Err(error)) =
            greeting.stream.socket().map(|it| io.register(it, token, Interest::READABLE))
        {
            return dropped(&greeting, &error);
        }
        let deadline = io.now() + self.config.protocol.startup_timeout;
        io.set_alarm(deadline);
        self.pending.insert(token.0, (greeting, deadline));
    }

    fn drop_oldest(&mut self, why: &dyn std::fmt::Display) -> bool {
        self.pending.pop_first().map(|(_, (greeting, _))| dropped(&greeting, why)).is_some()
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
            if let Some((greeting, deadline)) = self.pending.remove(&token)
                && let Some(greeting) = self.advance(io, greeting, true)
            {
                self.pending.insert(token, (greeting, deadline));
            }
        }
        if let Some(now) = io.take_alarm() {
            self.readable = true;
            while let Some((_, &(_, deadline))) = self.pending.first_key_value() {
                if deadline > now {
                    io.set_alarm(deadline);
                    break;
                }
                self.drop_oldest(&Error::TimedOut(Wait::Request));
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
