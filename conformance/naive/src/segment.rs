//! DDP segments and the RDMAP messages in them.

use iwarp_rdmap::wire::{Address, Atomic};

/// The opcodes of RFC 5040 section 4.1 and RFC 7306 section 4.1.
#[expect(missing_docs)]
pub mod op {
    pub const WRITE: u8 = 0;
    pub const READ: u8 = 1;
    pub const READ_RESPONSE: u8 = 2;
    pub const SEND: u8 = 3;
    pub const SEND_INVALIDATE: u8 = 4;
    pub const SEND_SE: u8 = 5;
    pub const SEND_SE_INVALIDATE: u8 = 6;
    pub const TERMINATE: u8 = 7;
    pub const IMMEDIATE: u8 = 8;
    pub const IMMEDIATE_SE: u8 = 9;
    pub const ATOMIC: u8 = 10;
    pub const ATOMIC_RESPONSE: u8 = 11;

    /// The queue of an untagged opcode.
    pub fn queue(opcode: u8) -> Option<u32> {
        match opcode {
            SEND..=SEND_SE_INVALIDATE | IMMEDIATE | IMMEDIATE_SE => Some(0),
            READ | ATOMIC => Some(1),
            TERMINATE => Some(2),
            ATOMIC_RESPONSE => Some(3),
            _ => None,
        }
    }
}

/// A DDP segment with its RDMAP control field, lawful or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// L.
    pub last: bool,
    /// DV.
    pub ddp_version: u8,
    /// RV.
    pub rdmap_version: u8,
    /// See [`op`].
    pub opcode: u8,
    /// The STag, or the Invalidate STag.
    pub stag: u32,
    /// QN, or `None` if the segment is tagged.
    pub queue: Option<u32>,
    /// Zero if tagged.
    pub msn: u32,
    /// TO or MO.
    pub offset: u64,
    /// What follows the DDP header.
    pub payload: Vec<u8>,
}

impl Segment {
    /// A whole untagged message, on the queue of its opcode.
    pub fn untagged(opcode: u8, msn: u32, payload: &[u8]) -> Self {
        Self {
            last: true,
            ddp_version: 1,
            rdmap_version: 1,
            opcode,
            stag: 0,
            queue: op::queue(opcode).or(Some(0)),
            msn,
            offset: 0,
            payload: payload.to_vec(),
        }
    }

    /// A whole tagged message.
    pub fn tagged(opcode: u8, at: Address, payload: &[u8]) -> Self {
        Self {
            stag: at.stag.0,
            queue: None,
            offset: at.offset,
            ..Self::untagged(opcode, 0, payload)
        }
    }

    /// A Read Request.
    pub fn read(msn: u32, sink: Address, len: u32, source: Address) -> Self {
        let payload = [&address(sink)[..], &len.to_be_bytes(), &address(source)].concat();
        Self::untagged(op::READ, msn, &payload)
    }

    /// An Atomic Request.
    pub fn atomic(msn: u32, id: u32, at: Address, atomic: Atomic) -> Self {
        let (code, operands) = match atomic {
            Atomic::FetchAdd { add, mask } => (0, [add, mask, 0, !0]),
            Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                (2, [swap, swap_mask, compare, compare_mask])
            }
        };
        let mut payload = [&[0, 0, 0, code][..], &id.to_be_bytes(), &address(at)].concat();
        payload.extend(operands.into_iter().flat_map(u64::to_be_bytes));
        Self::untagged(op::ATOMIC, msn, &payload)
    }

    /// An Atomic Response.
    pub fn atomic_response(msn: u32, id: u32, original: u64) -> Self {
        let payload = [&id.to_be_bytes()[..], &original.to_be_bytes()].concat();
        Self::untagged(op::ATOMIC_RESPONSE, msn, &payload)
    }

    /// The same, with `change` made.
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// The message as two segments, the first with `at` bytes of payload.
    pub fn split(mut self, at: usize) -> [Self; 2] {
        let tail = self.payload.split_off(at);
        let second = Self { offset: self.offset.wrapping_add(at as u64), payload: tail, ..self };
        [self.with(|first| first.last = false), second]
    }

    /// The address at byte `at` of the payload: 0 and 16 in a Read, 8 in an atomic.
    pub fn address(&self, at: usize) -> Address {
        Address {
            stag: iwarp_rdmap::ddp::Stag(number(&self.payload[at..][..4]) as u32),
            offset: number(&self.payload[at + 4..][..8]),
        }
    }

    /// The DDP header.
    pub fn header(&self) -> Vec<u8> {
        let flags = u8::from(self.queue.is_none()) << 7 | u8::from(self.last) << 6;
        let control = [flags | self.ddp_version, self.rdmap_version << 6 | self.opcode];
        let mut header = [&control[..], &self.stag.to_be_bytes()].concat();
        match self.queue {
            None => header.extend(self.offset.to_be_bytes()),
            Some(queue) => header
                .extend([queue, self.msn, self.offset as u32].map(u32::to_be_bytes).as_flattened()),
        }
        header
    }

    /// The ULPDU.
    pub fn emit(&self) -> Vec<u8> {
        [&self.header()[..], &self.payload].concat()
    }

    /// The segment in `ulpdu`, less its reserved bits, if the header is whole.
    pub fn parse(ulpdu: &[u8]) -> Option<Self> {
        let tagged = ulpdu.first()? & 0x80 != 0;
        let (header, payload) = ulpdu.split_at_checked(if tagged { 14 } else { 18 })?;
        let word = |at: usize| number(&header[at..at + 4]) as u32;
        Some(Self {
            last: header[0] & 0x40 != 0,
            ddp_version: header[0] & 3,
            rdmap_version: header[1] >> 6,
            opcode: header[1] & 0xf,
            stag: word(2),
            queue: (!tagged).then(|| word(6)),
            msn: if tagged { 0 } else { word(10) },
            offset: number(&header[if tagged { 6 } else { 14 }..]),
            payload: payload.to_vec(),
        })
    }
}

/// A big-endian field of up to eight bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn address(at: Address) -> Vec<u8> {
    [&at.stag.0.to_be_bytes()[..], &at.offset.to_be_bytes()].concat()
}
