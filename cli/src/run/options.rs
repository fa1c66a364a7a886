//! The options of the device, and the environment variables that carry them to the library.

use std::{
    env,
    ffi::OsString,
    fs::File,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use iwarp_verbs::variables;

use super::library;
use crate::startup::Startup;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The device's address, where the program names none. 0.0.0.0 or :: listens on every interface
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    address: IpAddr,
    /// What the device says it is. Its connections are iWARP over TCP either way
    #[arg(long, value_name = "TYPE", value_enum, default_value_t = DeviceType::Iwarp)]
    device_type: DeviceType,
    /// Record the traffic for Wireshark. Each further process writes FILE.PID
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Have each process that used the device append a line of JSON as it exits
    #[arg(long, value_name = "FILE")]
    stats: Option<PathBuf>,
    /// Do not explain errors on standard error
    #[arg(short, long)]
    quiet: bool,
    /// Put the library in this folder, for all users to read [default: in a private cache]
    #[arg(long, value_name = "DIR")]
    library_dir: Option<PathBuf>,
    #[command(flatten)]
    startup: Startup,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceType {
    /// An RNIC
    Iwarp,
    /// A RoCE v2 adapter, for programs that accept nothing else. Both ends need `iwarp run`
    Roce,
}

impl Options {
    /// Puts the files in place, and gives each variable. One that has no value must not be inherited.
    pub(super) fn prepare(&self) -> Result<Vec<(&'static str, Option<OsString>)>> {
        let Self { address, device_type, pcap, stats, quiet, library_dir, startup } = self;
        if !address.is_loopback() {
            UdpSocket::bind((*address, 0))
                .with_context(|| format!("--address {address} is not one of this host's"))?;
        }
        let folder = match library_dir {
            Some(folder) => library::install(&path::absolute(folder)?)?,
            None => library::install_in_cache()?,
        };
        let flag = |set: bool| set.then(|| "1".into());
        Ok(vec![
            // Preloading beats a program's own RPATH, and the path serves a dlopen of `libibverbs.so`.
            prefixed("LD_PRELOAD", library::SONAMES.map(|name| folder.join(name)))?,
            prefixed("LD_LIBRARY_PATH", [folder])?,
            (variables::ADDRESS, Some(address.to_string().into())),
            (variables::DEVICE_TYPE, name_of(device_type)),
            (variables::PCAP, pcap.as_deref().map(|it| create(it, false)).transpose()?),
            (variables::STATS, stats.as_deref().map(|it| create(it, true)).transpose()?),
            (variables::QUIET, flag(*quiet)),
            (variables::MARKERS, flag(startup.markers)),
            (variables::NO_CRC, flag(startup.no_crc)),
            (variables::MPA_REV, Some(startup.mpa_rev.to_string().into())),
            (variables::POLICY, name_of(&startup.policy)),
            (variables::RTR, name_of(&startup.rtr)),
        ])
    }
}

/// The list in the variable `name`, with `first` moved or added to its front.
fn prefixed<const N: usize>(
    name: &'static str,
    first: [PathBuf; N],
) -> Result<(&'static str, Option<OsString>)> {
    let inherited = env::var_os(name).filter(|value| !value.is_empty());
    let rest = inherited.iter().flat_map(env::split_paths).filter(|it| !first.contains(it));
    Ok((name, Some(env::join_paths(first.iter().cloned().chain(rest))?)))
}

/// Finds a bad path now and not at exit. Gives one that outlasts the program's changes of folder.
fn create(path: &Path, append: bool) -> Result<OsString> {
    let opened =
        File::options().create(true).write(true).append(append).truncate(!append).open(path);
    opened.with_context(|| format!("opening {}", path.display()))?;
    Ok(path::absolute(path)?.into())
}

fn name_of(value: &impl ValueEnum) -> Option<OsString> {
    Some(value.to_possible_value()?.get_name().into())
}
