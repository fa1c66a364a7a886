use std::{sync::Arc, time::Duration};

use iwarp_mpa::{Settings, StartupPolicy, policy::Tolerant};

/// How one connection behaves.
#[derive(Clone, Debug)]
pub struct Config {
    /// What to ask for at startup.
    pub mpa: Settings,
    /// Who may speak first. Default: [`Tolerant`].
    pub policy: Arc<dyn StartupPolicy>,
    /// Whether a dropped Request may be [sent again](crate::Stream::fall_back). Default: `None`,
    /// which is only if it has no private data.
    pub reconnect: Option<bool>,
    /// How long an initiator waits for the Reply, and a responder for an RTR or, once it holds
    /// work, for any first FPDU. Default: 10 s.
    pub startup_timeout: Duration,
    /// How long input pauses for a Send that finds no receive. Default: 1 s.
    pub receive_timeout: Duration,
    /// How long a close may go with no byte moving either way. Default: 10 s.
    pub close_timeout: Duration,
    /// How an initiator prods a silent responder.
    pub nudge: Nudge,
    /// The first MSN of every queue in both directions.
    #[cfg(feature = "test-msn-wrap")]
    pub first_msn: u32,
}

/// Zero-length Writes that an initiator sends while its first FPDU has drawn nothing.
///
/// Linux siw can miss a first FPDU that comes right behind its Reply, until more data arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nudge {
    /// How many at most. Default: 8.
    pub count: u8,
    /// The silence before the first. It doubles each time. Default: 20 ms.
    pub delay: Duration,
}

impl Config {
    pub(crate) fn first_msn(&self) -> u32 {
        #[cfg(feature = "test-msn-wrap")]
        return self.first_msn;
        #[cfg(not(feature = "test-msn-wrap"))]
        1
    }
}

impl Nudge {
    /// Never nudge.
    pub const OFF: Self = Self { count: 0, delay: Duration::ZERO };
}

impl Default for Nudge {
    fn default() -> Self {
        Self { count: 8, delay: Duration::from_millis(20) }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mpa: Settings::default(),
            policy: Arc::new(Tolerant),
            reconnect: None,
            startup_timeout: Duration::from_secs(10),
            receive_timeout: Duration::from_secs(1),
            close_timeout: Duration::from_secs(10),
            nudge: Nudge::default(),
            #[cfg(feature = "test-msn-wrap")]
            first_msn: 1,
        }
    }
}
