//! The send queue of an offloaded connection.
//!
//! Fences and ORD are kept here, by holding work back: cxgb4 fences only Sends, siw refuses to fence
//! a Read, and siw rounds ORD up. Completions are put in order here too, since siw's are not.
#![allow(unsafe_code)]

use std::{collections::VecDeque, io, ptr::NonNull};

use arrayvec::ArrayVec;
use iwarp_engine::rdmap::{
    Completion, Kind, Operation, Outcome, Refusal, Work,
    ddp::Stag,
    wire::{Address, Atomic},
};

use crate::{
    device::Rnic,
    domain::{Domain, SgList, sge},
    driver::Driver,
    error::{Refused, Result, require},
    ffi::*,
    memory::Memory,
    regions::Regions,
    tag::Tag,
    verbs::Qp,
    wire::Wire,
};

pub(crate) struct Sends<B> {
    /// By sequence number, oldest first. It comes first, so that it goes before the memory that it may have registered.
    sges: VecDeque<(u64, SgList)>,
    entries: VecDeque<Work<B>>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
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
    /// How many more requests the device's queue holds.
    room: usize,
}

/// An empty request of the library's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    /// A Read, as the first FPDU.
    Opener,
    /// A Write, which makes a peer look at its socket again.
    Nudge,
}

/// The target of an empty Read or Write. Chelsio cards refuse STag 0.
const NOWHERE: Address = Address { stag: Stag(1), offset: 0 };

/// The most requests in one call to the device.
const BATCH: usize = 32;

impl<B: Memory> Sends<B> {
    pub(crate) fn new(room: usize) -> Self {
        let progress = Progress { room, ..Progress::default() };
        Self { sges: VecDeque::new(), entries: VecDeque::new(), progress }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// How many entries the device has yet to be given.
    #[inline]
    pub(crate) fn waiting(&self) -> usize {
        self.entries.len() - self.progress.posted
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.entries.iter().any(|work| work.operation.is_request())
    }

    /// Whether an unfinished Read has the region `stag` for its sink.
    pub(crate) fn reads_into(&self, stag: Stag) -> bool {
        let answered = self.progress.answered.saturating_sub(self.progress.first) as usize;
        let mut operations = self.entries.iter().skip(answered).map(|work| work.operation);
        operations.any(|it| matches!(it, Operation::ReadInto { sink, .. } if sink.stag == stag))
    }

    /// Registers what `work` needs, and queues it.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        work: Work<B>,
        (wire, regions): (&mut Wire, &Regions),
    ) -> Result<(), Refused<B>> {
        let mut sges = SgList::default();
        if let Err(error) = locate(&work, wire, regions, &mut sges) {
            return Err(Refused { error, buffer: work.buffer });
        }
        self.sges.push_back((self.progress.first + self.entries.len() as u64, sges));
        self.entries.push_back(work);
        Ok(())
    }

