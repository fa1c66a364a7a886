//! Where the application says that a connection is to go: a host name, or a stream of its own.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::error::{Error, Result};

/// The addresses of `name`, best first: at least one. A host name blocks.
pub(crate) fn resolve(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let addresses =
        name.to_socket_addrs().map_err(|cause| Error::io("resolving the address", cause))?;
    match addresses.collect::<Vec<_>>() {
        none if none.is_empty() => Err(Error::Invalid("the name has no address")),
        addresses => Ok(addresses),
    }
}

pub(crate) fn not_adopted(cause: std::io::Error) -> Error {
    Error::io("taking over the TCP stream", cause)
}
