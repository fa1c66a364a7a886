//! The calls of the endpoint's owner.

use std::time::Duration;

use iwarp_rdmap::{
    Operation, Outcome, Work,
    ddp::{Access, Stag},
};
use iwarp_testkit::Buffer;

use super::{Failure, Oracle, Posted, Receive, Stage, is_early};
use crate::{
    dice::Dice,
    grants::{Grants, wraps},
};

impl Oracle {
    /// Makes some call other than a post to the send queue or the receive queue.
    pub(crate) fn act(&mut self, dice: &mut Dice<'_>) {
        let stag = self
            .grants
            .all
            .get(dice.upto(self.grants.all.len().saturating_sub(1)))
            .map(|it| it.stag);
        match (dice.upto(15), stag) {
            (0..=2, _) => self.transmit(usize::MAX),
            (3..=4, _) => self.transmit(dice.len()),
            (5..=6, _) => _ = self.poll(),
            (7, _) => self.go_ahead(),
            (8, _) if dice.fault() => {
                self.wait(Duration::from_millis(dice.pick(&[999, 1000, 10_000])))
            }
            (8, _) => self.wait(Duration::from_millis(15)),
            (9, Some(stag)) => self.watch(stag),
            (10, Some(stag)) => self.scribble(stag, dice.any()),
            (11, Some(stag)) if !dice.lawful => self.revoke(stag),
            (12, _) if !dice.lawful => match dice.any::<u8>() {
                ..160 => {}
                160..232 => self.close(),
                232..248 => self.abort(),
                _ => self.lose_transport(),
            },
            _ => {
                let len = dice.len();
                self.expose(dice.buffer(len), dice.base(len), dice.access());
            }
        }
        self.read();
    }

    /// Posts some work that aims at `remote`. Gives the length of the receive that it needs, if any.
    pub(crate) fn post_any(&mut self, dice: &mut Dice<'_>, remote: &Grants) -> Option<usize> {
        let solicited = dice.any();
        let (operation, len) = match dice.upto(7) {
            0 => (Operation::Send { solicited, invalidate: None }, dice.len()),
            1 if !dice.lawful => {
                let invalidate = Some(dice.aim(remote, Access::empty())?.0.stag);
                (Operation::Send { solicited, invalidate }, dice.len())
            }
            1 | 2 => {
                dice.aim(remote, Access::WRITE).map(|(at, len)| (Operation::Write(at), len))?
            }
            3 | 4 => dice.aim(remote, Access::READ).map(|(at, len)| (Operation::Read(at), len))?,
            5 => {
                let (source, len) = dice.aim(remote, Access::READ)?;
                let (sink, room) = dice.aim(&self.grants, Access::WRITE)?;
                (Operation::ReadInto { source, sink, len: len.min(room) as u32 }, 0)
            }
            6 => (Operation::Atomic(dice.aim(remote, Access::ATOMIC)?.0, dice.atomic()), 0),
            _ => (Operation::Immediate { data: dice.any::<u16>().into(), solicited }, 0),
        };
        let admitted = self.post(operation, dice.buffer(len), dice.upto(5) == 5);
        (admitted && matches!(operation, Operation::Send { .. } | Operation::Immediate { .. }))
            .then_some(len)
    }

    pub(crate) fn post(&mut self, operation: Operation, buffer: Buffer, fence: bool) -> bool {
        let (id, bytes) = (self.posts, buffer.bytes.clone());
        let unfit = match operation {
            Operation::Write(at) | Operation::Read(at) => wraps(at.offset, bytes.len()),
            Operation::ReadInto { source, sink, len } => {
                wraps(source.offset, len as usize)
                    || self.grants.reach(sink, len as usize, Access::WRITE).is_err()
            }
            _ => false,
        };
        let no_reads = self.ended || self.stage == Stage::Open && self.agreed().ord == 0;
        let refused =
            unfit || self.closing || self.failure.is_some() || operation.is_request() && no_reads;
        let work = Work { id, operation, buffer, fence, signalled: !id.is_multiple_of(3) };
        assert_eq!(self.end.conn.post(work).is_err(), refused, "{operation:?}");
        if !refused {
            self.posts += 1;
            let outcome = (!operation.is_request()).then_some(Outcome::Done);
            self.work.push_back(Posted {
                id,
                operation,
                fence,
                bytes,
                framed: false,
                taken: false,
                outcome,
            });
        }
        self.check();
        !refused
    }

    pub(crate) fn post_receive(&mut self, buffer: Buffer) {
        let receive = Receive { id: self.posts, bytes: buffer.bytes.clone(), outcome: None };
        let refused = self.end.conn.post_receive(receive.id, buffer).is_err();
        assert_eq!(refused, self.failure.is_some());
        if !refused {
            self.posts += 1;
            self.receives.push_back(receive);
        }
        self.read();
    }

    pub(crate) fn expose(&mut self, region: Buffer, base: u64, access: Access) {
        let bytes = region.bytes.clone();
        let stag = self.end.conn.expose(region, base, access).ok();
        self.grants.expose(stag, bytes, base, access);
    }

    /// Accepts or confirms, if startup waits for that.
    pub(crate) fn go_ahead(&mut self) {
        let (conn, waiting) =
            (&mut self.end.conn, matches!(self.stage, Stage::Idle | Stage::Replied));
        let result = if self.initiator { conn.confirm() } else { conn.accept(b"reply") };
        assert_eq!(result.is_ok(), waiting && self.failure.is_none());
        if result.is_ok() {
            self.stage = Stage::Open;
            self.held = !self.initiator && !is_early(&self.config);
            self.stream.framing = self.agreed().receive;
        }
        self.read();
    }

    pub(crate) fn close(&mut self) {
        self.end.conn.close();
        match self.stage {
            Stage::Open | Stage::AwaitingReply { pause: false } => self.closing = true,
            _ => self.walk_away(),
        }
        self.read();
    }

    fn abort(&mut self) {
        if !self.end.conn.is_finished() {
            self.walk_away();
        }
        self.end.conn.abort();
    }

    fn lose_transport(&mut self) {
        if !self.end.conn.is_finished() {
            self.fail(Failure::Local, None);
        }
        self.end.conn.handle_transport_error();
    }

    fn revoke(&mut self, stag: Stag) {
        let region = self.end.conn.revoke(stag);
        assert!(region.map(|it| it.bytes) == self.grants.revoke(stag), "the memory of {stag}");
        self.end_watch(stag, Outcome::Closed);
    }

    fn watch(&mut self, stag: Stag) {
        let admitted = self.end.conn.watch(stag, self.posts).is_ok();
        assert_eq!(admitted, self.grants.find(stag).is_some());
        if admitted {
            let changed = self.watches.get(&stag) == Some(&None);
            self.end_watch(stag, Outcome::Closed);
            self.watches.insert(stag, Some(self.posts));
            self.posts += 1;
            if changed {
                self.end_watch(stag, Outcome::Done);
            }
        }
    }

    /// Changes a region under whatever Read Response is on its way.
    fn scribble(&mut self, stag: Stag, byte: u8) {
        let model = self.grants.find(stag).and_then(|it| it.bytes.as_mut());
        let real = self.end.conn.region_mut(stag).map(|it| &mut it.bytes);
        for bytes in model.into_iter().chain(real) {
            bytes.rchunks_mut(100).for_each(|chunk| chunk[0] = byte);
        }
    }
}
