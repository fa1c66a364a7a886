use std::time::Duration;

use crate::{machine::Machine, wire::Limits};

/// The settings of a channel, or of all those that a listener accepts. The ends need not agree.
///
/// A value below [the minimum](Limits::MINIMUM) is raised to it.
///
/// ```
/// let config = iwarp_channel::Config::default().streams(10_000, 4096);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Config {
    transport: iwarp::Config,
    limits: Limits,
    budget: Option<u64>,
    pub(crate) early: bool,
    pub(crate) close_timeout: Duration,
}

impl Config {
    /// The settings of the connection. The channel chooses the queue depths, whether to reconnect,
    /// and the startup policy of a responder or of a first call. It cannot use a shared receive queue.
    pub fn transport(mut self, transport: iwarp::Config) -> Self {
        self.transport = transport;
        self
    }

    /// Whether to ask for credits. They are used if either end asks. Without them the applications
    /// must keep within the receives and windows, or the channel fails. Default: yes.
    pub fn credits(mut self, credits: bool) -> Self {
        self.limits.credits = credits;
        self
    }

    /// How many receives to keep posted, and their size, which bounds a message. A request or
    /// response that does not fit moves by RDMA Read. Default: 32 of 16 KiB.
    pub fn receives(mut self, count: u16, size: u32) -> Self {
        (self.limits.receives, self.limits.receive_size) = (count, size);
        self
    }

    /// How many streams there are (the lower count of the two ends holds, up to 65,536), and how
    /// many bytes may wait unread on each. A message may take half. Default: 256 of 256 KiB.
    pub fn streams(mut self, count: u32, window: u32) -> Self {
        (self.limits.streams, self.limits.stream_window) = (count, window);
        self
    }

    /// How many calls may be under way in each direction. The lower count of the two ends holds,
    /// and further calls wait their turn. Default: 64.
    pub fn calls(mut self, count: u16) -> Self {
        self.limits.calls = count;
        self
    }

    /// The longest request or response that this end takes. Default: 16 MiB.
    pub fn max_body(mut self, len: u32) -> Self {
        self.limits.max_body = len;
        self
    }

    /// How many bytes this end's calls may hold, for each of these:
    ///
    /// | Bytes of | Beyond the budget |
    /// |---|---|
    /// | Requests that the server has not read | Large requests wait, and so does [`ready`](crate::Channel::ready) |
    /// | Responses that are being read into the channel's memory | Further ones wait at the server |
    /// | Requests in the channel's memory that are not yet answered | Further large ones wait at the client |
    /// | Responses that the client has not read | No request is handed out |
    ///
    /// Default: four times [`max_body`](Self::max_body). It is never less than that one body.
    pub fn budget(mut self, bytes: u64) -> Self {
        self.budget = Some(bytes);
        self
    }

    /// Whether the response to a first call may come before the initiator has sent an FPDU, which
    /// RFC 5044 section 7.1.2 forbids. It does only if both ends allow it. Default: yes.
    pub fn early(mut self, early: bool) -> Self {
        self.early = early;
        self
    }

    /// How long a close may go with nothing moving. Default: 30 s. At most an hour.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout.min(Duration::from_secs(3600));
        self
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits.at_least_minimum()
    }

    /// Applies what the hello does not state.
    pub(crate) fn tune<E>(&self, mut machine: Machine<E>) -> Machine<E> {
        self.budget.inspect(|&bytes| machine.set_budget(bytes));
        machine
    }

    pub(crate) fn connection(&self) -> iwarp::Config {
        let limits = self.limits();
        let sends = Machine::<()>::MAX_SENDS + 2 * usize::from(limits.calls);
        // A hello is mere parameters, unless it holds a first call.
        let transport = self.transport.clone().reconnect(true);
        transport.queue_depths(sends, limits.receives.into())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transport: iwarp::Config::default(),
            limits: Limits {
                credits: true,
                receives: 32,
                receive_size: 16 << 10,
                calls: 64,
                streams: 256,
                stream_window: 256 << 10,
                max_body: 16 << 20,
            },
            budget: None,
            early: true,
            close_timeout: Duration::from_secs(30),
        }
    }
}
