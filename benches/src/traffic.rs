//! Traffic that `iwarp perf` does not make: many connections, both ways, mixed sizes.

use std::{
    sync::atomic::{AtomicU8, Ordering},
    time::{Duration, Instant},
};

use anyhow::Result;
use iwarp::{
    Access, Buffer, CompletionQueue, Config, Connection, Exposed, Outgoing, RemoteBuffer,
    SharedBuffer, SharedRegion, Work,
};
use iwarp_cli::workload::Op;

use crate::ends::LOOPBACK;

#[derive(Clone, Copy)]
pub(crate) struct Traffic<'a> {
    pub(crate) connections: usize,
    /// Write or Read.
    pub(crate) op: Op,
    /// Taken in turn.
    pub(crate) sizes: &'a [usize],
    pub(crate) depth: usize,
    pub(crate) both_ways: bool,
}

/// One end of a connection. All of one thread's share a region, as the baseline's share a buffer.
struct End {
    connection: Connection,
    region: Exposed<SharedRegion>,
    remote: RemoteBuffer,
}

impl Traffic<'_> {
    /// The bytes a second that arrived, both ways together.
    pub(crate) fn bytes(&self, duration: Duration) -> Result<f64> {
        let (config, access) = (Config::default(), Access::READ | Access::WRITE);
        let largest = self.sizes.iter().copied().max().unwrap_or(0);
        let memory = || SharedRegion::new(Buffer::from(vec![1; largest]));
        let finished = AtomicU8::new(0);
        let (report, reported) = std::sync::mpsc::channel();
        let near = LOOPBACK.run_iwarp(
            &config,
            |listener| {
                let (queue, memory) = (CompletionQueue::new()?, memory());
                let ends = (0..self.connections).map(|_| {
                    let incoming = listener.accept()?;
                    let remote = RemoteBuffer::from_bytes(incoming.private_data())?;
                    let accepting = incoming.prepare(&queue)?;
                    let region = accepting.expose(memory.clone(), access)?;
                    Ok(End {
                        connection: accepting.accept(&region.remote().to_bytes())?,
                        region,
                        remote,
                    })
                });
                let ends = ends.collect::<Result<Vec<_>>>()?;
                Ok(report.send(self.pump(
                    &ends,
                    &queue,
                    self.both_ways.then_some(duration),
                    &finished,
                )?)?)
            },
            |address| {
                let (queue, memory) = (CompletionQueue::new()?, memory());
                let ends = (0..self.connections).map(|_| {
                    let outgoing = Outgoing::new(address, &queue, &config)?;
                    let region = outgoing.expose(memory.clone(), access)?;
                    let connection = outgoing.connect(&region.remote().to_bytes())?;
                    let remote = RemoteBuffer::from_bytes(&connection.peer_private_data())?;
                    Ok(End { connection, region, remote })
                });
                self.pump(&ends.collect::<Result<Vec<_>>>()?, &queue, Some(duration), &finished)
            },
        )?;
        Ok(near + reported.recv()?)
    }

    /// Posts for `duration`, and then serves until the other end is done too.
    fn pump(
        &self,
        ends: &[End],
        queue: &CompletionQueue,
        duration: Option<Duration>,
        finished: &AtomicU8,
    ) -> Result<f64> {
        let data: Vec<SharedBuffer> = self.sizes.iter().map(|&size| vec![1; size].into()).collect();
        let (mut next, mut moved) = (data.iter().cycle(), 0);
        let mut post = |index: usize| -> Result<()> {
            let (End { connection, region, remote }, data) =
                (&ends[index], next.next().expect("a size"));
            moved += data.len();
            Ok(connection.post(match self.op {
                Op::Read => {
                    Work::read_into(index as u64, region, 0, remote.slice(0, data.len() as u64)?)
                }
                _ => Work::write(index as u64, data.clone(), *remote),
            })?)
        };
        let next_completion =
            || std::iter::repeat_with(|| queue.poll()).flatten().next().expect("endless");
        let start = Instant::now();
        if let Some(duration) = duration {
            (0..self.depth * ends.len()).try_for_each(|count| post(count % ends.len()))?;
            while start.elapsed() < duration {
                let completion = next_completion();
                completion.result?;
                post(completion.id as usize)?;
            }
            ends.iter().try_for_each(|end| end.connection.post(Work::confirm(0)))?;
            for _ in 0..(self.depth + 1) * ends.len() {
                next_completion().result?;
            }
        }
        let elapsed = start.elapsed();
        // A close would leave the other end's Reads unanswered, so both ends finish first.
        finished.fetch_add(1, Ordering::Relaxed);
        while finished.load(Ordering::Relaxed) < 2 {
            queue.poll();
        }
        Ok(moved as f64 / elapsed.as_secs_f64())
    }
}
