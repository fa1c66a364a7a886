use crate::{
    Batch, Framing, MARKER_INTERVAL,
    batch::BORROW_FROM,
    crc,
    framing::{CRC_LEN, MARKER_LEN, pad_len, until_marker},
};

/// Turns the ULPDUs of one direction into FPDUs (RFC 5044 section 4).
#[derive(Clone, Debug)]
pub struct Framer {
    framing: Framing,
    /// The stream offset, modulo the marker interval. Kept only while markers are on.
    position: usize,
}

impl Framer {
    /// A framer at the first byte after the startup frame.
    pub fn new(framing: Framing) -> Self {
        Self { framing, position: 0 }
    }

    /// How this direction is framed.
    #[inline]
    pub fn framing(&self) -> Framing {
        self.framing
    }

    /// Adds the FPDU whose ULPDU is `header` and then `payload`, borrowing large pieces.
    ///
    /// # Panics
    ///
    /// If the ULPDU is longer than 65,535 bytes.
    #[inline(always)]
    pub fn frame<'a, P>(&mut self, batch: &mut Batch<'a>, header: &[u8], payload: P)
    where
        P: IntoIterator<Item = &'a [u8]> + Clone,
    {
        let len = ulpdu_len(header, payload.clone());
        match self.framing.markers || usize::from(len) < BORROW_FROM {
            true => self.frame_copied(batch, header, payload),
            false => self.borrow(batch, len, header, payload),
        }
    }

    /// Like [`frame`](Self::frame), but copies the payload: for a source that may change.
    #[inline(always)]
    pub fn frame_copied<'p, P>(&mut self, batch: &mut Batch<'_>, header: &[u8], payload: P)
    where
        P: IntoIterator<Item = &'p [u8]> + Clone,
    {
        let len = ulpdu_len(header, payload.clone());
        match self.framing.markers {
            true => self.copy_marked(batch, len, header, payload),
            false => self.copy::<false>(batch, len, header, |_, out, _| {
                payload.into_iter().for_each(|piece| out.extend_from_slice(piece));
            }),
        }
    }

    /// Like [`frame_copied`](Self::frame_copied), for `len` bytes that cannot be lent as a slice:
    /// `append` adds them to the vector that it is given.
    #[inline]
    pub fn frame_appended(
        &mut self,
        batch: &mut Batch<'_>,
        header: &[u8],
        len: usize,
        append: impl FnOnce(&mut Vec<u8>),
    ) {
        let len = u16::try_from(header.len() + len).expect("a ULPDU of at most 65,535 bytes");
        if !self.framing.markers {
            return self.copy::<false>(batch, len, header, |_, out, _| append(out));
        }
        let mut payload = std::mem::take(&mut batch.unmarked);
        payload.clear();
        append(&mut payload);
        self.copy_marked(batch, len, header, [&payload[..]]);
        batch.unmarked = payload;
    }

    #[inline(always)]
    fn borrow<'a, P>(&mut self, batch: &mut Batch<'a>, len: u16, header: &[u8], payload: P)
    where
        P: IntoIterator<Item = &'a [u8]> + Clone,
    {
        let start = batch.copied.len();
        batch.copied.extend_from_slice(&len.to_be_bytes());
        batch.copied.extend_from_slice(header);
        let pad = &[0; 3][..pad_len(len.into())];
        let mut crc = 0;
        if self.framing.crc {
            let mut digest = crc::Digest::new();
            digest.update(&batch.copied[start..]);
            payload.clone().into_iter().for_each(|piece| digest.update(piece));
            if !pad.is_empty() {
                digest.update(pad);
            }
            crc = digest.finish();
        }
        payload.into_iter().for_each(|piece| batch.push(piece));
        batch.copied.extend_from_slice(pad);
        batch.copied.extend_from_slice(&crc.to_le_bytes());
    }

    #[inline(never)]
    fn copy_marked<'p>(
        &mut self,
        batch: &mut Batch<'_>,
        len: u16,
        header: &[u8],
        payload: impl IntoIterator<Item = &'p [u8]>,
    ) {
        self.copy::<true>(batch, len, header, |framer, out, origin| {
            payload.into_iter().for_each(|piece| framer.put_marked(out, origin, piece));
        });
    }

    #[inline(always)]
    fn copy<const MARKERS: bool>(
        &mut self,
        batch: &mut Batch<'_>,
        len: u16,
        header: &[u8],
        put_payload: impl FnOnce(&mut Self, &mut Vec<u8>, usize),
    ) {
        let out = &mut *batch.copied;
        let start = out.len();
        // Pointers measure back to the length field, so one that opens the FPDU reads zero.
        self.mark::<MARKERS>(out, start);
        let origin = out.len();
        self.put::<MARKERS>(out, origin, &len.to_be_bytes());
        self.put::<MARKERS>(out, origin, header);
        put_payload(self, out, origin);
        for _ in 0..pad_len(len.into()) {
            self.put::<MARKERS>(out, origin, &[0]);
        }
        // Section 4.4: a marker between pad and CRC is covered by that CRC.
        self.mark::<MARKERS>(out, origin);
        let covered = start..out.len();
        self.put::<MARKERS>(out, origin, &[0; CRC_LEN]);
        if self.framing.crc {
            batch.seal_later(covered);
        }
    }

    #[inline(always)]
    fn put<const MARKERS: bool>(&mut self, out: &mut Vec<u8>, origin: usize, bytes: &[u8]) {
        match MARKERS {
            true => self.put_marked(out, origin, bytes),
            false => out.extend_from_slice(bytes),
        }
    }

    fn put_marked(&mut self, out: &mut Vec<u8>, origin: usize, mut bytes: &[u8]) {
        const RUN: usize = MARKER_INTERVAL - MARKER_LEN;
        while !bytes.is_empty() {
            self.mark::<true>(out, origin);
            // Whole runs are most of a long payload, and a copy of known length is quicker.
            if let (MARKER_LEN, Some((run, rest))) =
                (self.position, bytes.split_first_chunk::<RUN>())
            {
                out.extend_from_slice(run);
                (self.position, bytes) = (0, rest);
                continue;
            }
            let (run, rest) = bytes.split_at(bytes.len().min(until_marker(self.position)));
            out.extend_from_slice(run);
            self.position = (self.position + run.len()) % MARKER_INTERVAL;
            bytes = rest;
        }
    }

    /// Emits a marker if one is due.
    #[inline]
    fn mark<const MARKERS: bool>(&mut self, out: &mut Vec<u8>, origin: usize) {
        if MARKERS && self.position == 0 {
            let pointer = (out.len() - origin) as u16;
            out.extend_from_slice(&u32::from(pointer).to_be_bytes());
            self.position = MARKER_LEN;
        }
    }
}

#[inline]
fn ulpdu_len<'p>(header: &[u8], payload: impl IntoIterator<Item = &'p [u8]>) -> u16 {
    let len = header.len() + payload.into_iter().map(<[u8]>::len).sum::<usize>();
    len.try_into().expect("a ULPDU of at most 65,535 bytes")
}
