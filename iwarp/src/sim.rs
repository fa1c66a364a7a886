//! Hooks for running connections in memory, under a virtual clock.
//!
//! Everything above the socket is the same code as in production. The `iwarp-harness` crate builds
//! a seeded network on these hooks, and is what most tests want.

use std::{fmt, sync::Arc, time::Instant};

use iwarp_engine::{ByteStream, Caller, Greeting, Origin, Shard};
pub use iwarp_engine::{Clock, Transport};

pub use crate::simulation::{Entered, Network, Port, Simulation};
use crate::{
    config::Config, error::Result, incoming::Incoming, outgoing::Outgoing, queue::CompletionQueue,
};

/// Reads the Request from a [`Transport`].
pub struct Responder {
    greeting: Option<Greeting>,
    config: Config,
}

/// A queue with no thread, whose waits and deadlines go by `clock`.
pub fn queue(clock: Arc<dyn Clock>) -> Result<CompletionQueue> {
    CompletionQueue::on(Ok(Shard::simulated(clock)))
}

/// Drives the connections of a simulated `queue` once, and takes no completion. Gives the time by
/// which it should be driven again, even if no byte moves.
pub fn drive(queue: &CompletionQueue) -> Option<Instant> {
    let shard = &queue.0.waiting.shard;
    shard.poll(Caller::Polling);
    shard.next_turn()
}

/// Prepares an initiator on `transport`.
pub fn outgoing(
    transport: Box<dyn Transport>,
    queue: &CompletionQueue,
    config: &Config,
) -> Result<Outgoing> {
    Outgoing::over(Origin::Initiate(ByteStream::simulated(transport), Vec::new()), queue, config)
}

impl Responder {
    /// Starts to listen on `transport`.
    pub fn new(transport: Box<dyn Transport>, config: &Config) -> Self {
        let greeting =
            Greeting::new(ByteStream::simulated(transport), &[], Arc::new(config.engine.clone()));
        Self { greeting: Some(greeting), config: config.clone() }
    }

    /// The Request, once all of it has come. After that, and after an error, there is nothing more.
    pub fn poll(&mut self) -> Result<Option<Incoming>> {
        match self.greeting.take().map(Greeting::poll).transpose()? {
            Some(Ok(request)) => return Ok(Some(Incoming::new(request, &self.config))),
            Some(Err(greeting)) => self.greeting = Some(greeting),
            None => {}
        }
        Ok(None)
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
