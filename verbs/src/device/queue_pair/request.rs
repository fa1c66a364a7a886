//! A work request for the send queue, whichever of the two interfaces posted it.

use std::ffi::c_uint;

use iwarp_rdmap::wire::{Address, Atomic};
use iwarp_verbs_sys::*;

use crate::device::domain::Bind;

pub(crate) struct Request<'a> {
    pub(crate) id: u64,
    /// Of `ibv_send_flags`.
    pub(crate) flags: c_uint,
    pub(crate) action: Action,
    pub(crate) payload: Payload<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send,
    /// The value is in network order, here and in a Write.
    SendWithImmediate(u32),
    SendWithInvalidate(u32),
    Write(Address),
    WriteWithImmediate(Address, u32),
    Read(Address),
    Atomic(Address, Atomic),
    Bind(Bind),
    Invalidate(u32),
}

pub(crate) enum Payload<'a> {
    List(&'a [ibv_sge]),
    /// A copy that was made as it was posted.
    Inline(Box<[u8]>),
}

impl Action {
    /// Whether it sends its payload, where others fill theirs or have none.
    #[inline]
    pub(crate) fn sends(&self) -> bool {
        use Action::*;
        matches!(
            self,
            Send | SendWithImmediate(_) | SendWithInvalidate(_) | Write(_) | WriteWithImmediate(..)
        )
    }

    /// Its `ibv_wc_opcode`.
    #[inline]
    pub(super) fn opcode(&self) -> c_uint {
        match self {
            Self::Send | Self::SendWithImmediate(_) | Self::SendWithInvalidate(_) => IBV_WC_SEND,
            Self::Write(_) | Self::WriteWithImmediate(..) => IBV_WC_RDMA_WRITE,
            Self::Read(_) => IBV_WC_RDMA_READ,
            Self::Atomic(_, Atomic::FetchAdd { .. }) => IBV_WC_FETCH_ADD,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => IBV_WC_COMP_SWAP,
            Self::Bind(_) => IBV_WC_BIND_MW,
            Self::Invalidate(_) => IBV_WC_LOCAL_INV,
        }
    }
}

/// The 8 bytes of the Immediate Data (RFC 7306 section 6) that follows a Write of `len` bytes: that
/// length, which the receiver's completion must give, and then the program's `value`.
#[inline]
pub(super) fn pack_immediate(len: u32, value: u32) -> u64 {
    u64::from(len) << 32 | u64::from(u32::from_be(value))
}

/// The length and the value again.
#[inline]
pub(super) fn unpack_immediate(data: u64) -> (u32, u32) {
    ((data >> 32) as u32, (data as u32).to_be())
}
