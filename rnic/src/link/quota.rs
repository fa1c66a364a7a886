//! The bound on responders that have failed, and that the kernel will not yet let go of.

use std::net::IpAddr;

use iwarp_engine::PerProcess;
use parking_lot::Mutex;

/// Counts a lingering responder against its peer, until it is dropped.
pub(super) struct Charge(IpAddr);

/// The peer of each lingering responder in the process.
static PEERS: PerProcess<Mutex<Vec<IpAddr>>> = PerProcess::new();

/// Well below [`MAX_LINGERING`], so that one peer cannot shut out the others.
const MAX_LINGERING_OF_PEER: usize = 16;
const MAX_LINGERING: usize = 256;

/// Whether a Request from `peer` may be taken. A lingering connection cannot be ended, so the only
/// way to bound them is to take no more.
pub(crate) fn admits(peer: IpAddr) -> bool {
    let peers = PEERS.get().lock();
    peers.len() < MAX_LINGERING
        && peers.iter().filter(|it| **it == peer).count() < MAX_LINGERING_OF_PEER
}

impl Charge {
    pub(super) fn new(peer: IpAddr) -> Self {
        PEERS.get().lock().push(peer);
        Self(peer)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut peers = PEERS.get().lock();
        if let Some(index) = peers.iter().position(|it| *it == self.0) {
            peers.swap_remove(index);
        }
    }
}
