//! Recording connections as a pcap file, with no privileges.

use std::{fs::File, io::Write, net::SocketAddr, path::Path};

use iwarp_engine::{self as engine, Flow};

use crate::error::{Error, Result};

/// A pcap file that connections write their traffic to. See [`Config::tap`](crate::Config::tap).
///
/// The bytes are those of the stream. The Ethernet, IP and TCP headers around them are made up,
/// with one startup frame or FPDU to a packet, which is how Wireshark decodes iWARP best.
#[derive(Clone, Debug)]
pub struct Tap(pub(crate) engine::Tap);

const WRITING: &str = "writing the capture";

impl Tap {
    /// Creates the file at `path`, or empties it.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let failed = |cause| Error::io(format_args!("creating {}", path.display()), cause);
        Self::new(File::create(path).map_err(failed)?)
    }

    /// Writes to `out`, a packet at a time. It is called as part of a connection's I/O, so it must not
    /// use that connection.
    pub fn new(out: impl Write + Send + 'static) -> Result<Self> {
        engine::Tap::new(out).map(Self).map_err(|cause| Error::io(WRITING, cause))
    }

    /// The error that stopped the recording, if one did. It never disturbs a connection.
    pub fn check(&self) -> Result<()> {
        self.0.check().map_err(|cause| Error::Io { action: WRITING.into(), cause })
    }

    /// Starts a conversation, for a caller that carries the bytes itself. `initiator` says whether
    /// the local end sends the Request.
    pub fn flow(&self, local: SocketAddr, peer: SocketAddr, initiator: bool) -> Flow {
        self.0.flow(local, peer, initiator)
    }
}
