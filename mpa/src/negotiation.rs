//! What each end says at startup, and what follows from it (RFC 5044 section 7.1, RFC 6581
//! section 9).

use std::fmt;

use bytes::Bytes;

use crate::{
    Enhanced, Error, Frame, FrameKind, Framing, MAX_PRIVATE_DATA, NO_NEGOTIATION,
    PORTABLE_PRIVATE_DATA, Rtr, RtrSet,
};

/// What one end asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The revision that an initiator sends, and the highest that a responder takes. Default: 2.
    pub revision: Revision,
    /// Ask the peer for markers. Default: no.
    pub markers: bool,
    /// Ask for CRCs. They are on if either end asks. Default: yes.
    pub crc: bool,
    /// The Reads and atomics that this end serves at once. Default: 32.
    pub ird: u16,
    /// The Reads and atomics that this end would like outstanding. Default: 32.
    pub ord: u16,
    /// How far an initiator raises its IRD for a responder that wants more. Default: 128.
    pub max_ird: u16,
    /// Whether an initiator negotiates IRD and ORD, or sends [`NO_NEGOTIATION`]. Default: yes.
    pub negotiate_reads: bool,
    /// The RTR types that an initiator offers; none means the client-server model. A responder
    /// takes any type, and these first. Default: Read.
    pub rtr: RtrSet,
    /// The most private data that this end sends. Default: [`PORTABLE_PRIVATE_DATA`].
    pub max_private_data: usize,
}

/// An MPA revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Revision {
    /// RFC 5044.
    One = 1,
    /// RFC 6581: adds IRD, ORD and the RTR.
    Two = 2,
}

/// What both ends agreed on, from this end's side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    /// The revision of the Reply.
    pub revision: Revision,
    /// The framing of what this end sends.
    pub transmit: Framing,
    /// The framing of what this end receives.
    pub receive: Framing,
    /// The Reads and atomics that this end serves at once.
    pub ird: u16,
    /// The Reads and atomics that this end may have outstanding.
    pub ord: u16,
    /// The RTR with which the initiator opens, in the peer-to-peer model.
    pub rtr: Option<Rtr>,
}

impl Settings {
    /// The initiator's Request.
    pub fn request(&self, private_data: &[u8]) -> Result<Frame, Error> {
        let depth = |value: u16| match self.negotiate_reads {
            true => value.min(MAX_DEPTH),
            false => NO_NEGOTIATION,
        };
        let enhanced = (self.revision == Revision::Two).then(|| Enhanced {
            peer_to_peer: !self.rtr.is_empty(),
            rtr: self.rtr,
            ird: depth(self.ird),
            // Not every responder makes room for a Read RTR unasked.
            ord: depth(self.ord.max(self.rtr.contains(RtrSet::READ).into())),
        });
        self.frame(FrameKind::Request, self.revision, enhanced, private_data)
    }

    /// Checks that this end speaks the revision of the peer's `frame`. If not, it must close.
    pub fn revision_of(&self, frame: &Frame) -> Result<Revision, Error> {
        [Revision::One, Revision::Two]
            .into_iter()
            .find(|&revision| revision as u8 == frame.revision && revision <= self.revision)
            .ok_or(Error::Revision(frame.revision))
    }

    /// The Reply that accepts `request`, and what it settles.
    pub fn accept(
        &self,
        request: &Frame,
        private_data: &[u8],
    ) -> Result<(Frame, Negotiated), Error> {
        let mut agreed = self.unenhanced(request)?;
        let enhanced = request.enhanced.map(|asked| {
            if asked.peer_to_peer {
                // Exactly one: some cards fail a Reply that names two.
                let choices = [asked.rtr & self.rtr, asked.rtr, self.rtr];
                agreed.rtr = choices.into_iter().find_map(RtrSet::preferred).or(Some(Rtr::Read));
            }
            let mut answer = Enhanced {
                peer_to_peer: asked.peer_to_peer,
                rtr: agreed.rtr.map_or(RtrSet::empty(), RtrSet::from),
                ird: NO_NEGOTIATION,
                ord: NO_NEGOTIATION,
            };
            if asked.ord != NO_NEGOTIATION {
                agreed.ird = self.ird.min(asked.ord).max((agreed.rtr == Some(Rtr::Read)).into());
                answer.ird = agreed.ird;
            }
            if asked.ird != NO_NEGOTIATION {
                agreed.ord = self.ord.min(asked.ird);
                answer.ord = agreed.ord;
            }
            answer
        });
        let mut reply = self.frame(FrameKind::Reply, agreed.revision, enhanced, private_data)?;
        // siw goes by the Reply's C bit alone.
        reply.crc = agreed.transmit.crc;
        Ok((reply, agreed))
    }

