//! What a case can expect of a session.

use std::time::Duration;

use super::{NOWHERE, Session, came, read};
use crate::peer::{
    Address, Error, Fpdu, FrameKind, Opcode, ReadRequest, Segment, Terminate, TerminateCode,
};
use crate::suite::{
    check::{Check, ensure, fail, require},
    role::Role,
};

impl Session<'_> {
    /// Takes the next message, which must be of this type, as if it were one segment.
    pub(crate) fn message(&mut self, opcode: Opcode) -> Check<Segment> {
        let first = self.segment(opcode)?;
        self.message_from(first)
    }

    /// Takes the rest of the message that `first` belongs to, and joins it all.
    pub(crate) fn message_from(&mut self, first: Segment) -> Check<Segment> {
        let segments = self.segments_from(first)?;
        let payload = segments.iter().flat_map(|it| &it.payload).copied().collect();
        Ok(Segment { last: true, payload, ..segments[0].clone() })
    }

    /// The segments of that message by offset. RFC 5041 section 5.3 only recommends that they come so.
    pub(crate) fn segments_from(&mut self, first: Segment) -> Check<Vec<Segment>> {
        let mut segments = vec![first];
        while let Some(Segment { last: false, opcode, .. }) = segments.last() {
            match self.next() {
                Ok(more) if more.opcode == *opcode => segments.push(more),
                other => return fail(format!("the rest of the {}", segments[0]), came(other)),
            }
        }
        segments.sort_by_key(|it| it.offset);
        Ok(segments)
    }

    pub(crate) fn segment(&mut self, opcode: Opcode) -> Check<Segment> {
        let expected = || format!("the {opcode} that was due");
        match self.next() {
            Ok(segment) if segment.is(opcode) => Ok(segment),
            Ok(other) => {
                let got = self.last_terminate().map_or(other.to_string(), |it| it.to_string());
                fail(expected(), got)
            }
            Err(error) => fail(expected(), error),
        }
    }

    pub(crate) fn read_request(&mut self) -> Check<ReadRequest> {
        let message = self.message(Opcode::ReadRequest)?;
        let request = message.as_read_request();
        request.map_or_else(|| fail("a Read Request of 28 bytes", message), Ok)
    }

    /// Reads the target's memory.
    pub(crate) fn read(&mut self, source: Address, len: u32) -> Check<Vec<u8>> {
        self.send(read(source, len));
        self.response(len)
    }

    /// Takes a Read Response of `len` bytes.
    pub(crate) fn response(&mut self, len: u32) -> Check<Vec<u8>> {
        let response = self.message(Opcode::ReadResponse)?;
        let expected = format!("a Read Response of {len} bytes");
        ensure(response.payload.len() == len as usize, expected, &response)?;
        Ok(response.payload)
    }

    /// Waits until the target has dealt with all that was sent, and has sent nothing else.
    pub(crate) fn sync(&mut self) -> Check {
        self.read(NOWHERE, 0).map(drop)
    }

    /// Checks that the target sends no more requests while its first is unanswered. A foreign one is
    /// only watched, since its responses may wait behind the request that it holds back.
    pub(crate) fn holds_back(&mut self) -> Check {
        if self.health.foreign { self.quiet("the first Read is answered") } else { self.sync() }
    }

    /// Checks that nothing comes for a while.
    pub(crate) fn quiet(&mut self, until: &str) -> Check {
        match self.watch(self.options.quiet) {
            Err(Error::TimedOut(_)) => Ok(()),
            other => fail(format!("silence until {until}"), came(other)),
        }
    }

    /// Checks that TCP is closed within `timeout`, with nothing sent first.
    pub(crate) fn closed(&mut self, timeout: Duration) -> Check {
        match self.watch(timeout) {
            Err(Error::Closed | Error::Reset) => Ok(()),
            other => fail("a TCP close", came(other)),
        }
    }

    /// Describes what comes within `timeout`. Until FPDUs flow every byte counts, and from then on
    /// all but nudges.
    fn watch(&mut self, timeout: Duration) -> Result<String, Error> {
        if !self.seen.is_empty() {
            return self.next_within(timeout).map(|it| it.to_string());
        }
        self.wait(timeout);
        let bytes = self.peer.peek()?;
        let head = hex::encode(&bytes[..bytes.len().min(24)]);
        Ok(format!("{} bytes that open with {head}", bytes.len()))
    }

    /// Checks that the target gives startup up and closes. It may say so first, in a Reply that
    /// rejects or in a Terminate.
    pub(crate) fn abandoned(&mut self) -> Check {
        let ending = match self.role {
            Role::Responder => self.reply().map(|()| self.is_rejected()),
            Role::Initiator => self.any().map(|segment| segment.is(Opcode::Terminate)),
        };
        match (ending, self.role) {
            (Ok(true), _) => self.closed(self.options.timeout),
            (Ok(false), Role::Responder) => fail("a TCP close", "a Reply: the target carried on"),
            (Ok(false), Role::Initiator) => fail("a TCP close", "an FPDU: the target carried on"),
            (Err(Error::Closed | Error::Reset), _) => Ok(()),
            (Err(error), _) => fail("a TCP close", error),
        }
    }

    /// What the target makes of the fault just sent. If it stays silent it is asked for an empty
    /// Read, which one that overlooked the fault answers.
    pub(crate) fn reaction(&mut self) -> Result<Segment, Error> {
        match self.next_within(self.options.quiet) {
            Err(Error::TimedOut(_)) => self.send(read(NOWHERE, 0)),
            other => return other,
        }
        self.next()
    }

    /// Takes a Terminate with one of `codes`, or with any if there are none. A mirrored layout is
    /// left to the case on that.
    pub(crate) fn terminated(&mut self, codes: &[TerminateCode]) -> Check<Terminate> {
        let reaction = self.reaction();
        self.is_terminate(reaction, codes)
    }

    /// Checks that `reaction`, which is the last thing to have come, is such a Terminate.
    pub(crate) fn is_terminate(
        &self,
        reaction: Result<Segment, Error>,
        codes: &[TerminateCode],
    ) -> Check<Terminate> {
        let terminate = reaction.as_ref().ok().and_then(|_| self.last_terminate());
        let name = |code: &TerminateCode| format!(" {code} ({})", code.meaning().unwrap_or("?"));
        let names: Vec<_> = codes.iter().map(name).collect();
        let expected = format!("Terminate{}", names.join(" or"));
        match (terminate, reaction) {
            (Some(it), _) if codes.is_empty() || codes.contains(&it.code) => Ok(it),
            (Some(it), _) => fail(expected, it),
            (None, Ok(segment)) => fail(expected, format!("{segment}: the target carried on")),
            (None, Err(error)) => fail(expected, format!("{error} and no Terminate")),
        }
    }

    /// Sends `segment`, and takes a Terminate with one of `codes`.
    pub(crate) fn refused(&mut self, segment: Segment, codes: &[TerminateCode]) -> Check {
        self.send(segment);
        self.terminated(codes).map(drop)
    }

    /// Checks that the target acts on nothing more. It may send a Terminate, close or stay silent.
    pub(crate) fn halted(&mut self) -> Check {
        match self.reaction() {
            Ok(segment) if !segment.is(Opcode::Terminate) => fail(
                "nothing but a Terminate or a close",
                format!("{segment}: the target carried on"),
            ),
            _ => Ok(()),
        }
    }

    /// The Terminate, if that was the last thing to come.
    pub(crate) fn last_terminate(&self) -> Option<Terminate> {
        let segment = &self.seen.last()?.1;
        let opening = self.role == Role::Initiator && self.seen.len() == 1;
        let terminate = Terminate::parse(&segment.payload, opening).ok();
        let mut it = terminate.filter(|_| segment.is(Opcode::Terminate))?;
        // Past the first FPDU, a code that belongs to startup is an RDMAP one, mirrored.
        if let (2.., 2, 0, 5) = (self.seen.len(), it.code.layer, it.code.error_type, it.code.code) {
            (it.code, it.mirrored) = (TerminateCode::new(0, 2, 5), true);
        }
        Some(it)
    }

    /// Whether the last thing to come was a Terminate with one of `codes`.
    pub(crate) fn ended_with(&self, codes: &[TerminateCode]) -> bool {
        self.last_terminate().is_some_and(|it| codes.contains(&it.code))
    }

    /// Whether the target went past startup, however it fared then.
    pub(crate) fn went_on(&self) -> bool {
        match self.role {
            Role::Responder => self.theirs.kind == FrameKind::Reply && !self.theirs.reject,
            Role::Initiator => self.seen.first().is_some_and(|(_, it)| !it.is(Opcode::Terminate)),
        }
    }

    /// Skips the case unless the target says that it serves `count` requests at once.
    pub(crate) fn require_ird(&self, count: u16) -> Check {
        let ird = self.theirs.enhanced.map_or(0, |word| word.ird);
        require(ird >= count, &format!("the target offers no IRD of {count}"))
    }

    /// Checks each segment that the target has sent.
    pub(crate) fn each(&self, check: impl Fn(&Fpdu, &Segment) -> Check) -> Check {
        let mut seen = self.seen.iter();
        seen.try_for_each(|(fpdu, segment)| check(fpdu, segment))
    }

    /// Skips the case unless the target asked for markers.
    pub(crate) fn require_markers(&self) -> Check {
        require(self.theirs.markers, "the target does not ask for markers")
    }
}
