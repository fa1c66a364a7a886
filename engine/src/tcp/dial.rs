//! An initiator's attempts to reach its peer, one address after another.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

#[derive(Debug)]
pub(super) struct Dial {
    /// The addresses not yet tried, last first.
    others: Vec<SocketAddr>,
    /// How long an address may stay silent while there are others, and when the present one's time is up.
    share: Duration,
    share_end: Option<Instant>,
}

/// Enough for any host that is there, but for a lost SYN.
const MIN_SHARE: Duration = Duration::from_secs(1);

impl Dial {
    /// `addresses` share `timeout` among them.
    pub(super) fn new(mut addresses: Vec<SocketAddr>, timeout: Duration) -> Self {
        addresses.reverse();
        let share = (timeout / addresses.len().max(1) as u32).max(MIN_SHARE);
        Self { others: addresses, share, share_end: None }
    }

    pub(super) fn next_address(&mut self) -> Option<SocketAddr> {
        self.others.pop()
    }

    pub(super) fn begin_attempt(&mut self, now: Instant) {
        self.share_end = now.checked_add(self.share).filter(|_| !self.others.is_empty());
    }

    /// When to give up the present address for the next.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.share_end
    }
}