    /// The Reply that refuses `request`. It names the ORD that this end wanted.
    pub fn reject(&self, request: &Frame, private_data: &[u8]) -> Result<Frame, Error> {
        let (mut reply, _) = self.accept(request, private_data)?;
        reply.reject = true;
        if let Some(answer) = reply.enhanced.as_mut().filter(|it| it.ord != NO_NEGOTIATION) {
            answer.ord = self.ord.min(MAX_DEPTH);
        }
        Ok(reply)
    }

    /// What an accepting `reply` settles for the initiator.
    pub fn conclude(&self, reply: &Frame) -> Result<Negotiated, Error> {
        let mut agreed = self.unenhanced(reply)?;
        let Some(answer) = reply.enhanced else {
            return Ok(agreed);
        };
        if answer.ird != NO_NEGOTIATION {
            agreed.ord = self.ord.min(answer.ird);
        }
        if answer.ord != NO_NEGOTIATION {
            let max_ird = self.max_ird.max(self.ird);
            if answer.ord > max_ird {
                return Err(Error::InsufficientIrd { ord: answer.ord, max_ird });
            }
            agreed.ird = self.ird.max(answer.ord);
        }
        if answer.peer_to_peer && !self.rtr.is_empty() {
            let common = self.rtr & answer.rtr;
            let with_room = if answer.ird == 0 { common - RtrSet::READ } else { common };
            let rtr = with_room.preferred().or(common.preferred());
            agreed.rtr = Some(rtr.ok_or(Error::NoMatchingRtr)?);
        }
        Ok(agreed)
    }

    /// What follows from the peer's `frame` if its enhanced word is left aside. The framing is
    /// what a Terminate for a failed negotiation needs.
    pub fn unenhanced(&self, frame: &Frame) -> Result<Negotiated, Error> {
        let crc = self.crc || frame.crc;
        Ok(Negotiated {
            revision: self.revision_of(frame)?,
            transmit: Framing { markers: frame.markers, crc },
            receive: Framing { markers: self.markers, crc },
            ird: self.ird,
            ord: self.ord,
            rtr: None,
        })
    }

    fn frame(
        &self,
        kind: FrameKind,
        revision: Revision,
        enhanced: Option<Enhanced>,
        private_data: &[u8],
    ) -> Result<Frame, Error> {
        let max = MAX_PRIVATE_DATA - if enhanced.is_some() { size_of::<u32>() } else { 0 };
        let len = private_data.len();
        if len > max {
            return Err(Error::PrivateDataTooLong { len, max });
        }
        if len > self.max_private_data {
            return Err(Error::PrivateDataNotAllowed { len, max: self.max_private_data });
        }
        Ok(Frame {
            kind,
            markers: self.markers,
            crc: self.crc,
            reject: false,
            reserved: 0,
            revision: revision as u8,
            enhanced,
            private_data: Bytes::copy_from_slice(private_data),
        })
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            revision: Revision::Two,
            markers: false,
            crc: true,
            ird: 32,
            ord: 32,
            max_ird: 128,
            negotiate_reads: true,
            rtr: RtrSet::READ,
            max_private_data: PORTABLE_PRIVATE_DATA,
        }
    }
}

impl fmt::Display for Negotiated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let crc = if self.transmit.crc { "on" } else { "off" };
        let markers = match (self.transmit.markers, self.receive.markers) {
            (true, true) => "both ways",
            (true, false) => "sent",
            (false, true) => "received",
            (false, false) => "off",
        };
        let Self { ird, ord, .. } = self;
        let revision = self.revision as u8;
        write!(f, "MPA revision {revision}, CRC {crc}, markers {markers}, IRD {ird}, ORD {ord}, ")?;
        match self.rtr {
            Some(rtr) => write!(f, "{rtr} RTR"),
            None => f.write_str("no RTR"),
        }
    }
}

const MAX_DEPTH: u16 = NO_NEGOTIATION - 1;
