//! The workloads of `iwarp perf`, in each style of waiting.

use std::{io, sync::atomic::AtomicBool, time::Duration};

use anyhow::Result;
use iwarp::{CompletionQueue, Config};
use iwarp_cli::workload::{self, Client, Figures, Op, Party, Plan, Server};
use mio::{Events, Interest, Poll, Token};

use crate::ends::{LOOPBACK, Network};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Polling,
    Blocking,
    Mio,
    Tokio,
}

#[derive(Clone)]
pub(crate) struct Run<'a> {
    pub(crate) plan: Plan,
    pub(crate) style: Style,
    pub(crate) network: &'a Network,
    pub(crate) config: Config,
    pub(crate) lists: bool,
}

impl Run<'_> {
    /// Polling ends on loopback, with the default settings.
    pub(crate) fn throughput(op: Op, size: usize, depth: usize) -> Self {
        let plan = Plan { op, size, depth, latency: false, more: false };
        Self {
            plan,
            style: Style::Polling,
            network: &LOOPBACK,
            config: Config::default(),
            lists: false,
        }
    }

    pub(crate) fn latency(op: Op, size: usize) -> Self {
        let mut run = Self::throughput(op, size, 1);
        run.plan.latency = true;
        run
    }

    /// Operations, or round trips, a second.
    pub(crate) fn rate(&self, duration: Duration) -> Result<f64> {
        Ok(match self.figures(duration)? {
            Figures::Throughput { ops_per_second, .. } => ops_per_second,
            Figures::Latency { round_trips_per_second, .. } => round_trips_per_second,
        })
    }

    /// Like [`rate`](Self::rate), but counts each round trip at the median time, as perftest does.
    pub(crate) fn typical_rate(&self, duration: Duration) -> Result<f64> {
        Ok(match self.figures(duration)? {
            Figures::Throughput { ops_per_second, .. } => ops_per_second,
            Figures::Latency { latency_p50_ns, .. } => 1e9 / (2.0 * latency_p50_ns as f64),
        })
    }

    fn figures(&self, duration: Duration) -> Result<Figures> {
        self.network.run_iwarp(
            &self.config,
            |listener| {
                let queue = self.style.queue()?;
                let mut server = Server::accept(listener.accept()?, &queue)?;
                self.style.drive(&mut server, queue)?;
                server.finish().map(drop)
            },
            |address| {
                let queue = self.style.queue()?;
                let mut client =
                    Client::connect(&[address], &queue, &self.config, self.plan, duration)?;
                if self.lists {
                    client.post_lists();
                }
                self.style.drive(&mut client, queue)?;
                client.finish()
            },
        )
    }

    pub(crate) fn bytes(&self, duration: Duration) -> Result<f64> {
        Ok(self.rate(duration)? * self.plan.size as f64)
    }

    pub(crate) fn round_trip(&self, duration: Duration) -> Result<f64> {
        Ok(self.rate(duration)?.recip())
    }
}

impl Style {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Polling => "bare",
            Self::Blocking => "blocking",
            Self::Mio => "mio",
            Self::Tokio => "tokio",
        }
    }

    fn queue(self) -> iwarp::Result<CompletionQueue> {
        if self == Self::Mio { CompletionQueue::without_helper() } else { CompletionQueue::new() }
    }

    fn drive(self, party: &mut impl Party, mut queue: CompletionQueue) -> Result<()> {
        match self {
            Self::Polling => workload::spin(party, &queue, &AtomicBool::new(false))?,
            Self::Blocking => {
                while !party.is_done() {
                    party.handle(queue.wait(None)?)?;
                }
            }
            Self::Mio => {
                let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(4));
                poll.registry().register(&mut queue, Token(0), Interest::READABLE)?;
                while !party.is_done() {
                    match queue.poll() {
                        Some(completion) => party.handle(completion)?,
                        None => poll.poll(&mut events, None)?,
                    }
                }
            }
            Self::Tokio => runtime()?.block_on(async {
                while !party.is_done() {
                    party.handle(queue.wait_async().await?)?;
                }
                anyhow::Ok(())
            })?,
        }
        Ok(())
    }
}

pub(crate) fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
