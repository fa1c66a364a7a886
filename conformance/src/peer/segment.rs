//! The scripted peer's typed view of a segment. Its bytes are made and read by `iwarp-naive`.

use std::fmt;

use iwarp_naive::{self as naive, number, op};
use iwarp_rdmap::{
    ddp::{Header, Stag},
    wire::{Address, AtomicRequest, AtomicResponse, Opcode, ReadRequest, Terminate},
};

/// A DDP segment with every header field open, so that it can be lawful or not.
///
/// The constructors make lawful messages of one segment. Override a field to break a rule:
///
/// ```
/// # use iwarp_conformance::peer::Segment;
/// let from_the_future = Segment { ddp_version: 2, ..Segment::send(b"hello") };
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The T flag. It decides which fields go on the wire.
    pub tagged: bool,
    /// The L flag.
    pub last: bool,
    /// The four reserved bits of the DDP control field.
    pub ddp_reserved: u8,
    /// DV: two bits.
    pub ddp_version: u8,
    /// RV: two bits.
    pub rdmap_version: u8,
    /// The two reserved bits of the RDMAP control field.
    pub rdmap_reserved: u8,
    /// Four bits.
    pub opcode: u8,
    /// The STag if tagged, and otherwise the Invalidate STag field.
    pub stag: Stag,
    /// TO if tagged, and otherwise MO.
    pub offset: u64,
    /// QN, if untagged.
    pub queue: u32,
    /// The MSN, if untagged. A [`Peer`](super::Peer) sends `None` as the next one of the queue.
    pub msn: Option<u32>,
    /// What follows the DDP header.
    pub payload: Vec<u8>,
}

impl Segment {
    /// A message of any type, on the queue or in the buffer model that the type calls for.
    pub fn new(opcode: Opcode, payload: impl AsRef<[u8]>) -> Self {
        let lawful = naive::Segment::untagged(opcode as u8, 0, payload.as_ref());
        Self::unnumbered(naive::Segment { queue: op::queue(lawful.opcode), ..lawful })
    }

    /// A Send.
    pub fn send(payload: impl AsRef<[u8]>) -> Self {
        Self::new(Opcode::Send, payload)
    }

    /// A Send with Invalidate.
    pub fn send_invalidate(stag: Stag, payload: impl AsRef<[u8]>) -> Self {
        Self { stag, ..Self::new(Opcode::SendInvalidate, payload) }
    }

    /// An RDMA Write.
    pub fn write(at: Address, payload: impl AsRef<[u8]>) -> Self {
        Self::new(Opcode::Write, payload).at(at)
    }

    /// A Read Request.
    pub fn read_request(request: ReadRequest) -> Self {
        Self::unnumbered(naive::Segment::read(0, request.sink, request.len, request.source))
    }

    /// A Read Response.
    pub fn read_response(sink: Address, payload: impl AsRef<[u8]>) -> Self {
        Self::new(Opcode::ReadResponse, payload).at(sink)
    }

    /// An Atomic Request.
    pub fn atomic_request(request: AtomicRequest) -> Self {
        Self::unnumbered(naive::Segment::atomic(0, request.id, request.target, request.atomic))
    }

    /// An Atomic Response.
    pub fn atomic_response(response: AtomicResponse) -> Self {
        Self::unnumbered(naive::Segment::atomic_response(0, response.id, response.original))
    }

    /// A Terminate.
    pub fn terminate(terminate: Terminate) -> Self {
        let mut segment = Self::new(Opcode::Terminate, []);
        terminate.emit(&mut segment.payload);
        segment
    }

    /// Reads a ULPDU, whatever its fields hold. Gives `None` if it ends inside its header.
    pub fn parse(ulpdu: &[u8]) -> Option<Self> {
        let plain = naive::Segment::parse(ulpdu)?;
        Some(Self {
            ddp_reserved: ulpdu[0] >> 2 & 0xf,
            rdmap_reserved: ulpdu[1] >> 4 & 3,
            msn: plain.queue.map(|_| plain.msn),
            ..Self::unnumbered(plain)
        })
    }

