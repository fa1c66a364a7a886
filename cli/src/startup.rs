//! The options of MPA startup, which `ping`, `perf` and `run` share.

use clap::ValueEnum;
use iwarp::{Config, Revision, RtrSet, policy};

#[derive(clap::Args)]
pub(crate) struct Startup {
    /// Ask the peer for MPA markers
    #[arg(long, help_heading = CONNECTION)]
    pub(crate) markers: bool,
    /// Do not ask for CRCs. They are still on if the peer asks
    #[arg(long, help_heading = CONNECTION)]
    pub(crate) no_crc: bool,
    /// The MPA revision to send, and the highest to accept
    #[arg(long, value_name = "1|2", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2), help_heading = CONNECTION)]
    pub(crate) mpa_rev: u8,
    /// What becomes of the rule that a responder must not send first
    #[arg(long, value_enum, default_value_t = Policy::Tolerant, help_heading = CONNECTION)]
    pub(crate) policy: Policy,
    /// The ready-to-receive message that a client offers
    #[arg(long, value_enum, default_value_t = Rtr::Read, help_heading = CONNECTION)]
    pub(crate) rtr: Rtr,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Policy {
    /// Hold our sends, and fail a peer that sends early
    Strict,
    /// Hold our sends, and accept the peer's
    Tolerant,
    /// Send with the Reply
    Early,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Rtr {
    None,
    /// Never to siw, which lacks it: the failure crashes Linux 6.12
    Send,
    Write,
    Read,
}

pub(crate) const CONNECTION: &str = "Connection";

impl Startup {
    pub(crate) fn apply(&self, config: Config) -> Config {
        let config = config
            .markers(self.markers)
            .crc(!self.no_crc)
            .revision(if self.mpa_rev == 1 { Revision::One } else { Revision::Two })
            .rtr(match self.rtr {
                Rtr::None => RtrSet::empty(),
                Rtr::Send => RtrSet::SEND,
                Rtr::Write => RtrSet::WRITE,
                Rtr::Read => RtrSet::READ,
            });
        match self.policy {
            Policy::Strict => config.policy(policy::Strict),
            Policy::Tolerant => config.policy(policy::Tolerant),
            Policy::Early => config.policy(policy::Early),
        }
    }
}
