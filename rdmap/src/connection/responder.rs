//! The peer's Reads and atomics, from their arrival to their response (RFC 5040 section 5.2,
//! RFC 7306 section 5).

use std::{collections::VecDeque, ops::Range};

use iwarp_ddp::{Access, Header, Region, Table, Target};

use super::regions::Regions;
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

    /// Runs the atomics that no unanswered Read precedes.
    #[inline]
    pub(super) fn run_atomics<R: Region>(
        &mut self,
        regions: &mut Regions<R>,
    ) -> Result<(), Box<Denied>> {
        for response in &mut self.queue {
            match *response {
                Response::Read { .. } => break,
                Response::Atomic(_) => {}
                Response::Deferred { request, msn } => {
                    let original = run(regions, &request)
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
        Box::new(Self { fault, terminate })
    }
}

/// The memory that `request` reads. An empty Read has none and is not checked.
#[inline]
pub(super) fn read_source<'a, R: Region>(
    table: &'a Table<R>,
    request: &ReadRequest,
    msn: u32,
) -> Result<Option<(&'a R, Range<usize>)>, Box<Denied>> {
    let ReadRequest { source, len, .. } = *request;
    (len > 0)
        .then(|| table.resolve(source.stag, source.offset, len as usize, Access::READ))
        .transpose()
        .map_err(|error| {
            let fault = Fault::Protection(Opcode::ReadRequest, error);
            Denied::new(fault, Opcode::ReadRequest, msn, Some(*request))
        })
}

fn run<R: Region>(regions: &mut Regions<R>, request: &AtomicRequest) -> Result<u64, Fault> {
    let AtomicRequest { target, atomic, .. } = *request;
    if target.offset % 8 != 0 {
        return Err(Fault::Misaligned);
    }
    let (region, range) = regions
        .table
        .resolve_mut(target.stag, target.offset, 8, Access::ATOMIC)
        .map_err(|error| Fault::Protection(Opcode::AtomicRequest, error))?;
    let original = region.edit(|bytes| {
        let word: &mut [u8; 8] = (&mut bytes[range]).try_into().expect("resolved as 8 bytes");
        let original = u64::from_ne_bytes(*word);
        *word = atomic.apply(original).to_ne_bytes();
        original
    });
    regions.watches.changed(region);
    Ok(original)
}
