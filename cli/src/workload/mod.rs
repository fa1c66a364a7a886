//! A timed run of one operation between a client and a server.
//!
//! The client states its [`Plan`] in its private data, and the server answers with its region. When
//! the time is up, the client Sends an empty message, and the server answers with its verdict on
//! the data. Each end is a [`Party`], so any way of waiting can drive it.

mod client;
mod plan;
mod server;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use client::{Client, Figures};
use core_affinity::CoreId;
use iwarp::{Buffer, Completion, CompletionQueue, Exposed};
pub use plan::{Op, Plan};
pub use server::Server;

/// One end of a run.
pub trait Party {
    /// Acts on one of its completions.
    fn handle(&mut self, completion: Completion) -> Result<()>;

    /// Called when there is no completion, to watch the time and, for Write latency, memory.
    fn idle(&mut self) -> Result<()>;

    /// Whether a device does all of this end's work, so that spinning would only take a core from it.
    fn is_passive(&self) -> bool {
        false
    }

    /// Ends the run early.
    fn stop(&mut self);

    /// Whether the run is over.
    fn is_done(&self) -> bool;
}

/// Drives `party` by polling, to the end of its run or until `stop` is set.
pub fn spin(party: &mut impl Party, queue: &CompletionQueue, stop: &AtomicBool) -> Result<()> {
    let (mut completions, mut misses) = (Vec::new(), 0_u32);
    let passive = party.is_passive();
    while !party.is_done() {
        if stop.load(Ordering::Relaxed) {
            party.stop();
        }
        if queue.poll_all(&mut completions) > 0 {
            misses = 0;
            completions.drain(..).try_for_each(|completion| party.handle(completion))?;
            continue;
        }
        if passive && let Ok(completion) = queue.wait(NAP) {
            party.handle(completion)?;
            continue;
        }
        party.idle()?;
        misses = misses.wrapping_add(1);
        // The other end may need this very core.
        if misses.is_multiple_of(256) {
            std::thread::yield_now();
        }
    }
    Ok(())
}

/// A core for each end, where there are two.
pub fn cores() -> [Option<CoreId>; 2] {
    match core_affinity::get_core_ids().unwrap_or_default()[..] {
        // Neighbouring numbers are the likeliest to share a cache, and not a core.
        [near, far, ..] => [Some(near), Some(far)],
        _ => [None; 2],
    }
}

/// How long a passive end sleeps between looks at its `stop` flag.
const NAP: Duration = Duration::from_millis(100);

/// The server's Sends in a throughput run: a grant of more Sends, or a verdict.
const CREDIT: [u8; 1] = [0];
const GOOD: [u8; 0] = [];
const BAD: [u8; 2] = [0; 2];

/// The data of every operation. Its period is prime, so a misplaced segment shows.
fn pattern(size: usize) -> Vec<u8> {
    (1..=251).cycle().take(size).collect()
}

/// Room that the peer fills. Each page is touched, so that the run does not time the first touch.
fn room(size: usize) -> Buffer {
    vec![u8::MAX - 1; size].into()
}

fn contents(region: &Exposed) -> Result<Vec<u8>> {
    let mut bytes = vec![0; region.remote().len as usize];
    region.read_at(0, &mut bytes)?;
    Ok(bytes)
}

/// The time by which a run must be over, however the other end behaves.
struct Watchdog {
    deadline: Instant,
    idles: u32,
}

impl Watchdog {
    fn new(duration: Duration) -> Self {
        // Large operations on slow links need a while to drain.
        Self { deadline: Instant::now() + duration + Duration::from_secs(120), idles: 0 }
    }

    fn idle(&mut self) -> Result<()> {
        self.idles = self.idles.wrapping_add(1);
        let late = self.idles.is_multiple_of(1 << 12) && Instant::now() > self.deadline;
        ensure!(!late, "timed out: the other end has stopped answering");
        Ok(())
    }
}

/// Write ping-pong as perftest plays it: each side watches the last byte of its region.
struct Rally {
    /// The same data but for the last byte.
    balls: [iwarp::SharedBuffer; 2],
    played: usize,
}

impl Rally {
    fn new(size: usize) -> Self {
        let mut other = pattern(size);
        other[size - 1] = u8::MAX;
        Self { balls: [pattern(size).into(), other.into()], played: 0 }
    }

    fn ball(&self) -> &iwarp::SharedBuffer {
        &self.balls[self.played % 2]
    }

    /// Whether the peer has written the present ball to `region`.
    fn has_landed(&self, region: &Exposed) -> Result<bool> {
        let mut last = [0];
        region.read_at(self.ball().len() - 1, &mut last)?;
        Ok(self.ball().ends_with(&last))
    }

    fn holds_a_ball(&self, region: &Exposed) -> Result<bool> {
        let contents = contents(region)?;
        Ok(self.balls.iter().any(|ball| contents == ball[..]))
    }
}
