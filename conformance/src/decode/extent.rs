//! Reads the FPDU that is supposed to start at some offset, as far as the capture holds it.

use std::borrow::Cow;
use std::ops::Range;

use iwarp_rdmap::ddp::{self, Header};
use iwarp_rdmap::mpa::{self, Deframer, Framing, MARKER_INTERVAL};
use iwarp_rdmap::wire::Opcode;

use super::event::{Crc, Violation};
use super::window::{Absent, ORIGIN, Window};

/// Where the markers of a stream lie.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Layout {
    Unmarked,
    /// At this offset, and at every multiple of the marker interval before and after it.
    Marked(u64),
}

/// The part of the stream that an FPDU takes, going by its length field.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) layout: Layout,
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) ulpdu_len: u16,
}

/// An FPDU, or as much of one as the capture holds.
pub(super) struct Raw<'a> {
    pub(super) ulpdu_len: u16,
    pub(super) ulpdu: Cow<'a, [u8]>,
    pub(super) pad: &'a [u8],
    pub(super) wire_len: usize,
    pub(super) markers: usize,
    pub(super) crc: Crc,
    /// The first marker that points elsewhere.
    pub(super) bad_marker: Option<Violation>,
}

/// The length of a marker and of the CRC field, and what every FPDU's length is a multiple of.
pub(super) const WORD: u64 = 4;

/// No length field gives a longer FPDU, markers included.
pub(super) const MAX_FPDU: u64 = 65 << 10;

const INTERVAL: u64 = MARKER_INTERVAL as u64;

/// Whether these can be the DDP and RDMAP control fields: version 1, and no reserved bit set.
pub(super) fn are_controls(ddp: u8, rdmap: u8) -> bool {
    (ddp & 0x3f == 1) & (rdmap & 0xf0 == 0x40)
}

impl Layout {
    /// Each layout with markers in which an FPDU can start at `at`.
    pub(super) fn all_marked(at: u64) -> impl Iterator<Item = Self> {
        (0..INTERVAL / WORD).map(move |word| Self::Marked(at + word * WORD))
    }

    /// Where the FPDU starts whose length field is at `field`, if one can be there.
    pub(super) fn start_of(self, field: u64) -> Option<u64> {
        match self.position(field) {
            Some(WORD) => Some(field - WORD),
            Some(position) if position == 0 || position % WORD != 0 => None,
            _ => Some(field),
        }
    }

    /// Whether `bytes`, which open with a length field at `field`, lack a marker that is due in the
    /// ULPDU. This is a quick way to rule out nearly every wrong layout.
    pub(super) fn is_refuted_by(self, field: u64, bytes: &[u8]) -> bool {
        let len = bytes.first_chunk().map_or(0, |len| u16::from_be_bytes(*len));
        self.markers(field..field + u64::from(len)).next().is_some_and(|at| {
            let due = (at - field) as usize;
            bytes.get(due..due + WORD as usize).is_some_and(|it| it != (due as u32).to_be_bytes())
        })
    }

    /// Where the length field is of the FPDU that starts at `start`.
    fn field_of(self, start: u64) -> u64 {
        if self.position(start) == Some(0) { start + WORD } else { start }
    }

    fn markers(self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let first = self.position(range.start).map(|it| range.start + (INTERVAL - it) % INTERVAL);
        (first.unwrap_or(range.end)..range.end).step_by(MARKER_INTERVAL)
    }

    /// The distance of `at` from the marker before it.
    fn position(self, at: u64) -> Option<u64> {
        match self {
            Self::Unmarked => None,
            Self::Marked(marker) => Some(at.wrapping_sub(marker) % INTERVAL),
        }
    }

    fn deframer(self, start: u64, crc: bool) -> Deframer {
        let position = self.position(start);
        let mut deframer = Deframer::new(Framing { markers: position.is_some(), crc });
        deframer.advance(position.unwrap_or(0) as usize);
        deframer
    }
}

impl Extent {
    pub(super) fn read(window: &Window, layout: Layout, start: u64) -> Result<Self, Absent> {
        let field = layout.field_of(start);
        let length = window.get(field, 2)?;
        // The length counts even if the marker before it is lost.
        let opening = [0, 0, 0, 0, length[0], length[1]];
        let opening = &opening[(start + WORD - field) as usize..];
        let end = start + layout.deframer(start, false).needed(opening) as u64;
        Ok(Self { layout, start, end, ulpdu_len: u16::from_be_bytes([length[0], length[1]]) })
    }

    /// The offset of the length field.
    pub(super) fn field(&self) -> u64 {
        self.layout.field_of(self.start)
    }

