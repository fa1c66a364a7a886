//! An endpoint's channels: one for each host, whichever of the two connects.
//!
//! The initiator's first call, its introduction, holds the TCP port that it listens on, and a
//! response admits it. If two hosts connect to each other at once, the connection from the lower
//! address stays.

use std::{
    collections::HashMap,
    future::poll_fn,
    mem::take,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use bytes::{Buf, Bytes};
use iwarp::Incoming;
use parking_lot::{Condvar, Mutex};
use slab::Slab;

use super::{Address, sources::Sources};
use crate::{
    Cause, Channel, Config, Error, Ledger, Listener, Result, error::io_error, wire::Hello,
};

#[derive(Debug)]
pub(super) struct Hosts {
    pub(super) address: SocketAddr,
    pub(super) config: Config,
    table: Mutex<Table>,
    /// For a dial that lost to the other host's.
    added: Condvar,
}

#[derive(Debug, Default)]
struct Table {
    routes: HashMap<SocketAddr, Route>,
    sources: Sources,
    /// The channels that lost to a dial of ours, and are still closing.
    refused: Vec<Channel>,
    dials: HashMap<SocketAddr, Failure>,
    /// What the next send to a host must report, and since when.
    losses: HashMap<SocketAddr, (Instant, Error)>,
    /// Those who wait for a channel to be added, or a dial to end.
    wakers: Slab<Waker>,
    /// The limit on each of: live channels, ended ones that hold datagrams, and losses.
    capacity: usize,
    closed: bool,
}

#[derive(Debug)]
struct Route {
    channel: Channel,
    dialled: bool,
}

/// A future's entry in the table's wakers.
struct Place<'a> {
    hosts: &'a Hosts,
    key: Option<usize>,
}

type Failure = Arc<OnceLock<Error>>;

const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(30);

impl Hosts {
    pub(super) fn new(address: SocketAddr, config: Config, capacity: usize) -> Self {
        Self {
            address,
            config,
            table: Mutex::new(Table { capacity, ..Table::default() }),
            added: Condvar::new(),
        }
    }

    /// The channel to `host`, made if need be.
    pub(super) async fn route(self: &Arc<Self>, host: SocketAddr) -> Result<Channel> {
        let (host, mut failure) = (canonical(host), None::<Failure>);
        let mut place = Place::new(self);
        poll_fn(|cx| {
            let mut table = self.table.lock();
            let channel = table.route(host).map(|route| route.channel.clone());
            if let Some((_, loss)) = table.losses.remove(&host) {
                return Poll::Ready(Err(loss));
            }
            match (channel, &failure) {
                (Some(channel), _) => return Poll::Ready(Ok(channel)),
                // The dial has ended, and left no channel.
                (None, Some(failure)) if !table.dials.contains_key(&host) => {
                    return Poll::Ready(Err(failure.get().cloned().unwrap_or(Error::Closed)));
                }
                (None, _) => failure = Some(self.start_dial(&mut table, host)?),
            }
            place.register(&mut table, cx.waker());
            Poll::Pending
        })
        .await
    }

    pub(super) async fn receive(&self, port: u16) -> (Address, Bytes) {
        let (mut place, mut waiters) = (Place::new(self), Vec::new());
        poll_fn(|cx| {
            let mut table = self.table.lock();
            let datagram = table.sources.poll(cx, port, &mut waiters);
            if datagram.is_pending() {
                place.register(&mut table, cx.waker());
            }
            datagram
        })
        .await
    }

    pub(super) fn accept(&self, listener: &Listener, incoming: Incoming) -> Result<()> {
        if !self.table.lock().has_room() {
            _ = incoming.reject(b"the endpoint has too many hosts");
            return Ok(());
        }
        // The listener has its own words for what is no hello at all.
        if Hello::parse(incoming.private_data()).is_ok_and(|it| !is_introduction(&it)) {
            _ = incoming.reject(b"an endpoint accepts only other endpoints");
            return Ok(());
        }
        let Some(channel) = listener.answer(incoming)? else {
            return Ok(());
        };
        channel.driver().spawn_thread()?;
        let request = channel.request(Duration::ZERO).ok().flatten();
        let port = request.as_ref().and_then(|it| introduced_port(it.body()));
        let local = channel.driver().connection.local_addr();
        let (Some(request), Some(port), Some(local)) = (request, port, local) else {
            channel.abort();
            return Ok(());
        };
        let host = canonical((channel.peer_addr().ip(), port).into());
        let own = canonical((local.ip(), self.address.port()).into());
        let mut table = self.table.lock();
        let dialled = table.route(host).is_some_and(|route| route.dialled);
        if own < host && (dialled || table.dials.contains_key(&host)) {
            // An abort would not tell the host to wait for our dial, as a call unanswered does.
            drop(request);
            channel.shutdown();
            table.refused.push(channel);
            return Ok(());
        }
        // A host that sends to itself holds both ends, and sends by the one that it dialled.
        self.add(&mut table, host, channel, (own != host).then_some(false));
        _ = request.respond(Bytes::new());
        Ok(())
    }

    pub(super) fn shutdown(&self) {
        let mut table = self.table.lock();
        table.closed = true;
        table.sources.shutdown();
    }

