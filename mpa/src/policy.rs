//! Who may speak first.
//!
//! RFC 5044 section 7.1.2 rule 4 forbids a responder to send an FPDU before it has received one.
//! Breaking the rule saves a short session a round trip, but not every initiator survives it.
//!
//! | Policy | As responder | As initiator, given an early FPDU |
//! |---|---|---|
//! | [`Strict`] | holds | fails the connection |
//! | [`Tolerant`] (default) | holds | accepts it |
//! | [`Early`] | sends | accepts it |

use std::{any::Any, fmt::Debug, net::SocketAddr};

use crate::Frame;

/// Decides, for one connection at a time, what becomes of the early-FPDU rule.
///
/// The default methods are those of [`Tolerant`]. Both are called with no lock held. The second
/// may run on a thread that serves other connections too, so it should not block.
pub trait StartupPolicy: Any + Debug + Send + Sync {
    /// Asked of a responder as it accepts the Request of `initiator`.
    fn responder(&self, initiator: Peer<'_>) -> FirstSend {
        let _ = initiator;
        FirstSend::Hold
    }

    /// Asked of an initiator when bytes follow the Reply of `responder` before it has sent an FPDU.
    fn early_fpdu(&self, responder: Peer<'_>) -> EarlyFpdu {
        let _ = responder;
        EarlyFpdu::Accept
    }
}

/// What is known of the other end during startup.
#[derive(Clone, Copy, Debug)]
pub struct Peer<'a> {
    /// Its TCP address.
    pub address: SocketAddr,
    /// Its Request or Reply, private data included.
    pub frame: &'a Frame,
}

/// When a responder's first FPDU may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstSend {
    /// After an FPDU from the initiator has been validated, as the RFC requires.
    Hold,
    /// In the same write as the Reply.
    Early,
}

/// What an initiator does with an early FPDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EarlyFpdu {
    /// Keep it, and deliver it once the ULP is ready.
    Accept,
    /// Terminate the connection.
    Fail,
}

/// Enforces the rule both ways.
#[derive(Clone, Copy, Debug, Default)]
pub struct Strict;

/// Obeys the rule, and accepts a peer that does not.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerant;

/// Relaxes the rule: work posted before accepting leaves with the Reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Early;

impl StartupPolicy for Strict {
    fn early_fpdu(&self, _: Peer<'_>) -> EarlyFpdu {
        EarlyFpdu::Fail
    }
}

impl StartupPolicy for Tolerant {}

impl StartupPolicy for Early {
    fn responder(&self, _: Peer<'_>) -> FirstSend {
        FirstSend::Early
    }
}
