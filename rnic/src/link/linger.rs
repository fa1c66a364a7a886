//! Connections that have failed during startup or a close, and that the kernel will not yet let go of.
//!
//! Until the driver reports how that ended, destroying the queue pair or the identifier blocks,
//! and no signal ends that. A siw responder that waits for an RTR has no timer, so its peer decides.

use std::{mem::ManuallyDrop, os::fd::AsFd, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{phase::Phase, quota::Charge, state::RnicLink};
use crate::{
    driver::Driver,
    memory::Memory,
    receives::{Receives, SharedReceives},
    regions::Regions,
    sends::Sends,
    wire::Wire,
};

/// All that the device may still use. The wire comes first, so that it goes before the memory.
struct Remains<B> {
    wire: Wire,
    _memory: (Sends<B>, Receives<B>, Option<SharedReceives<B>>, Regions),
    _charge: Option<Charge>,
}

impl<B: Memory> RnicLink<B> {
    /// Whether a failed connection must wait for the driver's word. Until then the kernel
    /// blocks an attempt to destroy it, and its connection manager cannot take a close.
    pub(super) fn must_linger(&mut self) -> bool {
        let startup = &mut self.startup;
        match (&self.wire, &self.phase) {
            (Some(_), Phase::Calling(_)) => {}
            (Some(wire), Phase::Connecting) => {
                // Stopped now, irdma would take a late Reply and then never let the queue pair go.
                let stoppable = wire.device().driver != Driver::Irdma;
                if stoppable && !std::mem::replace(&mut startup.withdrawn, true) {
                    wire.qp.stop();
                }
            }
            (Some(_), Phase::Accepting) => {
                (startup.charge).get_or_insert_with(|| Charge::new(startup.peer.ip()));
            }
            // It cannot be stopped in mid-close, and waits a minute for the peer.
            (Some(wire), Phase::Disconnecting) if wire.device().driver == Driver::Cxgb4 => {}
            _ => return false,
        }
        true
    }
}

impl<B: Memory> Drop for RnicLink<B> {
    /// Only a shard without a worker, or a forked child, drops a link that is not finished.
    fn drop(&mut self) {
        if self.wire.as_ref().is_some_and(|wire| !wire.device().library.is_inherited())
            && self.must_linger()
            && let Some(wire) = self.wire.take()
        {
            // If there is no thread to be had, a leak is better than a hang.
            let remains = ManuallyDrop::new(Remains {
                wire,
                _memory: (
                    std::mem::replace(&mut self.sends, Sends::new(0)),
                    std::mem::replace(&mut self.receives, Receives::new()),
                    self.shared.take(),
                    std::mem::take(&mut self.regions),
                ),
                _charge: self.startup.charge.take(),
            });
            let spawned = thread::Builder::new()
                .name("iwarp-linger".into())
                .spawn(move || ManuallyDrop::into_inner(remains).outwait());
            if let Err(error) = spawned {
                tracing::error!(target: "iwarp", %error, "leaked a connection that its driver still held");
            }
        }
    }
}

impl<B> Remains<B> {
    fn outwait(mut self) {
        let id = &mut self.wire.qp.id;
        if id.await_call().is_err() {
            return;
        }
        while let Ok(None) = id.next_event() {
            // A signal only cuts the sleep short.
            _ = poll(&mut [PollFd::new(id.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
    }
}