    /// Gives the device all that may go. Gives the number of calls that took.
    pub(crate) fn flush(&mut self, qp: &Qp, device: &Rnic, ord: usize) -> io::Result<u64> {
        let mut calls = 0;
        while let waiting @ 1.. = self.waiting() {
            let mut batch = ArrayVec::<_, BATCH>::new();
            let sges = self.sges.range(self.sges.len() - waiting..);
            for (work, (_, sges)) in self.entries.range(self.progress.posted..).zip(sges) {
                if batch.is_full() || !self.progress.admits(work, ord) {
                    break;
                }
                // siw goes on reading the memory of an unsignalled request after later ones complete.
                let flags = flag(device.driver == Driver::Siw && !sges.inline, IBV_SEND_SIGNALED);
                batch.push(self.progress.issue(work, sges, flags));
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

    /// Sends `probe` ahead of all that is queued.
    pub(crate) fn probe(&mut self, wire: &Wire, probe: Probe) -> io::Result<()> {
        if self.progress.room == 0 {
            return Ok(());
        }
        let mut sges = SgList::default();
        wire.domain.nothing(&mut sges);
        let (operation, tag) = match probe {
            Probe::Opener => (Operation::Read(NOWHERE), Tag::Opener),
            Probe::Nudge => (Operation::Write(NOWHERE), Tag::Nudge),
        };
        self.progress.room -= 1;
        let raw = ibv_send_wr {
            wr_id: tag.into(),
            send_flags: IBV_SEND_SIGNALED,
            ..encode(&operation, &sges)
        };
        // SAFETY: it has no memory.
        unsafe { wire.qp.post_sends(&mut [raw]) }
    }

    pub(crate) fn complete_probe(&mut self) {
        self.progress.room += 1;
    }

    /// Notes the success of `sequence`, and hands over what is then done. Gives how many that is.
    #[inline(always)]
    pub(crate) fn complete(&mut self, sequence: u64, out: &mut Vec<Completion<B>>) -> u64 {
        let progress = &mut self.progress;
        // An earlier entry may have left on the word of a later one.
        let work =
            sequence.checked_sub(progress.first).and_then(|at| self.entries.get(at as usize));
        if work.is_some_and(|work| work.operation.is_request()) {
            progress.answered = sequence + 1;
            progress.requests -= 1;
        }
        progress.sent = progress.sent.max(sequence + 1);
        let before = progress.first;
        while let Some(mut work) = self.entries.pop_front_if(|work| progress.is_over(work)) {
            let (kind, mut fetched) = (work.operation.kind(), None);
            if let Some((_, sges)) = self.sges.pop_front_if(|(of, _)| *of == progress.first) {
                fetched = (kind == Kind::Atomic).then(|| sges.fetched());
                let placed = if kind == Kind::Read { work.buffer.size() } else { 0 };
                sges.finish(&mut work.buffer, placed);
            }
            let (outcome, Work { id, buffer, signalled, .. }) =
                (fetched.map_or(Outcome::Done, Outcome::Fetched), work);
            out.push(Completion { id, kind, outcome, buffer, signalled });
            progress.first += 1;
            progress.posted -= 1;
            progress.room += 1;
        }
        progress.first - before
    }

    /// Takes out all the work.
    ///
    /// # Safety
    ///
    /// The queue pair must have gone.
    pub(crate) unsafe fn drain(&mut self) -> impl Iterator<Item = Work<B>> {
        self.progress.posted = 0;
        self.sges.clear();
        self.entries.drain(..)
    }
}

impl Progress {
    /// Whether the device may be given `work` next.
    #[inline]
    fn admits<B>(&self, work: &Work<B>, ord: usize) -> bool {
        self.room > 0 && !work.must_wait(self.requests, ord)
    }

    /// The request for `work`, which is the next to go. It has `flags` beside its own.
    #[inline(always)]
    fn issue<B>(&mut self, work: &Work<B>, sges: &SgList, flags: u32) -> ibv_send_wr {
        let request = work.operation.is_request();
        let mut raw = encode(&work.operation, sges);
        raw.wr_id = Tag::Send(self.first + self.posted as u64).into();
        raw.send_flags |= flags
            | flag(sges.inline, IBV_SEND_INLINE)
            | flag(request || work.signalled, IBV_SEND_SIGNALED);
        self.posted += 1;
        self.room -= 1;
        self.requests += usize::from(request);
        raw
    }

    /// Whether the device is done with `work`, which is the first entry.
    #[inline]
    fn is_over<B>(&self, work: &Work<B>) -> bool {
        self.first < if work.operation.is_request() { self.answered } else { self.sent }
    }
}

/// Checks `work`, and lists where its bytes are.
#[inline(always)]
fn locate<B: Memory>(
    work: &Work<B>,
    wire: &mut Wire,
    regions: &Regions,
    out: &mut SgList,
) -> Result<()> {
    let (memory, domain) = (&work.buffer, &mut wire.domain);
    let len = match work.operation {
        Operation::ReadInto { len, .. } => len,
        _ => u32::try_from(memory.size()).map_err(|_| Refusal::TooLong)?,
    };
    require(len <= domain.pd.device.driver.max_len(), "messages of 2 GiB or more")?;
    let fits = |remote: Address| remote.offset.checked_add(len.into()).ok_or(Refusal::Wrap);
    match work.operation {
        Operation::Send { invalidate: None, .. } => {
            payload(memory, domain, wire.qp.max_inline, out)?
        }
        // siw fails a Send with Invalidate that is inline.
        Operation::Send { .. } => domain.source(memory, out)?,
        Operation::Write(to) => {
            fits(to)?;
            payload(memory, domain, wire.qp.max_inline, out)?;
        }
        Operation::Read(from) => {
            fits(from)?;
            // SAFETY: an entry's sges are finished or dropped first.
            unsafe { domain.read_sink(memory, out) }?;
        }
        Operation::ReadInto { len: 0, .. } => domain.nothing(out),
        Operation::ReadInto { source, sink, .. } => {
            fits(source)?;
            out.push(regions.sink(sink, len).map_err(Refusal::Sink)?);
        }
        Operation::Atomic(_, atomic) => {
            let whole = matches!(
                atomic,
                Atomic::FetchAdd { mask: 0, .. }
                    | Atomic::CompareSwap { compare_mask: u64::MAX, swap_mask: u64::MAX, .. }
            );
            require(domain.pd.device.features.atomics, "atomics")?;
            require(whole, "masked atomics")?;
            domain.room(size_of::<u64>(), out)?;
        }
        Operation::Immediate { data, .. } => {
            require(domain.pd.device.features.immediate_data, "Immediate Data")?;
            require(data <= u32::MAX.into(), "Immediate Data of more than 32 bits")?;
            domain.nothing(out);
        }
    }
    Ok(())
}

/// A short payload is copied by the post and needs no registration.
#[inline(always)]
fn payload(
    memory: &impl Memory,
    domain: &mut Domain,
    max_inline: usize,
    out: &mut SgList,
) -> Result<()> {
    match memory.contiguous(0..memory.size()) {
        Some(bytes) if (1..=max_inline).contains(&bytes.len()) => {
            out.push(sge(NonNull::from(bytes), 0));
            out.inline = true;
            Ok(())
        }
        _ => domain.source(memory, out),
    }
}

#[inline(always)]
fn encode(operation: &Operation, sges: &SgList) -> ibv_send_wr {
    let (sg_list, num_sge) = sges.as_raw();
    let mut raw = ibv_send_wr { sg_list, num_sge, ..Default::default() };
    let rdma =
        |remote: Address| ibv_send_wr_rdma { remote_addr: remote.offset, rkey: remote.stag.0 };
    let mut aim = |opcode, remote| (raw.opcode, raw.wr.rdma) = (opcode, rdma(remote));
    match *operation {
        Operation::Send { solicited, invalidate } => {
            raw.send_flags = flag(solicited, IBV_SEND_SOLICITED);
            raw.opcode = IBV_WR_SEND;
            if let Some(stag) = invalidate {
                (raw.opcode, raw.imm_data) = (IBV_WR_SEND_WITH_INV, stag.0);
                // siw takes it from the wrong field.
                raw.wr.rdma = rdma(Address { stag, offset: 0 });
            }
        }
        Operation::Write(to) => aim(IBV_WR_RDMA_WRITE, to),
        Operation::Read(source) | Operation::ReadInto { source, .. } => {
            aim(IBV_WR_RDMA_READ, source)
        }
        Operation::Atomic(target, atomic) => {
            let (opcode, compare_add, swap) = match atomic {
                Atomic::FetchAdd { add, .. } => (IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                Atomic::CompareSwap { compare, swap, .. } => {
                    (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap)
                }
            };
            let (remote_addr, rkey) = (target.offset, target.stag.0);
            (raw.opcode, raw.wr.atomic) =
                (opcode, ibv_send_wr_atomic { remote_addr, compare_add, swap, rkey });
        }
        // libibverbs has Immediate Data only as the tail of a Write.
        Operation::Immediate { data, solicited } => {
            aim(IBV_WR_RDMA_WRITE_WITH_IMM, NOWHERE);
            raw.send_flags = flag(solicited, IBV_SEND_SOLICITED);
            raw.imm_data = (data as u32).to_be();
        }
    }
    raw
}
