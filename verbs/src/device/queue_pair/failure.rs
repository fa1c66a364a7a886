//! What the program is told when a connection fails: a status, an event, and why.

use std::ffi::c_uint;

use iwarp_engine::{Denial, Error, TcpLink};
use iwarp_rdmap::{
    self as rdmap, Fault, Kind, Refusal, Wait,
    ddp::{self, Access, AccessError, Header, Target},
    wire::{Terminate, TerminateCode},
};
use iwarp_verbs_sys::*;

use crate::device::{
    buffer::Buffer,
    domain::{Domain, coverage},
};

#[derive(Default)]
pub(super) struct Failure {
    pub(super) cause: String,
    /// The status of the oldest unfinished send or receive, if it is to blame.
    pub(super) send: Option<c_uint>,
    pub(super) receive: Option<c_uint>,
    pub(super) event: Option<c_uint>,
}

impl Failure {
    /// That of `tcp`, unless it is no news: the program asked for it, or the peer's program said no.
    /// `suspect` is the kind of the work that would get the blame.
    pub(super) fn of(
        tcp: &mut TcpLink<Buffer>,
        domain: &Domain,
        suspect: Option<Kind>,
    ) -> Option<Self> {
        let error = tcp.error()?.clone();
        Some(match (&error, tcp.stream().error().copied()?) {
            (_, rdmap::Error::Aborted | rdmap::Error::Rejected) => return None,
            (_, rdmap::Error::Fault(fault)) => Self::of_fault(fault, tcp, domain),
            (_, rdmap::Error::Terminated(terminate)) => Self::of_terminate(&terminate, suspect),
            (_, rdmap::Error::Refused(reason)) => {
                Self { send: Some(IBV_WC_LOC_QP_OP_ERR), ..Self::lost(refusal(reason)) }
            }
            (_, rdmap::Error::TimedOut(Wait::FirstFpdu)) => Self::lost(SILENT_INITIATOR.into()),
            (Error::Dropped { .. }, _) => {
                Self::lost(format!("{error}: if it speaks only revision 1, use --mpa-rev 1"))
            }
            _ => Self::lost(error.to_string()),
        })
    }

    /// The peer is out of reach.
    pub(super) fn lost(cause: String) -> Self {
        let (send, event) = (Some(IBV_WC_RETRY_EXC_ERR), Some(IBV_EVENT_QP_FATAL));
        Self { cause, send, receive: None, event }
    }

    /// The peer sent what this end could not take.
    fn of_fault(fault: Fault, tcp: &mut TcpLink<Buffer>, domain: &Domain) -> Self {
        let raising = |event, cause| Self { cause, event: Some(event), ..Self::default() };
        match (fault, tcp.denial()) {
            (Fault::Ddp(ddp::Error::Tagged(_)) | Fault::Protection(..), Some(denial)) => {
                raising(IBV_EVENT_QP_ACCESS_ERR, explain_denial(denial, tcp.rights(), domain))
            }
            (Fault::Invalidate(stag), _) => raising(
                IBV_EVENT_QP_ACCESS_ERR,
                format!(
                    "the peer's Send with Invalidate: rkey {:#010x} is not valid, or not for this queue pair alone",
                    stag.0
                ),
            ),
            (Fault::Ddp(ddp::Error::NoBuffer), _) => {
                let waited = tcp.stream().receive_patience().unwrap_or_default().as_secs_f32();
                let cause =
                    format!("the peer sent a message, and no receive was posted for {waited} s");
                raising(IBV_EVENT_QP_REQ_ERR, cause)
            }
            (Fault::Ddp(ddp::Error::TooLong { .. } | ddp::Error::Offset(_)), _) => {
                let receive = tcp.stream_mut().unfilled_receives().next();
                let (status, cause) = match receive.and_then(|buffer| buffer.fault()) {
                    Some(why) => (IBV_WC_LOC_PROT_ERR, format!("receive of {why}")),
                    None => (IBV_WC_LOC_LEN_ERR, fault.to_string()),
                };
                Self { cause, receive: Some(status), ..Self::default() }
            }
            _ => {
                let cause = format!("the peer broke the protocol: {fault} ({})", fault.section());
                let answered = matches!(fault, Fault::Unrequested(_) | Fault::ShortResponse);
                let send = answered.then_some(IBV_WC_BAD_RESP_ERR);
                Self { send, ..raising(IBV_EVENT_QP_REQ_ERR, cause) }
            }
        }
    }

