//! An initiator's attempts to reach its peer: each address in turn, then revision 1.

use std::{net::SocketAddr, time::Duration};

use super::{Stream, link::TcpLink, transfer::Readiness};
use crate::{Config, link::Context};

pub(super) struct Dial {
    /// The addresses not yet tried, last first.
    others: Vec<SocketAddr>,
    reconnect: bool,
    peer_timeout: Duration,
    /// The bytes that had been sent when the present socket was made.
    sent_before: u64,
    #[cfg(feature = "pcap")]
    tap: Option<crate::Tap>,
}

impl Dial {
    /// `others` are tried in order if the first address fails.
    pub(super) fn new(mut others: Vec<SocketAddr>, config: &Config) -> Self {
        others.reverse();
        Self {
            others,
            reconnect: config.reconnect,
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

    /// Follows a stream that has ended with the next attempt. Gives whether there was one to make.
    pub(super) fn redial(&mut self, cx: &mut Context<'_>) -> bool {
        let dialling = self.is_dialling();
        let Some(dial) = &mut self.dial else {
            return false;
        };
        if dialling && let Some(next) = dial.others.pop() {
            self.peer = next;
            self.core.set_peer(next);
        } else if !dialling && dial.reconnect && self.core.fall_back() {
            tracing::debug!(connection = %cx.id, "the Request was dropped: trying revision 1");
        } else {
            return false;
        }
        self.connect(cx);
        true
    }
}
