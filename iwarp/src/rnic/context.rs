//! What an offloaded link is lent while it is driven.

use iwarp_engine::{Io, Queue};

use crate::{
    Completion, Kind, Memory, Outcome, Result,
    memory::Posted,
    report::{self, Reporter},
};

pub(crate) struct Context<'a, 'b> {
    engine: &'a mut report::Context<'b>,
    reporter: &'a mut Reporter,
}

impl<'a, 'b> Context<'a, 'b> {
    #[inline(always)]
    pub(crate) fn new(engine: &'a mut report::Context<'b>, reporter: &'a mut Reporter) -> Self {
        Self { engine, reporter }
    }

    #[inline(always)]
    pub(super) fn io(&mut self) -> &mut Io<'b> {
        &mut self.engine.io
    }

    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        operation: (u64, Kind, bool),
        posted: &mut Posted,
        result: impl FnOnce() -> Result<Outcome>,
    ) {
        self.engine.complete(|out| self.reporter.complete(out, operation, posted, result));
    }

    pub(super) fn give_back(
        &mut self,
        id: u64,
        kind: Kind,
        posted: impl Into<Posted>,
        result: Result<Outcome>,
    ) {
        self.reporter.give_back(self.engine, (id, kind), posted.into(), result);
    }

    /// Hands back a receive that a shared queue still held at its end.
    pub(super) fn give_back_unused(&mut self, id: u64, memory: Memory) {
        let unused = Completion::unattached(id, Kind::Receive, Ok(Outcome::Closed), memory);
        self.engine.complete(|out| out.push(Queue::Receive, unused));
    }
}
