//! Which implementation carries a connection, and what it can do.

use std::{fmt, sync::Arc};

use iwarp_engine::rdmap::mpa::MAX_PRIVATE_DATA;

use crate::{
    error::{Error, Reason},
    memory::Memory,
};

/// An implementation of iWARP. Either kind can talk to the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Backend {
    /// [`Rnic`](Self::Rnic) where the route is on an iWARP card that can do what was asked, and
    /// otherwise [`Tcp`](Self::Tcp). No connection reports this.
    #[default]
    Auto,
    /// This crate's own protocol code, over a kernel TCP socket.
    Tcp,
    /// An iWARP device, through libibverbs and librdmacm. Asked for by name, it takes a software
    /// device too.
    Rnic,
}

/// What a connection's back end can do. TCP can do all of it.
///
/// A call that needs what is missing fails with [`Error::Unsupported`] or, in startup,
/// [`Error::NoOffload`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// A responder can send with its Reply, and an initiator can take that.
    pub early_fpdus: bool,
    /// [`Outgoing::request`](crate::Outgoing::request) works.
    pub pauses_after_reply: bool,
    /// [`Exposed::watch`](crate::Exposed::watch) works.
    pub memory_watches: bool,
    /// Atomics can be posted and served. A device takes no masks.
    pub atomics: bool,
    /// Immediate Data can be sent and received. A device carries only 32 bits of it.
    pub immediate_data: bool,
    /// [`Connection::expose_at`](crate::Connection::expose_at) works.
    pub chosen_offsets: bool,
    /// A receive tells which STag its message invalidated.
    pub reports_invalidation: bool,
    /// A receive tells whether its message was solicited. If not, every message counts as such.
    pub reports_solicited: bool,
    /// Every Terminate, sent or received, fails the connection with its code. If not, one may look
    /// like a clean close.
    pub reports_terminate: bool,
    /// The startup frames are seen as they were sent. If not, only the private data, IRD and ORD
    /// of a [`Frame`](crate::Frame) or [`Negotiated`](crate::Negotiated) have meaning.
    pub reports_framing: bool,
    /// One direction can close while the other goes on. If not, the first close ends both.
    pub half_close: bool,
    /// A Send that finds no receive waits for one. If not, it ends the connection.
    pub waits_for_receives: bool,
    /// A Request is sent twice only as [`Config::reconnect`](crate::Config::reconnect) says. If not,
    /// the driver may repeat it, so private data needs `reconnect(true)`.
    pub controls_reconnect: bool,
    /// The most private data that this end can send in revision 2, if
    /// [`Config::max_private_data`](crate::Config::max_private_data) allows.
    pub max_private_data: usize,
    /// The longest gather or scatter list that needs no copy.
    pub max_list: usize,
}

impl Capabilities {
    pub(crate) const TCP: Self = Self {
        early_fpdus: true,
        pauses_after_reply: true,
        memory_watches: true,
        atomics: true,
        immediate_data: true,
        chosen_offsets: true,
        reports_invalidation: true,
        reports_solicited: true,
        reports_terminate: true,
        reports_framing: true,
        half_close: true,
        waits_for_receives: true,
        controls_reconnect: true,
        max_private_data: MAX_PRIVATE_DATA - 4,
        max_list: Memory::MAX_LIST,
    };
}

impl Backend {
    /// What becomes of an attempt to offload that failed for `reason`: TCP, unless that is ruled out.
    pub(crate) fn fall_back(self, reason: Reason) -> Result<Reason, Error> {
        match (self, reason) {
            (Self::Tcp, _) => Ok(Reason::Configured),
            (Self::Auto, reason) => Ok(reason),
            (Self::Rnic, Reason::Failed(error)) => Err(Arc::unwrap_or_clone(error)),
            (Self::Rnic, reason) => Err(Error::NoOffload(reason)),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Tcp => "tcp",
            Self::Rnic => "rnic",
        })
    }
}
