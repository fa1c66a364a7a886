//! Finding a device that suits a connection or a listener, and opening it there.

use std::{net::SocketAddr, sync::Arc};

use iwarp_engine::{Domain, Shard, Signal, TcpLink, rdmap::mpa::Frame};
use iwarp_rnic::{self as rnic, Driver, Endpoint, Fallback, Rnic, RnicLink, Settings};

use super::rules::{admit, check};
use crate::{
    backend::{Backend, Capabilities},
    config::Config,
    error::{Error, Reason, Result},
    memory::Posted,
    offload::{Offloaded, SharedReceives, Standby, capabilities},
    queue::CompletionQueue,
};

/// A listener on devices.
pub(crate) struct Acceptor {
    listener: rnic::Listener,
    takes_tcp_clients: bool,
}

/// A Request that came to a device. Dropping it rejects it.
#[derive(Debug)]
pub(crate) struct Request(Box<rnic::Request>);

const SHARED_RECEIVES: Reason =
    Reason::Setting("a shared receive queue that TCP connections may draw on");

/// An idle link to the first of `peers` whose route is on a device, or why there is none.
pub(crate) fn dial(
    peers: &[SocketAddr],
    queue: &CompletionQueue,
    config: &Config,
) -> Result<(Offloaded, Reason), Reason> {
    admit(config)?;
    let auto = config.backend == Backend::Auto;
    // The application may have other peers, which are not on the device.
    if auto && config.receive_queue.is_some() {
        return Err(SHARED_RECEIVES);
    }
    let route = |&peer: &SocketAddr| {
        let endpoint = match config.engine.source {
            Some(source) => Endpoint::bind((source, 0).into())?,
            None => Endpoint::towards(peer)?,
        };
        check(endpoint.device(), config).map(|()| (endpoint, peer))
    };
    // For `Auto` the resolver's order of preference counts for more than the device.
    let (candidates, fallback) =
        if auto { (1, Fallback::Tcp) } else { (peers.len(), Fallback::None) };
    let (endpoint, peer) = any(peers.iter().take(candidates).map(route))?.swap_remove(0);
    let device = endpoint.device().clone();
    let rnic = RnicLink::initiator(endpoint, peer, settings(&device, queue, config)?, fallback)?;
    let mut link = offloaded(rnic, &device, config);
    if auto {
        let domain = Domain::new().map_err(|cause| Error::io("setting up a connection", cause))?;
        let tcp = TcpLink::new(&config.engine, Arc::new(domain));
        link.standby = Some(Box::new(Standby::new(tcp, peers.to_vec())));
    }
    Ok((link, reason_for(&device, config)))
}

/// Listens on `address` or, if that is a wildcard, on each address under it that is on a device.
/// Gives the address back with its port.
pub(crate) fn listen(
    mut address: SocketAddr,
    config: &Config,
    shard: &Shard,
    on_request: &Arc<Signal>,
) -> Result<(Acceptor, SocketAddr), Reason> {
    admit(config)?;
    let wildcard = address.ip().is_unspecified();
    let mut addresses = vec![address];
    if wildcard {
        addresses = rnic::local_addresses()?;
        addresses.retain(|it| it.is_ipv4() || address.is_ipv6());
    }
    // siw listens with a socket of the host's. A card never sees the clients that are on this host, or
    // that come through another interface.
    let takes_tcp_clients = |it: &Endpoint| !wildcard && it.device().driver == Driver::Siw;
    let endpoints = any(addresses.into_iter().map(|mut local| {
        local.set_port(address.port());
        let mut endpoint = Endpoint::bind(local)?;
        check(endpoint.device(), config)?;
        if config.backend == Backend::Auto
            && config.receive_queue.is_some()
            && !takes_tcp_clients(&endpoint)
        {
            return Err(SHARED_RECEIVES);
        }
        endpoint.listen(config.engine.max_pending)?;
        address.set_port(endpoint.port());
        Ok(endpoint)
    }))?;
    let takes_tcp_clients = endpoints.iter().all(takes_tcp_clients);
    let listener = rnic::Listener::new(shard, endpoints, on_request.clone())?;
    Ok((Acceptor { listener, takes_tcp_clients }, address))
}

impl Acceptor {
    pub(crate) fn pop(&self, config: &Config) -> Option<(Request, Reason)> {
        let request = self.listener.pop()?;
        let reason = reason_for(request.device(), config);
        Some((Request(Box::new(request)), reason))
    }

    /// Whether every client of its address reaches it, so that it needs no TCP listener beside it.
    pub(crate) fn takes_tcp_clients(&self) -> bool {
        self.takes_tcp_clients
    }
}

impl Request {
    pub(crate) fn peer_addr(&self) -> SocketAddr {
        self.0.peer_addr()
    }

    pub(crate) fn frame(&self) -> &Frame {
        self.0.frame()
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        capabilities(self.0.device())
    }

    /// An idle link that will answer it.
    pub(crate) fn open(self, queue: &CompletionQueue, config: &Config) -> Result<Offloaded> {
        let request = self.into_own()?;
        let device = request.device().clone();
        check(&device, config).map_err(Error::NoOffload)?;
        Ok(offloaded(request.into_link(settings(&device, queue, config)?)?, &device, config))
    }

    pub(crate) fn reject(self, private_data: &[u8]) -> Result<()> {
        Ok(self.into_own()?.reject(private_data)?)
    }

    fn into_own(self) -> Result<rnic::Request> {
        if self.0.is_inherited() { Err(Error::Forked) } else { Ok(*self.0) }
    }
}

fn settings(
    device: &Arc<Rnic>,
    queue: &CompletionQueue,
    config: &Config,
) -> Result<Settings<Posted>> {
    let (protocol, shared) = (&config.engine.protocol, config.receive_queue.as_ref());
    let create = |depth| Ok(SharedReceives::new(device, depth)?);
    Ok(Settings {
        ird: protocol.mpa.ird,
        ord: protocol.mpa.ord,
        send_depth: config.engine.send_depth,
        receive_depth: config.engine.receive_depth,
        shared_receives: shared.map(|it| it.on_device(queue, create)).transpose()?,
        startup_timeout: protocol.startup_timeout,
        close_timeout: protocol.close_timeout,
        nudge: protocol.nudge,
    })
}

fn offloaded(rnic: RnicLink<Posted>, device: &Rnic, config: &Config) -> Offloaded {
    let may_repeat =
        config.engine.protocol.reconnect.is_none() && !device.features.sends_request_once;
    Offloaded { rnic, capabilities: capabilities(device), may_repeat, standby: None }
}

fn reason_for(device: &Rnic, config: &Config) -> Reason {
    match config.backend {
        Backend::Auto => Reason::Route(device.name.clone()),
        _ => Reason::Configured,
    }
}

/// The successes if there are any, or else the most telling failure.
fn any<T>(results: impl Iterator<Item = Result<T, Reason>>) -> Result<Vec<T>, Reason> {
    let (mut found, mut failure) = (Vec::new(), None);
    for result in results {
        match (result, &failure) {
            (Ok(value), _) => found.push(value),
            (Err(reason), None | Some(Reason::NotOnDevice(_))) => failure = Some(reason),
            (Err(_), _) => {}
        }
    }
    match found.is_empty() {
        true => Err(failure.unwrap_or(Reason::NoDevice)),
        false => Ok(found),
    }
}
