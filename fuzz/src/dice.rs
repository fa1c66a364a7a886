use std::{sync::Arc, time::Duration};

use arbitrary::Unstructured;
use iwarp_rdmap::{
    Config,
    ddp::{Access, Stag},
    mpa::{
        Framing, Revision, RtrSet, Settings,
        policy::{Early, Strict, Tolerant},
    },
    wire::{Address, Atomic},
};
use iwarp_testkit::{Buffer, pattern};

use crate::grants::Grants;

/// Turns fuzz input into choices. Most bytes, and the zeros past the end, make a lawful one.
pub(crate) struct Dice<'a> {
    input: Unstructured<'a>,
    /// Never break a rule.
    pub(crate) lawful: bool,
    /// The sum of the lengths drawn.
    spent: usize,
}

impl<'a> Dice<'a> {
    pub(crate) fn new(input: &'a [u8]) -> Self {
        Self { input: Unstructured::new(input), lawful: false, spent: 0 }
    }

    /// Whether to stop. A run that moves megabytes finds no more than a short one, and is slow.
    pub(crate) fn is_empty(&self) -> bool {
        self.input.is_empty() || self.spent > 1 << 20
    }

    pub(crate) fn any<T: arbitrary::Arbitrary<'a> + Default>(&mut self) -> T {
        self.input.arbitrary().unwrap_or_default()
    }

    /// Up to `len` bytes of the input.
    pub(crate) fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.input.bytes(len.min(self.input.len())).unwrap_or_default()
    }

    pub(crate) fn upto(&mut self, max: usize) -> usize {
        self.input.int_in_range(0..=max).unwrap_or(0)
    }

    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.upto(choices.len() - 1)].clone()
    }

    /// True one time in sixteen.
    pub(crate) fn rarely(&mut self) -> bool {
        self.any::<u8>() >= 240
    }

    /// Whether to break a rule here.
    pub(crate) fn fault(&mut self) -> bool {
        self.rarely() && !self.lawful
    }

    /// A length: mostly small, and now and then beyond a segment or a batch.
    pub(crate) fn len(&mut self) -> usize {
        let len = match self.any::<u8>() {
            byte @ ..192 => usize::from(byte % 48),
            ..248 => self.upto(1200),
            255 if self.rarely() => 270_000,
            _ => self.upto(6000),
        };
        self.spent += len;
        len
    }

    pub(crate) fn buffer(&mut self, len: usize) -> Buffer {
        let seed = self.any::<u8>();
        let piece = [0, 0, 7, 2500][usize::from(seed % 4)];
        Buffer { bytes: pattern(seed.into(), len), piece }
    }

    pub(crate) fn access(&mut self) -> Access {
        match self.any::<u8>() {
            ..128 => Access::all(),
            bits => Access::from_bits_truncate(bits),
        }
    }

    /// A base for a region of `len` bytes, at or past the point where its end would wrap.
    pub(crate) fn base(&mut self, len: usize) -> u64 {
        let top = u64::MAX - len as u64;
        self.pick(&[0x1000, 0, 3, (1 << 32) - 8, top, top.wrapping_add(1)])
    }

    /// A range that `grants` opens to `right`, if there is one, or a near miss.
    pub(crate) fn aim(&mut self, grants: &Grants, right: Access) -> Option<(Address, usize)> {
        let any = self.fault();
        let open =
            grants.all.iter().filter(|it| any || it.access.is_some_and(|has| has.contains(right)));
        let open: Vec<_> = open.collect();
        let grant = open.get(self.upto(open.len().saturating_sub(1)))?;
        let size = grant.size;
        let (mut start, mut len) = match (self.upto(3), self.len().min(size)) {
            (0, _) => (0, size),
            (1, len) => (size - len, len),
            (_, len) => (self.upto(size - len), len),
        };
        if right == Access::ATOMIC {
            start += (grant.base + start as u64).wrapping_neg() as usize % 8;
            len = 8;
            if start + len > size && !self.fault() {
                return None;
            }
        }
        let mut at = Address { stag: grant.stag, offset: grant.base.wrapping_add(start as u64) };
        if self.fault() {
            match self.upto(5) {
                0 => len += 1,
                1 => at.offset = at.offset.wrapping_add(1),
                2 => at.offset = at.offset.wrapping_sub(1),
                3 => {
                    at.offset =
                        at.offset.wrapping_add(self.pick(&[8, 1 << 32, 8u64.wrapping_neg()]))
                }
                4 => at.offset = u64::MAX - 7,
                _ => at.stag = Stag(at.stag.0 ^ 1 << self.upto(31)),
            }
        }
        self.spent += len;
        Some((at, len))
    }

    pub(crate) fn atomic(&mut self) -> Atomic {
        let add = self.any();
        let mut word = || self.pick(&[0, !0, 1, 0x8080_8080_8080_8080, 1 << 31, 0xff00]);
        match (word(), word(), word(), self.any()) {
            (mask, _, _, false) => Atomic::FetchAdd { add, mask },
            (compare, compare_mask, swap_mask, true) => {
                Atomic::CompareSwap { compare, compare_mask, swap: add, swap_mask }
            }
        }
    }

    pub(crate) fn framing(&mut self) -> Framing {
        Framing { markers: self.any(), crc: self.any() }
    }

    pub(crate) fn config(&mut self) -> Config {
        let Framing { markers, crc } = self.framing();
        let rtr = [RtrSet::READ, RtrSet::empty(), RtrSet::SEND, RtrSet::WRITE, RtrSet::all()];
        let mut depth = || {
            if self.fault() { 0 } else { self.pick(&[4, 1, 2, 3, 32]) }
        };
        let (ird, ord) = (depth(), depth());
        Config {
            mpa: Settings {
                revision: self.pick(&[Revision::Two, Revision::Two, Revision::One]),
                markers,
                crc,
                ird,
                ord,
                negotiate_reads: !self.rarely(),
                rtr: self.pick(&rtr),
                ..Settings::default()
            },
            policy: match self.upto(2) {
                0 => Arc::new(Tolerant),
                1 => Arc::new(Early),
                _ => Arc::new(Strict),
            },
            receive_timeout: Duration::from_secs((!self.fault()).into()),
            first_msn: self.pick(&[1, u32::MAX - 1]),
            ..Config::default()
        }
    }
}
