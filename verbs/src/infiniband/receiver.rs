//! The receiving half: how long a message waits for a receive, and what the peer has given notice of.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use iwarp_rdmap::{ImmediateUse, Reception, wire::Terminate};

use super::{sender::WINDOW, wire::Control};

/// One stream's [`Reception`]. It is only used under its queue pair's lock.
#[derive(Debug)]
pub struct Receiver {
    /// This end's `min_rnr_timer`, and the peer's `rnr_retry`.
    rnr_timer: AtomicU8,
    rnr_retry: AtomicU8,
    goodbye: OnceLock<u32>,
    terminate: OnceLock<Terminate>,
}

/// The `rnr_retry` that never gives up.
pub(crate) const FOR_EVER: u8 = 7;

impl Default for Receiver {
    fn default() -> Self {
        let (goodbye, terminate) = Default::default();
        Self { rnr_timer: 0.into(), rnr_retry: FOR_EVER.into(), goodbye, terminate }
    }
}

impl Receiver {
    pub(crate) fn set_rnr_timer(&self, code: u8) {
        self.rnr_timer.store(code, Relaxed);
    }

    pub(crate) fn set_rnr_retry(&self, count: u32) {
        self.rnr_retry.store(count.min(FOR_EVER.into()) as u8, Relaxed);
    }

    /// How many messages the peer had received, if its queue pair has left by its program's wish.
    pub(crate) fn goodbye(&self) -> Option<u32> {
        self.goodbye.get().copied()
    }

    /// The Terminate that this end sent.
    pub(crate) fn terminate(&self) -> Option<Terminate> {
        self.terminate.get().copied()
    }
}

impl Reception for Receiver {
    /// The window counts no headers, which add up to a half at the smallest MSS.
    fn room(&self) -> usize {
        (WINDOW + WINDOW / 2) as usize
    }

    fn patience(&self) -> Option<Duration> {
        let retries = Some(self.rnr_retry.load(Relaxed)).filter(|&count| count < FOR_EVER)?;
        Some(rnr_delay(self.rnr_timer.load(Relaxed)) * retries.into())
    }

    fn classify(&self, data: u64) -> ImmediateUse {
        match Control::parse(data) {
            None => return ImmediateUse::Message,
            Some(Control::Value(_) | Control::Claim) => return ImmediateUse::Prefix,
            Some(Control::RnrRetry(count)) => self.set_rnr_retry(count),
            Some(Control::Goodbye(count)) => _ = self.goodbye.set(count),
            Some(Control::Unknown) => {}
        }
        ImmediateUse::Notice
    }

    fn terminating(&self, terminate: &Terminate) {
        _ = self.terminate.set(*terminate);
    }
}

/// What a `min_rnr_timer` stands for: it doubles every two steps from 10 µs, and 0 is the longest.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match code % 32 {
        0 => 10 << 16,
        1 => 10,
        step if step % 2 == 0 => 10 << (step / 2),
        step => 15 << (step / 2),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn delays_are_those_of_the_man_page() {
        let delays = [0, 1, 2, 3, 12, 13, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(delays, [655_360, 10, 20, 30, 640, 960, 491_520]);
    }
}
