//! Finds the FPDUs of one direction, and finds them again after a gap or a broken length.

use std::borrow::Cow;
use std::mem;

use iwarp_rdmap::ddp::{self, Header};
use iwarp_rdmap::mpa::{self, Deframer, Framing, MARKER_INTERVAL};
use iwarp_rdmap::wire::Opcode;

use super::{Crc, Gap, Kind, Violation};

pub(super) struct Scanner {
    framing: Framing,
    /// The framing was inferred, perhaps from FPDUs that did not show where markers lie.
    inferred: bool,
    /// The offset of `pending` from the first marker position.
    offset: u64,
    pending: Vec<u8>,
    sync: Sync,
}

pub(super) enum Found<'a> {
    Fpdu(Raw<'a>),
    /// A gap, or a violation that loses FPDUs.
    Other(Kind),
}

/// An FPDU, or as much of one as the capture holds.
pub(super) struct Raw<'a> {
    pub(super) ulpdu_len: u16,
    pub(super) ulpdu: &'a [u8],
    pub(super) pad: &'a [u8],
    pub(super) wire_len: usize,
    pub(super) markers: usize,
    pub(super) crc: Crc,
    /// The first marker that points elsewhere.
    pub(super) bad_marker: Option<Violation>,
}

#[derive(Clone, Copy)]
enum Sync {
    /// The next FPDU starts at `offset`.
    Sure,
    /// It does if the length of the last one, which was damaged, was right.
    Doubtful,
    /// It starts so many bytes on, after the rest of one that a gap has cut.
    Ahead(u64),
    Searching {
        skipped: u64,
        /// The bytes that may yet be spent on false candidates. Keeps a search linear.
        credit: usize,
    },
}

const SEARCH: Sync = Sync::Searching { skipped: 0, credit: 1 << 20 };

/// The length of a marker, and what every FPDU's length is a multiple of.
const WORD: usize = 4;

impl Scanner {
    /// A scanner at the first byte after a startup frame.
    pub(super) fn new(framing: Framing) -> Self {
        Self { framing, inferred: false, offset: 0, pending: Vec::new(), sync: Sync::Sure }
    }

    /// A scanner for a stream that goes on with `input`, if that surely opens with an FPDU.
    pub(super) fn infer(input: &[u8]) -> Option<Self> {
        // Other protocols pay for no more than this.
        let has_version = |at: usize| input.get(at).is_some_and(|byte| byte & 0x3f == 1);
        if !has_version(2) && !has_version(2 + WORD) {
            return None;
        }
        let scanner = |markers, crc, offset| Self {
            offset,
            inferred: true,
            ..Self::new(Framing { markers, crc })
        };
        let phases = (0..MARKER_INTERVAL as u64).step_by(WORD);
        let marked = phases.map(|phase| scanner(true, true, phase));
        let mut with_crc = [scanner(false, true, 0)].into_iter().chain(marked);
        let is_whole = |it: &Self| {
            // A receiver ignores the reserved half of a marker, but here it tells one from data.
            let mut markers = it.markers(0, it.wire_len(input).min(input.len()));
            it.opens_well(0, input) == Some(true)
                && markers.all(|at| input[at..].starts_with(&[0, 0]))
                && it.verifies(input)
        };
        with_crc.find(is_whole).or_else(|| {
            // Without a CRC the only proof is a zero CRC field that ends the TCP segment.
            let bare = scanner(false, false, 0);
            let fills = bare.wire_len(input) == input.len() && input.ends_with(&[0; WORD]);
            (fills && is_whole(&bare)).then_some(bare)
        })
    }

    pub(super) fn memory(&self) -> usize {
        self.pending.capacity()
    }

