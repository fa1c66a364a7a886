//! From a host name to its addresses.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::{Error, Result};

/// The addresses of `name`, best first: at least one. A host name blocks.
pub(crate) fn resolve(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let addresses =
        name.to_socket_addrs().map_err(|cause| Error::io("resolving the address", cause))?;
    match addresses.collect::<Vec<_>>() {
        none if none.is_empty() => Err(Error::Invalid("the name has no address")),
        addresses => Ok(addresses),
    }
}
