//! Where the application says that a connection is to go: a host name, or a stream of its own.

use std::{
    io,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
};

use crate::error::{Error, Result};

/// The addresses of `name`, best first: at least one. A host name blocks.
pub(crate) fn resolve(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    resolved(name.to_socket_addrs())
}

/// The same, with a host name looked up on one of tokio's threads for blocking work.
#[cfg(feature = "tokio")]
pub(crate) async fn resolve_async(name: impl tokio::net::ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    resolved(tokio::net::lookup_host(name).await)
}

/// Those of `addresses` that are of the family of `source`, if there is one: at least one.
pub(crate) fn reachable(
    mut addresses: Vec<SocketAddr>,
    source: Option<IpAddr>,
) -> Result<Vec<SocketAddr>> {
    addresses.retain(|address| source.is_none_or(|source| source.is_ipv4() == address.is_ipv4()));
    match addresses.is_empty() {
        true => Err(Error::Invalid("the name has no address of the source address's family")),
        false => Ok(addresses),
    }
}

pub(crate) fn not_adopted(cause: io::Error) -> Error {
    Error::io("taking over the TCP stream", cause)
}

fn resolved(addresses: io::Result<impl Iterator<Item = SocketAddr>>) -> Result<Vec<SocketAddr>> {
    match addresses.map_err(|cause| Error::io("resolving the address", cause))?.collect::<Vec<_>>()
    {
        none if none.is_empty() => Err(Error::Invalid("the name has no address")),
        addresses => Ok(addresses),
    }
}
