//! One side connection, and the iWARP connections that it has asked for.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::AsFd,
    rc::Rc,
    time::{Duration, Instant},
};

use iwarp_verbs_sys::*;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{
    connection::{Connection, Phase},
    protocol::{Answer, Link, Request, Setup, Work},
    verbs::{Channel, Event, Id},
};

pub(super) struct Session {
    link: Link,
    /// The two ends of the side connection, which are the only addresses that the device is given.
    local: SocketAddr,
    suite: SocketAddr,
    channel: Rc<Channel>,
    listener: Option<(Id, Setup)>,
    /// The newest is last.
    connections: Vec<Connection>,
    /// The latest event of an identifier that is not yet a connection.
    resolution: Option<Event>,
    timeout: Duration,
}

/// The most that have not ended.
const MAX_CONNECTIONS: usize = 8;

/// The scratch memory of all its connections.
const MAX_MEMORY: usize = 1 << 20;

/// How long the suite may be silent, and the longest wait that it can ask for.
const IDLE_LIMIT: Duration = Duration::from_secs(600);

/// How long one message may take to come or go.
const MESSAGE_TIME: Duration = Duration::from_secs(60);

impl Session {
    pub(super) fn new(library: &'static Functions, link: Link) -> io::Result<Self> {
        Ok(Self {
            local: at_port(link.stream().local_addr()?, 0),
            suite: at_port(link.stream().peer_addr()?, 0),
            link,
            channel: Channel::new(library)?,
            listener: None,
            connections: Vec::new(),
            resolution: None,
            timeout: MESSAGE_TIME,
        })
    }

    pub(super) fn run(mut self) -> io::Result<()> {
        let result = self.converse();
        self.listener = None;
        // Linux blocks or oopses if a queue pair goes while its driver is still in startup.
        while self.connections.iter().any(|it| it.phase() == Phase::Starting) {
            self.turn(false, IDLE_LIMIT)?;
        }
        result
    }

    fn converse(&mut self) -> io::Result<()> {
        loop {
            let start = Instant::now();
            while !self.turn(true, IDLE_LIMIT.saturating_sub(start.elapsed()))? {
                if start.elapsed() >= IDLE_LIMIT {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
            let request = match self.link.receive(MESSAGE_TIME) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
                request => request?,
            };
            let response = self.answer(request).map_err(|error| error.to_string());
            self.link.send(&response, MESSAGE_TIME)?;
        }
    }

    fn answer(&mut self, request: Request) -> io::Result<Answer> {
        let room = MAX_MEMORY.saturating_sub(self.connections.iter().map(Connection::memory).sum());
        Ok(match request {
            Request::Describe => Answer::Device(self.resolve(0)?.describe_device()?),
            Request::Listen(setup) => {
                let id = self.listen()?;
                let port = id.local_port();
                self.timeout = timeout_of(&setup);
                self.listener = Some((id, setup));
                Answer::Port(port)
            }
            Request::Connect(port, setup) => {
                self.make_room()?;
                self.timeout = timeout_of(&setup);
                let id = self.resolve(port)?;
                id.resolve_route()?;
                self.await_resolution(&id, RDMA_CM_EVENT_ROUTE_RESOLVED)?;
                self.connections.push(Connection::connect(id, &setup)?);
                Answer::None
            }
            Request::Established => Answer::Terms(self.settled(self.timeout)?.peer_terms()?),
            Request::Expose(bytes, rights) => {
                Answer::Exposed(self.newest()?.expose(&bytes, rights, room)?)
            }
            Request::ExposeWindow(bytes, rights) => {
                let place = self.settled(self.timeout)?.expose_window(&bytes, rights, room)?;
                if !self.wait(self.timeout, |it| it.newest().is_ok_and(|it| !it.is_binding()))? {
                    return Err(io::Error::other("the window's bind did not complete"));
                }
                place.map_or(Answer::None, Answer::Exposed)
            }
            Request::Revoke => Answer::Bytes(self.newest()?.revoke()?),
            Request::Post(work) => {
                // A device may keep its event back until the first FPDU, which the suite may send
                // only after this answer. So the work is put off rather than waited with.
                let is_receive = matches!(work, Work::Receive(_));
                let patience = if is_receive { Duration::ZERO } else { self.timeout / 4 };
                self.settled(patience)?.post(work, room)?;
                Answer::None
            }
            Request::Completion => {
                self.newest()?;
                self.wait(self.timeout, |it| it.newest().is_ok_and(|it| it.has_completion()))?;
                self.newest()?.next_completion().map_or(Answer::None, Answer::Completed)
            }
            Request::ErrorEvent => {
                self.newest()?.error_event()?.map_or(Answer::None, Answer::Event)
            }
            Request::Disconnect => {
                self.newest()?.disconnect();
                Answer::None
            }
        })
    }

    fn newest(&mut self) -> io::Result<&mut Connection> {
        self.connections.last_mut().ok_or_else(|| io::Error::other("there is no connection"))
    }

    /// The newest connection, once its startup is over or `timeout` has passed.
    fn settled(&mut self, timeout: Duration) -> io::Result<&mut Connection> {
        self.newest()?;
        self.wait(timeout, |it| it.newest().is_ok_and(|it| it.phase() != Phase::Starting))?;
        self.newest()
    }

    /// rdma_cm picks a port without regard to TCP's, which a software device shares.
    fn listen(&self) -> io::Result<Id> {
        let is_taken =
            |it: &io::Result<Id>| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse);
        let mut attempts = (0..8).map(|_| self.channel.listen(self.local));
        attempts.find(|it| !is_taken(it)).unwrap_or_else(|| Err(ErrorKind::AddrInUse.into()))
    }

