//! What rules a device out.

use std::{
    any::Any,
    env,
    sync::{Arc, LazyLock},
};

use iwarp_engine::rdmap::{self, mpa::policy::Tolerant};
use iwarp_rnic::{self as rnic, DeviceKind, Driver, Rnic};

use crate::{backend::Backend, config::Config, error::Reason, needs::Needs};

/// Those of the needs that depend on the device. None meets the rest.
const MET_BY_SOME: Needs =
    Needs::ATOMICS.union(Needs::IMMEDIATE_DATA).union(Needs::REPORTS_INVALIDATION);

/// The checks that need no device. They cost nothing on a host that has none.
pub(super) fn admit(config: &Config) -> Result<(), Reason> {
    let any_device = || any_of(&rnic::known_devices(), config);
    match config.backend {
        Backend::Tcp => Err(Reason::Configured),
        _ if is_turned_off() => Err(Reason::Environment),
        Backend::Auto => any_device().and_then(|()| check_settings(config)),
        Backend::Rnic => {
            check_settings(config)?;
            any_device().or_else(|_| {
                rnic::refresh_devices();
                any_device()
            })
        }
    }
}

/// Checks that `device` can do all that `config` asks.
pub(super) fn check(device: &Rnic, config: &Config) -> Result<(), Reason> {
    check_settings(config)?;
    check_driver(&device.name, device.driver, config)?;
    let (Rnic { limits, features, .. }, mut met) = (device, Needs::empty());
    met.set(Needs::ATOMICS, features.atomics);
    met.set(Needs::IMMEDIATE_DATA, features.immediate_data);
    met.set(Needs::REPORTS_INVALIDATION, features.reports_invalidation);
    check_needs(met, config)?;
    let shared = config.receive_queue.as_ref();
    first_setting([
        (
            config.engine.protocol.reconnect == Some(false) && !features.sends_request_once,
            "a ban on reconnecting in revision 1",
        ),
        (
            shared.is_none() && config.engine.receive_depth > limits.receives,
            "so deep a receive queue",
        ),
        (shared.is_some() && limits.shared_receives == 0, "a shared receive queue"),
        (
            shared.is_some_and(|it| it.depth() > limits.shared_receives),
            "so deep a shared receive queue",
        ),
        (
            shared.is_some_and(|it| !it.can_live_on(&device.name)),
            "a shared receive queue that is in use elsewhere",
        ),
    ])
}

fn is_turned_off() -> bool {
    static TURNED_OFF: LazyLock<bool> = LazyLock::new(|| {
        let value = env::var_os("IWARP_BACKEND").unwrap_or_default().to_ascii_lowercase();
        if !["", "auto", "tcp"].iter().any(|known| value == *known) {
            tracing::warn!(
                "IWARP_BACKEND={} is ignored: it can be `tcp` or `auto`",
                value.display()
            );
        }
        value == "tcp"
    });
    *TURNED_OFF
}

/// Checks that one of `known` is worth trying.
fn any_of(known: &[(Arc<str>, DeviceKind)], config: &Config) -> Result<(), Reason> {
    let mut reason = Reason::NoDevice;
    for (name, kind) in known {
        match kind {
            DeviceKind::SoftwareIwarp if !allows_software(config) => {
                reason = Reason::Software(name.clone())
            }
            DeviceKind::Iwarp | DeviceKind::SoftwareIwarp => return Ok(()),
            DeviceKind::Other => {}
        }
    }
    Err(reason)
}

fn check_driver(name: &Arc<str>, driver: Driver, config: &Config) -> Result<(), Reason> {
    match driver {
        Driver::Siw | Driver::Run if !allows_software(config) => {
            Err(Reason::Software(name.clone()))
        }
        Driver::Other if config.backend != Backend::Rnic => {
            Err(Reason::UnknownDriver(name.clone()))
        }
        _ => Ok(()),
    }
}

fn check_needs(met: Needs, config: &Config) -> Result<(), Reason> {
    let lacking = config.needs - met;
    if lacking.is_empty() { Ok(()) } else { Err(Reason::Lacks(lacking)) }
}

/// librdmacm gives no say in how the driver starts MPA or tunes TCP.
fn check_settings(config: &Config) -> Result<(), Reason> {
    let (asked, usual) = (&config.engine.protocol, rdmap::Config::default());
    let policy: &dyn Any = &*asked.policy;
    let patient =
        !asked.receive_timeout.is_zero() && asked.receive_timeout != usual.receive_timeout;
    check_needs(MET_BY_SOME, config)?;
    #[cfg(feature = "pcap")]
    first_setting([(config.engine.tap.is_some(), "a pcap tap")])?;
    first_setting([
        (config.backend == Backend::Tcp, "the choice of the TCP back end"),
        (asked.mpa.markers, "a request for markers"),
        (!asked.mpa.crc, "turning CRCs off"),
        (asked.mpa.revision != usual.mpa.revision, "MPA revision 1"),
        (asked.mpa.rtr != usual.mpa.rtr, "a choice of RTR"),
        (!asked.mpa.negotiate_reads, "leaving IRD and ORD unnegotiated"),
        (!policy.is::<Tolerant>(), "a startup policy other than the default"),
        (patient, "a receive timeout"),
        (
            config.engine.peer_timeout != iwarp_engine::Config::default().peer_timeout,
            "a peer timeout",
        ),
    ])
}

fn first_setting<const N: usize>(settings: [(bool, &'static str); N]) -> Result<(), Reason> {
    let found = settings.into_iter().find(|&(asked, _)| asked);
    found.map_or(Ok(()), |(_, name)| Err(Reason::Setting(name)))
}

fn allows_software(config: &Config) -> bool {
    config.software_devices || config.backend == Backend::Rnic
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_iwarp_cards_count_by_default() {
        let known = [
            ("mlx5_0".into(), DeviceKind::Other),
            ("siw0".into(), DeviceKind::SoftwareIwarp),
            ("cxgb4_0".into(), DeviceKind::Iwarp),
        ];
        let verdict = |count, software| {
            any_of(&known[..count], &Config::default().software_devices(software))
        };
        assert!(matches!(verdict(1, true), Err(Reason::NoDevice)));
        assert!(matches!(verdict(2, false), Err(Reason::Software(name)) if &*name == "siw0"));
        assert!(verdict(2, true).is_ok() && verdict(3, false).is_ok());
    }

    #[test]
    fn auto_takes_only_drivers_that_are_known() {
        let verdict = |driver, backend| {
            check_driver(&"erdma_0".into(), driver, &Config::default().backend(backend))
        };
        assert!(matches!(verdict(Driver::Other, Backend::Auto), Err(Reason::UnknownDriver(_))));
        assert!(verdict(Driver::Other, Backend::Rnic).is_ok());
        assert!(verdict(Driver::Cxgb4, Backend::Auto).is_ok());
        assert!(verdict(Driver::Irdma, Backend::Auto).is_ok());
    }
}
