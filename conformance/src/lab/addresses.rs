//! The two ends of the lab's link.

use std::net::Ipv4Addr;

/// The address of the host, where tests run.
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// The address of the guest's siw device. Programs in the guest use it too, in place of loopback.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
