use std::time::Duration;

use iwarp_rdmap::{
    Config, Error, Fault, Operation, State, Wait,
    mpa::{self, Frame, FrameKind, NO_NEGOTIATION, Negotiated, Revision, Settings},
};
use iwarp_testkit::{End, naive, op};

use crate::{
    dice::Dice,
    oracle::{check_text, is_early, is_strict},
};

/// Any Request or Reply, and any bytes behind it, against each policy and setting.
pub fn startup(input: &[u8]) {
    fall_back(&mut Dice::new(input));
    let dice = &mut Dice::new(input);
    let mut config = dice.config();
    if dice.rarely() {
        (config.mpa.ird, config.mpa.ord, config.mpa.max_ird) = dice.any();
    }
    let (kind, key) =
        dice.pick(&[(FrameKind::Request, naive::REQUEST), (FrameKind::Reply, naive::REPLY)]);
    let (pause, chunk) = (dice.any(), 1 + dice.upto(30));
    let revision = if dice.fault() { dice.any() } else { dice.pick(&[2, 1]) };
    let mut private_data = dice.any::<[u8; 4]>().to_vec();
    private_data.resize(dice.pick(&[4, 0, 3, 9, 512, 513]), 7);
    let mut bytes = naive::startup(key, dice.any(), revision, &private_data);
    if dice.fault() {
        bytes[dice.upto(19)] = dice.any();
    }
    bytes.extend_from_slice(dice.bytes(usize::MAX));

    let len = naive::number(&bytes[18..20]) as usize;
    let enhanced = bytes[16] & 0x10 != 0 && bytes[17] >= 2;
    let good = bytes.starts_with(key) && (usize::from(enhanced) * 4..=512).contains(&len);
    let frame = Frame::parse(kind, &bytes).ok().flatten();
    assert_eq!(
        frame.as_ref().map(|it| it.1),
        Some(20 + len).filter(|&len| good && len <= bytes.len())
    );
    if let Some((frame, len)) = &frame {
        let mut emitted = Vec::new();
        frame.emit(&mut emitted);
        assert_eq!(emitted, bytes[..*len]);
        assert_eq!(Frame::parse(kind, &bytes[..chunk.min(len - 1)]), Ok(None));
    }
    let run = |chunk| match (kind, &frame) {
        (FrameKind::Reply, _) => Some(initiate(&config, pause, &bytes, frame.as_ref(), chunk)),
        (FrameKind::Request, Some((_, len))) => respond(&config, bytes.split_at(*len), chunk),
        (FrameKind::Request, None) => None,
    };
    let [whole, split] = [usize::MAX, chunk].map(|chunk| {
        run(chunk).map(|mut end| {
            set_read_limits(&mut end, Dice::new(input).any());
            end.conn.close();
            end.wait(Duration::from_secs(60));
            assert!(end.conn.is_finished() && end.completions.len() == 2, "{:?}", end.conn);
            check_text(&end.conn);
            (end.outcomes(), end.wire, end.conn.error().copied())
        })
    });
    assert_eq!(whole, split);
}

fn initiate(
    config: &Config,
    pause: bool,
    bytes: &[u8],
    reply: Option<&(Frame, usize)>,
    chunk: usize,
) -> End {
    let mut end = busy(End::initiator(config.clone()));
    end.conn.connect(b"", pause).expect("an idle initiator");
    end.drive();
    bytes.chunks(chunk).for_each(|chunk| end.input(chunk));
    assert!(end.sent.is_empty() && end.conn.peer_frame() == reply.map(|it| &it.0));
    match (reply, end.conn.error()) {
        (None, _) => assert_eq!(end.conn.negotiated(), None),
        (Some((reply, len)), error) if reply.reject => {
            assert_eq!(error, Some(&Error::Rejected));
            assert_eq!(end.conn.take_unread(), bytes[*len..]);
        }
        (Some((reply, _)), error) if !speaks(&config.mpa, reply) => {
            assert_eq!(error, Some(&Fault::Mpa(mpa::Error::Revision(reply.revision)).into()));
        }
        (
            _,
            Some(Error::Fault(Fault::Mpa(
                mpa::Error::InsufficientIrd { .. } | mpa::Error::NoMatchingRtr,
            ))),
        ) => {
            end.wait(Duration::from_secs(1));
            let mut sent = end.opcodes();
            // A responder that was offered only the Send RTR may be waiting for a Write.
            sent.retain(|&opcode| opcode != op::WRITE || config.mpa.rtr != mpa::RtrSet::SEND);
            assert_eq!(sent, [op::TERMINATE]);
        }
        (Some((reply, len)), error) => {
            let early = error == Some(&Fault::Mpa(mpa::Error::EarlyFpdu).into());
            assert_eq!(early, is_strict(config) && bytes.len() > *len);
            let agreed = check_agreement(&end, &config.mpa, reply);
            assert!(agreed.rtr.is_none_or(|rtr| config.mpa.rtr.contains(rtr.into())));
            let asked = reply.enhanced.map(|it| it.ord).filter(|&ord| ord != NO_NEGOTIATION);
            assert!(agreed.ird >= asked.unwrap_or(0), "too little IRD");
            end.drive();
            assert!(!pause || early || end.sent.is_empty() && end.completions.is_empty());
            assert_eq!(end.conn.confirm().is_ok(), pause && !early);
        }
    }
    end
}

