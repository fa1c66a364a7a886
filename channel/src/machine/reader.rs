//! The RDMA Reads of large requests and responses.
//!
//! RDMAP messages never interleave, so one long Read Response would hold up all behind it. A body is
//! therefore read in pieces, bodies take turns, and only a few pieces are asked for at once.

use hashlink::{LinkedHashMap, LinkedHashSet};
use iwarp::{Buffer, RemoteBuffer};

use super::{
    Transport,
    bodies::{Bodies, Landed},
};

pub(super) struct Reader {
    /// By the id of their Reads.
    transfers: LinkedHashMap<u64, Transfer>,
    /// Those that have more to ask for.
    turns: LinkedHashSet<u64>,
    /// The Reads under way.
    reads: usize,
    bytes: u64,
    max_reads: usize,
}

/// A transfer that has no Read under way, and will have no more.
pub(super) struct Finished {
    /// Absent if the transfer was stopped.
    pub(super) body: Option<Landed>,
}

struct Transfer {
    from: RemoteBuffer,
    /// How much has been asked for, and in how many Reads that are not complete.
    asked: u64,
    reads: usize,
    /// The parts of the sink before and behind those Reads. The channel's own memory is taken only at
    /// the first Read, when the last body's may be free again and still in the cache.
    filled: Option<Buffer>,
    rest: Option<Buffer>,
    own: bool,
    stopped: bool,
}

const PIECE: u64 = 1 << 20;

/// This much fills the connection, and is the most that a small call waits behind.
const READ_AHEAD: u64 = 4 << 20;

impl Reader {
    pub(super) fn new(max_reads: usize) -> Self {
        let (transfers, turns) = Default::default();
        Self { transfers, turns, reads: 0, bytes: 0, max_reads }
    }

    /// Has `from` read into `sink`, which is long enough, or else into the channel's own memory.
    pub(super) fn start(&mut self, id: u64, from: RemoteBuffer, mut sink: Option<Buffer>) {
        sink.iter_mut().for_each(|sink| sink.set_len(from.len as usize));
        let own = sink.is_none();
        let transfer =
            Transfer { from, asked: 0, reads: 0, filled: None, rest: sink, own, stopped: false };
        self.transfers.insert(id, transfer);
        self.turns.insert(id);
    }

    /// Asks for no more. The transfer finishes now, or with the last of its Reads.
    pub(super) fn stop(&mut self, id: u64, released: &mut Vec<Landed>) -> Option<Finished> {
        let transfer = self.transfers.get_mut(&id)?;
        transfer.stopped = true;
        self.turns.remove(&id);
        (transfer.reads == 0).then(|| self.transfers.remove(&id))?.map(|it| it.abandon(released))
    }

    pub(super) fn handle_read(
        &mut self,
        id: u64,
        piece: Buffer,
        bodies: &Bodies,
        released: &mut Vec<Landed>,
    ) -> Option<Finished> {
        let transfer = self.transfers.get_mut(&id).expect("a transfer outlasts its Reads");
        self.reads -= 1;
        self.bytes -= piece.len() as u64;
        transfer.reads -= 1;
        match &mut transfer.filled {
            Some(filled) => filled.try_unsplit(piece).expect("Reads complete in order"),
            none => *none = Some(piece),
        }
        if transfer.reads > 0 || transfer.rest.is_some() && !transfer.stopped {
            return None;
        }
        let transfer = self.transfers.remove(&id)?;
        if transfer.stopped {
            return Some(transfer.abandon(released));
        }
        let body = transfer.filled.map(|sink| match transfer.own {
            true => Landed::Own(bodies.wrap(sink)),
            false => Landed::Sink(sink),
        });
        Some(Finished { body })
    }

    pub(super) fn post(&mut self, bodies: &Bodies, transport: &mut impl Transport) {
        while let Some(&id) = self.turns.front() {
            let transfer = &mut self.transfers[&id];
            let RemoteBuffer { stag, offset, len: whole } = transfer.from;
            let len = PIECE.min(whole - transfer.asked);
            if self.reads == self.max_reads || self.bytes + len > READ_AHEAD {
                return;
            }
            // The offset is the peer's own word, and for it to check.
            let from = RemoteBuffer { stag, offset: offset.wrapping_add(transfer.asked), len };
            let mut piece = transfer.rest.take().unwrap_or_else(|| bodies.sink(whole as usize));
            (transfer.asked, transfer.reads) = (transfer.asked + len, transfer.reads + 1);
            (self.bytes, self.reads) = (self.bytes + len, self.reads + 1);
            self.turns.pop_front();
            if transfer.asked < whole {
                transfer.rest = Some(piece.split_off(len as usize));
                self.turns.insert(id);
            }
            transport.read(id, piece, from);
        }
    }

    /// Whether there is nothing to post.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.turns.is_empty()
    }

    /// Whether Close may be sent.
    pub(super) fn is_settled(&self) -> bool {
        self.transfers.is_empty()
    }

    /// Lets go of every sink, for a connection that has ended.
    pub(super) fn release_all(&mut self, released: &mut Vec<Landed>) {
        self.turns.clear();
        self.transfers.drain().for_each(|(_, transfer)| _ = transfer.abandon(released));
    }
}

impl Transfer {
    fn abandon(self, released: &mut Vec<Landed>) -> Finished {
        released.extend([self.filled, self.rest].into_iter().flatten().map(Landed::Sink));
        Finished { body: None }
    }
}
