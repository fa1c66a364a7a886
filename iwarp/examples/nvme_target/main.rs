//! An NVMe over Fabrics target that serves one file as a disk.
//!
//! ```sh
//! truncate --size 1G disk.img
//! cargo run --release --example nvme_target -- \
//!     --listen 127.0.0.1:4420 --nqn nqn.2025-01.org.example:disk --file disk.img
//! ```
//!
//! Given an address that it can reach, a Linux host with an iWARP device then runs
//! `nvme connect -t rdma -a ADDRESS -s 4420 -n NQN`. Any such host may: there is no authentication.
//!
//! All work is posted in `queue.rs`. The other files are NVMe, and only as much of it as a host
//! needs to find and use a disk.

mod controller;
mod disk;
mod pages;
mod queue;
mod session;
#[cfg(test)]
mod tests;
mod wire;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use iwarp::{Config, Listener};
use tracing::{Level, info, info_span, warn};

use crate::{controller::Subsystem, disk::Disk, wire::Refusal};

/// Each has a thread and buffers of its own.
const MAX_CONNECTIONS: usize = 128;

/// Serves a file as an NVMe-oF/RDMA disk
#[derive(Parser)]
struct Arguments {
    /// Where to listen, for discovery too
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:4420")]
    listen: SocketAddr,
    /// The name of the subsystem, such as nqn.2025-01.org.example:disk. The disk's serial number
    /// and UUID follow from it
    #[arg(long, value_parser = parse_nqn)]
    nqn: String,
    /// An existing file or block device
    #[arg(long, value_name = "PATH")]
    file: PathBuf,
    /// The most detailed messages to show: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log: Level,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_max_level(arguments.log).init();
    let disk = Disk::open(&arguments.file)
        .with_context(|| format!("opening {}", arguments.file.display()))?;
    let listener = Listener::bind(arguments.listen, &Config::default())?;
    info!("listening on {}", listener.local_addr());
    serve(&listener, &Subsystem::new(arguments.nqn, disk))
}

/// Gives each connection, and so each NVMe queue, a thread.
fn serve(listener: &Listener, subsystem: &Subsystem) -> Result<()> {
    let running = Arc::new(());
    thread::scope(|scope| {
        loop {
            let incoming = listener.accept()?;
            let span = info_span!("queue", peer = %incoming.peer_addr());
            if Arc::strong_count(&running) > MAX_CONNECTIONS {
                span.in_scope(|| queue::refuse(incoming, Refusal::NoResources));
                continue;
            }
            let running = running.clone();
            scope.spawn(move || {
                let _held = (running, span.entered());
                match queue::serve(incoming, subsystem) {
                    Ok(()) => info!("closed"),
                    Err(error) => warn!("closed: {error}"),
                }
            });
        }
    })
}

fn parse_nqn(text: &str) -> Result<String> {
    ensure!(
        text.starts_with("nqn.") && text.len() <= 223,
        "an NQN starts with \"nqn.\" and has at most 223 bytes"
    );
    ensure!(text != wire::DISCOVERY_NQN, "that name is for discovery");
    Ok(text.into())
}
