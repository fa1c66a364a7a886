//! Reassembly of one direction of a TCP connection.

use std::collections::BTreeMap;

use super::event::{Gap, Stamp};
use super::packet::Packet;

/// What a stream yields, in order.
pub(super) enum Piece<'a> {
    Data {
        bytes: &'a [u8],
        /// The stream offset of `bytes`.
        offset: u64,
        /// How much of the opposite stream the sender had acknowledged.
        acked: Option<u64>,
    },
    /// A [`Gap::Missing`] or a [`Gap::SnapLength`].
    Hole(Gap),
    End,
}

/// One direction. Offsets count from the first byte seen, or from the SYN.
#[derive(Default)]
pub(super) struct Stream {
    /// The sequence number of offset 0.
    origin: Option<u32>,
    /// The offset of the next byte to yield.
    next: u64,
    /// Segments beyond a hole, by offset.
    ahead: BTreeMap<u64, Segment<Vec<u8>>>,
    held: usize,
    /// The receiver has all before this offset, so a hole there will not be sent again.
    acked: u64,
    /// The packets of the connection that have passed since the hole at `next` was acknowledged.
    waited: u8,
    /// How far the stream was both seen and acknowledged when that wait began.
    overdue: u64,
    fin: Option<u64>,
    ended: bool,
    /// The packet that showed the latest progress.
    last: Stamp,
}

struct Segment<B> {
    stamp: Stamp,
    acked: Option<u64>,
    bytes: B,
    missing: usize,
}

/// What may wait behind a hole that nobody acknowledges. Few TCP windows are larger.
const MAX_HELD: usize = 16 << 20;

/// A capture can show a segment a little later than its acknowledgment.
const PATIENCE: u8 = 16;

impl Stream {
    /// Whether `packet` opens a new connection between the same ports.
    pub(super) fn is_reopened_by(&self, packet: &Packet<'_>) -> bool {
        packet.syn && self.origin.is_some_and(|it| it != first_byte(packet))
    }

    /// Whether no packet of this direction has been seen.
    pub(super) fn is_new(&self) -> bool {
        self.origin.is_none()
    }

    /// Whether the sender has closed.
    pub(super) fn has_fin(&self) -> bool {
        self.fin.is_some()
    }

    /// Whether the receiver has bytes that are not yielded yet.
    pub(super) fn is_behind(&self) -> bool {
        self.acked > self.next + u64::from(self.ended)
    }

    /// Whether `packet` has payload, and none of it can be yielded any more.
    pub(super) fn is_past(&self, packet: &Packet<'_>) -> bool {
        let len = (packet.payload.len() + packet.missing) as i64;
        let is_due = |start| !self.ended && start + len > self.next as i64;
        len > 0 && !self.is_new() && !self.offset_of(first_byte(packet)).is_some_and(is_due)
    }

    /// The heap memory in use.
    pub(super) fn memory(&self) -> usize {
        self.held
    }

    /// Notes an acknowledgment from the receiver, and gives it as an offset.
    pub(super) fn acknowledge(&mut self, ack: u32, stamp: Stamp) -> Option<u64> {
        let offset = u64::try_from(self.offset_of(ack)?).ok()?;
        if offset > self.acked {
            self.acked = offset;
            self.last = stamp;
        }
        Some(offset)
    }

