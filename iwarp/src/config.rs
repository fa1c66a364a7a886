use std::{net::IpAddr, sync::Arc, time::Duration};

use iwarp_engine::{
    self as engine,
    rdmap::{
        Nudge,
        mpa::{Revision, RtrSet, StartupPolicy},
    },
};

use crate::{backend::Backend, needs::Needs, receive_queue::ReceiveQueue};

/// The settings of a connection, or of all those that a listener accepts.
///
/// The defaults are those that every known peer accepts and the RFCs allow.
///
/// ```
/// use iwarp::{Config, policy::Strict};
///
/// let config = Config::default().policy(Strict).read_limits(4, 0);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    pub(crate) backend: Backend,
    pub(crate) software_devices: bool,
    pub(crate) needs: Needs,
    pub(crate) answer_port_mapper: bool,
    pub(crate) engine: engine::Config,
    pub(crate) receive_queue: Option<ReceiveQueue>,
}

impl Config {
    /// Which implementation to use. Default: [`Backend::Auto`].
    ///
    /// With `IWARP_BACKEND=tcp` in the environment, `Auto` uses TCP and [`Backend::Rnic`] fails.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// Whether [`Backend::Auto`] may choose a software device, such as Linux siw. Default: no.
    pub fn software_devices(mut self, allow: bool) -> Self {
        self.software_devices = allow;
        self
    }

    /// What the program cannot do without. [`Backend::Auto`] takes no device that lacks any of it, and
    /// [`Backend::Rnic`] fails at once on one. Default: nothing.
    ///
    /// ```
    /// use iwarp::{Config, Needs};
    ///
    /// let config = Config::default().needs(Needs::ATOMICS | Needs::HALF_CLOSE);
    /// ```
    pub fn needs(mut self, needs: Needs) -> Self {
        self.needs = needs;
        self
    }

    /// The local address that an initiator connects from. Default: the route's.
    pub fn source_address(mut self, address: IpAddr) -> Self {
        self.engine.source = Some(address).filter(|address| !address.is_unspecified());
        self
    }

    /// The MPA revision that an initiator sends, and the highest that a responder takes.
    /// Default: 2.
    pub fn revision(mut self, revision: Revision) -> Self {
        self.engine.protocol.mpa.revision = revision;
        self
    }

    /// Whether to ask for CRCs. They are on if either end asks. Default: yes.
    pub fn crc(mut self, crc: bool) -> Self {
        self.engine.protocol.mpa.crc = crc;
        self
    }

    /// Whether to ask the peer for markers. They are always sent to a peer that asks. Default: no.
    pub fn markers(mut self, markers: bool) -> Self {
        self.engine.protocol.mpa.markers = markers;
        self
    }

    /// The Reads and atomics that this end serves at once (IRD), and would like to have outstanding
    /// (ORD). Further ones wait in the send queue. Default: 32 each.
    ///
    /// If the peer will not negotiate, ORD is 1 until
    /// [`set_read_limits`](crate::Connection::set_read_limits).
    pub fn read_limits(mut self, ird: u16, ord: u16) -> Self {
        (self.engine.protocol.mpa.ird, self.engine.protocol.mpa.ord) = (ird, ord);
        self
    }

    /// Whether this end negotiates IRD and ORD, or leaves them to the two applications
    /// (RFC 6581 section 9.1). Default: it negotiates.
    pub fn negotiate_read_limits(mut self, negotiate: bool) -> Self {
        self.engine.protocol.mpa.negotiate_reads = negotiate;
        self
    }

    /// The RTR types that an initiator offers. With none, it must be the first to send. A
    /// responder takes any type, and prefers these. Default: Read.
    pub fn rtr(mut self, rtr: RtrSet) -> Self {
        self.engine.protocol.mpa.rtr = rtr;
        self
    }

    /// What becomes of the rule against early FPDUs. Default: [`Tolerant`](crate::policy::Tolerant).
    pub fn policy(mut self, policy: impl StartupPolicy) -> Self {
        self.engine.protocol.policy = Arc::new(policy);
        self
    }