fn respond(config: &Config, (request, rest): (&[u8], &[u8]), chunk: usize) -> Option<End> {
    let mut end = busy(End::responder(config.clone(), request));
    let request = end.conn.peer_frame()?.clone();
    assert_eq!(end.conn.accept(b"").is_ok(), speaks(&config.mpa, &request));
    end.conn.negotiated()?;
    let agreed = check_agreement(&end, &config.mpa, &request);
    end.drive();
    assert_eq!(end.sent.is_empty(), !is_early(config));
    let (reply, _) = Frame::parse(FrameKind::Reply, &end.startup).expect("a good Reply")?;
    assert_eq!((reply.revision, reply.reserved, reply.reject), (request.revision, 0, false));
    assert_eq!((reply.markers, reply.crc), (agreed.receive.markers, agreed.receive.crc));
    assert_eq!(reply.enhanced.is_some(), request.enhanced.is_some());
    let refusal = config.mpa.reject(&request, rest).ok();
    let fits = rest.len() <= 251;
    assert_eq!(refusal.map(|it| it.reject && it.private_data == rest), fits.then_some(true));
    if let (Some(asked), Some(answer)) = (request.enhanced, reply.enhanced) {
        assert_eq!(answer.peer_to_peer, asked.peer_to_peer);
        assert_eq!(answer.rtr.iter().count(), usize::from(asked.peer_to_peer));
        assert!(asked.rtr.is_empty() || asked.rtr.contains(answer.rtr));
        let answered = |asked, value| {
            if asked == NO_NEGOTIATION { asked } else { value }
        };
        assert_eq!(
            (answer.ird, answer.ord),
            (answered(asked.ord, agreed.ird), answered(asked.ird, agreed.ord))
        );
    }
    rest.chunks(chunk).for_each(|chunk| end.input(chunk));
    end.drive();
    if !matches!(naive::Stream::new(agreed.receive).parse(rest), Some(Ok(_))) && !is_early(config) {
        assert!(end.sent.is_empty(), "sent before it had validated an FPDU");
        assert!(matches!(end.conn.state(), State::AwaitingFirstFpdu | State::Failed));
    }
    Some(end)
}

/// A responder that closes before its Reply is whole (RFC 6581 section 10).
fn fall_back(dice: &mut Dice<'_>) {
    let config = Config { reconnect: dice.pick(&[None, Some(true), Some(false)]), ..dice.config() };
    let (private_data, heard) = (dice.pick(&[&b""[..], b"once"]), dice.pick(&[0, 0, 1, 16]));
    let mut end = busy(End::initiator(config.clone()));
    end.conn.connect(private_data, dice.any()).expect("an idle initiator");
    end.transmit(dice.len());
    end.input(&naive::REPLY[..heard]);
    let unanswered = config.mpa.revision == Revision::Two && heard == 0;
    let withheld = unanswered && config.reconnect.is_none() && !private_data.is_empty();
    assert_eq!(end.conn.withholds_request(), withheld);
    let again = end.conn.fall_back();
    assert_eq!(again, unanswered && !withheld && config.reconnect != Some(false));
    if again {
        // Nothing that the old connection left unsent may go on the new one.
        end = End::new(end.conn);
        end.drive();
        let flags = u8::from(config.mpa.markers) << 7 | u8::from(config.mpa.crc) << 6;
        assert_eq!(end.wire, naive::startup(naive::REQUEST, flags, 1, private_data));
        assert!(!end.conn.fall_back());
    }
    end.conn.handle_eof();
    end.drive();
    assert_eq!((end.conn.error(), end.completions.len()), (Some(&Error::Cut(Wait::Reply)), 2));
}

/// The ULP's own limits hold, but for those that the peer stated.
fn set_read_limits(end: &mut End, (ird, ord): (u16, u16)) {
    let before = end.conn.negotiated();
    end.conn.set_read_limits(ird, ord);
    let (Some(before), Some(after)) = (before, end.conn.negotiated()) else { return };
    let theirs = end.conn.peer_frame().and_then(|frame| frame.enhanced);
    assert_eq!(after.ord, theirs.map_or(ord, |theirs| ord.min(theirs.ird)));
    let promised = theirs.map(|it| it.ord).filter(|&ord| ord != NO_NEGOTIATION);
    assert_eq!(after.ird, ird.max(promised.unwrap_or(0).min(before.ird)));
}

fn busy(mut end: End) -> End {
    end.post(1, Operation::SEND, *b"first");
    end.receive(2, 16);
    end
}

fn speaks(settings: &Settings, frame: &Frame) -> bool {
    frame.revision == 1 || (frame.revision, settings.revision) == (2, Revision::Two)
}

/// What holds in both roles (RFC 5044 section 7.1.1, RFC 6581 section 9.1).
fn check_agreement(end: &End, ours: &Settings, theirs: &Frame) -> Negotiated {
    let agreed = end.conn.negotiated().expect("past startup");
    assert_eq!((agreed.transmit.markers, agreed.receive.markers), (theirs.markers, ours.markers));
    assert_eq!([agreed.transmit.crc, agreed.receive.crc], [ours.crc || theirs.crc; 2]);
    let limit = theirs.enhanced.map(|it| it.ird).filter(|&ird| ird != NO_NEGOTIATION);
    let unstated =
        if ours.revision == Revision::Two && ours.negotiate_reads { 1 } else { u16::MAX };
    assert_eq!(agreed.ord, ours.ord.min(limit.unwrap_or(unstated)));
    agreed
}
