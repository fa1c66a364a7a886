//! This process's queue pairs, by number, and the connections that have outlived theirs.

use std::{
    collections::hash_map::Entry,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use iwarp_engine::{self as engine, PerProcess, Request};
use nix::Result;
use rustc_hash::FxHashMap;

use super::{
    link::Link,
    numbers::{Block, Numbers},
    pair::{QueuePair, Resources},
    path::listening,
};
use crate::{
    device::async_events::AsyncQueue,
    events::lock,
    infiniband::{
        waiting::Endpoint,
        wire::{Hello, HelloError},
    },
    report::say,
    settings::Settings,
};

/// How a peer can find a queue pair.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// Through its rdma_cm id alone, so that no port is opened for it.
    Id,
    /// By its number too.
    Number,
}

#[derive(Default)]
struct Registry {
    /// A number that is taken has no queue pair while that is being made.
    live: FxHashMap<u32, Option<Arc<QueuePair>>>,
    /// Some of these have yet to finish closing.
    destroyed: Vec<engine::QueuePair<Link>>,
    numbers: Numbers,
}

/// At exit, how long peers that have all our bytes are given to read them and close.
const PARTING: Duration = Duration::from_secs(1);

impl QueuePair {
    pub(crate) fn create(resources: Resources, reach: Reach) -> Result<Arc<Self>> {
        let (number, block) = registry().take_number(reach)?;
        let created = Self::new(number, block, resources);
        match &created {
            Ok(pair) => {
                pair.setup.domain.count_queue_pairs(1);
                registry().live.insert(number, Some(pair.clone()))
            }
            Err(_) => registry().live.remove(&number),
        };
        created
    }

    /// Ends it. Its connection goes on delivering what has completed.
    pub(crate) fn destroy(&self) {
        self.discard();
        let mut registry = registry();
        if registry.live.remove(&self.setup.number).is_some() {
            self.setup.domain.count_queue_pairs(-1);
            // Looking only when the list has doubled keeps the cost of each call constant.
            if registry.destroyed.len() == registry.destroyed.capacity() {
                registry.destroyed.retain(|pair| !is_finished(pair));
            }
            registry.destroyed.extend((!is_finished(&self.pair)).then(|| self.pair.clone()));
        }
    }
}

pub(crate) fn find(number: u32) -> Option<Arc<QueuePair>> {
    registry().live.get(&number)?.clone()
}

/// Destroys those of the context that has this queue of events.
pub(super) fn destroy_all_in(context: &Arc<AsyncQueue>) {
    live().iter().filter(|it| it.setup.async_events.go_to(context)).for_each(|it| it.destroy());
}

/// Closes every connection, and waits until that cannot lose completed work. The kernel would reset
/// a connection with unread input at exit, and drop what it had yet to send.
pub(crate) fn close_all() {
    live().iter().for_each(|pair| pair.destroy());
    let (closing, start) = (registry().destroyed.clone(), Instant::now());
    for pair in closing {
        let has_bytes = || pair.lock().is_some_and(|it| it.tcp.is_delivering());
        // The connection's own deadline ends the wait for a peer that takes nothing.
        while !is_finished(&pair) && (start.elapsed() < PARTING || has_bytes()) {
            let finished = || is_finished(&pair).then_some(());
            pair.shard().wait(pair.on_change(), Some(PARTING / 10), finished);
        }
    }
}

impl Registry {
    fn take_number(&mut self, reach: Reach) -> Result<(u32, Option<Arc<Block>>)> {
        loop {
            let (number, block) = match reach {
                Reach::Id => (self.numbers.next_unlisted(), None),
                Reach::Number => self.numbers.next_listed(route).map(|it| (it.0, Some(it.1)))?,
            };
            if let Entry::Vacant(entry) = self.live.entry(number) {
                entry.insert(None);
                return Ok((number, block));
            }
        }
    }
}

/// Gives a Request to the queue pair that it names, or rejects it.
fn route(request: Request) {
    let (address, port) =
        (request.peer_addr().ip().to_canonical(), request.local_addr().map(|it| it.port()));
    let refused = match Hello::parse(&request.frame().private_data) {
        Ok((Hello::Path { source, destination }, _)) => {
            match find(destination).filter(|_| port == Some((destination >> 8) as u16)) {
                Some(pair) => pair.offer(Endpoint { address, number: source }, request),
                None => Some(request),
            }
        }
        Err(why @ HelloError::Version(_)) => {
            say(format_args!("refused a connection from {address}: {why}"));
            Some(request)
        }
        _ => Some(request),
    };
    if let (Some(request), Ok(settings)) = (refused, Settings::get()) {
        // It tells the peer of this end's version.
        let hello = Hello::Path { source: 0, destination: 0 }.emit(&[]);
        _ = request.reject(&listening(settings.config()), &hello);
    }
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
    lock(REGISTRY.get())
}

fn live() -> Vec<Arc<QueuePair>> {
    registry().live.values().flatten().cloned().collect()
}

fn is_finished(pair: &engine::QueuePair<Link>) -> bool {
    pair.lock().is_none_or(|link| link.status().finished)
}
