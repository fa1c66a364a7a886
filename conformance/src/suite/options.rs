//! The settings of a run.

use std::time::Duration;

/// How a run is paced.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long the target may take over anything that it owes. Default: 5 s.
    pub timeout: Duration,
    /// How long the target is watched where it must stay silent. Default: 200 ms.
    pub quiet: Duration,
    /// The longest startup timeout that counts as reasonable, and how long the first initiator is
    /// waited for. Default: 65 s.
    pub startup_limit: Duration,
    /// How many cases run at once. Default: 16.
    pub jobs: usize,
    /// Whether a foreign target gets the cases with malformed lengths. Default: no.
    pub disruptive: bool,
    /// Whether a case that passes or is skipped keeps its pcap too. Default: no.
    pub capture_all: bool,
    /// Once this is true, no more connections are made, and the report calls the target lost.
    /// Default: never.
    pub interrupted: fn() -> bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            quiet: Duration::from_millis(200),
            startup_limit: Duration::from_secs(65),
            jobs: 16,
            disruptive: false,
            capture_all: false,
            interrupted: || false,
        }
    }
}
