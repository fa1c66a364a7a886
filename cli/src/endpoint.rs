//! The options that `ping` and `perf` share: which end to be, and how to connect.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use clap::ValueEnum;
use iwarp::{Config, Listener, Nudge, Tap};

use crate::{
    address::{self, Address},
    startup::{CONNECTION, Startup},
};

#[derive(clap::Args)]
pub(crate) struct Endpoint {
    /// Be the server. With neither -s nor -c, both ends run on loopback
    #[arg(short, long, conflicts_with = "client")]
    pub(crate) server: bool,
    /// Be the client
    #[arg(short, long)]
    pub(crate) client: bool,
    /// Where to listen or connect [default: loopback]
    #[arg(short, long, value_name = address::SYNTAX)]
    address: Option<Address>,
    /// The TCP port, if the address has none [default: 7174, or any when running both ends]
    #[arg(short, long)]
    port: Option<u16>,

    /// What carries the connection
    #[arg(long, value_enum, default_value_t = Backend::Auto, help_heading = CONNECTION)]
    backend: Backend,
    /// Let `--backend auto` choose a software device, such as siw
    #[arg(long, help_heading = CONNECTION)]
    software_devices: bool,
    #[command(flatten)]
    startup: Startup,
    /// Send no empty Writes to a server that stays silent after startup
    #[arg(long, help_heading = CONNECTION)]
    no_nudge: bool,
    /// Record the traffic for Wireshark (the client's, when running both ends)
    #[arg(long, value_name = "FILE", help_heading = CONNECTION)]
    pcap: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    /// An iWARP card if the route is on one that can do what is asked, or else TCP
    Auto,
    /// This stack's own protocol code, over kernel TCP
    Tcp,
    /// An iWARP device, siw included
    Rnic,
}

impl Endpoint {
    /// Calls `run` with the settings of the end that was asked for, and sees the capture through.
    pub(crate) fn with_config<T>(&self, run: impl FnOnce(&Config) -> Result<T>) -> Result<T> {
        let Some(path) = &self.pcap else {
            return run(&self.untapped());
        };
        let tap = Tap::create(path)?;
        let value = run(&self.untapped().tap(&tap))?;
        tap.check()?;
        Ok(value)
    }

    /// Where a client connects to.
    pub(crate) fn target(&self) -> Result<Vec<SocketAddr>> {
        self.resolve(iwarp_conformance::rping::PORT)
    }

    /// Listens as a server, and says where.
    pub(crate) fn listen(&self, config: &Config) -> Result<Listener> {
        let listener =
            Listener::bind(&self.target()?[..], &config.clone().answer_port_mapper(true))?;
        address::announce(listener.local_addr(), self.address.as_ref())?;
        Ok(listener)
    }

    /// Listens for this process's own client.
    pub(crate) fn listen_privately(&self) -> Result<Listener> {
        Ok(Listener::bind(&self.resolve(0)?[..], &self.untapped())?)
    }

    fn resolve(&self, default_port: u16) -> Result<Vec<SocketAddr>> {
        Address::chosen(self.address.as_ref(), self.port)?.resolve(default_port)
    }

    fn untapped(&self) -> Config {
        let config = Config::default()
            .backend(match self.backend {
                Backend::Auto => iwarp::Backend::Auto,
                Backend::Tcp => iwarp::Backend::Tcp,
                Backend::Rnic => iwarp::Backend::Rnic,
            })
            .software_devices(self.software_devices)
            .nudge(if self.no_nudge { Nudge::OFF } else { Nudge::default() });
        self.startup.apply(config)
    }
}

/// Reads a size such as `64`, `64K` or `1MiB`. As in perftest, a bare `K`, `M` or `G` is binary.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let binary = if text.ends_with(['k', 'K', 'm', 'M', 'g', 'G']) { "iB" } else { "" };
    let size = format!("{text}{binary}").parse::<ByteSize>();
    size.ok()
        .and_then(|size| size.0.try_into().ok())
        .ok_or("not a size such as 64, 64K or 1MiB".into())
}
