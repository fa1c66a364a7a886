//! Whether a connection or a listener is offloaded, and to which device.

use std::{
    any::Any,
    io::{self, ErrorKind},
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use iwarp_engine::{Shard, Signal, rdmap};
use socket2::{Domain, Socket, Type};

use super::{
    Acceptor,
    cm::Id,
    device::Rnic,
    driver::Driver,
    ffi::Library,
    inventory,
    link::{Role, open},
};
use crate::{
    Backend, CompletionQueue, Config, Connection, Error, Reason, Result, policy::Tolerant,
};

const SHARED_RECEIVES: &str = "a shared receive queue that TCP connections may draw on";

/// How many ports to try. librdmacm has a port space of its own, in which TCP's choice may be taken.
const PORT_ATTEMPTS: usize = 8;

/// An idle connection to the first of `peers` whose route is on a device, or why there is none.
pub(crate) fn dial(
    peers: &[SocketAddr],
    queue: &CompletionQueue,
    config: &Config,
) -> Result<Connection, Reason> {
    let library = admit(config)?;
    // The application may have other peers, which are not on the device.
    if config.backend == Backend::Auto && config.receive_queue.is_some() {
        return Err(Reason::Setting(SHARED_RECEIVES));
    }
    let route = |&peer: &SocketAddr| {
        let failed = |cause| Error::io(format_args!("finding the route to {peer}"), cause);
        let (id, device) = bind(library, source(peer).map_err(failed)?, config)?;
        Ok((id, device, peer))
    };
    // For `Auto` the resolver's order of preference counts for more than the device.
    let candidates = if config.backend == Backend::Auto { 1 } else { peers.len() };
    let (id, device, peer) = any(peers.iter().take(candidates).map(route))?.swap_remove(0);
    let connection = open(id, &device, Role::Initiator(peer), queue, config)?;
    Ok(connection.because(reason_for(&device, config)))
}

/// Listens on `address` or, if that is a wildcard, on each address under it that is on a device.
/// Gives the address back with its port.
pub(crate) fn listen(
    mut address: SocketAddr,
    config: &Config,
    shard: &Shard,
    on_request: &Arc<Signal>,
) -> Result<(Acceptor, SocketAddr), Reason> {
    let library = admit(config)?;
    let mut addresses = vec![address];
    if address.ip().is_unspecified() {
        if config.backend == Backend::Auto && config.receive_queue.is_some() {
            return Err(Reason::Setting(SHARED_RECEIVES));
        }
        addresses = inventory::local_addresses()?;
        addresses.retain(|it| it.is_ipv4() || address.is_ipv6());
    }
    let ports = addresses.into_iter().map(|mut local| {
        local.set_port(address.port());
        let (mut id, device) = bind(library, local, config)?;
        let backlog = config.engine.max_pending.try_into().unwrap_or(i32::MAX);
        let failed =
            |cause| Error::io(format_args!("listening on {local} through {}", device.name), cause);
        id.listen(backlog).map_err(failed)?;
        address.set_port(id.local_addr().map_or(0, |it| it.port()));
        Ok((id, device))
    });
    let ports = any(ports)?;
    let acceptor = Acceptor::new(ports, config, shard, on_request);
    Ok((acceptor.map_err(|cause| Error::io("creating a listener", cause))?, address))
}

pub(super) fn reason_for(device: &Rnic, config: &Config) -> Reason {
    match config.backend {
        Backend::Auto => Reason::Route(device.name.clone()),
        _ => Reason::Configured,
    }
}

/// Checks that `device` can do all that `config` asks.
pub(super) fn check(device: &Rnic, config: &Config) -> Result<(), Reason> {
    check_settings(config)?;
    let (limits, software) = (&device.limits, device.driver == Driver::Siw);
    if software && !allows_software(config) {
        return Err(Reason::Software(device.name.clone()));
    }
    let shared = config.receive_queue.as_ref();
    first_setting([
        (
            config.engine.protocol.reconnect == Some(false) && !software,
            "a ban on reconnecting in revision 1",
        ),
        (
            shared.is_none() && config.engine.receive_depth > device.max_receives,
            "so deep a receive queue",
        ),
        (shared.is_some() && limits.shared_receives == 0, "a shared receive queue"),
        (
            shared.is_some_and(|it| it.depth() > limits.shared_receives),
            "so deep a shared receive queue",
        ),
        (
            shared.is_some_and(|it| !it.can_live_on(&device.name)),
            "a shared receive queue that is in use elsewhere",
        ),
    ])
}

/// The checks that need no device. They cost nothing on a host that has none.
fn admit(config: &Config) -> Result<&'static Library, Reason> {
    match config.backend {
        Backend::Tcp => return Err(Reason::Configured),
        Backend::Auto => {
            inventory::any_device(config.software_devices).and_then(|()| check_settings(config))?
        }
        Backend::Rnic => {
            check_settings(config)?;
            inventory::any_device(true).or_else(|_| {
                inventory::refresh();
                inventory::any_device(true)
            })?;
        }
    }
    Library::load()
}

