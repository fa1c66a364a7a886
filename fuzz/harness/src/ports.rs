//! Addresses, for a network of any number of hosts. All initiators are its side 0, and all responders its
//! side 1.

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use iwarp::sim::{Port, Transport};

use crate::{
    socket::Socket,
    world::{State, World},
};

pub(crate) struct Listening {
    world: Arc<World>,
    address: SocketAddr,
}

/// Where the initiators are that choose no address. Both are kept for documentation.
const ANONYMOUS_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
const ANONYMOUS_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

pub(crate) fn connect(
    world: &Arc<World>,
    source: Option<IpAddr>,
    addresses: &[SocketAddr],
) -> Socket {
    let state = &mut *world.lock();
    let listening = addresses.iter().find_map(|&to| Some((to, state.listener_for(to)?)));
    let to = listening.map_or(addresses[0], |(to, _)| to);
    let from = source.unwrap_or(match to.ip() {
        own if own.is_loopback() || own.is_unspecified() => own,
        IpAddr::V4(_) => ANONYMOUS_V4.into(),
        IpAddr::V6(_) => ANONYMOUS_V6.into(),
    });
    let link = state.open(0, [(from, 49152 + (state.links.len() % 16384) as u16).into(), to]);
    match listening {
        Some((_, port)) => state.ports.entry(port).or_default().push_back(link),
        None => state.refuse(link),
    }
    Socket::new(world, link, 0)
}

impl Listening {
    pub(crate) fn bind(world: &Arc<World>, wanted: SocketAddr) -> io::Result<Self> {
        let ports = &mut world.lock().ports;
        let is_free = |address: &SocketAddr| {
            !ports.keys().any(|&bound| covers(bound, *address) || covers(*address, bound))
        };
        let numbers =
            if wanted.port() == 0 { 32768..=49151 } else { wanted.port()..=wanted.port() };
        let address = numbers.map(|port| SocketAddr::new(wanted.ip(), port)).find(is_free);
        let address = address.ok_or(ErrorKind::AddrInUse)?;
        ports.insert(address, Default::default());
        Ok(Self { world: world.clone(), address })
    }
}

impl Port for Listening {
    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> Option<Box<dyn Transport>> {
        let link = self.world.lock().ports.get_mut(&self.address)?.pop_front()?;
        Some(Box::new(Socket::new(&self.world, link, 1)))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let state = &mut *self.world.lock();
        state.ports.remove(&self.address).into_iter().flatten().for_each(|link| state.refuse(link));
    }
}

impl State {
    fn listener_for(&self, to: SocketAddr) -> Option<SocketAddr> {
        self.ports.keys().copied().find(|&bound| covers(bound, to))
    }
}

fn covers(bound: SocketAddr, to: SocketAddr) -> bool {
    let wildcard = bound.ip().is_unspecified() && (bound.is_ipv6() || to.is_ipv4());
    bound.port() == to.port() && (wildcard || bound.ip() == to.ip())
}
