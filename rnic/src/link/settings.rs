use std::time::Duration;

use iwarp_engine::rdmap::Nudge;

use crate::receives::SharedReceives;

/// How an offloaded link behaves. librdmacm gives no say in anything else.
#[derive(Debug)]
pub struct Settings<B> {
    /// The Reads and atomics that this end serves at once.
    pub ird: u16,
    /// Those that it would like to have outstanding.
    pub ord: u16,
    /// How many operations may be unfinished in the send queue.
    pub send_depth: usize,
    /// The same for the receive queue.
    pub receive_depth: usize,
    /// Where receives come from, if not from that.
    pub shared_receives: Option<SharedReceives<B>>,
    /// How long to wait for the peer in startup.
    pub startup_timeout: Duration,
    /// How long a close may go with no completion.
    pub close_timeout: Duration,
    /// How a siw initiator prods a silent responder.
    pub nudge: Nudge,
}

/// Whether an initiator has another way to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// No, so it waits for as long as it may.
    None,
    /// Yes, so it gives up where the device would be slow, and keeps what was
    /// [not sent](crate::RnicLink::take_unsent).
    Tcp,
}