/// librdmacm gives no say in how the driver starts MPA or tunes TCP.
fn check_settings(config: &Config) -> Result<(), Reason> {
    let (asked, usual) = (&config.engine.protocol, rdmap::Config::default());
    let policy: &dyn Any = &*asked.policy;
    let patient =
        !asked.receive_timeout.is_zero() && asked.receive_timeout != usual.receive_timeout;
    #[cfg(feature = "pcap")]
    first_setting([(config.engine.tap.is_some(), "a pcap tap")])?;
    first_setting([
        (config.backend == Backend::Tcp, "the choice of the TCP back end"),
        (asked.mpa.markers, "a request for markers"),
        (!asked.mpa.crc, "turning CRCs off"),
        (asked.mpa.revision != usual.mpa.revision, "MPA revision 1"),
        (asked.mpa.rtr != usual.mpa.rtr, "a choice of RTR"),
        (!asked.mpa.negotiate_reads, "leaving IRD and ORD unnegotiated"),
        (!policy.is::<Tolerant>(), "a startup policy other than the default"),
        (patient, "a receive timeout"),
        (
            config.engine.peer_timeout != iwarp_engine::Config::default().peer_timeout,
            "a peer timeout",
        ),
    ])
}

fn first_setting<const N: usize>(settings: [(bool, &'static str); N]) -> Result<(), Reason> {
    let found = settings.into_iter().find(|&(asked, _)| asked);
    found.map_or(Ok(()), |(_, name)| Err(Reason::Setting(name)))
}

fn allows_software(config: &Config) -> bool {
    config.software_devices || config.backend == Backend::Rnic
}

/// An identifier on `address`, with its device, if that suits `config`.
fn bind(
    library: &'static Library,
    address: SocketAddr,
    config: &Config,
) -> Result<(Id, Arc<Rnic>), Reason> {
    let absent = Reason::NotOnDevice(address.ip());
    if address.ip().is_loopback() {
        return Err(absent);
    }
    let attempt = || Id::bind(library, with_port(address)?);
    let mut bound = attempt();
    for _ in 1..PORT_ATTEMPTS {
        if address.port() == 0 && bound.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
        {
            bound = attempt();
        }
    }
    let id = bound.map_err(|cause| match cause.raw_os_error() {
        Some(nix::libc::ENODEV) => absent,
        _ => Error::io(format_args!("binding {address} through librdmacm"), cause).into(),
    })?;
    let device = Rnic::of(&id, address)?;
    check(&device, config)?;
    Ok((id, device))
}

/// Replaces port 0 with one that the host's TCP has free, which librdmacm would not see to.
fn with_port(address: SocketAddr) -> io::Result<SocketAddr> {
    if address.port() != 0 {
        return Ok(address);
    }
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&address.into())?;
    Ok(socket.local_addr()?.as_socket().unwrap_or(address))
}

/// The local address of the route to `peer`. Connecting a datagram socket sends nothing.
fn source(peer: SocketAddr) -> io::Result<SocketAddr> {
    let socket = UdpSocket::from(Socket::new(Domain::for_address(peer), Type::DGRAM, None)?);
    socket.connect(peer)?;
    let mut source = socket.local_addr()?;
    source.set_port(0);
    Ok(source)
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
