//! The send queue of an offloaded connection.
//!
//! Fences and ORD are kept here, by holding work back: cxgb4 fences only Sends, siw refuses to fence
//! a Read, and siw rounds ORD up. Completions are put in order here too, since siw's are not.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, ptr::NonNull};

use arrayvec::ArrayVec;
use iwarp_rdmap::{self as rdmap, Operation, wire::Address};

use super::{
    device::{Driver, Rnic},
    domain::{Domain, Pieces, piece},
    ffi::*,
    link::Wire,
    regions::Regions,
    tag::Tag,
    verbs::Qp,
};
use crate::{
    Atomic, Error, Kind, Memory, Outcome, Refusal, RemoteBuffer, Result, Stag, link::Context,
};

pub(super) struct Sends {
    entries: VecDeque<Entry>,
    /// The sequence number of the first entry.
    first: u64,
    /// How many entries the device has been given.
    posted: usize,
    /// All that are numbered below this have been sent.
    sent: u64,
    /// All Reads and atomics that are numbered below this have been answered.
    answered: u64,
    /// Reads and atomics that the device has yet to complete.
    requests: usize,
    /// Probes that the device has yet to complete.
    probes: usize,
    /// How much the device's queue holds.
    capacity: usize,
}

struct Entry {
    /// Dropped before the memory that it may have registered.
    pieces: Pieces,
    inline: bool,
    work: rdmap::Work<Memory>,
}

/// The most requests in one call to the device.
const BATCH: usize = 32;

impl Sends {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            entries: VecDeque::new(),
            first: 0,
            posted: 0,
            sent: 0,
            answered: 0,
            requests: 0,
            probes: 0,
            capacity,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn has_requests(&self) -> bool {
        self.entries.iter().any(|entry| entry.work.operation.is_request())
    }

    /// Whether an unfinished Read has the region `stag` for its sink.
    pub(super) fn reads_into(&self, stag: Stag) -> bool {
        let unanswered =
            self.entries.iter().skip(self.answered.saturating_sub(self.first) as usize);
        let mut operations = unanswered.map(|entry| entry.work.operation);
        operations.any(|it| matches!(it, Operation::ReadInto { sink, .. } if sink.stag == stag))
    }

    /// Registers what `work` needs, and queues it.
    #[inline]
    pub(super) fn push(
        &mut self,
        work: rdmap::Work<Memory>,
        wire: &mut Wire,
        regions: &Regions,
    ) -> Result<(), crate::PostError> {
        match locate(&work, wire, regions) {
            Ok((pieces, inline)) => {
                self.entries.push_back(Entry { pieces, inline, work });
                Ok(())
            }
            Err(error) => Err(crate::PostError { error, memory: work.buffer }),
        }
    }

    /// Gives the device all that may go. Gives the number of calls that took.
    #[inline]
    pub(super) fn flush(&mut self, qp: &Qp, device: &Rnic, ord: usize) -> io::Result<u64> {
        let mut calls = 0;
        while self.posted < self.entries.len() {
            let mut batch = ArrayVec::<_, BATCH>::new();
            let room = self.capacity.saturating_sub(self.posted + self.probes);
            for entry in self.entries.range(self.posted..).take(room.min(BATCH)) {
                let request = entry.work.operation.is_request();
                if entry.work.fence && self.requests > 0 || request && self.requests >= ord {
                    break;
                }
                // siw goes on reading the memory of an unsignalled request after later ones complete.
                let signalled = entry.work.signalled
                    || request
                    || device.driver == Driver::Siw && !entry.inline;
                let mut raw = encode(entry.work.operation, &entry.pieces);
                raw.wr_id = Tag::Send(self.first + self.posted as u64).into();
                raw.send_flags |=
                    flag(entry.inline, IBV_SEND_INLINE) | flag(signalled, IBV_SEND_SIGNALED);
                batch.push(raw);
                self.posted += 1;
                self.requests += usize::from(request);
            }
            // The last always reports, so that no memory waits for a post that never comes.
            let Some(last) = batch.last_mut() else { break };
            last.send_flags |= IBV_SEND_SIGNALED;
            // cxgb4 may merge a list of two into one request, and then ignores that a Write is inline.
            let apart = device.driver == Driver::Cxgb4 && batch.len() == 2;
            for list in batch.chunks_mut(if apart { 1 } else { BATCH }) {
                calls += 1;
                // SAFETY: an entry leaves only by `complete`, or once the queue pair has gone.
                unsafe { qp.post_sends(list) }?;
            }
        }
        Ok(calls)
    }