    /// The ULPDU. An MSN of `None` is written as 1.
    pub fn emit(&self) -> Vec<u8> {
        let mut ulpdu = self.plain().emit();
        ulpdu[0] |= (self.ddp_reserved & 0xf) << 2;
        ulpdu[1] |= (self.rdmap_reserved & 3) << 4;
        ulpdu
    }

    /// Cuts the segment into pieces that carry at most `len` bytes each.
    ///
    /// # Panics
    ///
    /// If `len` is zero.
    pub fn split(mut self, len: usize) -> Vec<Self> {
        let payload = std::mem::take(&mut self.payload);
        let count = payload.len().div_ceil(len).max(1);
        let piece = |index: usize| Self {
            last: self.last && index + 1 == count,
            offset: self.offset.wrapping_add((index * len) as u64),
            payload: payload[index * len..payload.len().min((index + 1) * len)].to_vec(),
            ..self.clone()
        };
        (0..count).map(piece).collect()
    }

    /// Whether the opcode field holds `opcode`.
    pub fn is(&self, opcode: Opcode) -> bool {
        self.opcode == opcode as u8
    }

    /// The STag and TO of a tagged segment.
    pub fn address(&self) -> Address {
        Address { stag: self.stag, offset: self.offset }
    }

    /// The request, if this is a whole Read Request.
    pub fn as_read_request(&self) -> Option<ReadRequest> {
        (self.is(Opcode::ReadRequest) && self.payload.len() == 28).then(|| {
            let [sink, source] = [0, 16].map(|at| self.plain().address(at));
            ReadRequest { sink, len: number(&self.payload[12..16]) as u32, source }
        })
    }

    /// The contents, if this is a Terminate. Linux siw's mirrored layout is understood.
    pub fn as_terminate(&self) -> Option<Terminate> {
        let terminate = Terminate::parse(&self.payload, false).ok();
        terminate.filter(|_| self.is(Opcode::Terminate))
    }

    fn unnumbered(plain: naive::Segment) -> Self {
        Self {
            tagged: plain.queue.is_none(),
            last: plain.last,
            ddp_reserved: 0,
            ddp_version: plain.ddp_version,
            rdmap_version: plain.rdmap_version,
            rdmap_reserved: 0,
            opcode: plain.opcode,
            stag: Stag(plain.stag),
            offset: plain.offset,
            queue: plain.queue.unwrap_or(0),
            msn: None,
            payload: plain.payload,
        }
    }

    /// All but the reserved bits, with each field cut to its width.
    fn plain(&self) -> naive::Segment {
        naive::Segment {
            last: self.last,
            ddp_version: self.ddp_version & 3,
            rdmap_version: self.rdmap_version & 3,
            opcode: self.opcode & 0xf,
            stag: self.stag.0,
            queue: (!self.tagged).then_some(self.queue),
            msn: self.msn.unwrap_or(1),
            offset: self.offset,
            payload: self.payload.clone(),
        }
    }

    fn at(self, Address { stag, offset }: Address) -> Self {
        Self { stag, offset, ..self }
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(terminate) = self.as_terminate() {
            return write!(f, "{terminate}");
        }
        match Header::parse(&self.emit()).map(|(header, _)| Opcode::of(&header)) {
            Ok(Ok(opcode)) => write!(f, "{opcode}")?,
            _ => write!(f, "malformed segment with opcode {:#x}", self.opcode)?,
        }
        write!(f, " of {} bytes (", self.payload.len())?;
        match (self.tagged, self.msn) {
            (true, _) => write!(f, "STag {}, TO {:#x}", self.stag, self.offset)?,
            (false, None) => write!(f, "QN {}, MO {}", self.queue, self.offset)?,
            (false, Some(msn)) => write!(f, "QN {}, MSN {msn}, MO {}", self.queue, self.offset)?,
        }
        f.write_str(if self.last { ")" } else { ", not last)" })
    }
}
