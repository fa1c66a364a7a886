//! Finding the device that an address is on.

use std::{
    fmt,
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::Arc,
};

use iwarp_engine::route_source;
use socket2::{Domain, Socket, Type};

use crate::{
    cm::Id,
    device::Rnic,
    error::{Error, Result, Unavailable},
    ffi::Library,
};

/// A local address and port on an iWARP device, from which to listen or to connect.
pub struct Endpoint {
    pub(crate) id: Id,
    pub(crate) device: Arc<Rnic>,
}

/// How many ports to try. librdmacm has a port space of its own, in which TCP's choice may be taken.
const PORT_ATTEMPTS: usize = 8;

impl Endpoint {
    /// Binds `address`, which is not a wildcard. Port 0 gives one that the host's TCP has free too.
    pub fn bind(address: SocketAddr) -> Result<Self, Unavailable> {
        let (library, absent) = (Library::load()?, Unavailable::NotOnDevice(address.ip()));
        if address.ip().is_loopback() {
            return Err(absent);
        }
        let attempt = || Id::bind(library, with_port(address)?);
        let mut bound = attempt();
        for _ in 1..PORT_ATTEMPTS {
            if address.port() == 0
                && bound.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse)
            {
                bound = attempt();
            }
        }
        let id = bound.map_err(|cause| match cause.raw_os_error() {
            Some(nix::libc::ENODEV) => absent,
            _ => Error::io(format_args!("binding {address} through librdmacm"), cause).into(),
        })?;
        Ok(Self { device: Rnic::of(&id, address)?, id })
    }

    /// Binds the local address of the route to `peer`.
    pub fn towards(peer: SocketAddr) -> Result<Self, Unavailable> {
        let failed = |cause| Error::io(format_args!("finding the route to {peer}"), cause);
        Self::bind(route_source(peer).map_err(failed)?)
    }

    /// The device.
    pub fn device(&self) -> &Arc<Rnic> {
        &self.device
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.id.local_addr().map_or(0, |it| it.port())
    }

    /// Has the kernel hold up to `backlog` Requests for a [`Listener`](crate::Listener).
    pub fn listen(&mut self, backlog: usize) -> Result<()> {
        let local = self.id.local_addr().map(|it| it.to_string()).unwrap_or_default();
        self.id.listen(backlog.try_into().unwrap_or(i32::MAX)).map_err(|cause| {
            Error::io(format_args!("listening on {local} through {}", self.device.name), cause)
        })
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id.local_addr()).field(&self.device).finish()
    }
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