    /// Sends an empty Read or Write of the library's own, ahead of all that is queued.
    pub(super) fn probe(&mut self, wire: &Wire, read: bool) -> io::Result<()> {
        if self.probes >= self.capacity {
            return Ok(());
        }
        let (nowhere, pieces) = (RemoteBuffer::EMPTY.address(), wire.domain.nothing());
        let (operation, tag) = match read {
            true => (Operation::Read(nowhere), Tag::Opener),
            false => (Operation::Write(nowhere), Tag::Nudge),
        };
        self.probes += 1;
        let raw = ibv_send_wr {
            wr_id: tag.into(),
            send_flags: IBV_SEND_SIGNALED,
            ..encode(operation, &pieces)
        };
        // SAFETY: it has no memory.
        unsafe { wire.qp.post_sends(&mut [raw]) }
    }

    pub(super) fn complete_probe(&mut self) {
        self.probes -= 1;
    }

    /// Notes the success of `sequence`, and hands over what is then done. Gives how many that is.
    #[inline]
    pub(super) fn complete(&mut self, sequence: u64, cx: &mut Context<'_>) -> u64 {
        // An earlier entry may have left on the word of a later one.
        let entry = sequence.checked_sub(self.first).and_then(|at| self.entries.get(at as usize));
        if entry.is_some_and(|entry| entry.work.operation.is_request()) {
            self.answered = sequence + 1;
            self.requests -= 1;
        }
        self.sent = self.sent.max(sequence + 1);
        let before = self.first;
        while let Some(entry) = self.entries.pop_front_if(|entry| {
            self.first < if entry.work.operation.is_request() { self.answered } else { self.sent }
        }) {
            self.first += 1;
            self.posted -= 1;
            let (outcome, placed) = match entry.work.operation.kind() {
                Kind::Atomic => (Outcome::Fetched(entry.pieces.fetched()), 0),
                Kind::Read => (Outcome::Done, entry.work.buffer.len()),
                _ => (Outcome::Done, 0),
            };
            let work = entry.finish(placed);
            cx.complete(work.id, work.operation.kind(), Ok(outcome), work.buffer, work.signalled);
        }
        self.first - before
    }

    /// Takes out all the work.
    ///
    /// # Safety
    ///
    /// The queue pair must have gone.
    pub(super) unsafe fn drain(&mut self) -> impl Iterator<Item = rdmap::Work<Memory>> {
        self.posted = 0;
        self.entries.drain(..).map(|entry| entry.finish(0))
    }
}

impl Entry {
    #[inline]
    fn finish(mut self, placed: usize) -> rdmap::Work<Memory> {
        self.pieces.finish(&mut self.work.buffer, placed);
        self.work
    }
}

