//! Whether a connection or a listener is offloaded, and to which device.

#[cfg(not(feature = "rnic"))]
mod absent;
#[cfg(feature = "rnic")]
mod inventory;
#[cfg(feature = "rnic")]
mod open;
#[cfg(feature = "rnic")]
mod rules;

#[cfg(not(feature = "rnic"))]
pub(crate) use absent::{Acceptor, Request, dial, listen};
#[cfg(feature = "rnic")]
pub(crate) use open::{Acceptor, Request, dial, listen};

use crate::{device::Device, error::Result};

/// Lists the host's RDMA devices. Without the `rnic` feature, it fails.
///
/// [`Backend::Auto`](crate::Backend::Auto) looks for devices only once. This looks again, so call it
/// after adding the first one to a running host.
pub fn devices() -> Result<Vec<Device>> {
    cfg_select! {
        feature = "rnic" => { inventory::devices() }
        _ => { Err(crate::error::Error::NoOffload(crate::error::Reason::NotBuilt)) }
    }
}