    /// Takes a packet of this direction, and yields what it makes contiguous.
    pub(super) fn handle(
        &mut self,
        packet: &Packet<'_>,
        acked: Option<u64>,
        each: &mut impl FnMut(Stamp, Piece<'_>),
    ) {
        let sequence = first_byte(packet);
        self.origin.get_or_insert(sequence);
        let Some(start) = self.offset_of(sequence).filter(|_| !self.ended) else {
            return;
        };
        let segment =
            Segment { stamp: packet.stamp, acked, bytes: packet.payload, missing: packet.missing };
        if packet.fin {
            self.fin = u64::try_from(start + segment.len() as i64).ok();
            self.last = packet.stamp;
        }
        match u64::try_from(start) {
            Ok(start) if start > self.next => self.hold(start, segment),
            _ => self.emit(start, &segment, each),
        }
        self.drain(each);
        while self.held > MAX_HELD {
            self.skip_hole(each);
        }
    }

    /// Gives up on holes that the receiver has acknowledged, once enough packets have passed.
    pub(super) fn tick(&mut self, closing: bool, each: &mut impl FnMut(Stamp, Piece<'_>)) {
        if self.waited == 0 || closing {
            let seen = self.fin.or(self.ahead.keys().next_back().copied());
            self.overdue = seen.unwrap_or(0).min(self.acked);
        }
        let is_lost = |this: &Self| this.resume().is_some_and(|it| it <= this.overdue);
        self.waited = if is_lost(self) { self.waited + 1 } else { 0 };
        if closing || self.waited > PATIENCE {
            self.waited = 0;
            while is_lost(self) {
                self.skip_hole(each);
            }
        }
    }

    /// Yields all that is left, since no more will come.
    pub(super) fn finish(&mut self, each: &mut impl FnMut(Stamp, Piece<'_>)) {
        while self.resume().is_some() {
            self.skip_hole(each);
        }
        if !self.ended {
            // One byte more may be a FIN.
            if self.acked > self.next + 1 {
                each(self.last, Piece::Hole(Gap::Missing(self.acked - self.next)));
            }
            each(self.last, Piece::End);
        }
    }

    /// The offset nearest to `next` that has this sequence number, within TCP's largest window.
    fn offset_of(&self, sequence: u32) -> Option<i64> {
        let next = self.origin?.wrapping_add(self.next as u32);
        let distance = sequence.wrapping_sub(next).cast_signed();
        (distance.unsigned_abs() <= 1 << 30).then(|| self.next as i64 + i64::from(distance))
    }

    /// Where the stream goes on after the hole at `next`.
    fn resume(&self) -> Option<u64> {
        let held = self.ahead.keys().next().copied();
        held.or(self.fin.filter(|_| !self.ended))
    }

    fn hold(&mut self, start: u64, segment: Segment<&[u8]>) {
        let known = self.ahead.get(&start).map_or((0, 0), Segment::worth);
        if segment.worth() <= known {
            return;
        }
        let segment = Segment {
            stamp: segment.stamp,
            acked: segment.acked,
            bytes: segment.bytes.to_vec(),
            missing: segment.missing,
        };
        self.held += segment.memory();
        if let Some(shorter) = self.ahead.insert(start, segment) {
            self.held -= shorter.memory();
        }
    }

    fn skip_hole(&mut self, each: &mut impl FnMut(Stamp, Piece<'_>)) {
        let Some(resume) = self.resume() else { return };
        let stamp = self.ahead.get(&resume).map_or(self.last, |it| it.stamp);
        each(stamp, Piece::Hole(Gap::Missing(resume - self.next)));
        self.next = resume;
        self.drain(each);
    }

    fn drain(&mut self, each: &mut impl FnMut(Stamp, Piece<'_>)) {
        while let Some(first) = self.ahead.first_entry().filter(|it| *it.key() <= self.next) {
            let (start, segment) = first.remove_entry();
            self.held -= segment.memory();
            self.emit(start as i64, &segment, each);
        }
        if self.fin.is_some_and(|fin| fin <= self.next) {
            (self.ahead, self.held, self.ended) = (BTreeMap::new(), 0, true);
            each(self.last, Piece::End);
        }
    }

    /// Yields the part of `segment` that is new. Where two overlap, the first seen counts.
    fn emit(
        &mut self,
        start: i64,
        segment: &Segment<impl AsRef<[u8]>>,
        each: &mut impl FnMut(Stamp, Piece<'_>),
    ) {
        let old = (self.next as i64 - start) as usize;
        let bytes = segment.bytes.as_ref().get(old..).unwrap_or_default();
        let new = segment.len().saturating_sub(old);
        if !bytes.is_empty() {
            let (offset, acked) = (self.next, segment.acked);
            let data = Piece::Data { bytes, offset, acked };
            each(segment.stamp, data);
            self.last = self.last.max(segment.stamp);
        }
        if let cut @ 1.. = new - bytes.len() {
            each(segment.stamp, Piece::Hole(Gap::SnapLength(cut as u64)));
        }
        self.next += new as u64;
    }
}

impl<B: AsRef<[u8]>> Segment<B> {
    fn len(&self) -> usize {
        self.bytes.as_ref().len() + self.missing
    }

    /// Orders two segments that start at the same byte.
    fn worth(&self) -> (usize, usize) {
        (self.bytes.as_ref().len(), self.missing)
    }

    fn memory(&self) -> usize {
        2 * size_of::<Self>() + self.bytes.as_ref().len()
    }
}

/// The sequence number of the first byte of payload.
fn first_byte(packet: &Packet<'_>) -> u32 {
    packet.sequence.wrapping_add(packet.syn.into())
}
