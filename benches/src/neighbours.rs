//! What a connection costs the others of its queue, and what a queue for each costs the process.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, RemoteBuffer, SharedBuffer, Work,
};

use crate::{
    bare::MIB,
    ends::{LOOPBACK, dismiss, serve_each},
    measure::{Bench, Goal, Unit, time},
    scale::with_far_ends,
};

const QUEUES: usize = 1000;

pub(crate) fn run(bench: &mut Bench) -> Result<()> {
    for (name, bulk) in [("30 bulk connections", 30), ("a thread that posts 1 MiB Writes", 1)] {
        let name = format!("A 1 B post beside {name}, 99th percentile");
        bench
            .measure(&name, (Unit::Seconds, Goal::AtMost(50e-6)), |time| post_beside(bulk, time))?;
    }
    let name = "Descriptors for each of 1,000 connections with a queue each";
    bench.measure(name, (Unit::Count, Goal::AtMost(1.1)), |_| {
        Ok(added_by_queues("fd")? / QUEUES as f64)
    })?;
    let cores = thread::available_parallelism()?.get() as f64;
    bench.measure("Threads for them", (Unit::Count, Goal::AtMost(cores)), |_| {
        added_by_queues("task")
    })
}

/// How long a post takes while another thread keeps `bulk` other connections of its queue busy.
fn post_beside(bulk: usize, duration: Duration) -> Result<f64> {
    let (config, over) = (Config::default(), AtomicBool::new(false));
    LOOPBACK.run_iwarp(
        &config,
        |listener| {
            let (queue, mut held) = (CompletionQueue::new()?, Vec::new());
            serve_each(&listener, |incoming| {
                let accepting = incoming.prepare(&queue)?;
                let region = accepting.expose(Buffer::zeroed(MIB), Access::WRITE)?;
                held.push((accepting.accept(&region.remote().to_bytes())?, region));
                Ok(())
            })?;
            Ok(held.iter().try_for_each(|(connection, _)| connection.close())?)
        },
        |address| {
            let queue = CompletionQueue::new()?;
            let connect = |_| {
                let connection = Connection::connect(address, &queue, &config)?;
                anyhow::Ok((RemoteBuffer::from_bytes(&connection.peer_private_data())?, connection))
            };
            let ends = (0..=bulk).map(connect).collect::<Result<Vec<_>>>()?;
            let data = SharedBuffer::from(vec![1; MIB]);
            let write =
                |index: usize| ends[index].1.write(index as u64, data.clone(), ends[index].0);
            let mut times = Vec::new();
            thread::scope(|scope| {
                scope.spawn(|| {
                    (0..bulk).try_for_each(write)?;
                    while !over.load(Ordering::Relaxed) {
                        write(queue.wait(None)?.id as usize)?;
                    }
                    anyhow::Ok(())
                });
                let (remote, connection) = &ends[bulk];
                let timed = time(duration, || {
                    thread::sleep(Duration::from_micros(500));
                    let start = Instant::now();
                    connection.post(Work::write(0, &[1], *remote).unsignalled())?;
                    times.push(start.elapsed());
                    Ok(())
                });
                over.store(true, Ordering::Relaxed);
                timed
            })?;
            ends.iter().for_each(|(_, connection)| connection.shutdown());
            dismiss(address, &queue, &config)?;
            ends.iter().try_for_each(|(_, connection)| connection.close())?;
            times.sort();
            Ok(times[times.len() * 99 / 100].as_secs_f64())
        },
    )
}

/// The entries that a folder of /proc/self gains, once each queue has had a completion waited for.
fn added_by_queues(folder: &str) -> Result<f64> {
    let count = || anyhow::Ok(fs::read_dir(format!("/proc/self/{folder}"))?.count() as f64);
    with_far_ends(QUEUES, |address| {
        let before = count()?;
        let connect = |_| {
            let queue = CompletionQueue::new()?;
            let connection = Connection::connect(address, &queue, &Config::default())?;
            connection.post(Work::confirm(0))?;
            queue.wait(None)?.result.map(|_| connection)
        };
        let connections = (0..QUEUES).map(connect).collect::<iwarp::Result<Vec<_>>>()?;
        let added = count()? - before;
        connections.iter().try_for_each(Connection::close)?;
        Ok(added)
    })
}
