//! Connections that have failed during startup or a close, and that the kernel will not yet let go of.
//!
//! Until the driver reports how that ended, destroying the queue pair or the identifier blocks,
//! and no signal ends that. A siw responder that waits for an RTR has no timer, so its peer decides.

use std::{mem::ManuallyDrop, net::IpAddr, os::fd::AsFd, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::{
    SharedReceives,
    driver::Driver,
    link::{RnicLink, Wire},
    receives::Receives,
    regions::Regions,
    sends::Sends,
    startup::Phase,
};

/// Counts a lingering responder against its peer, until it is dropped.
pub(super) struct Debt(IpAddr);

/// All that the device may still use. The wire comes first, so that it goes before the memory.
struct Remains {
    wire: Wire,
    _memory: (Sends, Receives, Option<SharedReceives>, Regions),
    _debt: Option<Debt>,
}

/// The peer of each lingering responder in the process.
static DEBTORS: Mutex<Vec<IpAddr>> = Mutex::new(Vec::new());

/// Well below [`MAX_DEBTS`], so that one peer cannot shut out the others.
const MAX_DEBTS_OF_PEER: usize = 16;
const MAX_DEBTS: usize = 256;

/// Whether a Request from `peer` may be taken. A lingering connection cannot be ended, so the only
/// way to bound them is to take no more.
pub(super) fn admits(peer: IpAddr) -> bool {
    let debtors = DEBTORS.lock();
    debtors.len() < MAX_DEBTS
        && debtors.iter().filter(|it| **it == peer).count() < MAX_DEBTS_OF_PEER
}

impl RnicLink {
    /// Whether a failed connection must wait for the driver's word. Until then the kernel
    /// blocks an attempt to destroy it, and its connection manager cannot take a close.
    pub(super) fn must_linger(&mut self) -> bool {
        let startup = &mut self.startup;
        match (&self.wire, &self.phase) {
            (Some(wire), Phase::Connecting) => {
                // Stopped now, irdma would take a late Reply and then never let the queue pair go.
                let stoppable = wire.domain.pd.device.driver != Driver::Irdma;
                if stoppable && !std::mem::replace(&mut startup.withdrawn, true) {
                    wire.qp.stop();
                }
            }
            (Some(_), Phase::Accepting) => {
                (startup.debt).get_or_insert_with(|| Debt::new(startup.peer.ip()));
            }
            // It cannot be stopped in mid-close, and waits a minute for the peer.
            (Some(wire), Phase::Disconnecting) if wire.domain.pd.device.driver == Driver::Cxgb4 => {
            }
            _ => return false,
        }
        true
    }
}

impl Drop for RnicLink {
    /// Only a queue without a helper drops a link that is not finished.
    fn drop(&mut self) {
        if self.must_linger()
            && let Some(wire) = self.wire.take()
        {
            // If there is no thread to be had, a leak is better than a hang.
            let remains = ManuallyDrop::new(Remains {
                wire,
                _memory: (
                    std::mem::replace(&mut self.sends, Sends::new(0)),
                    std::mem::take(&mut self.receives),
                    self.shared.take(),
                    std::mem::take(&mut self.regions),
                ),
                _debt: self.startup.debt.take(),
            });
            let spawned = thread::Builder::new()
                .name("iwarp-linger".into())
                .spawn(move || ManuallyDrop::into_inner(remains).outwait());
            if let Err(error) = spawned {
                tracing::error!(%error, "leaked a connection that its driver still held");
            }
        }
    }
}

impl Remains {
    fn outwait(mut self) {
        let id = &mut self.wire.qp.id;
        while let Ok(None) = id.next_event() {
            // A signal only cuts the sleep short.
            _ = poll(&mut [PollFd::new(id.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
    }
}

impl Debt {
    fn new(peer: IpAddr) -> Self {
        DEBTORS.lock().push(peer);
        Self(peer)
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        let mut debtors = DEBTORS.lock();
        if let Some(index) = debtors.iter().position(|it| *it == self.0) {
            debtors.swap_remove(index);
        }
    }
}
