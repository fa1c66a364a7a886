//! An endpoint's channels: one for each host, whichever of the two connects.
//!
//! The initiator's first call is its [introduction](super::introduction), and a response admits it. If
//! two hosts connect to each other at once, the connection from the lower address stays.
//!
//! Under the table's lock, a channel is only looked at, or changed in the way that wakes nobody.

use std::{
    collections::HashMap,
    future::poll_fn,
    mem::take,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use iwarp::Incoming;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Address,
    introduction::{self, Admission, Introduction, Stamp},
    sources::Sources,
};
use crate::{
    Cause, Channel, Config, Error, Ledger, Listener, Result,
    driver::cooperate,
    wakers::{Place, Wakers, Woken},
    wire::Hello,
};

#[derive(Debug)]
pub(super) struct Hosts {
    pub(super) address: SocketAddr,
    pub(super) config: Config,
    table: Mutex<Table>,
    /// The source that last gave a datagram.
    turn: AtomicUsize,
    /// Wakes the endpoint's thread.
    bell: Waker,
}

#[derive(Debug)]
struct Table {
    routes: HashMap<SocketAddr, Route>,
    sources: Sources,
    /// The channels that lost to a dial of ours, and are still closing.
    refused: Vec<Channel>,
    dials: HashMap<SocketAddr, Failure>,
    /// The dials that the endpoint's thread has yet to begin.
    wanted: Vec<SocketAddr>,
    stamp: Stamp,
    /// What the next send to a host must report, and since when.
    losses: HashMap<SocketAddr, (Instant, Error)>,
    /// Those who wait for a channel to be added, or a dial to end.
    wakers: Wakers<()>,
    /// The limit on each of: live channels, ended ones that hold datagrams, and losses.
    capacity: usize,
    closed: bool,
}

#[derive(Debug)]
struct Route {
    channel: Channel,
    /// Absent if the other host dialled.
    admission: Option<Admission>,
}

/// A future's entry in the table's wakers.
struct Watch<'a> {
    hosts: &'a Hosts,
    place: Option<Place<()>>,
}

type Failure = Arc<OnceLock<Error>>;

/// How long a dial that was refused waits for the other host's, before it tries again. That one may be
/// stuck on its way to where this host was before it lost power.
pub(super) const REDIAL: Duration = Duration::from_millis(500);

impl Hosts {
    pub(super) fn new(address: SocketAddr, config: Config, capacity: usize, bell: Waker) -> Self {
        let table = Mutex::new(Table {
            routes: HashMap::new(),
            sources: Sources::default(),
            refused: Vec::new(),
            dials: HashMap::new(),
            wanted: Vec::new(),
            stamp: Stamp::first(),
            losses: HashMap::new(),
            wakers: Wakers::default(),
            capacity,
            closed: false,
        });
        Self { address, config, table, turn: AtomicUsize::new(0), bell }
    }

    /// The channel to `host`, made if need be.
    pub(super) async fn route(&self, host: SocketAddr) -> Result<Channel> {
        let (host, mut failure) = (canonical(host), None::<Failure>);
        self.wait(|table| {
            let channel = table.route(host).map(|route| route.channel.clone());
            if let Some((_, loss)) = table.losses.remove(&host) {
                return Some(Err(loss));
            }
            match (channel, &failure) {
                (Some(channel), _) => return Some(Ok(channel)),
                // The dial has ended, and left no channel.
                (None, Some(failure)) if !table.dials.contains_key(&host) => {
                    return Some(Err(failure.get().cloned().unwrap_or(Error::Closed)));
                }
                (None, _) => failure = Some(self.want_dial(table, host)),
            }
            None
        })
        .await
    }

