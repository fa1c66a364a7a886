//! The events of an id, and their way to its channel.

use std::{
    ffi::c_uint,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use iwarp_engine::{Error, Request};
use iwarp_rdmap::{
    self as rdmap,
    mpa::{Frame, NO_NEGOTIATION},
};
use iwarp_verbs_sys::*;
use nix::errno::Errno;

use super::address::errno;
use crate::{
    device::{
        attributes::MAX_READS,
        queue_pair::{Milestone, Observer},
    },
    events::{EventQueue, Subject, lock},
    infiniband::{receiver::FOR_EVER, wire::Hello},
    settings::{DeviceType, Settings},
};

pub(crate) type Channel = EventQueue<Event>;

pub(crate) struct Event {
    /// An `rdma_cm_event_type`.
    pub(crate) kind: c_uint,
    pub(crate) error: Option<Errno>,
    pub(crate) parameters: Parameters,
    /// The client, in a connection request.
    pub(crate) request: Option<Request>,
}

/// What one end says at startup, or what the other may answer with.
#[derive(Clone, Default)]
pub(crate) struct Parameters {
    pub(crate) private_data: Vec<u8>,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) rnr_retry_count: u8,
}

/// Where one id's events go.
pub(super) struct Mailbox {
    channel: Mutex<Arc<Channel>>,
    pub(super) subject: Arc<Subject>,
    /// The kind of event that tells of the Reply.
    pub(super) on_reply: AtomicU32,
}

impl Event {
    pub(super) fn new(kind: c_uint) -> Self {
        Self { kind, error: None, parameters: Parameters::default(), request: None }
    }

    /// The events and statuses are those that Linux gives for iWARP.
    fn of_failure(error: &Error) -> Self {
        let mut parameters = Parameters::default();
        let errno = match error {
            Error::Rejected(rejection) => {
                parameters = Parameters::answering(&rejection.reply);
                Errno::ECONNREFUSED
            }
            Error::Io { cause, .. } => errno(cause),
            Error::Stream(error) => match **error {
                rdmap::Error::TimedOut(_) => Errno::ETIMEDOUT,
                rdmap::Error::Fault(_) => Errno::EPROTO,
                rdmap::Error::Aborted => Errno::ECONNABORTED,
                _ => Errno::ECONNRESET,
            },
            _ => Errno::ECONNRESET,
        };
        let kind = match errno {
            Errno::ECONNREFUSED | Errno::ECONNRESET => RDMA_CM_EVENT_REJECTED,
            Errno::ETIMEDOUT | Errno::EHOSTUNREACH | Errno::ENETUNREACH => {
                RDMA_CM_EVENT_UNREACHABLE
            }
            _ => RDMA_CM_EVENT_CONNECT_ERROR,
        };
        Self { error: Some(errno), parameters, ..Self::new(kind) }
    }
}

impl Parameters {
    /// All that the device allows.
    pub(super) const GENEROUS: Self = Self {
        private_data: Vec::new(),
        responder_resources: MAX_READS,
        initiator_depth: MAX_READS,
        rnr_retry_count: FOR_EVER,
    };

    /// The peer's private data, and the limits that match those of its `frame`.
    pub(super) fn answering(frame: &Frame) -> Self {
        let is_roce = Settings::get().is_ok_and(|it| it.device_type == DeviceType::Roce);
        let (ird, ord, private_data) = match (Hello::parse(&frame.private_data), frame.enhanced) {
            (Ok((Hello::Cm { responder_resources, initiator_depth }, rest)), _) if is_roce => {
                (responder_resources.into(), initiator_depth.into(), rest)
            }
            (_, Some(enhanced)) => (enhanced.ird, enhanced.ord, &frame.private_data[..]),
            (_, None) => (NO_NEGOTIATION, NO_NEGOTIATION, &frame.private_data[..]),
        };
        let within_limits = |depth: u16| depth.min(MAX_READS.into()) as u8;
        // `rdma_conn_param` has 8 bits for the length.
        let len = private_data.len().min(u8::MAX.into());
        Self {
            private_data: private_data[..len].to_vec(),
            responder_resources: within_limits(ord),
            initiator_depth: within_limits(ird),
            rnr_retry_count: FOR_EVER,
        }
    }
}

impl Mailbox {
    pub(super) fn new(channel: Arc<Channel>) -> Self {
        let on_reply = RDMA_CM_EVENT_ESTABLISHED.into();
        Self { channel: Mutex::new(channel), subject: Arc::default(), on_reply }
    }

    pub(super) fn channel(&self) -> Arc<Channel> {
        lock(&self.channel).clone()
    }

    pub(super) fn post(&self, event: Event) {
        lock(&self.channel).push(&self.subject, event);
    }

    /// Sends the events that are waiting, and all later ones, to `to`.
    pub(super) fn migrate(&self, to: Arc<Channel>) {
        let mut channel = lock(&self.channel);
        channel.withdraw(&self.subject).into_iter().for_each(|event| to.push(&self.subject, event));
        *channel = to;
    }
}

impl Observer for Mailbox {
    fn notify(&self, milestone: Milestone<'_>) {
        self.post(match milestone {
            Milestone::Connected(frame) => {
                let mut parameters = Parameters::answering(frame);
                if frame.kind == rdmap::mpa::FrameKind::Request {
                    // That came with the connection request.
                    parameters.private_data.clear();
                }
                Event { parameters, ..Event::new(self.on_reply.load(Relaxed)) }
            }
            Milestone::Failed(error) => Event::of_failure(error),
            Milestone::Disconnected => Event::new(RDMA_CM_EVENT_DISCONNECTED),
        });
    }
}
