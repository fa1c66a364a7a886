//! Weighs the evidence that an FPDU starts at some offset, by following the lengths from there.
//!
//! Evidence is counted in points. One point is about 14 bits that random data would not match.

use iwarp_rdmap::ddp::{Header, Stag, Target};
use iwarp_rdmap::mpa::MARKER_INTERVAL;

use super::extent::{Extent, Layout, MAX_FPDU, WORD};
use super::window::{Absent, Window};

/// The FPDUs that follow from one offset under one layout.
pub(super) struct Chain {
    pub(super) layout: Layout,
    /// The first FPDU, once it has passed.
    pub(super) first: Option<Link>,
    pub(super) points: u32,
    /// A second lawful header lies where the first FPDU ends.
    pub(super) is_followed: bool,
    pub(super) has_good_crc: bool,
    pub(super) state: State,
    /// What it has cost, in bytes read.
    pub(super) work: u64,
    next: u64,
    /// No step is worth trying until the stream has come this far.
    awaited: u64,
    previous: Option<Link>,
}

/// One FPDU of a chain.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub(super) extent: Extent,
    header: Header,
    pub(super) points: u32,
    /// The first marker after the length field that the capture holds.
    pub(super) marker: Option<u64>,
    /// Whether the CRC matches. `None` if the FPDU is not whole.
    pub(super) crc: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Waiting for bytes.
    Open,
    /// It has evidence enough, or can get no more.
    Closed,
    /// It led to a wrong header or marker.
    Broken,
}

/// How far a chain must go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// To find FPDUs in a connection that is known to be iWARP.
    Locate,
    /// To show that it is. Since another protocol may carry FPDUs as data, the chain must also hold
    /// up to the end of a TCP segment or of the bytes captured, or be long.
    Recognise,
    /// To show that it is, after FPDUs have turned up as data, as they do in a capture file in
    /// transit. The chain must be long.
    Distinguish,
}

/// Enough to show an FPDU of a connection that is known to be iWARP.
pub(super) const PLAUSIBLE: u32 = 3;

/// Enough to call a connection iWARP, and to hold its FPDUs against their sender.
pub(super) const PROOF: u32 = 6;

const GOOD_CRC: u32 = 2 * PROOF;
const LAWFUL_HEADER: u32 = 1;
const ZERO_CRC: u32 = 1;
const ENDS_SEGMENT: u32 = 1;
const FILLS_SEGMENT: u32 = 3;
const MARKER: u32 = 2;
const CONTINUES: u32 = 2;

/// The cost of reading a header, as a number of bytes.
const HEADER_WORK: u64 = 256;

impl Chain {
    /// A chain from `start`, where the FPDU `previous` ends if one is known.
    pub(super) fn new(layout: Layout, start: u64, previous: Option<Link>) -> Self {
        Self {
            layout,
            first: None,
            points: 0,
            is_followed: false,
            has_good_crc: false,
            state: State::Open,
            work: HEADER_WORK,
            next: start,
            awaited: 0,
            previous,
        }
    }

    /// Goes on as far as the bytes in `window` allow. `crc` is whether CRC is on, if known.
    pub(super) fn advance(&mut self, window: &Window, crc: Option<bool>, goal: Goal) {
        while self.state == State::Open && !window.awaits(self.awaited) {
            self.state = match self.step(window, crc, goal) {
                Ok(state) => state,
                Err(Absent::Lost) => State::Closed,
                Err(Absent::Pending) => return,
            };
        }
    }

    /// Whether it goes on for longer than any packet or payload that could hold it.
    pub(super) fn is_long(&self) -> bool {
        self.first.is_some_and(|first| self.next - first.extent.end > MAX_FPDU)
    }

