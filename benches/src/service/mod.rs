//! A cache service on tokio, beside the same service on a multiplexed `TcpStream`.

mod cache;
mod channel;
mod tcp;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use iwarp::{Arena, Buffer, SharedBuffer};
use tokio::{
    runtime::{Builder, Runtime},
    sync::watch,
    task::JoinSet,
};

use crate::{
    bare::MIB,
    ends::LOOPBACK,
    measure::{Bench, Goal, Unit},
};

/// One implementation of the service. Values live in arenas at both ends, and each request has a timeout.
pub(crate) trait Service {
    type Listener;
    type Client: Client;

    fn listen(address: SocketAddr) -> Result<(Self::Listener, SocketAddr)>;

    /// Serves until the sender of `stop` is dropped.
    async fn serve(listener: Self::Listener, arena: Arena, stop: watch::Receiver<()>)
    -> Result<()>;

    /// Makes `count` connections.
    async fn connect(server: SocketAddr, count: usize, arena: &Arena) -> Result<Vec<Self::Client>>;
}

/// A handle to one connection.
pub(crate) trait Client: Clone + Send + Sync + 'static {
    fn put(&self, key: u64, value: SharedBuffer) -> impl Future<Output = Result<()>> + Send;

    fn get(&self, key: u64, limit: usize) -> impl Future<Output = Result<Option<Buffer>>> + Send;
}

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    connections: usize,
    /// On each connection.
    tasks: usize,
    size: usize,
}

#[derive(Clone, Copy, Debug)]
enum Op {
    Get,
    Put,
}

const LOADS: [Load; 5] = [
    Load { name: "1 × 1, 100 B", connections: 1, tasks: 1, size: 100 },
    Load { name: "1 × 64, 100 B", connections: 1, tasks: 64, size: 100 },
    Load { name: "24 × 4, 100 B", connections: 24, tasks: 4, size: 100 },
    Load { name: "24 × 2, 1 MiB", connections: 24, tasks: 2, size: MIB },
    Load { name: "1 × 2, 64 MiB", connections: 1, tasks: 2, size: 64 * MIB },
];

const ARENA: usize = 1 << 30;
const TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    beside_tcp::<cache::Cache>(bench, "`iwarp`", [0.95, 2.0, 1.0, 0.9, 0.95])?;
    beside_tcp::<channel::Channels>(bench, "Channel", [0.9, 1.2, 0.9, 0.85, 0.9])?;
    for op in [Op::Get, Op::Put] {
        bench.compare(
            (&format!("Channel: wait of a 100 B Get beside 1 × 2, 64 MiB {op:?}"), "tokio TCP"),
            (Unit::Seconds, Goal::AtMost(0.5)),
            |time| wait_beside_bulk::<channel::Channels>(op, time),
            |time| wait_beside_bulk::<tcp::Tcp>(op, time),
        )?;
    }
    Ok(())
}

/// Two rows for each of the loads, with its goal.
fn beside_tcp<S: Service>(bench: &mut Bench, name: &str, goals: [f64; LOADS.len()]) -> Result<()> {
    for (load, goal) in LOADS.into_iter().zip(goals) {
        let (unit, scale) =
            if load.size < MIB { (Unit::PerSecond, 1) } else { (Unit::BytesPerSecond, load.size) };
        for op in [Op::Get, Op::Put] {
            bench.compare(
                (&format!("{name}: {load} {op:?}", load = load.name), "tokio TCP"),
                (unit, Goal::AtLeast(goal)),
                |time| Ok(scale as f64 * rate::<S>(load, op, time)?),
                |time| Ok(scale as f64 * rate::<tcp::Tcp>(load, op, time)?),
            )?;
        }
    }
    Ok(())
}

/// Requests a second.
fn rate<S: Service>(load: Load, op: Op, duration: Duration) -> Result<f64> {
    with_clients::<S, _>(load.connections, async |clients, arena| {
        let mut tasks = Vec::new();
        for (key, client) in (0..).zip(clients.iter().cycle().take(clients.len() * load.tasks)) {
            let mut value = arena.take(load.size).context("the arena is full")?;
            value.fill(key as u8 + 1);
            let value = value.freeze();
            client.put(key, value.clone()).await?;
            tasks.push((client.clone(), key, value));
        }
        // The first pass touches the pages that the second will use.
        repeat(&tasks, op, duration / 4).await?;
        let rate = repeat(&tasks, op, duration).await?;
        for (client, key, value) in tasks {
            ensure!(
                client.get(key, load.size).await?.is_some_and(|it| it[..] == value[..]),
                "a wrong value"
            );
        }
        Ok(rate)
    })
}

/// The mean seconds of a small Get, on a connection that two tasks keep busy with large values.
fn wait_beside_bulk<S: Service>(op: Op, duration: Duration) -> Result<f64> {
    with_clients::<S, _>(1, async |clients, arena| {
        let mut tasks = Vec::new();
        for (key, size) in [(0, 100), (1, 64 * MIB), (2, 64 * MIB)] {
            let value = arena.take(size).context("the arena is full")?.freeze();
            clients[0].put(key, value.clone()).await?;
            tasks.push((clients[0].clone(), key, value));
        }
        repeat(&tasks[1..], op, Duration::ZERO).await?;
        let small = async {
            let (start, mut waits) = (Instant::now(), Vec::new());
            while waits.is_empty() || start.elapsed() < duration {
                // Back to back, most calls would fall in the gaps between the large ones.
                tokio::time::sleep(Duration::from_millis(1)).await;
                let asked = Instant::now();
                clients[0].get(0, 100).await?;
                waits.push(asked.elapsed().as_secs_f64());
            }
            Ok(waits.iter().sum::<f64>() / waits.len() as f64)
        };
        Ok(tokio::try_join!(small, repeat(&tasks[1..], op, duration))?.0)
    })
}

/// Gives `client` so many connections to a server on the other core.
fn with_clients<S: Service, T: Send>(
    connections: usize,
    client: impl AsyncFnOnce(Vec<S::Client>, Arena) -> Result<T> + Send,
) -> Result<T> {
    let (running, stop) = watch::channel(());
    let server = |listener| runtime()?.block_on(S::serve(listener, Arena::new(ARENA), stop));
    LOOPBACK.run(S::listen, server, |address| {
        let (_running, arena) = (running, Arena::new(ARENA));
        runtime()?.block_on(async {
            client(S::connect(address, connections, &arena).await?, arena).await
        })
    })
}

async fn repeat(
    tasks: &[(impl Client, u64, SharedBuffer)],
    op: Op,
    duration: Duration,
) -> Result<f64> {
    let (start, mut running) = (Instant::now(), JoinSet::new());
    for (client, key, value) in tasks.iter().cloned() {
        running.spawn(async move {
            let mut count = 0_u32;
            while count < 2 || start.elapsed() < duration {
                match op {
                    Op::Get => ensure!(client.get(key, value.len()).await?.is_some(), "no value"),
                    Op::Put => client.put(key, value.clone()).await?,
                }
                count += 1;
            }
            Ok(count)
        });
    }
    let count = running.join_all().await.into_iter().sum::<Result<u32>>()?;
    Ok(f64::from(count) / start.elapsed().as_secs_f64())
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}
