use std::{
    env,
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    time::Duration,
};

use iwarp::Tap;

/// The paths between hosts, and the seed of all that happens on it.
///
/// By default it is slow and awkward but loses nothing: it splits reads and writes anywhere,
/// delays each write, and holds only so many bytes in flight.
#[derive(Clone, Debug)]
#[must_use = "nothing happens until it is run"]
pub struct Network {
    pub(crate) seed: u64,
    pub(crate) delay: Duration,
    pub(crate) window: usize,
    pub(crate) mss: usize,
    pub(crate) corrupt_every: Option<NonZeroUsize>,
    pub(crate) cut_every: Option<NonZeroUsize>,
    pub(crate) tap: Option<Tap>,
}

/// Calls `test` with a network for each of `seeds`, and names the seed if it panics.
///
/// If `IWARP_SEED` is set, only that seed runs. If `IWARP_PCAP` is set, the file that it names gets
/// the traffic of the last seed that ran, which is the one that failed if one did.
///
/// # Panics
///
/// If `test` does, or if one of those variables cannot be used.
pub fn explore(seeds: impl IntoIterator<Item = u64>, mut test: impl FnMut(Network)) {
    let mut run = |seed| {
        let mut network = Network::new(seed);
        network.tap = env::var_os("IWARP_PCAP")
            .map(|path| Tap::create(path).unwrap_or_else(|error| panic!("IWARP_PCAP: {error}")));
        if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| test(network))) {
            eprintln!("seed {seed} failed: replay it with IWARP_SEED={seed} IWARP_PCAP=FILE");
            panic::resume_unwind(cause);
        }
    };
    match env::var_os("IWARP_SEED") {
        Some(seed) => run(seed.to_string_lossy().parse().expect("IWARP_SEED is a number")),
        None => seeds.into_iter().for_each(run),
    }
}

impl Network {
    /// A network that does the same each time for the same `seed`, settings and code.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            delay: Duration::from_millis(1),
            window: 64 * 1024,
            mss: 1448,
            corrupt_every: None,
            cut_every: None,
            tap: None,
        }
    }

    /// The seed, for a test that draws choices of its own.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The longest that a write takes to arrive. Default: 1 ms. At most an hour.
    pub fn delay(mut self, longest: Duration) -> Self {
        self.delay = longest.min(Duration::from_secs(3600));
        self
    }

    /// The most bytes that are written and unread in one direction. Default: 64 KiB. At least 1.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = bytes.max(1);
        self
    }

    /// The TCP segment size that FPDUs must fit. Default: 1448.
    pub fn mss(mut self, bytes: usize) -> Self {
        self.mss = bytes;
        self
    }

    /// Flips a bit once in so many `bytes`, on average. Default: 0, which is never.
    ///
    /// No CRC covers the Request and the Reply, so damaged private data reaches the ULP.
    pub fn corrupt_every(mut self, bytes: usize) -> Self {
        self.corrupt_every = NonZeroUsize::new(bytes);
        self
    }

    /// Cuts a connection once in so many `bytes`, on average. Default: 0, which is never.
    ///
    /// Both ends then see a reset, or a FIN, or 30 s of silence and a timeout.
    pub fn cut_every(mut self, bytes: usize) -> Self {
        self.cut_every = NonZeroUsize::new(bytes);
        self
    }

    /// Records the traffic in `tap`, with the damage done to it.
    pub fn tap(mut self, tap: &Tap) -> Self {
        self.tap = Some(tap.clone());
        self
    }
}
