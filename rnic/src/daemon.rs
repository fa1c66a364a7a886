//! This host's `iwpmd`, through which the kernel asks about each peer before it connects.

use std::{fs, time::Duration};

use iwarp_engine::port_mapper;
use nix::libc::NETLINK_RDMA;

/// How long `rdma_connect` then blocks if the peer's host does not answer, with a second to spare.
pub(crate) const SILENT_PEER_DELAY: Duration = Duration::from_secs(11);

/// The daemon has the UDP port, as a listener of ours may, and a netlink socket, which that has not.
pub(crate) fn is_running() -> bool {
    let has_row = |table, matches: &dyn Fn(&str, &str) -> bool| {
        fs::read_to_string(table).is_ok_and(|text| {
            let mut rows = text.lines().map(|row| row.split_whitespace().skip(1));
            rows.any(|mut row| row.next().zip(row.next()).is_some_and(|(a, b)| matches(a, b)))
        })
    };
    let port = format!(":{:04X}", port_mapper::PORT);
    has_row("/proc/net/netlink", &|family, owner| {
        family.parse() == Ok(NETLINK_RDMA) && owner != "0"
    }) && has_row("/proc/net/udp", &|local, _| local.ends_with(&port))
}
