//! What a connection has on its device.

use std::{io, sync::Arc};

use iwarp_engine::{Interest, Io};

use crate::{device::Rnic, domain::Domain, events::Watch, verbs::Qp};

pub(crate) struct Wire {
    pub(crate) qp: Qp,
    pub(crate) domain: Domain,
    device_events: Option<Arc<Watch>>,
}

/// The number by which the shard knows the identifier's descriptor. The completion channel's is 0.
const ID_EVENTS: u32 = 1;

impl Wire {
    pub(crate) fn new(qp: Qp, domain: Domain) -> Self {
        Self { qp, domain, device_events: None }
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<Rnic> {
        &self.domain.pd.device
    }

    pub(crate) fn watch(&mut self, io: &Io<'_>) -> io::Result<()> {
        self.device_events = Some(Watch::join(self.device(), io)?);
        io.registration.watch(&self.qp.cq, 0, Interest::Read)?;
        io.registration.watch(&self.qp.id, ID_EVENTS, Interest::Read)
    }

    /// Destroys the queue pair.
    pub(crate) fn close(self, io: &Io<'_>) {
        // Closing alone would leave them registered if a forked child still shared them.
        io.registration.unwatch(&self.qp.cq);
        io.registration.unwatch(&self.qp.id);
    }
}
