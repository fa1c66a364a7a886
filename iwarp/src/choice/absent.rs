//! The choice without the `rnic` feature: always TCP.

use std::{net::SocketAddr, sync::Arc};

use iwarp_engine::{Shard, Signal, rdmap::mpa::Frame};

use crate::{
    backend::Capabilities,
    config::Config,
    error::{Reason, Result},
    offload::Offloaded,
    queue::CompletionQueue,
};

pub(crate) enum Acceptor {}

#[derive(Debug)]
pub(crate) enum Request {}

pub(crate) fn dial(
    _: &[SocketAddr],
    _: &CompletionQueue,
    _: &Config,
) -> Result<(Offloaded, Reason), Reason> {
    Err(Reason::NotBuilt)
}

pub(crate) fn listen(
    _: SocketAddr,
    _: &Config,
    _: &Shard,
    _: &Arc<Signal>,
) -> Result<(Acceptor, SocketAddr), Reason> {
    Err(Reason::NotBuilt)
}

impl Acceptor {
    pub(crate) fn pop(&self, _: &Config) -> Option<(Request, Reason)> {
        match *self {}
    }

    pub(crate) fn takes_tcp_clients(&self) -> bool {
        match *self {}
    }
}

impl Request {
    pub(crate) fn peer_addr(&self) -> SocketAddr {
        match *self {}
    }

    pub(crate) fn frame(&self) -> &Frame {
        match *self {}
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        match *self {}
    }

    pub(crate) fn open(self, _: &CompletionQueue, _: &Config) -> Result<Offloaded> {
        match self {}
    }

    pub(crate) fn reject(self, _: &[u8]) -> Result<()> {
        match self {}
    }
}
