//! A queue pair of either type of service.

use std::{ffi::c_uint, sync::Arc};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    link::Setup,
    pair::{QueuePair, Resources},
    registry::{self, Reach},
    state::State,
    unreliable::{self, DatagramPair},
};
use crate::device::async_events::AsyncQueue;

pub(crate) enum Service {
    Connected(Arc<QueuePair>),
    Datagram(Arc<DatagramPair>),
}

impl Service {
    pub(crate) fn create(qp_type: c_uint, reach: Reach, resources: Resources) -> Result<Self> {
        match qp_type {
            IBV_QPT_RC => QueuePair::create(resources, reach).map(Self::Connected),
            IBV_QPT_UD => DatagramPair::create(resources).map(Self::Datagram),
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    pub(crate) fn setup(&self) -> &Setup {
        match self {
            Self::Connected(pair) => &pair.setup,
            Self::Datagram(pair) => &pair.setup,
        }
    }

    pub(crate) fn connected(&self) -> Result<&Arc<QueuePair>> {
        match self {
            Self::Connected(pair) => Ok(pair),
            Self::Datagram(_) => Err(Errno::EINVAL),
        }
    }

    pub(crate) fn query(&self) -> Result<ibv_qp_attr> {
        match self {
            Self::Connected(pair) => pair.query(),
            Self::Datagram(pair) => pair.query(),
        }
    }

    /// Gives the new state.
    pub(crate) fn modify(&self, wanted: &ibv_qp_attr, mask: c_uint) -> Result<State> {
        match self {
            Self::Connected(pair) => pair.modify(wanted, mask),
            Self::Datagram(pair) => pair.modify(wanted, mask),
        }
    }

    pub(crate) fn destroy(&self) {
        match self {
            Self::Connected(pair) => pair.destroy(),
            Self::Datagram(pair) => pair.destroy(),
        }
    }
}

/// Destroys the queue pairs of the context that has this queue of events.
pub(crate) fn destroy_all_in(context: &Arc<AsyncQueue>) {
    registry::destroy_all_in(context);
    unreliable::destroy_all_in(context);
}