    fn step(&mut self, window: &Window, crc: Option<bool>, goal: Goal) -> Result<State, Absent> {
        let extent = Extent::read(window, self.layout, self.next)?;
        let Some(header) = extent.header(window)? else {
            return Ok(State::Broken);
        };
        self.work += HEADER_WORK + extent.end.min(window.end()) - extent.start;
        let (mut points, mut inner) = (0, None);
        for (at, marker, due) in extent.markers(window) {
            // A receiver ignores the reserved half of a marker, but here it tells one from data.
            if marker != u32::from(due) {
                return Ok(State::Broken);
            }
            points += match due {
                0 => continue,
                // An MSN or a message offset is often just such a small number.
                1..=20 => MARKER - 1,
                _ => MARKER,
            };
            inner.get_or_insert(at);
        }
        self.is_followed = self.first.is_some();
        if window.awaits(extent.end) {
            // The first marker refutes most layouts, with no wait for the rest of the FPDU.
            let marked = extent.field() + MARKER_INTERVAL as u64;
            self.awaited = if window.awaits(marked) { marked.min(extent.end) } else { extent.end };
            return Err(Absent::Pending);
        }

        let is_good = extent.wire(window).ok().map(|_| crc != Some(false));
        let is_good = is_good.map(|is_on| is_on && extent.has_good_crc(window));
        points +=
            if is_good == Some(true) { GOOD_CRC } else { self.weigh(&extent, header, window) };
        self.points = self.points.saturating_add(points);
        self.has_good_crc |= is_good == Some(true);
        let link = Link { extent, header, points, marker: inner, crc: is_good };
        (self.next, self.previous) = (extent.end, Some(link));
        self.first.get_or_insert(link);

        let is_done = match goal {
            _ if self.points < PROOF => points == 0 && self.is_followed,
            // The next header may yet tell two layouts apart.
            Goal::Locate => self.is_followed || self.has_good_crc,
            Goal::Recognise => window.is_boundary(extent.end) || self.is_long(),
            Goal::Distinguish => self.is_long(),
        };
        Ok(if is_done { State::Closed } else { State::Open })
    }

    /// The points for all but the CRC and the markers.
    fn weigh(&self, extent: &Extent, header: Header, window: &Window) -> u32 {
        let order = self.previous.and_then(|before| continues(before, header));
        // Zeros make the rest of a header lawful, but few senders ever use these values.
        if let Target::Untagged { msn: 0, .. } | Target::Tagged { stag: Stag(0), .. } =
            header.target
        {
            return 0;
        }
        let is_distinct = order != Some(false) && !recurs(extent.captured(window));
        let signs = [
            (is_distinct, LAWFUL_HEADER),
            (is_distinct && extent.has_zero_crc(window), ZERO_CRC),
            (is_distinct && window.is_boundary(extent.end), ENDS_SEGMENT),
            (window.is_segment(extent.start..extent.end), FILLS_SEGMENT),
            (order == Some(true), CONTINUES),
        ];
        signs.into_iter().filter_map(|(holds, points)| holds.then_some(points)).sum()
    }
}

/// Whether `header` goes on from the FPDU before it. `None` if it need not.
fn continues(Link { header: before, extent, .. }: Link, header: Header) -> Option<bool> {
    let len = u32::from(extent.ulpdu_len) - before.emit().len() as u32;
    match (before.target, header.target) {
        (Target::Tagged { stag, offset }, next) => {
            let due = Target::Tagged { stag, offset: offset.wrapping_add(len.into()) };
            (len > 0 && next == due).then_some(true)
        }
        (
            Target::Untagged { queue, msn, offset, .. },
            Target::Untagged { queue: next_queue, msn: next_msn, offset: next_offset, .. },
        ) if queue == next_queue => Some(match before.last {
            true => (next_msn, next_offset) == (msn.wrapping_add(1), 0),
            false => len > 0 && (next_msn, next_offset) == (msn, offset.wrapping_add(len)),
        }),
        _ => None,
    }
}

/// Whether the opening of `fpdu` recurs within it. An array can be a chain of lawful headers from
/// any element on: every little-endian `f32` near 4.04 reads as the header of a Write.
fn recurs(fpdu: &[u8]) -> bool {
    let (words, _) = fpdu.as_chunks::<{ WORD as usize }>();
    words.split_first().is_some_and(|(first, rest)| {
        rest.contains(first) || rest.iter().take(128).filter(|it| it[2..] == first[2..]).count() > 1
    })
}
