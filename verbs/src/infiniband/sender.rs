//! The sending half: what goes on the wire around the program's own work.
//!
//! An empty Read is answered only once all before it has been placed, so it *confirms* that.

use iwarp_rdmap::{
    Kind, Operation, Work,
    ddp::{Source, Stag},
    wire::Address,
};

use super::wire::Control;

/// Its positions count the bytes that have been posted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sender {
    posted: u64,
    /// The end of the last message that needs a receive.
    last_message: u64,
    /// The peer holds nothing aside from before here, by the time that more is sent.
    taken: u64,
    /// How far the last request confirms.
    asked: u64,
    /// Signalled work lies beyond that.
    owed: bool,
    /// Still to be told to the peer.
    pub(crate) rnr_retry: Option<u8>,
}

/// The most that is sent from a message on, until that is known to have found a receive. The peer can
/// set so much aside, and so never has to stop reading.
pub(super) const WINDOW: u64 = 8 << 20;

/// More than the headers of one work request, and of what is sent around it.
const OVERHEAD: u64 = 256;

/// Signalled work shares a confirmation up to this many bytes.
const SHARED: u64 = 64 << 10;

impl Sender {
    /// Passes `work` to `push`, with whatever must go around it. `value` makes a Send one with Immediate.
    #[inline]
    pub(crate) fn post<B: Source + Default>(
        &mut self,
        mut work: Work<B>,
        value: Option<u32>,
        mut push: impl FnMut(Work<B>),
    ) {
        let is_request = work.operation.is_request();
        let is_message = matches!(work.operation.kind(), Kind::Send | Kind::Immediate);
        let size = OVERHEAD + if is_request { 0 } else { work.buffer.size() as u64 };
        if let Some(count) = self.rnr_retry.take_if(|_| is_message) {
            push(control(Control::RnrRetry(count.into())));
        }
        // A Send beyond the window waits here until it has its receive.
        let claims = is_message && size > WINDOW;
        if let Some(prefix) = value.map(Control::Value).or(claims.then_some(Control::Claim)) {
            push(control(prefix));
        }
        let behind_message = self.last_message > self.taken;
        if !behind_message {
            self.taken = self.posted;
        }
        if claims || behind_message && self.posted + size - self.taken > WINDOW {
            push(self.confirmation());
            (work.fence, self.taken) = (true, self.posted);
        }
        self.posted += size;
        if is_message && !claims {
            self.last_message = self.posted;
        }
        self.owed |= work.signalled;
        push(work);
        if is_request {
            (self.asked, self.owed) = (self.posted, false);
        } else if self.owed && self.posted - self.asked >= SHARED {
            push(self.confirmation());
        }
    }

    /// The confirmation that signalled work waits for.
    #[inline]
    pub(crate) fn confirm_signalled<B: Default>(&mut self) -> Option<Work<B>> {
        self.owed.then(|| self.confirmation())
    }

    /// The one that any work lacks.
    pub(crate) fn confirm_all<B: Default>(&mut self) -> Option<Work<B>> {
        (self.asked < self.posted).then(|| self.confirmation())
    }

    /// Notes that the confirmation with this id has come.
    #[inline]
    pub(crate) fn confirmed(&mut self, id: u64) {
        self.taken = self.taken.max(id);
    }

    #[inline]
    fn confirmation<B: Default>(&mut self) -> Work<B> {
        (self.asked, self.owed) = (self.posted, false);
        let read = Operation::Read(Address { stag: Stag(1), offset: 0 });
        Work { signalled: false, ..Work::new(self.posted, read, B::default()) }
    }
}

pub(crate) fn control<B: Default>(control: Control) -> Work<B> {
    let operation = Operation::Immediate { data: control.emit(), solicited: false };
    Work { signalled: false, ..Work::new(0, operation, B::default()) }
}
