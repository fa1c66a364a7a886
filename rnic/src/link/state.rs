//! What an offloaded connection holds.

use std::{
    fmt,
    time::{Duration, Instant},
};

use iwarp_engine::{
    Next,
    rdmap::{Completion, Counters},
};

use super::{
    phase::{Phase, Role, Startup},
    settings::Settings,
};
use crate::{
    domain::Domain,
    endpoint::Endpoint,
    error::{Error, Result},
    memory::Memory,
    receives::{Receives, SharedReceives},
    regions::Regions,
    sends::Sends,
    verbs::Qp,
    wire::Wire,
};

/// The work queues of a queue pair, carried out by a device. `B` is the memory of one operation.
///
/// Its methods are those of [`TcpLink`](iwarp_engine::TcpLink), as far as a device can follow.
pub struct RnicLink<B: Memory> {
    /// Absent once the connection is over. It comes first, so that it goes before all posted memory.
    pub(super) wire: Option<Wire>,
    pub(super) sends: Sends<B>,
    pub(super) receives: Receives<B>,
    pub(super) shared: Option<SharedReceives<B>>,
    /// The shared receives that failed on this connection.
    pub(super) spoilt: Vec<usize>,
    /// Those that were still posted when this connection was the last to let go.
    pub(super) unused: Vec<(u64, B)>,
    pub(super) completions: Vec<Completion<B>>,
    pub(super) regions: Regions,

    pub(super) phase: Phase,
    pub(super) startup: Startup,
    pub(super) error: Option<Error>,
    /// The error came before the peer had the Request.
    pub(super) unsent: bool,
    pub(super) deadline: Option<Instant>,
    /// The application wants the connection closed once its work is done.
    pub(super) closing: bool,
    /// The device has stopped taking work, and an event will tell why.
    pub(super) stopped: bool,
    pub(super) attention: Attention,

    pub(super) counters: Counters,
    pub(super) close_timeout: Duration,
    pub(super) send_depth: usize,
    pub(super) receive_depth: usize,
}

/// What the link must look at when it next runs.
#[derive(Default)]
pub(super) struct Attention {
    /// The identifier may have events.
    pub(super) events: bool,
    /// The next completion will raise an event. Until then, the link must be polled.
    pub(super) armed: bool,
    /// The last poll left completions behind.
    pub(super) more: bool,
    pub(super) empty_polls: u32,
    /// The application was spinning in the last run.
    pub(super) spinning: bool,
}

/// Enough for the requests that the library makes itself.
const MIN_DEPTH: usize = 16;

impl<B: Memory> RnicLink<B> {
    pub(crate) fn new(
        Endpoint { id, device }: Endpoint,
        role: Role,
        settings: Settings<B>,
    ) -> Result<Self> {
        device.failure().map_or(Ok(()), Err)?;
        let (srq, receives) = settings.shared_receives.as_ref().map(SharedReceives::queue).unzip();
        let sends = settings.send_depth.max(MIN_DEPTH).min(device.limits.queue_depth);
        let receives = receives.unwrap_or(settings.receive_depth).max(1);
        let startup = Startup::new(role, id.local_addr(), &device, &settings);
        let domain = Domain::new(&device)?;
        let qp = Qp::new(id, &domain.pd, (sends, receives), srq)
            .map_err(|cause| Error::pinning("creating a queue pair", cause))?;
        Ok(Self {
            wire: Some(Wire::new(qp, domain)),
            sends: Sends::new(sends),
            receives: Receives::new(),
            shared: settings.shared_receives,
            spoilt: Vec::new(),
            unused: Vec::new(),
            completions: Vec::with_capacity(MIN_DEPTH),
            regions: Regions::default(),
            phase: Phase::Idle,
            startup,
            error: None,
            unsent: false,
            deadline: None,
            closing: false,
            stopped: false,
            attention: Attention::default(),
            counters: Counters::default(),
            close_timeout: settings.close_timeout,
            send_depth: settings.send_depth,
            receive_depth: settings.receive_depth,
        })
    }

    /// Records the first failure. [`settle`](Self::settle) does the rest.
    #[cold]
    pub(super) fn fail(&mut self, error: impl Into<Error>) {
        if self.wire.is_some() {
            self.error.get_or_insert(error.into());
        }
    }

    /// Notes that the device refused a post or flushed one, as it does once a connection is ending.
    #[cold]
    pub(super) fn stop(&mut self) {
        if !std::mem::replace(&mut self.stopped, true) {
            self.attention.events = true;
            self.deadline.take_if(|_| self.phase.is_connected());
        }
    }

    /// Lets work go to the device.
    pub(super) fn open(&mut self) {
        (self.phase, self.deadline) = (Phase::Open, None);
    }
}

impl Attention {
    #[inline]
    pub(super) fn next(&self) -> Next {
        match self.armed {
            false if self.spinning => Next::Poll,
            true if !self.events && !self.more => Next::Event,
            _ => Next::Turn,
        }
    }
}

impl<B: Memory> fmt::Debug for RnicLink<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RnicLink").field("peer", &self.startup.peer).finish_non_exhaustive()
    }
}
