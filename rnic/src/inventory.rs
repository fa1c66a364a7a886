//! The host's RDMA devices, and which addresses are on them.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use iwarp_engine::PerProcess;
use parking_lot::Mutex;

use crate::error::{Error, Result};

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

type Known = Arc<[(Arc<str>, DeviceKind)]>;

static KNOWN: PerProcess<Mutex<Option<Known>>> = PerProcess::new();

const SYSFS: &str = "/sys/class/infiniband";

/// The name and kind of each device that sysfs showed at the last look. It takes no library.
pub fn known_devices() -> Arc<[(Arc<str>, DeviceKind)]> {
    KNOWN.get().lock().get_or_insert_with(|| scan(SYSFS.as_ref())).clone()
}

/// Has [`known_devices`] look again.
pub fn refresh_devices() {
    *KNOWN.get().lock() = None;
}

/// The addresses of the host's interfaces, but for loopback, with port 0.
pub fn local_addresses() -> Result<Vec<SocketAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs()
        .map_err(|cause| Error::io("listing the host's addresses", cause))?;
    let addresses = interfaces.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|&it| SocketAddr::from(it));
        v4.or(address.as_sockaddr_in6().map(|&it| it.into()))
    });
    Ok(addresses.filter(|it| !it.ip().is_loopback()).collect())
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
    let mut found: Vec<(Arc<str>, _)> =
        fs::read_dir(class).into_iter().flatten().flatten().map(describe).collect();
    found.sort_by(|a, b| a.0.cmp(&b.0));
    found.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_tells_cards_from_other_devices() {
        let class = tempfile::tempdir().unwrap();
        let add = |name: &str, node_type: &str, node_desc: &str| {
            let folder = class.path().join(name);
            fs::create_dir(&folder).unwrap();
            fs::write(folder.join("node_type"), node_type).unwrap();
            fs::write(folder.join("node_desc"), node_desc).unwrap();
        };
        add("mlx5_0", "1: CA\n", "host HCA-1\n");
        add("siw0", "4: RNIC\n", "Software iWARP stack\n");
        add("cxgb4_0", "4: RNIC\n", "cxgb4 Chelsio Communications\n");
        let expected = [
            ("cxgb4_0".into(), DeviceKind::Iwarp),
            ("mlx5_0".into(), DeviceKind::Other),
            ("siw0".into(), DeviceKind::SoftwareIwarp),
        ];
        assert_eq!(*scan(class.path()), expected);
    }
}
