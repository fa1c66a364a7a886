//! What is tested, and how a TCP connection to a foreign target is had.

use std::{
    fmt,
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use super::Role;

/// The implementation under test.
pub struct Target(pub(super) Kind);

pub(super) enum Kind {
    Own(Box<dyn Fn(TcpStream, Role) -> TcpStream + Send + Sync>),
    Responder(Vec<SocketAddr>),
    Initiator(TcpListener),
}

impl Target {
    /// This project's stack, in both roles, on loopback. The suite plays its ULP too.
    pub fn own() -> Self {
        Self::own_behind(|stream, _| stream)
    }

    /// Like [`own`](Self::own), with something in between. `relay` is given each connection to the
    /// stack and the stack's role, and returns the connection that the suite is to use.
    pub fn own_behind(
        relay: impl Fn(TcpStream, Role) -> TcpStream + Send + Sync + 'static,
    ) -> Self {
        Self(Kind::Own(Box::new(relay)))
    }

    /// A responder that runs `rping -s -P` at one of these addresses.
    pub fn responder(addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self(Kind::Responder(addresses.into_iter().collect()))
    }

    /// An initiator that runs `rping -c` against `listener`, over and over.
    pub fn initiator(listener: TcpListener) -> Self {
        Self(Kind::Initiator(listener))
    }

    /// Whether the target can be tested in `role`.
    pub fn plays(&self, role: Role) -> bool {
        match self.0 {
            Kind::Own(_) => true,
            Kind::Responder(_) => role == Role::Responder,
            Kind::Initiator(_) => role == Role::Initiator,
        }
    }

    pub(super) fn is_own(&self) -> bool {
        matches!(self.0, Kind::Own(_))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Own(_) => f.write_str("Own"),
            Kind::Responder(addresses) => f.debug_tuple("Responder").field(addresses).finish(),
            Kind::Initiator(listener) => f.debug_tuple("Initiator").field(listener).finish(),
        }
    }
}

/// Counts one open connection to the target, for as long as it lives.
pub(super) struct Lease<'a>(&'a AtomicUsize);

impl<'a> Lease<'a> {
    pub(super) fn new(open: &'a AtomicUsize) -> Self {
        open.fetch_add(1, Ordering::Relaxed);
        Self(open)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Connects, and keeps trying for `patience`: a server may be starting again.
pub(super) fn connect(addresses: &[SocketAddr], patience: Duration) -> Result<TcpStream, String> {
    let start = Instant::now();
    loop {
        let mut failure = "it has no address".to_owned();
        for address in addresses {
            match TcpStream::connect_timeout(address, patience) {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = format!("connecting to {address}: {error}"),
            }
        }
        if start.elapsed() >= patience {
            return Err(failure);
        }
        thread::sleep(TICK);
    }
}

/// Accepts a connection. A client that runs in a loop cannot come while it is `busy` with another
/// case, so that time does not count against `patience`.
pub(super) fn accept(
    listener: &TcpListener,
    patience: Duration,
    busy: impl Fn() -> bool,
    interrupted: fn() -> bool,
) -> Result<TcpStream, String> {
    let failed = |error: io::Error| format!("accepting a connection: {error}");
    // On Linux the read timeout bounds `accept` too.
    let socket = socket2::SockRef::from(listener);
    socket.set_read_timeout(Some(TICK)).map_err(failed)?;
    let mut start = Instant::now();
    loop {
        match listener.accept() {
            Ok((stream, _)) => return Ok(stream),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(failed(error)),
        }
        if interrupted() {
            return Err(failed(ErrorKind::Interrupted.into()));
        } else if busy() {
            start = Instant::now();
        } else if start.elapsed() >= patience {
            return Err(format!("no initiator connected for {patience:.0?}"));
        }
    }
}

pub(super) const TICK: Duration = Duration::from_millis(100);
