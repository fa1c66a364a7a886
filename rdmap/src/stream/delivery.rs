//! Telling a slow peer from a silent one, by what becomes of the bytes that TCP has taken.

use std::time::{Duration, Instant};

use iwarp_ddp::{Sink, Source};

use super::{
    machine::{Phase, Stream},
    timers::Delivery,
};

/// TCP opens a shut window only once a large part of the receive buffer is free. So a slow reader
/// shows its progress in rare steps, and gets this many times the usual timeout.
const SHUT_WINDOW_FACTOR: u32 = 10;

/// How often TCP is asked within one timeout.
const REPORTS: u32 = 4;

impl<B: Source + Sink + Default> Stream<B> {
    /// Has [`poll_timeout`](Self::poll_timeout) also ask for calls while sent bytes may be
    /// undelivered. The driver then calls [`handle_delivery`](Self::handle_delivery) before each
    /// [`handle_timeout`](Self::handle_timeout), and a close waits while TCP drains.
    pub fn watch_delivery(&mut self, peer_timeout: Duration) {
        self.watchdog.timeout = Some(peer_timeout);
    }

    /// Takes TCP's report. Gives `false` if bytes are pending and nothing has moved for the peer
    /// timeout, or for ten times that behind a shut window. The driver then treats TCP as failed.
    #[must_use]
    pub fn handle_delivery(&mut self, now: Instant, delivery: Delivery) -> bool {
        let Some(timeout) = self.watchdog.timeout.filter(|_| self.awaits_delivery()) else {
            return true;
        };
        let heard = std::mem::take(&mut self.watchdog.heard);
        if std::mem::replace(&mut self.watchdog.last, delivery) != delivery || heard {
            self.watchdog.since = None;
            self.timers.restart_close();
        }
        if !delivery.pending {
            self.watchdog.undelivered = false;
            return true;
        }
        now.saturating_duration_since(*self.watchdog.since.get_or_insert(now))
            < self.patience(timeout)
    }

    #[inline]
    pub(super) fn awaits_delivery(&self) -> bool {
        self.watchdog.timeout.is_some()
            && self.watchdog.undelivered
            && matches!(self.phase, Phase::Open)
    }

    /// The time from one report to the next, while any is wanted.
    pub(super) fn delivery_interval(&self) -> Option<Duration> {
        let timeout = self.watchdog.timeout.filter(|_| self.awaits_delivery())?;
        let shortest = if self.closing { timeout.min(self.config.close_timeout) } else { timeout };
        Some(shortest / REPORTS)
    }

    /// How long a silence may last that `timeout` governs.
    pub(super) fn patience(&self, timeout: Duration) -> Duration {
        let Delivery { pending, window_shut, .. } = self.watchdog.last;
        let reading = pending && window_shut && self.error.is_none();
        timeout.saturating_mul(if reading { SHUT_WINDOW_FACTOR } else { 1 })
    }
}
