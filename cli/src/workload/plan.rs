use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut};
use iwarp::{Config, RemoteBuffer};

/// The operation under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    /// Send
    Send,
    /// RDMA Write
    Write,
    /// RDMA Read
    Read,
}

/// What to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The operation.
    pub op: Op,
    /// The bytes in each.
    pub size: usize,
    /// How many are in flight.
    pub depth: usize,
    /// Time each one, in place of the whole.
    pub latency: bool,
    /// Another run follows this one.
    pub more: bool,
}

const MAGIC: &[u8] = b"iwarp perf 1";

/// The most that a client can make a server allocate.
const MAX_MEMORY: usize = 1 << 30;

impl Plan {
    pub(super) fn check(self) -> Result<Self> {
        ensure!((1..=4096).contains(&self.depth), "the depth must be from 1 to 4096");
        ensure!((1..=MAX_MEMORY).contains(&self.size), "the size must be from 1 byte to 1 GiB");
        ensure!(
            self.receives() * self.size <= MAX_MEMORY,
            "for Sends, depth times size must be at most 1 GiB"
        );
        Ok(self)
    }

    /// The receives that the server keeps posted for data, which is the client's window.
    pub(super) fn receives(self) -> usize {
        match (self.op, self.latency) {
            // A Send is done when TCP has it, so more than `depth` are on their way.
            (Op::Send, false) => {
                ((1 << 20) / self.size).min(32 * self.depth).min(4096).max(self.depth)
            }
            (Op::Send, true) => 1,
            _ => 0,
        }
    }

    /// The Sends that one credit grants.
    pub(super) fn grant(self) -> usize {
        self.receives().div_ceil(4)
    }

    pub(super) fn configure(self, config: Config) -> Config {
        // Cards stop at about this many Reads. The rest wait their turn.
        let reads = self.depth.min(128) as u16;
        config.read_limits(reads, reads).queue_depths(self.depth + 16, self.receives() + 16)
    }

    /// The client's private data, with its own `region` and the length of the run.
    pub(super) fn encode(self, region: RemoteBuffer, duration: Duration) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_slice(&[self.op as u8, self.latency.into(), self.more.into()]);
        out.put_u32(self.size as u32);
        out.put_u32(self.depth as u32);
        out.put_u32(duration.as_secs() as u32);
        out.put_slice(&region.to_bytes());
        out
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<(Self, Duration, RemoteBuffer)> {
        let mut bytes = bytes.strip_prefix(MAGIC).context("the client is not `iwarp perf`")?;
        let op = [Op::Send, Op::Write, Op::Read].get(usize::from(bytes.try_get_u8()?)).copied();
        let plan = Self {
            op: op.context("unknown operation")?,
            latency: bytes.try_get_u8()? != 0,
            more: bytes.try_get_u8()? != 0,
            size: bytes.try_get_u32()? as usize,
            depth: bytes.try_get_u32()? as usize,
        };
        let duration = Duration::from_secs(bytes.try_get_u32()?.into());
        Ok((plan.check()?, duration, RemoteBuffer::from_bytes(bytes)?))
    }
}
