//! What sets the drivers apart that no query reveals. See docs/offload.md.

use iwarp_engine::Queue;

use crate::ffi::{ibv_device_attr, ibv_sge};

/// The kernel driver of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// Soft-iWARP, which runs on the host's own TCP sockets.
    Siw,
    /// Chelsio's.
    Cxgb4,
    /// Intel's.
    Irdma,
    /// The software device of `iwarp run`.
    Run,
    /// One that this crate was not written against. It may not even speak standard MPA.
    Other,
}

impl Driver {
    pub(crate) fn of(device: &ibv_device_attr) -> Self {
        match device.vendor_id {
            0x62_6d74 => Self::Siw,
            0x1425 => Self::Cxgb4,
            0x8086 => Self::Irdma,
            0x02_6977 => Self::Run,
            _ => Self::Other,
        }
    }

    /// The most bytes in one request. irdma drops the top bit of a length in silence.
    #[inline]
    pub(crate) fn max_len(self) -> u32 {
        if self == Self::Irdma { u32::MAX >> 1 } else { u32::MAX }
    }

    /// What the list of a request with no bytes must hold.
    pub(crate) fn empty_sge(self, queue: Queue) -> Option<ibv_sge> {
        match self {
            // It does not look at the key. Cards would.
            Self::Siw => Some(ibv_sge { addr: 0, length: 0, lkey: 1 }),
            // Given none, it takes the first piece of the receive before.
            Self::Irdma if queue == Queue::Receive => Some(ibv_sge { addr: 0, length: 0, lkey: 0 }),
            _ => None,
        }
    }
}

/// Whether `device` is Intel's X722, by its PCI numbers.
pub(crate) fn is_x722(device: &ibv_device_attr) -> bool {
    Driver::of(device) == Driver::Irdma && (0x37c0..=0x37ff).contains(&device.vendor_part_id)
}

/// The X722 reports only its limit for sends, which is far below this one for receives.
pub(crate) const X722_RECEIVES: usize = 4095;
