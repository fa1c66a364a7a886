//! Hooks for running connections in memory, under a virtual clock.
//!
//! Everything above the socket is the same code as in production. The `iwarp-harness` crate builds
//! a seeded network on these hooks, and is what most tests want.

use std::{
    fmt,
    io::{Read, Write},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use crate::{
    CompletionQueue, Config, Incoming, Outgoing, Result,
    tcp::{Greeting, Origin, Stream},
};

/// Time and chance for a simulated queue.
pub trait Clock: Send + Sync {
    /// The present.
    fn now(&self) -> Instant;

    /// Called in place of sleeping, with the queue unlocked. It should let something happen, or
    /// else move the time on, but not beyond `until`.
    fn idle(&self, until: Option<Instant>);

    /// The key for a new connection's STags.
    fn key(&self) -> [u8; 16];
}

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

/// Reads the Request from a [`Transport`].
pub struct Responder {
    greeting: Option<Greeting>,
    config: Config,
}

/// A queue with no thread, whose waits and deadlines go by `clock`.
pub fn queue(clock: Arc<dyn Clock>) -> Result<CompletionQueue> {
    CompletionQueue::create(false, Some(clock))
}

/// Drives the connections of a simulated `queue` once, and takes no completion. Gives the time by
/// which it should be driven again, even if no byte moves.
pub fn drive(queue: &CompletionQueue) -> Option<Instant> {
    use crate::reactor::Driven;
    let mut locked = queue.reactor().lock();
    locked.turn();
    if locked.state.is_busy() { Some(locked.io.now()) } else { locked.io.deadline() }
}

/// Prepares an initiator on `transport`.
pub fn outgoing(
    transport: Box<dyn Transport>,
    queue: &CompletionQueue,
    config: &Config,
) -> Result<Outgoing> {
    Outgoing::over(Origin::Initiate(Stream::simulated(transport), Vec::new()), queue, config)
}

impl Responder {
    /// Starts to listen on `transport`.
    pub fn new(transport: Box<dyn Transport>, config: &Config) -> Self {
        let greeting = Greeting::new(Stream::simulated(transport), &[]);
        Self { greeting: Some(greeting), config: config.clone() }
    }

    /// The Request, once all of it has come. After that, and after an error, there is nothing more.
    pub fn poll(&mut self) -> Result<Option<Incoming>> {
        let Some(mut greeting) = self.greeting.take() else {
            return Ok(None);
        };
        let Some(request) = greeting.poll(&self.config)? else {
            self.greeting = Some(greeting);
            return Ok(None);
        };
        Ok(Some(Incoming::new(greeting.finish(request), &self.config)))
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