    pub(super) fn close(&self) -> Vec<(SocketAddr, Result<Ledger>)> {
        self.shutdown();
        let mut table = self.table.lock();
        let (losses, routes) = (take(&mut table.losses), take(&mut table.routes));
        drop(table);
        let losses = losses.into_iter().map(|(host, (_, loss))| (host, Err(loss)));
        let closed = routes.iter().map(|(host, it)| (*host, it.channel.close()));
        losses.chain(closed).collect()
    }

    /// Gives where the failure of the dial to `host` will be, if it fails.
    fn start_dial(self: &Arc<Self>, table: &mut Table, host: SocketAddr) -> Result<Failure> {
        if let Some(failure) = table.dials.get(&host) {
            return Ok(failure.clone());
        }
        let (hosts, thread) = (self.clone(), thread::Builder::new());
        let spawned = thread.name("iwarp-dial".into()).spawn(move || hosts.dial(host));
        spawned.map_err(|cause| io_error("starting to connect", cause))?;
        Ok(table.dials.entry(host).or_default().clone())
    }

    fn dial(&self, host: SocketAddr) {
        let port = self.address.port().to_be_bytes().to_vec();
        let dialled =
            Channel::connect_and_introduce(host, &self.config, port, INTRODUCTION_TIMEOUT)
                .and_then(|(channel, call)| call.wait().map(|_| channel));
        let mut table = self.table.lock();
        if matches!(dialled, Err(Error::Unanswered)) {
            let absent = |table: &mut Table| table.route(host).is_none();
            self.added.wait_while_for(&mut table, absent, INTRODUCTION_TIMEOUT);
        }
        let failure = table.dials.remove(&host).unwrap_or_default();
        match dialled {
            Ok(channel) => self.add(&mut table, host, channel, Some(true)),
            Err(error) => _ = failure.set(error),
        }
        table.wake();
    }

    /// Receives from `channel`. If `dialled` says who made it, it becomes the route too.
    fn add(&self, table: &mut Table, host: SocketAddr, channel: Channel, dialled: Option<bool>) {
        if table.closed {
            return;
        }
        table.sweep();
        table.sources.add(host, channel.clone());
        if let Some(dialled) = dialled {
            table.retire(host);
            table.routes.insert(host, Route { channel, dialled });
        }
        table.wake();
        self.added.notify_all();
    }
}

impl Table {
    fn route(&mut self, host: SocketAddr) -> Option<&Route> {
        if !is_open(&self.routes.get(&host)?.channel) {
            self.retire(host);
        }
        self.routes.get(&host)
    }

    /// Ends the route to `host`, and notes what that leaves in doubt.
    fn retire(&mut self, host: SocketAddr) {
        let Some(Route { channel, .. }) = self.routes.remove(&host) else {
            return;
        };
        let (cause, ledger) = channel.driver().with(|machine| {
            // A host that connects again has lost the old channel.
            if machine.check_open().is_ok() {
                machine.abort();
            }
            match machine.check_open() {
                Err(Error::Lost { cause, ledger }) => (cause, ledger),
                _ => (Cause::Closed, machine.ledger()),
            }
        });
        if ledger.in_doubt() > 0 {
            self.note_loss(host, Error::Lost { cause, ledger });
        }
    }

    fn note_loss(&mut self, host: SocketAddr, loss: Error) {
        self.losses.insert(host, (Instant::now(), loss));
        if self.losses.len() > self.capacity
            && let Some((&host, (_, loss))) = self.losses.iter().min_by_key(|(_, it)| it.0)
        {
            tracing::warn!(%host, "forgetting the oldest of too many losses: {loss}");
            self.losses.remove(&host);
        }
    }

    fn has_room(&mut self) -> bool {
        self.sweep() < self.capacity
    }

    /// Drops the channels that are of no more use. Gives how many are live.
    fn sweep(&mut self) -> usize {
        for host in self.routes.keys().copied().collect::<Vec<_>>() {
            self.route(host);
        }
        let is_live = |channel: &Channel| channel.driver().with(|it| !it.is_over());
        self.refused.retain(is_live);
        self.sources.sweep(self.capacity) + self.refused.len()
    }

    fn wake(&self) {
        self.wakers.iter().for_each(|(_, it)| it.wake_by_ref());
    }
}

impl<'a> Place<'a> {
    fn new(hosts: &'a Hosts) -> Self {
        Self { hosts, key: None }
    }

    fn register(&mut self, table: &mut Table, waker: &Waker) {
        match self.key {
            Some(key) => table.wakers[key].clone_from(waker),
            None => self.key = Some(table.wakers.insert(waker.clone())),
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.hosts.table.lock().wakers.remove(key);
        }
    }
}

fn is_introduction(hello: &Hello<'_>) -> bool {
    let port = hello.first_call.and_then(|(_, it)| introduced_port(it));
    port.is_some()
}

fn introduced_port(mut request: &[u8]) -> Option<u16> {
    request.try_get_u16().ok()
}

fn is_open(channel: &Channel) -> bool {
    channel.driver().with(|it| it.check_open().is_ok())
}

/// A wildcard listener sees an IPv4 peer under an IPv6 address.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