/// Checks `work`. Gives where its bytes are, and whether they go inline.
#[inline]
fn locate(
    work: &rdmap::Work<Memory>,
    wire: &mut Wire,
    regions: &Regions,
) -> Result<(Pieces, bool)> {
    let (memory, domain) = (&work.buffer, &mut wire.domain);
    let len = u32::try_from(memory.len()).map_err(|_| Refusal::TooLong)?;
    let fits =
        |remote: Address, len: u32| remote.offset.checked_add(len.into()).ok_or(Refusal::Wrap);
    let pieces = match work.operation {
        Operation::Send { invalidate: None, .. } => {
            return payload(memory, domain, wire.qp.max_inline);
        }
        // siw fails a Send with Invalidate that is inline.
        Operation::Send { .. } => domain.source(memory)?,
        Operation::Write(to) => {
            fits(to, len)?;
            return payload(memory, domain, wire.qp.max_inline);
        }
        Operation::Read(from) => {
            fits(from, len)?;
            // SAFETY: an entry finishes or drops its pieces first.
            unsafe { domain.read_sink(memory) }?
        }
        Operation::ReadInto { len: 0, .. } => domain.nothing(),
        Operation::ReadInto { source, sink, len } => {
            fits(source, len)?;
            Pieces::one(regions.sink(sink, len).map_err(Refusal::Sink)?)
        }
        Operation::Atomic(_, atomic) => {
            let whole = matches!(
                atomic,
                Atomic::FetchAdd { mask: 0, .. }
                    | Atomic::CompareSwap { compare_mask: u64::MAX, swap_mask: u64::MAX, .. }
            );
            require(domain.pd.device.capabilities.atomics, "atomics")?;
            require(whole, "masked atomics")?;
            domain.room(size_of::<u64>())?
        }
        Operation::Immediate { data, .. } => {
            require(domain.pd.device.capabilities.immediate_data, "Immediate Data")?;
            require(data <= u32::MAX.into(), "Immediate Data of more than 32 bits")?;
            domain.nothing()
        }
    };
    Ok((pieces, false))
}

/// A short payload is copied by the post and needs no registration. irdma copies only one piece.
#[inline]
fn payload(memory: &Memory, domain: &mut Domain, max_inline: usize) -> Result<(Pieces, bool)> {
    match memory.as_slice() {
        Some(bytes) if (1..=max_inline).contains(&bytes.len()) => {
            Ok((Pieces::one(piece(NonNull::from(bytes), 0)), true))
        }
        _ => Ok((domain.source(memory)?, false)),
    }
}

#[inline]
fn encode(operation: Operation, pieces: &Pieces) -> ibv_send_wr {
    let (sg_list, num_sge) = pieces.as_raw();
    let mut raw = ibv_send_wr { sg_list, num_sge, ..Default::default() };
    let mut aim = |opcode, remote: Address| {
        (raw.opcode, raw.remote_addr) = (opcode, remote.offset);
        raw.set_rkey(remote.stag.0);
    };
    match operation {
        Operation::Send { solicited, invalidate } => {
            raw.send_flags = flag(solicited, IBV_SEND_SOLICITED);
            raw.opcode = IBV_WR_SEND;
            if let Some(Stag(stag)) = invalidate {
                (raw.opcode, raw.imm_or_rkey) = (IBV_WR_SEND_WITH_INV, stag);
                // siw takes it from the wrong field.
                raw.set_rkey(stag);
            }
        }
        Operation::Write(to) => aim(IBV_WR_RDMA_WRITE, to),
        Operation::Read(source) | Operation::ReadInto { source, .. } => {
            aim(IBV_WR_RDMA_READ, source)
        }
        Operation::Atomic(target, atomic) => {
            (raw.remote_addr, raw.atomic_rkey) = (target.offset, target.stag.0);
            (raw.opcode, raw.rkey_or_operand, raw.swap) = match atomic {
                Atomic::FetchAdd { add, .. } => (IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                Atomic::CompareSwap { compare, swap, .. } => {
                    (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap)
                }
            };
        }
        // libibverbs has Immediate Data only as the tail of a Write.
        Operation::Immediate { data, solicited } => {
            aim(IBV_WR_RDMA_WRITE_WITH_IMM, RemoteBuffer::EMPTY.address());
            raw.send_flags = flag(solicited, IBV_SEND_SOLICITED);
            raw.imm_or_rkey = (data as u32).to_be();
        }
    }
    raw
}

#[inline]
pub(super) fn flag(set: bool, flag: u32) -> u32 {
    if set { flag } else { 0 }
}

pub(super) fn require(supported: bool, what: &'static str) -> Result<()> {
    supported.then_some(()).ok_or(Error::Unsupported(what))
}
