//! Asking the startup policy about an early FPDU, with no lock held.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use iwarp_rdmap::mpa::{
    Frame, StartupPolicy,
    policy::{EarlyFpdu, Peer},
};

use crate::{queue_pair::Io, sync::contain};

/// The answer, once there is one.
#[derive(Debug)]
pub(super) struct Verdict(Arc<OnceLock<EarlyFpdu>>);

impl Verdict {
    /// Has `policy` asked, and the queue pair resumed with its answer.
    pub(super) fn ask(
        policy: Arc<dyn StartupPolicy>,
        address: SocketAddr,
        frame: Frame,
        io: &mut Io<'_>,
    ) -> Self {
        let (verdict, queue_pair) = (Self(Arc::default()), io.queue_pair());
        let answer = verdict.0.clone();
        io.defer(move || {
            contain(|| _ = answer.set(policy.early_fpdu(Peer { address, frame: &frame })));
            // That is for a policy which panicked.
            _ = answer.set(EarlyFpdu::Fail);
            queue_pair.upgrade().inspect(|queue_pair| queue_pair.resume());
        });
        verdict
    }

    pub(super) fn get(&self) -> Option<EarlyFpdu> {
        self.0.get().copied()
    }
}