    /// The peer could not take what this end sent. A Send or Write may have completed by now, so the
    /// `suspect` is blamed only if it is of the kind that the Terminate quotes.
    pub(super) fn of_terminate(terminate: &Terminate, suspect: Option<Kind>) -> Self {
        let TerminateCode { layer, error_type, code } = terminate.code;
        let header = terminate.ddp_header.and_then(|bytes| Some(Header::parse(&bytes).ok()?.0));
        let (what, kinds): (_, &[_]) = match (terminate.read_request, header.map(|it| it.target)) {
            (Some(read), _) => {
                let (len, at, rkey) = (read.len, read.source.offset, read.source.stag.0);
                (format!("a Read of {len} bytes at {at:#x} with rkey {rkey:#010x}"), &[Kind::Read])
            }
            (_, Some(Target::Tagged { stag, offset })) => {
                (format!("a Write at {offset:#x} with rkey {:#010x}", stag.0), &[Kind::Write])
            }
            (_, Some(Target::Untagged { queue: 0, .. })) => {
                ("a Send".into(), &[Kind::Send, Kind::Immediate])
            }
            (_, Some(_)) => ("a Read or an atomic".into(), &[Kind::Read, Kind::Atomic]),
            (None, None) => ("to go on".into(), &[Kind::Read, Kind::Atomic]),
        };
        let refused = format!("the peer refused {what}: {terminate}");
        let (status, event, cause) = match (layer, error_type, code) {
            (0 | 1, 1, _) => (IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR, refused),
            (1, 2, 2) if kinds.contains(&Kind::Send) => {
                let cause = format!("the peer had no receive posted for a Send: {terminate}");
                (IBV_WC_RNR_RETRY_EXC_ERR, IBV_EVENT_QP_FATAL, cause)
            }
            (0 | 1, 2, _) if header.is_some() => {
                (IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, refused)
            }
            _ => (IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL, refused),
        };
        let send = suspect.filter(|kind| kinds.contains(kind)).map(|_| status);
        Self { cause, send, receive: None, event: Some(event) }
    }
}

/// Why the stream would not take a work request.
pub(super) fn refusal(reason: Refusal) -> String {
    match reason {
        Refusal::NoReads => {
            format!("{reason}: give rdma_cm an initiator_depth, and the peer responder_resources")
        }
        _ => reason.to_string(),
    }
}

const SILENT_INITIATOR: &str = "the initiator has sent nothing, and RFC 5044 section 7.1.2 forbids a \
    responder to send first. To send first to a peer that offers no RTR, such as siw, use --policy early";

fn explain_denial(
    Denial { stag, offset, len, needs, error }: Denial,
    rights: Access,
    domain: &Domain,
) -> String {
    let (operation, right) = match needs {
        Access::READ => ("Read", "READ"),
        Access::WRITE => ("Write", "WRITE"),
        _ => ("atomic", "ATOMIC"),
    };
    let why = match (error, domain.keys.describe(stag)) {
        _ if !rights.contains(needs) => {
            format!(": qp_access_flags lacks IBV_ACCESS_REMOTE_{right}")
        }
        (AccessError::Rights, _) => format!(" lacks IBV_ACCESS_REMOTE_{right}"),
        (AccessError::InvalidStag, Some(_)) => " is bound to another queue pair".into(),
        (_, Some(region)) => coverage(region.grant),
        (_, None) => format!(": {}", domain.explain_unknown(stag.0)),
    };
    format!("the peer's {operation} of {len} bytes at {offset:#x}: rkey {:#010x}{why}", stag.0)
}
