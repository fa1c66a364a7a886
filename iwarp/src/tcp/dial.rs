//! An initiator's attempts to reach its peer: each address in turn, then revision 1.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{Stream, link::TcpLink, transfer::Readiness};
use crate::{Config, link::Context};

pub(super) struct Dial {
    /// The addresses not yet tried, last first.
    others: Vec<SocketAddr>,
    /// How long an address may stay silent while there are others, and when the present one's time is up.
    share: Duration,
    share_end: Option<Instant>,
    peer_timeout: Duration,
    /// The bytes that had been sent when the present socket was made.
    sent_before: u64,
    #[cfg(feature = "pcap")]
    tap: Option<crate::Tap>,
}

/// Enough for any host that is there, but for a lost SYN.
const MIN_SHARE: Duration = Duration::from_secs(1);

impl Dial {
    /// `others` are tried in order if the first address fails.
    pub(super) fn new(mut others: Vec<SocketAddr>, config: &Config) -> Self {
        others.reverse();
        Self {
            share: (config.protocol.startup_timeout / (others.len() as u32 + 1)).max(MIN_SHARE),
            share_end: None,
            others,
            peer_timeout: config.peer_timeout,
            sent_before: 0,
            #[cfg(feature = "pcap")]
            tap: config.tap.clone(),
        }
    }
}

impl TcpLink {
    /// Starts a new TCP connection to `self.peer`, in place of any other.
    pub(super) fn connect(&mut self, cx: &mut Context<'_>) {
        let Some(dial) = &mut self.dial else { return };
        dial.sent_before = self.core.counters().bytes_sent;
        dial.share_end = cx.io.now().checked_add(dial.share).filter(|_| !dial.others.is_empty());
        self.ready = Readiness::default();
        self.stream = None;
        let stream = Stream::dial(self.peer, dial.peer_timeout);
        match stream.and_then(|stream| stream.register(cx.io, cx.token).map(|()| stream)) {
            Ok(stream) => {
                self.local = stream.local_addr();
                let _stream = self.stream.insert(stream);
                #[cfg(feature = "pcap")]
                _stream.tap(dial.tap.as_ref(), true, &[]);
            }
            Err(cause) => self.handle_end(Some(cause), cx),
        }
    }

    /// Whether TCP has yet to take a byte, which it does once it is connected.
    pub(super) fn is_dialling(&self) -> bool {
        self.dial.as_ref().is_some_and(|dial| dial.sent_before == self.core.counters().bytes_sent)
    }

    /// When to give up the present address for the next.
    #[inline]
    pub(super) fn dial_deadline(&self) -> Option<Instant> {
        self.dial.as_ref()?.share_end.filter(|_| self.is_dialling())
    }

    /// Follows a stream that has ended with the next attempt. Gives whether there was one to make.
    pub(super) fn redial(&mut self, cx: &mut Context<'_>) -> bool {
        let dialling = self.is_dialling();
        let Some(dial) = &mut self.dial else {
            return false;
        };
        if dialling && let Some(next) = dial.others.pop() {
            self.peer = next;
            self.core.set_peer(next);
        } else if !dialling && self.core.fall_back() {
            tracing::debug!(connection = %cx.id, "the Request was dropped: trying revision 1");
        } else {
            return false;
        }
        self.connect(cx);
        true
    }
}