    /// All its bytes.
    pub(super) fn wire<'a>(&self, window: &'a Window) -> Result<&'a [u8], Absent> {
        window.get(self.start, (self.end - self.start) as usize)
    }

    /// Its bytes from the length field up to the first hole.
    pub(super) fn captured<'a>(&self, window: &'a Window) -> &'a [u8] {
        let run = window.run(self.field());
        &run[..run.len().min((self.end - self.field()) as usize)]
    }

    /// Its DDP header, if that is lawful to the last bit.
    pub(super) fn header(&self, window: &Window) -> Result<Option<Header>, Absent> {
        if matches!(self.captured(window), &[_, _, ddp, rdmap, ..] if !are_controls(ddp, rdmap)) {
            return Ok(None);
        }
        let ulpdu = self.ulpdu(window, Header::UNTAGGED_LEN);
        if self.lacks_header(&ulpdu) {
            return Err(window.absence(self.field()));
        }
        Ok(valid_header(&ulpdu))
    }

    /// The offset of each captured marker, what it reads, and what it should (RFC 5044 section
    /// 4.3): the distance back to the length field, or zero if it leads.
    pub(super) fn markers(&self, window: &Window) -> impl Iterator<Item = (u64, u32, u16)> {
        let field = self.field();
        self.layout.markers(self.start..self.end.min(window.end())).filter_map(move |at| {
            let marker = u32::from_be_bytes(*window.run(at).first_chunk()?);
            Some((at, marker, at.saturating_sub(field) as u16))
        })
    }

    /// Whether the CRC field is captured and zero, as most senders leave it when CRC is off.
    pub(super) fn has_zero_crc(&self, window: &Window) -> bool {
        window.run(self.end - WORD).starts_with(&[0; WORD as usize])
    }

    /// Whether it is whole and its CRC matches.
    pub(super) fn has_good_crc(&self, window: &Window) -> bool {
        let deframer = self.layout.deframer(self.start, true);
        self.wire(window)
            .is_ok_and(|wire| deframer.peek(wire, &mut Vec::new()) != Err(mpa::Error::Crc))
    }

    /// What it holds, once no more of it can come. It is lost if its header is.
    pub(super) fn open<'a>(
        &self,
        window: &'a Window,
        crc: bool,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Raw<'a>, Absent> {
        let checked = match self.wire(window) {
            Ok(wire) => self.layout.deframer(self.start, crc).peek(wire, scratch),
            Err(Absent::Lost) => Ok(None),
            Err(Absent::Pending) => return Err(Absent::Pending),
        };
        let crc = match checked {
            Ok(None) => Crc::Unchecked,
            Err(mpa::Error::Crc) => Crc::Bad,
            _ if crc => Crc::Good,
            _ => Crc::Off,
        };
        let (ulpdu, pad, bad_marker) = match checked {
            Ok(Some(fpdu)) => (fpdu.ulpdu.into(), fpdu.pad, None),
            _ => (self.ulpdu(window, self.ulpdu_len.into()), &[][..], self.bad_marker(window)),
        };
        if crc == Crc::Unchecked && self.lacks_header(&ulpdu) {
            return Err(window.absence(self.field()));
        }
        let wire_len = (self.end - self.start) as usize;
        let markers = self.layout.markers(self.start..self.end).count();
        Ok(Raw { ulpdu_len: self.ulpdu_len, ulpdu, pad, wire_len, markers, crc, bad_marker })
    }

    /// What is captured of the first `len` bytes of the ULPDU, without markers.
    fn ulpdu<'a>(&self, window: &'a Window, len: usize) -> Cow<'a, [u8]> {
        let len = len.min(self.ulpdu_len.into());
        let start = self.field() + 2;
        let mut rest = &self.captured(window)[2..];
        let mut markers = self.layout.markers(start..start + rest.len() as u64);
        let Some(first) = markers.next().filter(|&at| at < start + len as u64) else {
            return rest[..len.min(rest.len())].into();
        };
        let (mut ulpdu, mut run) = (Vec::new(), (first - start) as usize);
        while ulpdu.len() < len && !rest.is_empty() {
            ulpdu.extend_from_slice(&rest[..run.min(rest.len()).min(len - ulpdu.len())]);
            rest = rest.get(run + WORD as usize..).unwrap_or_default();
            run = (INTERVAL - WORD) as usize;
        }
        ulpdu.into()
    }

    /// Whether the capture, and not the sender, has cut `ulpdu` short of a header.
    fn lacks_header(&self, ulpdu: &[u8]) -> bool {
        ulpdu.len() < self.ulpdu_len.into() && Header::parse(ulpdu) == Err(ddp::Error::Truncated)
    }

    fn bad_marker(&self, window: &Window) -> Option<Violation> {
        // RFC 5044 section 4.2: a receiver ignores the reserved half and the two low bits.
        let (at, marker, due) =
            self.markers(window).find(|&(_, marker, due)| marker as u16 & !3 != due)?;
        let offset = at - ORIGIN;
        let detail =
            format!("the marker at stream offset {offset} reads {marker:#010x}, not {due:#010x}");
        Some(Violation::new(mpa::Error::Marker.section(), detail))
    }
}

impl Raw<'_> {
    /// Whether its CRC or a marker is wrong.
    pub(super) fn is_damaged(&self) -> bool {
        self.crc == Crc::Bad || self.bad_marker.is_some()
    }

    /// Whether nothing in it suggests that it is no FPDU, or that its length is wrong.
    pub(super) fn is_sound(&self) -> bool {
        !self.is_damaged() && (self.crc == Crc::Good || valid_header(&self.ulpdu).is_some())
    }
}

fn valid_header(ulpdu: &[u8]) -> Option<Header> {
    let (header, _) = Header::parse(ulpdu).ok()?;
    Opcode::of(&header).is_ok().then_some(header)
}
