//! Atomic operations and their messages (RFC 7306 section 5).

use bytes::{Buf, BufMut};

use super::{
    fault::{Fault, exactly},
    opcode::Opcode,
    read::Address,
};

/// An atomic operation on 64 bits, which the target holds in its own byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, field by field.
    FetchAdd {
        /// The addend.
        add: u64,
        /// A set bit is the top of a field, and its carry is dropped. Zero for a plain add.
        mask: u64,
    },
    /// Replaces bits if others match.
    CompareSwap {
        /// The value looked for.
        compare: u64,
        /// The bits that must match.
        compare_mask: u64,
        /// The new value.
        swap: u64,
        /// The bits that are replaced.
        swap_mask: u64,
    },
}

/// The whole payload of an Atomic Request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicRequest {
    /// Echoed in the response.
    pub id: u32,
    /// The 8 bytes to operate on.
    pub target: Address,
    /// What to do.
    pub atomic: Atomic,
}

/// The whole payload of an Atomic Response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicResponse {
    /// The request's identifier.
    pub id: u32,
    /// The value before the operation.
    pub original: u64,
}

impl Atomic {
    /// A plain wrapping add.
    pub fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, mask: 0 }
    }

    /// A compare and swap of all 64 bits.
    pub fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, compare_mask: !0, swap, swap_mask: !0 }
    }

    /// The value that `original` becomes.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            // Leaving each field's top bit out of the sum stops the carry there.
            Self::FetchAdd { add, mask } => {
                (original & !mask).wrapping_add(add & !mask) ^ ((original ^ add) & mask)
            }
            Self::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                match (compare ^ original) & compare_mask {
                    0 => original & !swap_mask | swap & swap_mask,
                    _ => original,
                }
            }
        }
    }
}

impl AtomicRequest {
    /// The length on the wire.
    pub const LEN: usize = 52;

    /// Reads the payload of an Atomic Request.
    pub fn parse(payload: &[u8]) -> Result<Self, Fault> {
        let bytes = &mut exactly(Self::LEN, Opcode::AtomicRequest, payload)?;
        let (code, id, target) =
            (bytes.get_u32() as u8 & 0xf, bytes.get_u32(), Address::get(bytes));
        let [data, mask, compare, compare_mask] = std::array::from_fn(|_| bytes.get_u64());
        let atomic = match code {
            FETCH_ADD => Atomic::FetchAdd { add: data, mask },
            CMP_SWAP => Atomic::CompareSwap { compare, compare_mask, swap: data, swap_mask: mask },
            _ => return Err(Fault::AtomicCode(code)),
        };
        Ok(Self { id, target, atomic })
    }

    /// The payload's bytes.
    pub fn emit(&self) -> [u8; Self::LEN] {
        let (code, operands) = match self.atomic {
            Atomic::FetchAdd { add, mask } => (FETCH_ADD, [add, mask, 0, !0]),
            Atomic::CompareSwap { compare, compare_mask, swap, swap_mask } => {
                (CMP_SWAP, [swap, swap_mask, compare, compare_mask])
            }
        };
        let mut bytes = [0; Self::LEN];
        let out = &mut &mut bytes[..];
        out.put_u32(code.into());
        out.put_u32(self.id);
        self.target.put(out);
        operands.into_iter().for_each(|operand| out.put_u64(operand));
        bytes
    }
}

impl AtomicResponse {
    /// The length on the wire (RFC 7306 figure 6).
    pub const LEN: usize = 12;

    /// Reads the payload of an Atomic Response.
    pub fn parse(payload: &[u8]) -> Result<Self, Fault> {
        let mut bytes = exactly(Self::LEN, Opcode::AtomicResponse, payload)?;
        Ok(Self { id: bytes.get_u32(), original: bytes.get_u64() })
    }

    /// The payload's bytes.
    pub fn emit(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let mut out = &mut bytes[..];
        out.put_u32(self.id);
        out.put_u64(self.original);
        bytes
    }
}

const FETCH_ADD: u8 = 0;
const CMP_SWAP: u8 = 2;
