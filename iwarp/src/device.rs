//! What [`devices`](crate::devices) tells of each.

use std::{net::IpAddr, sync::Arc};

use crate::{backend::Capabilities, error::Reason};

/// One of the host's RDMA devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The kernel's name for it.
    pub name: Arc<str>,
    /// What it speaks.
    pub kind: DeviceKind,
    /// The host's addresses that lead to it.
    pub addresses: Vec<IpAddr>,
    /// Its limits and capabilities, if it is an iWARP device that could be opened.
    pub details: Option<(Limits, Capabilities)>,
    /// Why [`Backend::Auto`](crate::Backend::Auto) passes it over by default, if it does.
    pub passed_over: Option<Reason>,
}

/// What an RDMA device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// iWARP, on a card.
    Iwarp,
    /// iWARP, in the kernel: siw.
    SoftwareIwarp,
    /// InfiniBand, RoCE or anything else.
    Other,
}

/// How much an iWARP device can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub connections: usize,
    /// Operations in one send or receive queue, as the device reports it.
    pub queue_depth: usize,
    /// Receives in a [`ReceiveQueue`](crate::ReceiveQueue): zero if it has none.
    pub shared_receives: usize,
    /// Registered ranges of memory.
    pub registrations: usize,
    /// The highest IRD.
    pub ird: u16,
    /// The highest ORD.
    pub ord: u16,
}
