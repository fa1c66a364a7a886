//! `iwarp agent`.

use std::process::ExitCode;

use anyhow::Result;
use iwarp_conformance::{agent::Agent, rping};

use crate::address::{self, Address};

/// Play the application on this host's RDMA device, as `iwarp conform --agent` directs
///
/// It needs libibverbs and librdmacm, and runs until it is stopped. Whoever can reach its port can
/// test the device, and can touch no memory but the agent's scratch buffers.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iwarp agent -a CARD_ADDRESS  On the card's host, for `iwarp conform --agent CARD_ADDRESS`
  iwarp run -- iwarp agent     On our own libibverbs, for `iwarp conform --agent 127.0.0.1`")]
pub(crate) struct Arguments {
    /// An address of the device to listen on [default: 127.0.0.1]
    #[arg(short, long, value_name = address::SYNTAX)]
    address: Option<Address>,
    /// The TCP port, unless the address gives one [default: 7174]
    #[arg(short, long)]
    port: Option<u16>,
}

pub(crate) fn run(Arguments { address, port }: &Arguments) -> Result<ExitCode> {
    let agent = Agent::load()?;
    let listener = Address::chosen(address.as_ref(), *port)?.listen(rping::PORT)?;
    address::announce(listener.local_addr()?, address.as_ref())?;
    agent.serve(&listener)?;
    Ok(ExitCode::SUCCESS)
}