    /// An identifier on the device that leads to `port` of the suite's host.
    fn resolve(&mut self, port: u16) -> io::Result<Id> {
        let attempt = self
            .channel
            .resolve(self.local, at_port(self.suite, port))
            .and_then(|id| self.await_resolution(&id, RDMA_CM_EVENT_ADDR_RESOLVED).map(|()| id));
        attempt.map_err(|error| {
            let (from, to) = (self.local.ip(), self.suite.ip());
            io::Error::other(format!("no RDMA device leads from {from} to {to}: {error}"))
        })
    }

    fn await_resolution(&mut self, id: &Id, kind: u32) -> io::Result<()> {
        self.resolution = None;
        self.wait(MESSAGE_TIME, |it| it.resolution.as_ref().is_some_and(|event| event.is_for(id)))?;
        match self.resolution.take().filter(|event| event.is_for(id)) {
            Some(event) if event.kind == kind => Ok(()),
            Some(event) => Err(io::Error::other(event.summary)),
            None => Err(ErrorKind::TimedOut.into()),
        }
    }

    /// Serves the device until `done` holds, and gives whether it does. A suite that goes away, or
    /// speaks out of turn, ends the wait.
    fn wait(&mut self, timeout: Duration, done: impl Fn(&mut Self) -> bool) -> io::Result<bool> {
        let start = Instant::now();
        while !done(self) {
            let left = timeout.saturating_sub(start.elapsed());
            if self.turn(true, left)? || left.is_zero() {
                return Ok(done(self));
            }
        }
        Ok(true)
    }

    /// Sleeps until something happens, and deals with what the device has for us. If `heeds_suite`,
    /// gives whether the side connection is readable.
    fn turn(&mut self, heeds_suite: bool, timeout: Duration) -> io::Result<bool> {
        let sources = (heeds_suite.then(|| self.link.stream().as_fd()).into_iter())
            .chain([self.channel.as_fd()])
            .chain(self.connections.iter().map(AsFd::as_fd));
        let mut fds = Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let millis = timeout.as_micros().div_ceil(1000);
        match poll(&mut fds, PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let readable = heeds_suite && fds[0].any() != Some(false);
        // A bounded number, so that a stream of Requests cannot keep the suite waiting.
        for _ in 0..4 * MAX_CONNECTIONS {
            let Some(event) = self.channel.next_event()? else { break };
            self.dispatch(event);
        }
        self.connections.iter_mut().try_for_each(Connection::take_completions)?;
        Ok(readable)
    }

    fn dispatch(&mut self, mut event: Event) {
        if let Some(id) = event.child.take() {
            // The suite sees this as a Reply that does not come, or one that rejects.
            if let Err(error) = self.respond(id, event) {
                tracing::info!(%error, "a Request was not accepted");
            }
        } else if let Some(at) = self.connections.iter().position(|it| event.is_for(it.id())) {
            match event.kind {
                // TCP may stay open for as long as the identifier does.
                RDMA_CM_EVENT_REJECTED if !self.connections[at].is_directed() => {
                    drop(self.connections.remove(at))
                }
                _ => self.connections[at].handle(event),
            }
        } else {
            self.resolution = Some(event);
        }
    }

    fn respond(&mut self, id: Id, request: Event) -> io::Result<()> {
        let from_suite = id.peer().is_some_and(|it| it.ip().to_canonical() == self.suite.ip());
        let admitted = from_suite && self.make_room().is_ok();
        match self.listener.as_ref().filter(|_| admitted) {
            None => id.reject(&[]),
            Some((_, setup)) if setup.rejects => id.reject(&setup.private_data),
            Some((_, setup)) => {
                self.connections.push(Connection::accept(id, setup, request.terms)?);
                Ok(())
            }
        }
    }

    fn make_room(&mut self) -> io::Result<()> {
        self.connections.retain(|it| it.phase() != Phase::Ended);
        match self.connections.len() {
            ..MAX_CONNECTIONS => Ok(()),
            _ => Err(io::Error::other("too many connections")),
        }
    }
}

fn timeout_of(setup: &Setup) -> Duration {
    Duration::from_millis(setup.timeout.into()).min(IDLE_LIMIT)
}

/// `address` with another port, and as IPv4 if that is what it stands for.
fn at_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address.set_port(port);
    address
}
