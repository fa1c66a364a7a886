//! Posted work from posting to completion, and the responses it waits for (RFC 5040 section 5.5).

use std::collections::VecDeque;

use iwarp_ddp::{self as ddp, AccessError, Fill, Sink, Source};

use crate::{
    Completion, Fault, Outcome, Work,
    wire::{Address, AtomicResponse, Opcode},
};

/// From the front, `entries` holds work that TCP has taken, work that is framed, and the rest.
pub(super) struct SendQueue<B> {
    pub(super) entries: VecDeque<Work<B>>,
    pub(super) progress: Progress,
    /// How many entries TCP has taken whole.
    sent: usize,
    /// The outcomes of requests that are answered and not yet polled, oldest first.
    answers: VecDeque<Outcome>,
}

/// The part of the queue that framing changes while it borrows the entries.
#[derive(Default)]
pub(super) struct Progress {
    /// How many entries are framed whole.
    pub(super) framed: usize,
    /// How many entries have left the queue, ever.
    retired: u64,
    pub(super) requests: VecDeque<Request>,
}

/// An outstanding Read or atomic.
pub(super) struct Request {
    /// The entry's number since the start, or `None` for the RTR.
    serial: Option<u64>,
    expects: Expects,
}

pub(super) enum Expects {
    Read { sink: Address, len: u32, into_region: bool, fill: Fill, placed: u64 },
    Atomic { id: u32 },
}

impl Expects {
    #[inline]
    pub(super) fn read(sink: Address, len: u32, into_region: bool) -> Self {
        Self::Read { sink, len, into_region, fill: Fill::default(), placed: 0 }
    }
}

impl Progress {
    /// Notes that the entry being framed, or else the RTR, waits for a response.
    #[inline]
    pub(super) fn expect(&mut self, expects: Expects, rtr: bool) {
        let serial = (!rtr).then_some(self.retired + self.framed as u64);
        self.requests.push_back(Request { serial, expects });
    }

    /// Whether `work` must wait for a response before it starts.
    #[inline]
    pub(super) fn blocks<B>(&self, work: &Work<B>, ord: usize) -> bool {
        work.must_wait(self.requests.len(), ord)
    }
}

impl<B: Source + Sink> SendQueue<B> {
    pub(super) fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            progress: Progress::default(),
            sent: 0,
            answers: VecDeque::new(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn push(&mut self, work: Work<B>) {
        self.entries.push_back(work);
    }

    pub(super) fn shrink_to(&mut self, room: usize) {
        self.entries.shrink_to(room);
        self.answers.shrink_to(room);
        self.progress.requests.shrink_to(room);
    }

    /// Whether there is work that may be framed now.
    #[inline]
    pub(super) fn is_ready(&self, ord: usize) -> bool {
        self.entries.get(self.progress.framed).is_some_and(|work| !self.progress.blocks(work, ord))
    }

    /// Whether the next work is a request that an ORD of zero would hold for ever.
    #[inline]
    pub(super) fn is_stuck(&self, ord: usize) -> bool {
        let next = self.entries.get(self.progress.framed);
        ord == 0 && next.is_some_and(|work| work.operation.is_request())
    }

    /// Whether all work is sent and answered.
    pub(super) fn is_idle(&self) -> bool {
        self.sent == self.entries.len() && self.progress.requests.is_empty()
    }

    /// Whether any posted Read or atomic is unanswered, sent or not.
    pub(super) fn has_requests(&self) -> bool {
        self.entries.iter().filter(|work| work.operation.is_request()).count() > self.answers.len()
    }

    pub(super) fn forget_rtr(&mut self) {
        self.progress.requests.retain(|request| request.serial.is_some());
    }

    /// Notes that TCP has taken all that was framed.
    #[inline]
    pub(super) fn all_sent(&mut self) {
        self.sent = self.progress.framed;
    }

    /// After a failure, nothing more counts as sent.
    pub(super) fn freeze(&mut self) {
        self.progress.framed = self.sent;
    }

    /// Lends `f` each entry at the front that has ended well, up to `limit`, and drops them. Gives how
    /// many.
    #[inline(always)]
    pub(super) fn retire(&mut self, limit: usize, f: &mut impl FnMut(Completion<&mut B>)) -> usize {
        let mut count = 0;
        while count < self.sent.min(limit) {
            let work = &mut self.entries[count];
            let outcome = match work.operation.is_request() {
                true => self.answers.pop_front(),
                false => Some(Outcome::Done),
            };
            let Some(outcome) = outcome else { break };
            f(work.complete(outcome));
            count += 1;
        }
        if count > 0 {
            self.entries.drain(..count);
            self.sent -= count;
            self.progress.framed -= count;
            self.progress.retired += count as u64;
        }
        count
    }

    /// Takes out the oldest entry, after a failure.
    pub(super) fn flush(&mut self) -> Option<Work<B>> {
        let work = self.entries.pop_front()?;
        self.progress.retired += 1;
        // Nothing behind a flushed entry may succeed.
        (self.sent, self.progress.framed) = (0, 0);
        Some(work)
    }

    /// Checks a segment of a Read Response against the oldest request (RFC 5040 section 5.2.2) and
    /// places it: through `place_in_region`, if the Read was into one.
    #[inline]
    pub(super) fn handle_read_response(
        &mut self,
        at: Address,
        last: bool,
        payload: &[u8],
        place_in_region: impl FnOnce() -> Result<(), AccessError>,
    ) -> Result<(), Fault> {
        let Some(Request {
            serial,
            expects: Expects::Read { sink, len, into_region, fill, placed },
        }) = self.progress.requests.front_mut()
        else {
            return Err(match payload {
                [] => Fault::Unrequested(Opcode::ReadResponse),
                // DDP comes first, and no STag is open to a response.
                _ => ddp::Error::Tagged(AccessError::InvalidStag).into(),
            });
        };
        let mut buffer = serial
            .filter(|_| !*into_region)
            .map(|serial| &mut self.entries[(serial - self.progress.retired) as usize].buffer);
        if !payload.is_empty() {
            let range = match at.stag == sink.stag {
                true => ddp::locate((sink.offset, *len as usize), at.offset, payload.len()),
                false => Err(AccessError::InvalidStag),
            };
            let range = range.map_err(ddp::Error::from)?;
            match &mut buffer {
                Some(buffer) => fill.place(*buffer, range.start, payload),
                None => place_in_region().map_err(ddp::Error::from)?,
            }
            *placed += payload.len() as u64;
        }
        if last {
            if *placed < u64::from(*len) {
                return Err(Fault::ShortResponse);
            }
            // Repeated segments can make up the count and leave the end untouched.
            if let Some(buffer) = buffer {
                fill.place(buffer, *len as usize, &[]);
            }
            self.answer(Outcome::Done);
        }
        Ok(())
    }

    pub(super) fn handle_atomic_response(&mut self, response: AtomicResponse) -> Result<(), Fault> {
        match self.progress.requests.front() {
            Some(Request { expects: Expects::Atomic { id }, .. }) if *id == response.id => {
                self.answer(Outcome::Fetched(response.original));
                Ok(())
            }
            _ => Err(Fault::Unrequested(Opcode::AtomicResponse)),
        }
    }

    fn answer(&mut self, outcome: Outcome) {
        if let Some(Request { serial: Some(_), .. }) = self.progress.requests.pop_front() {
            self.answers.push_back(outcome);
        }
    }
}
