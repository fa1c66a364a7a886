//! What the environment says of the device.

use std::{
    env,
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process,
    sync::{Arc, LazyLock, OnceLock},
};

use iwarp_engine::{Config, PerProcess, Tap};
use iwarp_rdmap::mpa::{Revision, RtrSet, StartupPolicy, policy};
use nix::{Result, errno::Errno};

use crate::{report::say, variables};

pub(crate) struct Settings {
    pub(crate) address: IpAddr,
    pub(crate) device_type: DeviceType,
    pub(crate) stats: Option<PathBuf>,
    pcap: Option<PathBuf>,
    config: Config,
}

/// What the device says it is. Its connections are iWARP over TCP either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeviceType {
    Iwarp,
    Roce,
}

impl Settings {
    /// A variable that makes no sense leaves the process without a device.
    pub(crate) fn get() -> Result<&'static Self> {
        static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(Settings::read);
        SETTINGS.as_ref().map_err(|&errno| errno)
    }

    /// The address of queue pairs that connect by number. A wildcard GID can only mean the same host.
    pub(crate) fn own_address(&self) -> IpAddr {
        if self.address.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { self.address }
    }

    /// The settings of a connection or a listener.
    pub(crate) fn config(&self) -> Config {
        static TAP: PerProcess<OnceLock<Option<Tap>>> = PerProcess::new();
        let open = || {
            let path = self.pcap.as_deref()?;
            open_tap(path).inspect_err(|why| say(format_args!("{}: {why}", path.display()))).ok()
        };
        let mut config = self.config.clone();
        config.tap = TAP.get().get_or_init(open).clone();
        config
    }

    fn read() -> Result<Self> {
        let flags = [("0", false), ("1", true)];
        let mut config = Config::default();
        // Our own work queues count the slots, as a card does.
        (config.send_depth, config.receive_depth) = (usize::MAX, usize::MAX);
        let (mpa, rule) = (&mut config.protocol.mpa, &mut config.protocol.policy);
        choose(variables::MARKERS, &mut mpa.markers, flags)?;
        choose(variables::NO_CRC, &mut mpa.crc, flags.map(|(name, set)| (name, !set)))?;
        choose(
            variables::MPA_REV,
            &mut mpa.revision,
            [("1", Revision::One), ("2", Revision::Two)],
        )?;
        let (send, write, read) = (RtrSet::SEND, RtrSet::WRITE, RtrSet::READ);
        let rtrs = [("none", RtrSet::empty()), ("send", send), ("write", write), ("read", read)];
        choose(variables::RTR, &mut mpa.rtr, rtrs)?;
        let policies: [(_, Arc<dyn StartupPolicy>); 3] = [
            ("strict", Arc::new(policy::Strict)),
            ("tolerant", Arc::new(policy::Tolerant)),
            ("early", Arc::new(policy::Early)),
        ];
        choose(variables::POLICY, rule, policies)?;

        let mut device_type = DeviceType::Iwarp;
        let types = [("iwarp", DeviceType::Iwarp), ("roce", DeviceType::Roce)];
        choose(variables::DEVICE_TYPE, &mut device_type, types)?;
        let address = parse(variables::ADDRESS, |text| text.parse::<IpAddr>().ok())?;
        let path = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        Ok(Self {
            address: address.map_or(Ipv4Addr::LOCALHOST.into(), |it| it.to_canonical()),
            device_type,
            stats: path(variables::STATS),
            pcap: path(variables::PCAP),
            config,
        })
    }
}

fn choose<T, const N: usize>(name: &str, setting: &mut T, choices: [(&str, T); N]) -> Result<()> {
    if let Some((_, value)) = parse(name, |text| choices.into_iter().find(|it| it.0 == text))? {
        *setting = value;
    }
    Ok(())
}

fn parse<T>(name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    text.to_str().and_then(parse).map(Some).ok_or_else(|| {
        say(format_args!("{name} cannot be {text:?}: `iwarp env` prints valid settings"));
        Errno::EINVAL
    })
}

/// The first process to come gets the file. Any other gets one of its own beside it.
fn open_tap(path: &Path) -> io::Result<Tap> {
    let file = File::options().create(true).append(true).open(path)?;
    if file.try_lock().is_ok() && file.metadata()?.len() == 0 {
        return Tap::new(file);
    }
    Tap::new(File::create(path.with_added_extension(process::id().to_string()))?)
}
