//! The host's RDMA devices, and which addresses are on them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::{Arc, LazyLock},
};

use parking_lot::RwLock;

use super::{cm::Id, device::Rnic, ffi::Library};
use crate::{Capabilities, Error, Reason, Result};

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

type Known = Vec<(Arc<str>, DeviceKind)>;

/// What sysfs showed at the last look. Reading it takes no library.
static KNOWN: LazyLock<RwLock<Known>> = LazyLock::new(|| RwLock::new(scan(SYSFS.as_ref())));

const SYSFS: &str = "/sys/class/infiniband";

/// Lists the host's RDMA devices.
///
/// [`Backend::Auto`](crate::Backend::Auto) looks for devices only once. This looks again, so call it
/// after adding the first one to a running host.
pub fn devices() -> Result<Vec<Device>> {
    refresh();
    let known = KNOWN.read().clone();
    let mut devices: Vec<_> =
        known.into_iter().map(|(name, kind)| Device::unopened(name, kind)).collect();
    if devices.is_empty() {
        return Ok(devices);
    }
    let library = match Library::load() {
        Ok(library) => library,
        Err(reason) => {
            devices.iter_mut().for_each(|it| it.passed_over = Some(reason.clone()));
            return Ok(devices);
        }
    };
    for address in local_addresses()? {
        let Ok(id) = Id::bind(library, address) else {
            continue;
        };
        let (name, details) = match Rnic::of(&id, address) {
            Ok(rnic) => (rnic.name.clone(), Some((rnic.limits, rnic.capabilities))),
            Err(Reason::NotIwarp(name)) => (name, None),
            Err(_) => continue,
        };
        if let Some(device) = devices.iter_mut().find(|device| device.name == name) {
            device.addresses.push(address.ip());
            device.details = details;
            device.passed_over.take_if(|_| device.kind == DeviceKind::Iwarp);
        }
    }
    Ok(devices)
}

impl Device {
    fn unopened(name: Arc<str>, kind: DeviceKind) -> Self {
        let reason = match kind {
            DeviceKind::Iwarp => Error::Device(UNREACHABLE.into()).into(),
            DeviceKind::SoftwareIwarp => Reason::Software(name.clone()),
            DeviceKind::Other => Reason::NotIwarp(name.clone()),
        };
        Self { name, kind, addresses: Vec::new(), details: None, passed_over: Some(reason) }
    }
}

const UNREACHABLE: &str =
    "no address leads to it: give its interface one, and install its libibverbs provider";

pub(super) fn refresh() {
    *KNOWN.write() = scan(SYSFS.as_ref());
}

/// Checks that the host had a device worth trying at the last look.
pub(super) fn any_device(software: bool) -> Result<(), Reason> {
    any_of(&KNOWN.read(), software)
}

/// The addresses of the host's interfaces, but for loopback, with port 0.
pub(super) fn local_addresses() -> Result<Vec<SocketAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .map_err(|cause| Error::io("listing the host's addresses", cause))?;
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|&it| SocketAddr::from(it));
        v4.or(address.as_sockaddr_in6().map(|&it| it.into()))
    });
    Ok(addresses.filter(|it| !it.ip().is_loopback()).collect())
}

fn any_of(known: &Known, software: bool) -> Result<(), Reason> {
    let mut reason = Reason::NoDevice;
    for (name, kind) in known {
        match kind {
            DeviceKind::SoftwareIwarp if !software => reason = Reason::Software(name.clone()),
            DeviceKind::Iwarp | DeviceKind::SoftwareIwarp => return Ok(()),
            DeviceKind::Other => {}
        }
    }
    Err(reason)
}

fn scan(class: &Path) -> Known {
    let describe = |entry: fs::DirEntry| {
        let says = |file, text| {
            fs::read_to_string(entry.path().join(file)).is_ok_and(|it| it.contains(text))
        };
        let kind = match (says("node_type", "RNIC"), says("node_desc", "Software iWARP")) {
            (true, false) => DeviceKind::Iwarp,
            (true, true) => DeviceKind::SoftwareIwarp,
            (false, _) => DeviceKind::Other,
        };
        (Arc::from(entry.file_name().to_string_lossy()), kind)
    };
    let mut found: Known =
        fs::read_dir(class).into_iter().flatten().flatten().map(describe).collect();
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_iwarp_cards_count_by_default() {
        let class = tempfile::tempdir().unwrap();
        let add = |name: &str, node_type: &str, node_desc: &str| {
            let folder = class.path().join(name);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("node_type"), node_type).unwrap();
            fs::write(folder.join("node_desc"), node_desc).unwrap();
        };
        let verdict = |software| any_of(&scan(class.path()), software);
        add("mlx5_0", "1: CA\n", "host HCA-1\n");
        assert!(matches!(verdict(true), Err(Reason::NoDevice)));
        add("siw0", "4: RNIC\n", "Software iWARP stack\n");
        assert!(matches!(verdict(false), Err(Reason::Software(name)) if &*name == "siw0"));
        assert!(verdict(true).is_ok());
        add("cxgb4_0", "4: RNIC\n", "cxgb4 Chelsio Communications\n");
        assert!(verdict(false).is_ok());
    }
}