    /// Whether an initiator whose revision 2 Request is dropped tries once more, in revision 1.
    /// That sends the private data twice, which suits parameters and not a request. Default: only if
    /// there is no private data.
    pub fn reconnect(mut self, reconnect: bool) -> Self {
        self.engine.protocol.reconnect = Some(reconnect);
        self
    }

    /// The most private data that this end sends. MPA carries 508 bytes, or 512 in revision 1, but
    /// Linux peers cut more than 251 short or crash. Default: 251.
    pub fn max_private_data(mut self, len: usize) -> Self {
        self.engine.protocol.mpa.max_private_data = len;
        self
    }

    /// How an initiator prods a responder that stays silent after its first FPDU.
    pub fn nudge(mut self, nudge: Nudge) -> Self {
        self.engine.protocol.nudge = nudge;
        self
    }

    /// How long to wait for the peer in startup: for TCP and the Reply together, for a Request, for
    /// an RTR, or for any first FPDU while work is held. Default: 10 s. At most an hour.
    pub fn startup_timeout(mut self, timeout: Duration) -> Self {
        self.engine.protocol.startup_timeout = timeout.min(LONGEST);
        self
    }

    /// How long to stop reading for a Send that finds no receive, before the connection is
    /// terminated. Zero behaves as hardware does. Default: 1 s. At most an hour.
    pub fn receive_timeout(mut self, timeout: Duration) -> Self {
        self.engine.protocol.receive_timeout = timeout.min(LONGEST);
        self
    }

    /// How long a close may go with no byte moving either way. A peer whose TCP window is shut gets
    /// ten times as long, since TCP hides a slow reader's progress. Default: 10 s. At most an hour.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.engine.protocol.close_timeout = timeout.min(LONGEST);
        self
    }

    /// How long the peer's host may be silent before the connection fails. One that answers, but
    /// takes no data, gets ten times as long. Default: 30 s. Between a second and an hour.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.engine.peer_timeout = timeout.clamp(Duration::from_secs(1), LONGEST);
        self
    }

    /// How many operations may be unfinished in the send queue, and in the receive queue.
    /// Default: 1024 each.
    pub fn queue_depths(mut self, send: usize, receive: usize) -> Self {
        (self.engine.send_depth, self.engine.receive_depth) = (send, receive);
        self
    }

    /// How many clients a listener holds while their Request is due. Further ones wait in the kernel,
    /// until the oldest has had a tenth of the [startup timeout](Self::startup_timeout) and is
    /// dropped. So do they when descriptors run short. Default: 16,384.
    pub fn max_pending(mut self, count: usize) -> Self {
        self.engine.max_pending = count.max(1);
        self
    }

    /// Whether a listener beyond loopback answers in place of `iwpmd`, on UDP port 3935 of its address.
    /// A card's initiator waits 10 s on a host where nothing does. Default: no.
    ///
    /// A worker thread answers. If the port is taken, whoever has it answers instead; while the
    /// listener has it, the daemon cannot start.
    pub fn answer_port_mapper(mut self, answer: bool) -> Self {
        self.answer_port_mapper = answer;
        self
    }

    /// Takes receives from `queue`, which other connections share, instead of posting them here.
    pub fn receive_queue(mut self, queue: &ReceiveQueue) -> Self {
        self.receive_queue = Some(queue.clone());
        self
    }

    /// Records the connection's traffic in `tap`.
    #[cfg(feature = "pcap")]
    pub fn tap(mut self, tap: &crate::tap::Tap) -> Self {
        self.engine.tap = Some(tap.0.clone());
        self
    }
}

const LONGEST: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod tests {
    use super::*;

    /// The back ends add these to the time, which would panic on overflow.
    #[test]
    fn endless_timeouts_are_cut_to_an_hour() {
        let engine::Config { protocol, peer_timeout, .. } = Config::default()
            .startup_timeout(Duration::MAX)
            .receive_timeout(Duration::MAX)
            .close_timeout(Duration::MAX)
            .peer_timeout(Duration::MAX)
            .engine;
        let timeouts = [
            protocol.startup_timeout,
            protocol.receive_timeout,
            protocol.close_timeout,
            peer_timeout,
        ];
        assert_eq!(timeouts, [Duration::from_secs(3600); 4]);
    }
}