    /// Takes the next bytes of the stream.
    pub(super) fn push(&mut self, bytes: &[u8], found: &mut dyn FnMut(Found<'_>)) {
        if self.pending.is_empty() {
            let used = self.consume(bytes, false, found);
            self.pending = bytes[used..].to_vec();
        } else {
            let mut pending = mem::take(&mut self.pending);
            pending.extend_from_slice(bytes);
            pending.drain(..self.consume(&pending, false, found));
            self.pending = pending;
        }
    }

    /// Passes over `len` bytes that the capture lacks.
    pub(super) fn skip(&mut self, len: u64, found: &mut dyn FnMut(Found<'_>)) {
        self.flush(found);
        self.offset += len;
        self.sync = match self.sync {
            Sync::Ahead(ahead) if ahead >= len => Sync::Ahead(ahead - len),
            _ => SEARCH,
        };
    }

    /// Ends the stream.
    pub(super) fn finish(&mut self, found: &mut dyn FnMut(Found<'_>)) {
        if let left @ 1.. = self.flush(found) {
            found(Found::Other(Kind::Gap(Gap::Unfinished(left as u64))));
        }
        self.sync = SEARCH;
    }

    /// Makes what it can of the pending bytes, which nothing continues. Gives the length of the
    /// unfinished FPDU among them.
    fn flush(&mut self, found: &mut dyn FnMut(Found<'_>)) -> usize {
        let pending = mem::take(&mut self.pending);
        let used = self.consume(&pending, true, found);
        let rest = &pending[used..];
        match self.sync {
            Sync::Searching { skipped, .. } => {
                report_skipped(skipped + rest.len() as u64, found);
                self.offset += rest.len() as u64;
                return 0;
            }
            Sync::Ahead(_) => {}
            Sync::Sure | Sync::Doubtful => {
                if self.opens_well(0, rest).is_some() {
                    self.report_damaged(rest, Crc::Unchecked, found);
                }
                self.sync = Sync::Ahead((self.wire_len(rest) - rest.len()) as u64);
                if self.unmarked(0, rest, 2).len() < 2 {
                    self.sync = SEARCH;
                }
                self.offset += rest.len() as u64;
            }
        }
        rest.len()
    }

    /// Deals with as much of `input` as it can, and gives that length. `last` says that no more
    /// follows it.
    fn consume(&mut self, input: &[u8], last: bool, found: &mut dyn FnMut(Found<'_>)) -> usize {
        let mut scratch = Vec::new();
        let mut used = 0;
        loop {
            let rest = &input[used..];
            let step = match self.sync {
                Sync::Ahead(ahead) if ahead <= rest.len() as u64 => {
                    self.sync = Sync::Doubtful;
                    Some(ahead as usize)
                }
                _ if rest.is_empty() => None,
                Sync::Ahead(ahead) => {
                    self.sync = Sync::Ahead(ahead - rest.len() as u64);
                    Some(rest.len())
                }
                Sync::Sure => self.take(rest, &mut scratch, found),
                Sync::Doubtful => self.opens_well(0, rest).map(|well| {
                    self.sync = if well { Sync::Sure } else { SEARCH };
                    0
                }),
                Sync::Searching { skipped, credit } => {
                    self.search(rest, last, skipped, credit, found)
                }
            };
            let Some(len) = step else { return used };
            used += len;
            self.offset += len as u64;
        }
    }

    /// Reports the FPDU that `input` opens with and gives its length, or `None` until it is whole.
    fn take(
        &mut self,
        input: &[u8],
        scratch: &mut Vec<u8>,
        found: &mut dyn FnMut(Found<'_>),
    ) -> Option<usize> {
        let crc = if self.framing.crc { Crc::Good } else { Crc::Off };
        let error = match self.deframer().peek(input, scratch) {
            Ok(fpdu) => {
                let fpdu = fpdu?;
                found(Found::Fpdu(Raw {
                    ulpdu_len: fpdu.ulpdu.len() as u16,
                    ulpdu: fpdu.ulpdu,
                    pad: fpdu.pad,
                    wire_len: fpdu.wire_len,
                    markers: self.markers(0, fpdu.wire_len).count(),
                    crc,
                    bad_marker: None,
                }));
                let is_valid = |(header, _)| Opcode::of(&header).is_ok();
                if crc == Crc::Off && !Header::parse(fpdu.ulpdu).is_ok_and(is_valid) {
                    self.sync = Sync::Doubtful;
                }
                return Some(fpdu.wire_len);
            }
            Err(error) => error,
        };
        if self.inferred
            && let Some(better) = Self::infer(input).filter(|it| it.framing.crc)
        {
            *self = better;
            return Some(0);
        }
        let len = self.wire_len(input);
        let crc = if error == mpa::Error::Crc { Crc::Bad } else { crc };
        self.report_damaged(&input[..len], crc, found);
        self.sync = Sync::Doubtful;
        Some(len)
    }

    /// Tries `input` as the start of an FPDU. Gives how far to move on, or `None` to wait for more.
    fn search(
        &mut self,
        input: &[u8],
        last: bool,
        skipped: u64,
        mut credit: usize,
        found: &mut dyn FnMut(Found<'_>),
    ) -> Option<usize> {
        let misalignment = (self.offset % WORD as u64) as usize;
        let len = self.wire_len(input);
        let is_fpdu = if misalignment != 0 || !self.opens_well(0, input)? || len > credit {
            false
        } else if len > input.len() {
            // With a short snap length no FPDU is whole, but most open a packet.
            last.then_some(skipped == 0)?
        } else {
            credit -= len;
            let has_proof = self.framing.crc || self.markers(0, len).next().is_some();
            if has_proof && self.verifies(input) {
                true
            } else if self.framing.crc {
                false
            } else {
                // What is left is that it ends with a packet, or at another header.
                let next = self.opens_well(len, &input[len..]);
                len == input.len() || next.or(last.then_some(false))?
            }
        };
        if is_fpdu {
            report_skipped(skipped, found);
            self.sync = Sync::Sure;
            return Some(0);
        }
        let step = input.len().min(WORD - misalignment);
        self.sync = Sync::Searching {
            skipped: skipped + step as u64,
            credit: credit.saturating_add(64 * step),
        };
        Some(step)
    }

    /// Reports an FPDU that the deframer will not give: broken, or not all there.
    fn report_damaged(&self, wire: &[u8], crc: Crc, found: &mut dyn FnMut(Found<'_>)) {
        let bare = self.unmarked(0, wire, wire.len());
        let Some((len, rest)) = bare.split_first_chunk() else {
            return;
        };
        let ulpdu_len = u16::from_be_bytes(*len);
        let wire_len = self.wire_len(wire);
        found(Found::Fpdu(Raw {
            ulpdu_len,
            ulpdu: &rest[..rest.len().min(ulpdu_len.into())],
            pad: &[],
            wire_len,
            markers: self.markers(0, wire_len).count(),
            crc,
            bad_marker: self.bad_marker(wire),
        }));
    }

    /// RFC 5044 section 4.3: a marker points back to the length field, or is zero if it leads.
    fn bad_marker(&self, wire: &[u8]) -> Option<Violation> {
        let lead = self.markers(0, 1).count() * WORD;
        self.markers(0, wire.len()).find_map(|at| {
            let marker = u32::from_be_bytes(*wire[at..].first_chunk()?);
            let (offset, due) = (self.offset + at as u64, at.saturating_sub(lead));
            (marker as u16 & !3 != due as u16).then(|| {
                let detail = format!(
                    "the marker at stream offset {offset} reads {marker:#010x}, not {due:#010x}"
                );
                Violation::new(mpa::Error::Marker.section(), detail)
            })
        })
    }

    /// Whether `input`, which lies `ahead` bytes on, opens with a length and a lawful header.
    /// `None` if it is too short to tell.
    fn opens_well(&self, ahead: usize, input: &[u8]) -> Option<bool> {
        let bare = self.unmarked(ahead, input, 2 + Header::UNTAGGED_LEN);
        let (len, header) = bare.split_first_chunk()?;
        match header.get(..u16::from_be_bytes(*len).into()) {
            Some(ulpdu) => Some(judge(ulpdu) == Some(true)),
            None => judge(header),
        }
    }

    /// The first `len` bytes of `input`, which lies `ahead` bytes on, that are not markers.
    fn unmarked<'a>(&self, ahead: usize, input: &'a [u8], len: usize) -> Cow<'a, [u8]> {
        let input = &input[..input.len().min(len + WORD)];
        let mut bare = Cow::Borrowed(input);
        for at in self.markers(ahead, input.len()).rev() {
            bare.to_mut().drain(at..input.len().min(at + WORD));
        }
        bare
    }

    /// Where markers lie in the `len` bytes that start `ahead` bytes on.
    fn markers(&self, ahead: usize, len: usize) -> impl DoubleEndedIterator<Item = usize> {
        let first = (self.offset + ahead as u64).wrapping_neg() as usize % MARKER_INTERVAL;
        (first..if self.framing.markers { len } else { 0 }).step_by(MARKER_INTERVAL)
    }

    fn verifies(&self, input: &[u8]) -> bool {
        matches!(self.deframer().peek(input, &mut Vec::new()), Ok(Some(_)))
    }

    fn wire_len(&self, input: &[u8]) -> usize {
        self.deframer().needed(input)
    }

    fn deframer(&self) -> Deframer {
        let mut deframer = Deframer::new(self.framing);
        deframer.advance((self.offset % MARKER_INTERVAL as u64) as usize);
        deframer
    }
}

/// Whether `ulpdu` opens with a header that is lawful to the last bit. `None` if it is cut short.
fn judge(ulpdu: &[u8]) -> Option<bool> {
    match Header::parse(ulpdu) {
        Ok((header, _)) => Some(
            Opcode::of(&header).is_ok_and(|opcode| opcode.control() == header.ulp_control)
                && ulpdu.starts_with(&header.emit()),
        ),
        Err(ddp::Error::Truncated) => None,
        Err(_) => Some(false),
    }
}

fn report_skipped(len: u64, found: &mut dyn FnMut(Found<'_>)) {
    if len > 0 {
        found(Found::Other(Kind::Gap(Gap::Skipped(len))));
    }
}
