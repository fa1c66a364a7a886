//! Picks the offsets that are worth a trial, quickly, and at a cost that is linear in the stream.

use super::extent::{Extent, Layout, WORD, are_controls};
use super::window::Window;

pub(super) struct Search {
    /// The work that may yet be spent on false candidates, in bytes read.
    credit: i64,
}

const MAX_CREDIT: i64 = 32 << 20;
const CREDIT_PER_BYTE: i64 = 64;

/// What it costs to sift the layouts for a candidate.
const TRIAL_WORK: i64 = 2048;

/// So many offsets are tested at once, which the compiler does with vector instructions.
const BLOCK: usize = 32;

impl Search {
    pub(super) fn new() -> Self {
        Self { credit: MAX_CREDIT }
    }

    /// The first offset from `from` on that may hold a length field, before the next hole. The error
    /// is the first offset that has too few bytes after it to tell.
    pub(super) fn next(&mut self, window: &Window, from: u64) -> Result<u64, u64> {
        let mut at = from;
        loop {
            let run = window.run(at);
            let found = find_opening(run);
            let passed = found.unwrap_or(run.len().saturating_sub(WORD as usize - 1));
            self.credit = MAX_CREDIT.min(self.credit + CREDIT_PER_BYTE * (passed as i64 + 1));
            at += passed as u64;
            match found {
                None => return Err(at),
                Some(_) if self.is_affordable(&run[passed..]) && has_header(window, at) => {
                    return Ok(at);
                }
                Some(_) => at += 1,
            }
        }
    }

    /// Pays for the trial of a false candidate.
    pub(super) fn charge(&mut self, work: u64) {
        self.credit -= TRIAL_WORK + work as i64;
    }

    /// Half of the credit is kept from arrays of lookalikes, for the true header that follows one.
    fn is_affordable(&self, candidate: &[u8]) -> bool {
        let (words, _) = candidate.as_chunks::<{ WORD as usize }>();
        let is_in_array = words.iter().skip(1).take(3).any(|it| are_controls(it[2], it[3]));
        self.credit > if is_in_array { MAX_CREDIT / 2 } else { 0 }
    }
}

/// The first index at which two bytes of length and the control fields can lie.
fn find_opening(bytes: &[u8]) -> Option<usize> {
    let (ddp, rdmap) = (bytes.get(2..)?, bytes.get(3..)?);
    let is_opening = |(ddp, rdmap): (&u8, &u8)| are_controls(*ddp, *rdmap);
    let blocks = ddp.as_chunks::<BLOCK>().0.iter().zip(rdmap.as_chunks::<BLOCK>().0);
    let barren = blocks.take_while(|(ddp, rdmap)| {
        !ddp.iter().zip(*rdmap).fold(false, |any, pair| any | is_opening(pair))
    });
    let start = barren.count() * BLOCK;
    ddp[start..].iter().zip(&rdmap[start..]).position(is_opening).map(|index| start + index)
}

/// Whether some layout may give a lawful header. A marker matters only before the queue number.
fn has_header(window: &Window, field: u64) -> bool {
    [Layout::Unmarked, Layout::Marked(field + WORD)].into_iter().any(|layout| {
        Extent::read(window, layout, field).and_then(|it| it.header(window)) != Ok(None)
    })
}
