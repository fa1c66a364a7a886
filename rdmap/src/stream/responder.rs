//! The peer's Reads and atomics, from their arrival to their response (RFC 5040 section 5.2,
//! RFC 7306 section 5).

use std::collections::VecDeque;

use iwarp_ddp::{Access, AccessError, Header, TaggedBuffers, Target};

use super::watches::Watches;
use crate::{
    Fault,
    wire::{AtomicRequest, AtomicResponse, Opcode, Queue, ReadRequest, Terminate},
};

/// The requests that await a response, oldest first.
#[derive(Default)]
pub(super) struct Responder {
    pub(super) queue: VecDeque<Response>,
}

#[derive(Clone, Copy)]
pub(super) enum Response {
    Read {
        request: ReadRequest,
        msn: u32,
    },
    /// An atomic that waits for the Reads before it (RFC 7306 section 7).
    Deferred {
        request: AtomicRequest,
        msn: u32,
    },
    Atomic(AtomicResponse),
}

/// A fault in a request that has been delivered, with the Terminate that quotes it.
pub(super) struct Denied {
    pub(super) fault: Fault,
    pub(super) terminate: Terminate,
    pub(super) msn: u32,
}

impl Responder {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Checks that one more request fits under `ird`.
    #[inline]
    pub(super) fn admit(&self, ird: u16, empty_read: bool) -> Result<(), Fault> {
        let room = match ird {
            // Cards open with an empty Read even where none was agreed.
            0 => empty_read.into(),
            // siw rounds its ORD up like this.
            _ => usize::from(ird).next_power_of_two(),
        };
        if self.queue.len() < room { Ok(()) } else { Err(Fault::Ird(ird)) }
    }

    /// Forgets the request with this MSN, and those behind it.
    pub(super) fn drop_from(&mut self, denied: u32) {
        let position = self.queue.iter().position(|response| match *response {
            Response::Read { msn, .. } | Response::Deferred { msn, .. } => msn == denied,
            Response::Atomic(_) => false,
        });
        self.queue.truncate(position.unwrap_or(0));
    }

    /// Runs the atomics that no unanswered Read precedes.
    #[inline]
    pub(super) fn run_atomics(
        &mut self,
        memory: &mut impl TaggedBuffers,
        watches: &mut Watches,
    ) -> Result<(), Box<Denied>> {
        for response in &mut self.queue {
            match *response {
                Response::Read { .. } => break,
                Response::Atomic(_) => {}
                Response::Deferred { request, msn } => {
                    let original = run(memory, watches, &request)
                        .map_err(|fault| Denied::new(fault, Opcode::AtomicRequest, msn, None))?;
                    *response = Response::Atomic(AtomicResponse { id: request.id, original });
                }
            }
        }
        Ok(())
    }
}

impl Denied {
    #[cold]
    pub(super) fn new(
        fault: Fault,
        opcode: Opcode,
        msn: u32,
        read: Option<ReadRequest>,
    ) -> Box<Self> {
        let queue = Queue::Request as u32;
        let target = Target::Untagged { ulp_data: 0, queue, msn, offset: 0 };
        let len = read.map_or(AtomicRequest::LEN, |_| ReadRequest::LEN);
        let terminate = Terminate {
            segment_len: Some((Header::UNTAGGED_LEN + len) as u16),
            ddp_header: Some(Header { last: true, ulp_control: opcode.control(), target }.emit()),
            read_request: read,
            ..Terminate::new(fault.code())
        };
        Box::new(Self { fault, terminate, msn })
    }
}

/// Checks a Read as it arrives. An empty one is not checked.
#[inline]
pub(super) fn check_read(
    memory: &mut impl TaggedBuffers,
    request: &ReadRequest,
    msn: u32,
) -> Result<(), Box<Denied>> {
    let ReadRequest { source, len, .. } = *request;
    let checked =
        (len > 0).then(|| memory.check(source.stag, source.offset, len as usize, Access::READ));
    checked.unwrap_or(Ok(())).map_err(|error| deny_read(error, request, msn))
}

/// The memory that `request` reads, unless it is empty.
#[inline]
pub(super) fn read_source<'a, M: TaggedBuffers>(
    memory: &'a M,
    request: &ReadRequest,
    msn: u32,
) -> Result<Option<M::Source<'a>>, Box<Denied>> {
    let ReadRequest { source, len, .. } = *request;
    let read = (len > 0).then(|| memory.read(source.stag, source.offset, len as usize));
    read.transpose().map_err(|error| deny_read(error, request, msn))
}

fn deny_read(error: AccessError, request: &ReadRequest, msn: u32) -> Box<Denied> {
    Denied::new(
        Fault::Protection(Opcode::ReadRequest, error),
        Opcode::ReadRequest,
        msn,
        Some(*request),
    )
}

fn run(
    memory: &mut impl TaggedBuffers,
    watches: &mut Watches,
    request: &AtomicRequest,
) -> Result<u64, Fault> {
    let AtomicRequest { target, atomic, .. } = *request;
    if target.offset % 8 != 0 {
        return Err(Fault::Misaligned);
    }
    let original = memory
        .update(target.stag, target.offset, |original| atomic.apply(original))
        .map_err(|error| Fault::Protection(Opcode::AtomicRequest, error))?;
    watches.changed(target.stag, memory);
    Ok(original)
}
