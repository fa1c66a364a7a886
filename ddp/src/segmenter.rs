use std::ops::Range;

use crate::{Header, Target};

/// Cuts one message into segments (RFC 5041 section 5.2).
#[derive(Clone, Copy, Debug)]
pub struct Segmenter {
    ulp_control: u8,
    /// Where the next segment goes.
    target: Target,
    done: u32,
    len: u32,
}

/// One segment of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its header.
    pub header: Header,
    /// The part of the message that it carries.
    pub payload: Range<usize>,
}

impl Segmenter {
    /// A segmenter for a message of `len` bytes whose first byte goes to `target`.
    #[inline]
    pub fn new(ulp_control: u8, target: Target, len: u32) -> Self {
        Self { ulp_control, target, done: 0, len }
    }

    /// The bytes that earlier segments carried.
    pub fn done(&self) -> u32 {
        self.done
    }

    /// The next segment, of at most `mulpdu` bytes with its header, and at least one of payload if
    /// any is left. The message is over once a segment is marked last.
    #[inline]
    pub fn next(&mut self, mulpdu: usize) -> Segment {
        let target = self.target;
        let header_len = match target {
            Target::Tagged { .. } => Header::TAGGED_LEN,
            Target::Untagged { .. } => Header::UNTAGGED_LEN,
        };
        let room = mulpdu.saturating_sub(header_len).max(1);
        let start = self.done;
        let len = room.min((self.len - start) as usize) as u32;
        self.done += len;
        match &mut self.target {
            Target::Tagged { offset, .. } => *offset = offset.wrapping_add(len.into()),
            Target::Untagged { offset, .. } => *offset = offset.wrapping_add(len),
        }
        Segment {
            header: Header { last: self.done == self.len, ulp_control: self.ulp_control, target },
            payload: start as usize..self.done as usize,
        }
    }
}
