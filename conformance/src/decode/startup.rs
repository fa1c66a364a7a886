//! The rules for Request and Reply.

use iwarp_rdmap::mpa::{self, Frame, FrameKind, NO_NEGOTIATION};

use super::event::Violation;

/// The rules that a frame breaks by itself.
pub(super) fn check_frame(frame: &Frame) -> Vec<Violation> {
    let mut broken = Vec::new();
    let mut flag = |section, detail: &str| broken.push(Violation::new(section, detail));
    if !matches!(frame.revision, 1 | 2) {
        flag(FORMAT, &format!("unknown MPA revision {}", frame.revision));
    }
    if frame.reserved != 0 {
        let detail = format!("reserved flag bits {:#04x} are set", frame.reserved);
        flag(FORMAT, &detail);
    }
    if frame.kind == FrameKind::Request && frame.reject {
        flag(FORMAT, "the R bit is set in a Request");
    }
    match frame.enhanced.map(|it| (it.peer_to_peer, it.rtr.is_empty())) {
        Some((false, false)) => flag(MODEL, "RTR flags are set without flag A"),
        Some((true, true)) if !frame.reject => flag(MODEL, "flag A is set without an RTR type"),
        _ => {}
    }
    broken
}

/// The rules that an accepting `reply` breaks as an answer to `request`.
pub(super) fn check_reply(request: &Frame, reply: &Frame) -> Vec<Violation> {
    let mut broken = Vec::new();
    let mut flag = |section, detail: &str| broken.push(Violation::new(section, detail));
    match (request.enhanced, reply.enhanced) {
        (None, None) => {}
        (Some(_), None) => flag(ENHANCED, "an unenhanced Reply to an enhanced Request"),
        (None, Some(_)) => flag(ENHANCED, "an enhanced Reply to an unenhanced Request"),
        (Some(asked), Some(answer)) => {
            if asked.peer_to_peer != answer.peer_to_peer {
                flag(MODEL, "flag A of the Reply is not that of the Request");
            }
            if asked.ord == NO_NEGOTIATION && answer.ird != NO_NEGOTIATION {
                flag(DEPTHS, "ORD 0x3FFF is not answered with IRD 0x3FFF");
            }
            if asked.ird == NO_NEGOTIATION && answer.ord != NO_NEGOTIATION {
                flag(DEPTHS, "IRD 0x3FFF is not answered with ORD 0x3FFF");
            }
            if answer.ord != NO_NEGOTIATION && answer.ord > asked.ird {
                let (ord, ird) = (answer.ord, asked.ird);
                let detail = format!("ORD {ord} exceeds the initiator's IRD of {ird}");
                flag(DEPTHS, &detail);
            }
        }
    }
    broken
}

pub(super) fn early_fpdu() -> Violation {
    Violation::of(mpa::Error::EarlyFpdu)
}

pub(super) fn before_reply() -> Violation {
    let detail = "the initiator sent more before it had the Reply";
    Violation::new("RFC 5044 section 7.1.2", detail)
}

const FORMAT: &str = "RFC 5044 section 7.1.1";
const DEPTHS: &str = "RFC 6581 section 9.1";
pub(super) const MODEL: &str = "RFC 6581 section 9.2";
const ENHANCED: &str = "RFC 6581 section 10";
