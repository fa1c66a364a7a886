//! The host's devices, with the addresses that lead to each.

use iwarp_rnic::{self as rnic, Endpoint, Unavailable};

use super::rules::check;
use crate::{
    config::Config,
    device::{Device, DeviceKind},
    error::{Error, Reason, Result},
    offload::capabilities,
};

const UNREACHABLE: &str =
    "no address leads to it: give its interface one, and install its libibverbs provider";

pub(super) fn devices() -> Result<Vec<Device>> {
    rnic::refresh_devices();
    let unopened = |(name, kind): &(std::sync::Arc<str>, rnic::DeviceKind)| {
        let (name, kind) = (name.clone(), DeviceKind::from(*kind));
        let reason = match kind {
            DeviceKind::Iwarp => Error::Device(UNREACHABLE.into()).into(),
            DeviceKind::SoftwareIwarp => Reason::Software(name.clone()),
            DeviceKind::Other => Reason::NotIwarp(name.clone()),
        };
        Device { name, kind, addresses: Vec::new(), details: None, passed_over: Some(reason) }
    };
    let mut devices: Vec<_> = rnic::known_devices().iter().map(unopened).collect();
    if devices.is_empty() {
        return Ok(devices);
    }
    if let Err(missing) = rnic::load_libraries() {
        devices.iter_mut().for_each(|it| it.passed_over = Some(missing.clone().into()));
        return Ok(devices);
    }
    for address in rnic::local_addresses()? {
        let (name, opened) = match Endpoint::bind(address) {
            Ok(endpoint) => (endpoint.device().name.clone(), Some(endpoint.device().clone())),
            Err(Unavailable::NotIwarp(name)) => (name, None),
            Err(_) => continue,
        };
        let Some(device) = devices.iter_mut().find(|device| device.name == name) else { continue };
        device.addresses.push(address.ip());
        if let Some(opened) = opened {
            device.details = Some((opened.limits.into(), capabilities(&opened)));
            device.passed_over = check(&opened, &Config::default()).err();
        }
    }
    Ok(devices)
}
