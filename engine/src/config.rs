use std::{net::IpAddr, time::Duration};

/// How a link over TCP behaves, or all those that a listener accepts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The protocol's own settings.
    pub protocol: iwarp_rdmap::Config,
    /// The local address to dial from. Default: the route's.
    pub source: Option<IpAddr>,
    /// How long the peer's host may be silent. Default: 30 s.
    pub peer_timeout: Duration,
    /// How many operations may be unfinished in the send queue. Default: 1024.
    pub send_depth: usize,
    /// The same for the receive queue. Default: 1024.
    pub receive_depth: usize,
    /// How many clients a listener holds while their Request is due. Default: 16,384.
    pub max_pending: usize,
    /// Where to record the traffic.
    #[cfg(feature = "pcap")]
    pub tap: Option<crate::tap::Tap>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            protocol: Default::default(),
            source: None,
            peer_timeout: Duration::from_secs(30),
            send_depth: 1024,
            receive_depth: 1024,
            max_pending: 16_384,
            #[cfg(feature = "pcap")]
            tap: None,
        }
    }
}
