//! The part of a byte stream that is not decoded yet, with its holes.

use std::collections::VecDeque;
use std::ops::Range;

use super::event::{Gap, Stamp};

/// Bytes by their offset. The first has offset [`ORIGIN`].
pub(super) struct Window {
    /// Each run that a hole has ended, with that hole.
    closed: VecDeque<(Run, Hole)>,
    /// The heap memory of `closed`.
    closed_memory: usize,
    /// The run that the next bytes continue.
    open: Run,
    /// All before this offset is released.
    floor: u64,
    /// Where each TCP segment or hole ends, and the packet that showed it.
    boundaries: VecDeque<(u64, Stamp)>,
    ended: bool,
}

/// Why bytes cannot be had.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Absent {
    /// The capture does not hold them.
    Lost,
    /// They may yet come.
    Pending,
}

pub(super) type Hole = (Gap, Stamp);

/// Not zero, so that a marker can lie before the first byte.
pub(super) const ORIGIN: u64 = 512;

struct Run {
    start: u64,
    bytes: Vec<u8>,
}

/// The room that an empty window keeps.
const IDLE_CAPACITY: usize = 4096;

impl Window {
    pub(super) fn new() -> Self {
        Self {
            closed: VecDeque::new(),
            closed_memory: 0,
            open: Run { start: ORIGIN, bytes: Vec::new() },
            floor: ORIGIN,
            boundaries: VecDeque::from([(ORIGIN, Stamp::default())]),
            ended: false,
        }
    }

    /// Appends what a TCP segment adds to the stream.
    pub(super) fn push(&mut self, bytes: &[u8], stamp: Stamp) {
        self.open.bytes.extend_from_slice(bytes);
        self.boundaries.push_back((self.end(), stamp));
    }

    /// Appends a hole.
    pub(super) fn skip(&mut self, gap: Gap, stamp: Stamp) {
        let next = Run { start: self.end() + gap.bytes().unwrap_or(0), bytes: Vec::new() };
        let run = std::mem::replace(&mut self.open, next);
        self.closed_memory += run.bytes.capacity();
        self.closed.push_back((run, (gap, stamp)));
        self.boundaries.push_back((self.end(), stamp));
    }

    /// Notes that nothing more will come.
    pub(super) fn finish(&mut self) {
        self.ended = true;
    }

    /// Gives up the first stretch of captured bytes before `to`, and the hole after it if `to`
    /// reaches that. More may remain after a hole.
    pub(super) fn release(&mut self, to: u64) -> (Range<u64>, Option<Hole>) {
        let from = self.floor;
        if let Some((run, hole)) = self.closed.pop_front_if(|(run, _)| run.end() <= to) {
            self.closed_memory -= run.bytes.capacity();
            self.floor = self.closed.front().map_or(&self.open, |(run, _)| run).start;
            return (from..run.end(), Some(hole));
        }
        self.floor = to.clamp(from, self.end());
        while self.boundaries.pop_front_if(|(end, _)| *end < self.floor).is_some() {}
        let Run { start, bytes } = &mut self.open;
        let spent = self.floor.saturating_sub(*start) as usize;
        // Each byte is moved about once, however slowly the floor rises.
        if spent >= bytes.len() - spent {
            bytes.drain(..spent);
            *start += spent as u64;
            if bytes.is_empty() {
                bytes.shrink_to(IDLE_CAPACITY);
            }
        }
        (from..self.floor, None)
    }

    /// The offset of the next byte to come.
    pub(super) fn end(&self) -> u64 {
        self.open.end()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    pub(super) fn has_hole(&self) -> bool {
        !self.closed.is_empty()
    }

    /// The bytes from `at` up to the next hole.
    pub(super) fn run(&self, at: u64) -> &[u8] {
        let run = match at >= self.open.start {
            true => &self.open,
            false => match self.closed.partition_point(|(run, _)| run.start <= at) {
                0 => return &[],
                after => &self.closed[after - 1].0,
            },
        };
        run.bytes.get((at - run.start) as usize..).unwrap_or_default()
    }

    pub(super) fn get(&self, at: u64, len: usize) -> Result<&[u8], Absent> {
        self.run(at).get(..len).ok_or_else(|| self.absence(at))
    }

    /// Why the run at `at` is no longer than it is.
    pub(super) fn absence(&self, at: u64) -> Absent {
        if self.ended || at < self.open.start { Absent::Lost } else { Absent::Pending }
    }

    /// Whether some byte before `end` may yet come.
    pub(super) fn awaits(&self, end: u64) -> bool {
        !self.ended && end > self.end()
    }

    /// Where the stream goes on after the first hole beyond `at`.
    pub(super) fn resumption(&self, at: u64) -> Option<u64> {
        let next = self.closed.partition_point(|(run, _)| run.start <= at);
        let run = self.closed.get(next).map_or(&self.open, |(run, _)| run);
        Some(run.start).filter(|&start| start > at)
    }

    /// Whether a TCP segment starts or ends at `at`.
    pub(super) fn is_boundary(&self, at: u64) -> bool {
        self.boundary(at).is_ok()
    }

    /// Whether `range` is exactly one TCP segment, which the snap length may have cut.
    pub(super) fn is_segment(&self, range: Range<u64>) -> bool {
        let (Ok(first), Ok(last)) = (self.boundary(range.start), self.boundary(range.end)) else {
            return false;
        };
        last == first + 1 || last == first + 2 && self.run(range.end - 1).is_empty()
    }

    /// The packet that brought the byte before `end`.
    pub(super) fn stamp(&self, end: u64) -> Stamp {
        let (Ok(index) | Err(index)) = self.boundary(end);
        self.boundaries.get(index).or(self.boundaries.back()).map(|it| it.1).unwrap_or_default()
    }

    /// The heap memory in use.
    pub(super) fn memory(&self) -> usize {
        self.closed.capacity() * size_of::<(Run, Hole)>()
            + self.boundaries.capacity() * size_of::<(u64, Stamp)>()
            + self.closed_memory
            + self.open.bytes.capacity()
    }

    fn boundary(&self, at: u64) -> Result<usize, usize> {
        self.boundaries.binary_search_by_key(&at, |&(end, _)| end)
    }
}

impl Run {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}
