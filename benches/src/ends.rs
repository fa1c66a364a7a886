//! Where the two ends run: a pinned thread each, on loopback or across a veth pair.

use std::{
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
    process::Command,
    sync::mpsc,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use iwarp::{CompletionQueue, Config, Incoming, Listener, Outgoing};
use nix::sched::{CloneFlags, setns, unshare};

/// The network between the ends.
pub(crate) struct Network {
    /// The client's and the server's. They vanish with these descriptors.
    namespaces: Option<[File; 2]>,
    pub(crate) server: Ipv4Addr,
}

pub(crate) const LOOPBACK: Network = Network { namespaces: None, server: Ipv4Addr::LOCALHOST };

/// Within the lab's guest, on the address that its siw device has.
pub(crate) const GUEST: Network =
    Network { namespaces: None, server: iwarp_conformance::lab::GUEST };

/// From the range kept for documentation, inside namespaces that have no other link.
const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

const GOODBYE: &[u8] = b"goodbye";

impl Network {
    /// Two new namespaces joined by a veth pair. Needs root.
    pub(crate) fn veth(mtu: u32) -> Result<Self> {
        let namespace = || {
            join(
                thread::spawn(|| {
                    unshare(CloneFlags::CLONE_NEWNET)
                        .context("making a network namespace, which needs root")?;
                    Ok(File::open("/proc/thread-self/ns/net")?)
                })
                .join(),
            )
        };
        let namespaces = [namespace()?, namespace()?];
        let far = format!("/proc/{}/fd/{}", std::process::id(), namespaces[1].as_raw_fd());
        let network = Self { namespaces: Some(namespaces), server: ADDRESSES[1] };
        network.ip(0, &format!("link add end0 type veth peer name end1 netns {far}"))?;
        for (end, address) in ADDRESSES.iter().enumerate() {
            network.ip(end, &format!("address add {address}/24 dev end{end}"))?;
            network.ip(end, &format!("link set end{end} mtu {mtu} up"))?;
        }
        Ok(network)
    }

    /// Runs a server and a client, and gives the client's result. `listen` gets the address to bind.
    pub(crate) fn run<L, T: Send>(
        &self,
        listen: impl FnOnce(SocketAddr) -> Result<(L, SocketAddr)> + Send,
        server: impl FnOnce(L) -> Result<()> + Send,
        client: impl FnOnce(SocketAddr) -> Result<T> + Send,
    ) -> Result<T> {
        let (announce, announced) = mpsc::channel();
        thread::scope(|scope| {
            let server = scope.spawn(move || {
                self.enter(1)?;
                let (listener, address) = listen((self.server, 0).into())?;
                announce.send(address)?;
                server(listener)
            });
            let client = scope.spawn(move || {
                self.enter(0)?;
                client(announced.recv()?)
            });
            let value = join(client.join()).inspect_err(|error| eprintln!("client: {error:#}"));
            join(server.join()).context("server")?;
            value
        })
    }

    /// [`run`](Self::run) with an iWARP listener.
    pub(crate) fn run_iwarp<T: Send>(
        &self,
        config: &Config,
        server: impl FnOnce(Listener) -> Result<()> + Send,
        client: impl FnOnce(SocketAddr) -> Result<T> + Send,
    ) -> Result<T> {
        let listen = |address| {
            let listener = Listener::bind(address, config)?;
            let address = listener.local_addr();
            Ok((listener, address))
        };
        self.run(listen, server, client)
    }

    /// Moves this thread to an end's core and namespace.
    fn enter(&self, end: usize) -> Result<()> {
        core_affinity::set_for_current(
            iwarp_cli::workload::cores()[end].context("two cores are needed")?,
        );
        if let Some(namespaces) = &self.namespaces {
            setns(&namespaces[end], CloneFlags::CLONE_NEWNET)?;
        }
        Ok(())
    }

    fn ip(&self, end: usize, arguments: &str) -> Result<()> {
        let run = || {
            self.enter(end)?;
            ensure!(
                Command::new("ip").args(arguments.split(' ')).status()?.success(),
                "ip {arguments} failed"
            );
            Ok(())
        };
        thread::scope(|scope| join(scope.spawn(run).join()))
    }
}

/// Gives `serve` each Request, until the client [dismisses](dismiss) the server.
pub(crate) fn serve_each(
    listener: &Listener,
    mut serve: impl FnMut(Incoming) -> Result<()>,
) -> Result<()> {
    loop {
        let incoming = listener.accept()?;
        if incoming.private_data() == GOODBYE {
            return Ok(incoming.reject(&[]).map(drop)?);
        }
        serve(incoming)?;
    }
}

pub(crate) fn dismiss(server: SocketAddr, queue: &CompletionQueue, config: &Config) -> Result<()> {
    let refused = Outgoing::new(server, queue, config)?.connect(GOODBYE).is_err();
    ensure!(refused, "the server went on");
    Ok(())
}

fn join<T>(joined: thread::Result<Result<T>>) -> Result<T> {
    joined.map_err(|_| anyhow!("a thread panicked"))?
}
