//! Queue pair numbers, and the listeners that they lead to.
//!
//! A number is a listener's TCP port and then one byte. None is used twice while that listener lives.

use std::{
    net::SocketAddr,
    sync::{Arc, Weak},
    task::{Wake, Waker},
};

use iwarp_engine::{Listener, Request, Shard, Signal, WaiterId};
use nix::{
    Result,
    errno::Errno,
    sys::resource::{Resource, getrlimit, setrlimit},
};

use super::path::listening;
use crate::{report::say, settings::Settings};

#[derive(Default)]
pub(super) struct Numbers {
    /// The block that the next number comes from, and how many it has given.
    block: Option<(Arc<Block>, u8)>,
    last_unlisted: u32,
}

/// A listener, which its queue pairs keep open.
pub(super) struct Block {
    listener: Listener,
    shard: Shard,
    on_request: Arc<Signal>,
    waiter: WaiterId,
    route: fn(Request),
}

/// The last value of the low byte is left to datagram queue pairs.
const PER_BLOCK: u8 = u8::MAX;

/// No listener gets a port below 1024.
const UNLISTED: u32 = 1024 << 8;

impl Numbers {
    /// The next number that leads to a listener, which gives its Requests to `route`.
    pub(super) fn next_listed(&mut self, route: fn(Request)) -> Result<(u32, Arc<Block>)> {
        let (block, given) = match &mut self.block {
            Some((block, given)) if *given < PER_BLOCK => (block, given),
            slot => {
                let shard = slot.as_ref().map(|(full, _)| full.shard.clone());
                shard.as_ref().inspect(|_| raise_descriptor_limit());
                let (block, given) = slot.insert((Block::open(shard, route)?, 0));
                (block, given)
            }
        };
        let number = u32::from(block.listener.local_addr().port()) << 8 | u32::from(*given);
        *given += 1;
        Ok((number, block.clone()))
    }

    /// The next of those that lead nowhere, which come round again as late as they can. 0 and 1 are special.
    pub(super) fn next_unlisted(&mut self) -> u32 {
        self.last_unlisted = ((self.last_unlisted + 1) % UNLISTED).max(2);
        self.last_unlisted
    }
}

impl Block {
    fn open(shard: Option<Shard>, route: fn(Request)) -> Result<Arc<Self>> {
        let (settings, on_request) = (Settings::get()?, Arc::new(Signal::default()));
        let shard = shard.map_or_else(Shard::shared, Ok).map_err(|_| Errno::EMFILE)?;
        let (address, config) =
            (SocketAddr::new(settings.own_address(), 0), listening(settings.config()));
        let listener =
            Listener::bind(&shard, address, &config, on_request.clone()).map_err(|why| {
                say(format_args!("a queue pair needs a port at the device's address: {why}"));
                Errno::EADDRNOTAVAIL
            })?;
        let block =
            Arc::new(Self { listener, shard, on_request, waiter: WaiterId::unique(), route });
        block.watch(&Arc::new(Router(Arc::downgrade(&block))));
        Ok(block)
    }

    fn watch(&self, router: &Arc<Router>) {
        self.on_request.register(self.waiter, &Waker::from(router.clone()));
    }
}

struct Router(Weak<Block>);

impl Wake for Router {
    fn wake(self: Arc<Self>) {
        if let Some(block) = self.0.upgrade() {
            block.watch(&self);
            std::iter::from_fn(|| block.listener.pop()).for_each(block.route);
        }
    }
}

/// A card's queue pair takes no descriptor, so a program that makes many has not asked for more.
fn raise_descriptor_limit() {
    _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}
