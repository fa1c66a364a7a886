//! What the decoder counts.

use super::event::Gap;

/// The counts of a whole capture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Packets of every kind.
    pub packets: u64,
    /// Packets that the snap length cut short.
    pub short_packets: u64,
    /// iWARP connections.
    pub connections: u64,
    /// FPDUs.
    pub fpdus: u64,
    /// Gaps.
    pub gaps: u64,
    /// Violations.
    pub violations: u64,
    /// Files that end inside a packet.
    pub cut_off: u64,
    /// Bytes of iWARP streams that are not in the capture.
    pub missing_bytes: u64,
    /// Bytes of iWARP streams that lie beyond the snap length.
    pub snapped_bytes: u64,
    /// Bytes of iWARP streams that were passed over in search of an FPDU.
    pub skipped_bytes: u64,
    undecoded: [u64; Reason::ALL.len()],
}

/// Why a packet was not decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Its link type is not supported.
    Link,
    /// Its headers are malformed, or end before the TCP header does.
    Malformed,
    /// It is an IP fragment.
    Fragment,
    /// It holds neither TCP nor a tunnel that the decoder knows.
    NotTcp,
    /// No frame or FPDU was found in its TCP connection.
    NotIwarp,
    /// Its payload repeats earlier bytes, came after they were given up, or is outside TCP's window.
    Repeated,
}

impl Summary {
    /// The number of packets that were not decoded, for each reason that has any.
    pub fn undecoded(&self) -> impl Iterator<Item = (Reason, u64)> + use<> {
        Reason::ALL.into_iter().zip(self.undecoded).filter(|&(_, packets)| packets > 0)
    }

    pub(super) fn count_undecoded(&mut self, reason: Reason, packets: u64) {
        self.undecoded[reason as usize] += packets;
    }

    pub(super) fn count_gap(&mut self, gap: Gap) {
        self.gaps += 1;
        match gap {
            Gap::Missing(len) => self.missing_bytes = self.missing_bytes.saturating_add(len),
            Gap::SnapLength(len) => self.snapped_bytes = self.snapped_bytes.saturating_add(len),
            Gap::Skipped(len) => self.skipped_bytes += len,
            Gap::CutOff => self.cut_off += 1,
            Gap::Unfinished(_) | Gap::NoStartup | Gap::Forgotten => {}
        }
    }
}

impl Reason {
    /// In the order of their discriminants.
    const ALL: [Self; 6] =
        [Self::Link, Self::Malformed, Self::Fragment, Self::NotTcp, Self::NotIwarp, Self::Repeated];
}
