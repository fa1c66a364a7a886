//! The issuing of STags (RFC 5040 section 8.1.1).

use std::{collections::hash_map, fmt};

use rustc_hash::FxHashMap;
use siphasher::sip::SipHasher13;

use crate::{AccessError, Grant, Stag};

/// STags, each with what it grants and a value of the owner's.
///
/// The upper 24 bits of an STag are its index, which no two share. The owner may change the other 8.
pub struct Keys<T> {
    // We draw the indexes at random, so a peer cannot make them collide in a weak hash.
    entries: FxHashMap<u32, Key<T>>,
    generator: SipHasher13,
    drawn: u64,
}

/// One STag.
#[derive(Debug)]
pub struct Key<T> {
    /// The owner's value.
    pub value: T,
    stag: Stag,
    /// Absent while the STag is invalid.
    grant: Option<Grant>,
}

impl<T> Keys<T> {
    /// The most STags at once: half of the indexes, so that a free one is soon drawn.
    pub const MAX: usize = 1 << 23;

    /// No STags. Those to come are as hard to guess as `secret`.
    pub fn new(secret: [u8; 16]) -> Self {
        let generator = SipHasher13::new_with_key(&secret);
        Self { entries: FxHashMap::default(), generator, drawn: 0 }
    }

    /// An unguessable STag whose index is neither zero nor in use.
    pub fn unused(&mut self) -> Stag {
        loop {
            self.drawn += 1;
            let stag = Stag(self.generator.hash(&self.drawn.to_le_bytes()) as u32);
            if index(stag) != 0 && !self.entries.contains_key(&index(stag)) {
                return stag;
            }
        }
    }

    /// Adds `stag`, which is invalid if there is no `grant`. Hands `value` back if the index is in use,
    /// there are too many, or the range would wrap.
    pub fn insert(&mut self, stag: Stag, grant: Option<Grant>, value: T) -> Result<(), T> {
        let allowed = self.entries.len() < Self::MAX && !grant.is_some_and(|grant| grant.wraps());
        match self.entries.entry(index(stag)) {
            hash_map::Entry::Vacant(place) if allowed => {
                _ = place.insert(Key { value, stag, grant })
            }
            _ => return Err(value),
        }
        Ok(())
    }

    /// Takes out the STag that has the index of `stag`.
    pub fn remove_index(&mut self, stag: Stag) -> Option<T> {
        Some(self.entries.remove(&index(stag))?.value)
    }

    /// The STag that has the index of `stag`, valid or not.
    #[inline]
    pub fn by_index(&mut self, stag: Stag) -> Option<&mut Key<T>> {
        self.entries.get_mut(&index(stag))
    }

    /// `stag`, valid or not.
    #[inline]
    pub fn get(&self, stag: Stag) -> Option<&Key<T>> {
        self.entries.get(&index(stag)).filter(|key| key.stag == stag)
    }

    /// `stag`, valid or not.
    #[inline]
    pub fn get_mut(&mut self, stag: Stag) -> Option<&mut Key<T>> {
        self.by_index(stag).filter(|key| key.stag == stag)
    }

    /// Every value.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.values_mut().map(|key| &mut key.value)
    }
}

impl<T> Key<T> {
    /// What it grants, while it is valid.
    #[inline]
    pub fn grant(&self) -> Result<Grant, AccessError> {
        self.grant.ok_or(AccessError::InvalidStag)
    }

    /// Ends what it grants.
    pub fn invalidate(&mut self) -> Result<(), AccessError> {
        self.grant.take().map(drop).ok_or(AccessError::InvalidStag)
    }

    /// Makes it grant `grant`, with `key` as its lower 8 bits, and gives the STag.
    pub fn revalidate(&mut self, key: u8, grant: Grant) -> Result<Stag, AccessError> {
        if grant.wraps() {
            return Err(AccessError::Wrap);
        }
        (self.stag, self.grant) = (Stag(index(self.stag) << 8 | u32::from(key)), Some(grant));
        Ok(self.stag)
    }
}

impl<T> fmt::Debug for Keys<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").field("len", &self.entries.len()).finish_non_exhaustive()
    }
}

#[inline]
fn index(stag: Stag) -> u32 {
    stag.0 >> 8
}