    pub(super) async fn receive(&self, port: u16) -> (Address, Bytes) {
        let (mut watch, mut waiters) = (Watch { hosts: self, place: None }, Vec::new());
        let mut poll = |cx: &mut Context<'_>| {
            let sources = watch.register(cx, |table| table.sources.clone());
            let mut turn = self.turn.load(Relaxed);
            let datagram = sources.poll(cx, port, &mut turn, &mut waiters);
            self.turn.store(turn, Relaxed);
            datagram
        };
        poll_fn(|cx| cooperate(cx, &mut poll)).await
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
        let request = channel.request(Duration::ZERO).ok().flatten();
        let dial = request.as_ref().and_then(|it| Introduction::parse(it.body()));
        let local = channel.driver().connection.local_addr();
        let (Some(request), Some(dial), Some(local)) = (request, dial, local) else {
            channel.abort();
            return Ok(());
        };
        let host = canonical((channel.peer_addr().ip(), dial.port).into());
        let own = canonical((local.ip(), self.address.port()).into());
        let mut table = self.table.lock();
        let admission = table.route(host).and_then(|route| route.admission);
        let crossed = admission.is_some_and(|it| it.was_crossed_by(&dial));
        if own < host && (crossed || table.dials.contains_key(&host)) {
            table.refused.push(channel.clone());
            drop(table);
            // An abort would not tell the host to wait for our dial, as a call unanswered does.
            drop(request);
            channel.shutdown();
            return Ok(());
        }
        // A host that sends to itself holds both ends, and sends by the one that it dialled.
        let route = (own != host).then(|| Route { channel: channel.clone(), admission: None });
        table.add(host, channel, route);
        let stamp = table.stamp;
        unlock_and_wake(table);
        _ = request.respond(stamp.emit());
        Ok(())
    }

    /// The hosts to [`dial`](Self::dial), unless the endpoint is closed.
    pub(super) fn take_wanted(&self) -> Option<Vec<SocketAddr>> {
        let mut table = self.table.lock();
        (!table.closed).then(|| take(&mut table.wanted))
    }

    /// It must be polled at least every [`REDIAL`].
    pub(super) async fn dial(&self, host: SocketAddr) {
        let dialled = self.dial_until_routed(host).await;
        let mut table = self.table.lock();
        let failure = table.dials.remove(&host).unwrap_or_default();
        match dialled {
            Ok(Some(route)) => table.add(host, route.channel.clone(), Some(route)),
            Ok(None) => {}
            Err(error) => _ = failure.set(error),
        }
        unlock_and_wake(table);
    }

    #[cfg(test)]
    pub(super) fn begin_dial(&self) -> Stamp {
        self.table.lock().stamp.dial()
    }

    pub(super) fn shutdown(&self) {
        let mut table = self.table.lock();
        table.closed = true;
        let sources = table.sources.clone();
        drop(table);
        self.bell.wake_by_ref();
        sources.shutdown();
    }

    /// Waits for the channels that have been [shut down](Self::shutdown).
    pub(super) fn close(&self) -> Vec<(SocketAddr, Result<Ledger>)> {
        let mut table = self.table.lock();
        let (losses, routes) = (take(&mut table.losses), take(&mut table.routes));
        drop(table);
        let losses = losses.into_iter().map(|(host, (_, loss))| (host, Err(loss)));
        let closed = routes.iter().map(|(host, it)| (*host, it.channel.close()));
        losses.chain(closed).collect()
    }

    /// Gives where the failure of the dial to `host` will be, if it fails.
    fn want_dial(&self, table: &mut Table, host: SocketAddr) -> Failure {
        let failure = table.dials.entry(host).or_insert_with(|| {
            table.wanted.push(host);
            self.bell.wake_by_ref();
            Failure::default()
        });
        failure.clone()
    }

    /// Gives nothing if the other host's dial made the route.
    async fn dial_until_routed(&self, host: SocketAddr) -> Result<Option<Route>> {
        let (mut next, end) = (Instant::now(), Instant::now() + introduction::TIMEOUT);
        loop {
            let due = self.wait(|table| match table.route(host) {
                Some(_) => Some(None),
                None => (next <= Instant::now()).then(|| Some(table.stamp.dial())),
            });
            let Some(stamp) = due.await else { return Ok(None) };
            let request = Introduction { port: self.address.port(), stamp: Some(stamp) }.emit();
            let (channel, call) =
                Channel::connect_and_introduce(host, &self.config, request, introduction::TIMEOUT)
                    .await?;
            match call.await.map(|response| Some(Admission::new(&response))) {
                Err(Error::Unanswered) if Instant::now() < end => next = Instant::now() + REDIAL,
                admission => return Ok(Some(Route { channel, admission: admission? })),
            }
        }
    }

    /// Calls `ready` whenever a channel is added or a dial ends, until it gives something.
    async fn wait<T>(&self, mut ready: impl FnMut(&mut Table) -> Option<T>) -> T {
        let mut watch = Watch { hosts: self, place: None };
        poll_fn(|cx| watch.register(cx, &mut ready).map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Table {
    /// Receives from `channel`, and takes `route` in place of any other to its host.
    fn add(&mut self, host: SocketAddr, channel: Channel, route: Option<Route>) {
        if self.closed {
            return;
        }
        self.sweep();
        self.sources.add(host, channel);
        if let Some(route) = route {
            self.retire(host);
            self.routes.insert(host, route);
        }
    }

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
        let (cause, ledger) = channel.driver().with_deferred(|machine| {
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
        let is_live = |channel: &Channel| channel.driver().inspect(|it| !it.is_over());
        self.refused.retain(is_live);
        self.sources.sweep(self.capacity) + self.refused.len()
    }
}

impl Watch<'_> {
    /// Has the task woken at the next change after the one that `look` sees.
    fn register<T>(&mut self, cx: &Context<'_>, look: impl FnOnce(&mut Table) -> T) -> T {
        let waker = cx.waker().clone();
        let mut table = self.hosts.table.lock();
        let former = self.place.replace(table.wakers.insert((), waker));
        let (value, _former) = (look(&mut table), former.and_then(|it| table.wakers.remove(it)));
        drop(table);
        value
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        // The waker is dropped behind the lock.
        _ = self.place.and_then(|place| self.hosts.table.lock().wakers.remove(place));
    }
}

fn unlock_and_wake(mut table: MutexGuard<'_, Table>) {
    let mut woken = Woken::default();
    table.wakers.take_all(&mut woken);
    drop(table);
    woken.wake();
}

fn is_introduction(hello: &Hello<'_>) -> bool {
    hello.first_call.and_then(|(_, it)| Introduction::parse(it)).is_some()
}

fn is_open(channel: &Channel) -> bool {
    channel.driver().inspect(|it| it.check_open().is_ok())
}

/// A wildcard listener sees an IPv4 peer under an IPv6 address.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
