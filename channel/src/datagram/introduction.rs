//! The first call between two endpoints, and how it tells a crossing dial from a host that is back.

use std::{
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut};

/// How long a dial may take to be admitted.
pub(super) const TIMEOUT: Duration = Duration::from_secs(30);

/// What the initiator says of itself.
pub(super) struct Introduction {
    /// The TCP port that it listens on.
    pub(super) port: u16,
    /// Absent from release 0.1.0.
    pub(super) stamp: Option<Stamp>,
}

/// A moment in the life of one endpoint.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp {
    incarnation: u64,
    /// How many dials it had begun before.
    dials: u64,
}

/// The response that admitted a dial of ours.
#[derive(Clone, Copy, Debug)]
pub(super) struct Admission {
    stamp: Option<Stamp>,
    at: Instant,
}

impl Introduction {
    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { port: bytes.try_get_u16().ok()?, stamp: Stamp::parse(bytes) })
    }

    pub(super) fn emit(&self) -> Vec<u8> {
        let stamp = self.stamp.iter().flat_map(Stamp::emit);
        self.port.to_be_bytes().into_iter().chain(stamp).collect()
    }
}

impl Stamp {
    pub(super) fn first() -> Self {
        Self { incarnation: RandomState::new().hash_one(()), dials: 0 }
    }

    /// Gives the stamp of a dial that begins now.
    pub(super) fn dial(&mut self) -> Self {
        std::mem::replace(self, Self { dials: self.dials + 1, ..*self })
    }

    pub(super) fn emit(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_u64(self.incarnation);
        bytes.put_u64(self.dials);
        bytes
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { incarnation: bytes.try_get_u64().ok()?, dials: bytes.try_get_u64().ok()? })
    }
}

impl Admission {
    pub(super) fn new(response: &[u8]) -> Self {
        Self { stamp: Stamp::parse(response), at: Instant::now() }
    }

    /// Whether the host began this dial before it admitted ours. If not, it has lost our channel.
    pub(super) fn was_crossed_by(&self, dial: &Introduction) -> bool {
        match (self.stamp, dial.stamp) {
            (Some(then), Some(it)) => it.incarnation == then.incarnation && it.dials < then.dials,
            // With no stamps, only its age rules that out.
            (None, None) => self.at.elapsed() < TIMEOUT,
            _ => false,
        }
    }
}
