//! What has gone through the device in this process.

use std::{
    env,
    fs::File,
    io::{self, Write},
    path::Path,
    process,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use iwarp_engine::PerProcess;
use iwarp_rdmap::Counters;

#[derive(Default)]
pub(crate) struct Stats {
    pub(crate) bytes_sent: AtomicU64,
    pub(crate) bytes_received: AtomicU64,
    pub(crate) connections: AtomicU64,
    pub(crate) errors: AtomicU64,
}

/// How much of one connection's traffic has been added to the totals.
#[derive(Default)]
pub(crate) struct Tally {
    sent: u64,
    received: u64,
}

impl Stats {
    pub(crate) fn get() -> &'static Self {
        static STATS: PerProcess<Stats> = PerProcess::new();
        STATS.get()
    }

    /// Appends a line of JSON, in one write, since other processes append too.
    pub(crate) fn append_to(&self, path: &Path) -> io::Result<()> {
        let line = serde_json::json!({
            "pid": process::id(),
            "program": env::args_os().next().unwrap_or_default().to_string_lossy(),
            "bytes_sent": self.bytes_sent.load(Relaxed),
            "bytes_received": self.bytes_received.load(Relaxed),
            "connections": self.connections.load(Relaxed),
            "errors": self.errors.load(Relaxed),
        });
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(format!("{line}\n").as_bytes())
    }
}

impl Tally {
    #[inline]
    pub(crate) fn update(&mut self, Counters { bytes_sent, bytes_received, .. }: Counters) {
        if bytes_sent != self.sent {
            Stats::get().bytes_sent.fetch_add(bytes_sent - self.sent, Relaxed);
        }
        if bytes_received != self.received {
            Stats::get().bytes_received.fetch_add(bytes_received - self.received, Relaxed);
        }
        (self.sent, self.received) = (bytes_sent, bytes_received);
    }
}
