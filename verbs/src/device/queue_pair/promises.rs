//! The state of a queue pair that keeps InfiniBand's promises.

use std::{sync::Arc, time::Instant};

use iwarp_engine::TcpLink;
use iwarp_rdmap::{
    Nudge,
    mpa::{Revision, RtrSet},
};

use super::failure::Failure;
use crate::{
    device::buffer::Buffer,
    infiniband::{ledger::Ledger, receiver::Receiver, sender::Sender, waiting::Endpoint},
};

pub(super) struct Promises {
    pub(super) sender: Sender,
    pub(super) ledger: Ledger,
    pub(super) receiver: Arc<Receiver>,
    /// The queue pair that `ibv_modify_qp` named. There is none with rdma_cm.
    pub(super) peer: Option<Endpoint>,
    /// When work gives up waiting for a connection to it.
    pub(super) deadline: Option<Instant>,
    pub(super) stage: Stage,
    /// Why the connection ended, until the program is told.
    pub(super) failure: Option<Failure>,
    /// The receives that its end has left.
    pub(super) stranded: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Working,
    /// The connection has ended. As on InfiniBand, the program learns of that only if it sends.
    Stranded,
    Broken,
}

/// The IRD and the ORD. They are our own, since confirmations count against them.
const READS: u16 = 1024;

impl Promises {
    /// Sets `tcp` up to keep them, unless it has begun its startup.
    pub(super) fn new(tcp: &mut TcpLink<Buffer>) -> Option<Box<Self>> {
        let stream = tcp.stream_mut();
        let config = stream.config_mut()?;
        // Either end may send first, and the ledger counts on an RTR that takes no MSN.
        (config.mpa.revision, config.mpa.rtr) = (Revision::Two, RtrSet::WRITE);
        (config.reconnect, config.nudge) = (Some(false), Nudge::OFF);
        stream.set_read_limits(READS, READS);
        let receiver = Arc::new(Receiver::default());
        stream.set_reception(receiver.clone());
        Some(Box::new(Self {
            sender: Sender::default(),
            ledger: Ledger::default(),
            receiver,
            peer: None,
            deadline: None,
            stage: Stage::Working,
            failure: None,
            stranded: Vec::new(),
        }))
    }
}
