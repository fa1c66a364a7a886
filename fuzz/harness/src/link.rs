//! The state of a simulated TCP connection.

use std::{collections::VecDeque, io::ErrorKind, net::SocketAddr, time::Duration};

use iwarp::Flow;

/// One connection.
pub(crate) struct Link {
    /// By the side that writes.
    pub(crate) pipes: [Pipe; 2],
    pub(crate) addresses: [SocketAddr; 2],
    /// As side 0 sees it.
    pub(crate) flow: Option<Flow>,
}

/// One direction of a connection.
#[derive(Default)]
pub(crate) struct Pipe {
    /// Each write, with the time at which it arrives.
    pub(crate) flights: VecDeque<(Duration, VecDeque<u8>)>,
    pub(crate) unread: usize,
    /// When the reader meets the end, and the error unless that is a FIN.
    pub(crate) end: Option<(Duration, Option<ErrorKind>)>,
    /// Nothing more gets through.
    pub(crate) dead: bool,
    /// When the writer learns of that.
    pub(crate) refused: Option<(Duration, ErrorKind)>,
    /// The bytes that pass before each kind of fault.
    pub(crate) until_flip: usize,
    pub(crate) until_cut: usize,
}
