//! Which local address an id gets, and the sockets that hold its port.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use iwarp_engine::route_source;
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use crate::settings::Settings;

/// What `rdma_set_option` has set.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub(crate) reuse_address: bool,
    /// An IPv6 id takes no IPv4 connections.
    pub(crate) only_v6: bool,
    pub(crate) type_of_service: u8,
    pub(crate) ack_timeout: u8,
}

/// Binds `wanted`, and gives the port. A wildcard stands for the address of the `device`, which for
/// IPv6 may take a socket of each family.
pub(super) fn bind(
    wanted: SocketAddr,
    device: IpAddr,
    options: Options,
) -> io::Result<(Vec<Socket>, u16)> {
    let mut address = wanted;
    let (mut sockets, mut absent) = (Vec::new(), None);
    for ip in stand_ins(wanted.ip(), device, options) {
        address.set_ip(ip);
        match bound_socket(address, options) {
            Ok(socket) => {
                address.set_port(local_addr(&socket)?.port());
                sockets.push(socket);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            // The host may lack one of the families.
            Err(error) => absent = Some(error),
        }
    }
    absent.filter(|_| sockets.is_empty()).map_or(Ok((sockets, address.port())), Err)
}

/// The address to connect from, for a program that names none. Nothing is sent to find it.
pub(crate) fn source_for(peer: SocketAddr) -> io::Result<SocketAddr> {
    let device = Settings::get()?.address;
    let is_chosen = |ip: IpAddr| !ip.is_loopback() && !ip.is_unspecified();
    if is_chosen(device) && is_chosen(peer.ip()) && device.is_ipv4() == peer.is_ipv4() {
        return Ok((device, 0).into());
    }
    let mut probe = peer;
    probe.set_port(peer.port().max(1));
    route_source(probe)
}

/// `peer`, where a wildcard stands for this host.
pub(super) fn destination(mut peer: SocketAddr, device: IpAddr) -> SocketAddr {
    if peer.ip().is_unspecified() {
        peer.set_ip(in_family_of(peer.ip(), Some(device).filter(|it| !it.is_unspecified())));
    }
    peer
}

pub(super) fn errno(error: &io::Error) -> Errno {
    match error.kind() {
        io::ErrorKind::TimedOut => Errno::ETIMEDOUT,
        _ => error.raw_os_error().map_or(Errno::EIO, Errno::from_raw),
    }
}

pub(super) fn set_type_of_service(socket: &Socket, value: u8) -> io::Result<()> {
    match local_addr(socket)? {
        SocketAddr::V4(_) => socket.set_tos_v4(value.into()),
        SocketAddr::V6(_) => socket.set_tclass_v6(value.into()),
    }
}

fn stand_ins(wanted: IpAddr, device: IpAddr, options: Options) -> Vec<IpAddr> {
    if !wanted.is_unspecified() || device.is_unspecified() {
        return vec![wanted];
    }
    let v4 = (wanted.is_ipv6() && !options.only_v6).then_some(Ipv4Addr::UNSPECIFIED.into());
    [wanted].into_iter().chain(v4).map(|family| in_family_of(family, Some(device))).collect()
}

/// `address` if it is of the family of `model`, or else that family's loopback.
fn in_family_of(model: IpAddr, address: Option<IpAddr>) -> IpAddr {
    let loopback =
        if model.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    address.filter(|it| it.is_ipv4() == model.is_ipv4()).unwrap_or(loopback)
}

fn bound_socket(address: SocketAddr, options: Options) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(options.only_v6)?;
    }
    // rdma_cm has no TIME_WAIT to keep a server from starting again, but a port that is bound is taken.
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    socket.set_reuse_address(options.reuse_address)?;
    Ok(socket)
}

fn local_addr(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into())
}
