//! What it takes, beyond a proven place, to hold a fault against a sender whose startup does not
//! lead to the FPDU.

use super::extent::{Extent, MAX_FPDU};
use super::window::{Absent, Window};

/// Whether the FPDUs since a search may be mere payload. Where such FPDUs meet the end of the true
/// one, they look damaged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nesting {
    Possible {
        /// Where the search ended.
        since: u64,
        /// The end of the first of them that was exactly one TCP segment.
        filled: Option<u64>,
    },
    /// They outlast any payload, or two of them were exactly one TCP segment.
    RuledOut,
}

impl Nesting {
    /// Takes a sound FPDU into account. To do so twice changes nothing.
    pub(super) fn note(&mut self, extent: &Extent, window: &Window) {
        let Self::Possible { since, filled } = self else { return };
        let fills = window.is_segment(extent.start..extent.end);
        if extent.end - *since > 2 * MAX_FPDU
            || fills && *filled.get_or_insert(extent.end) != extent.end
        {
            *self = Self::RuledOut;
        }
    }
}

/// Whether what follows `extent` bears out its length, or `None` until that has come. An FPDU that
/// is not sound needs more to show for it.
pub(super) fn is_flanked(extent: &Extent, is_sound: bool, window: &Window) -> Option<bool> {
    if is_sound && window.is_boundary(extent.end) {
        return Some(true);
    }
    match Extent::read(window, extent.layout, extent.end).and_then(|next| next.header(window)) {
        Ok(header) => Some(header.is_some()),
        Err(Absent::Lost) => {
            Some(window.is_boundary(extent.end) && matches!(extent.header(window), Ok(Some(_))))
        }
        Err(Absent::Pending) => None,
    }
}
