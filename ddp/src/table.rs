//! Tagged buffers that one stream owns.

use std::ops::Range;

use crate::{Access, AccessError, Grant, Keys, ReadSource, Region, Stag, TaggedBuffers};

/// The simplest [`TaggedBuffers`]: regions that the table owns, for one stream on one thread.
#[derive(Debug)]
pub struct Table<R>(Keys<Entry<R>>);

#[derive(Debug)]
struct Entry<R> {
    region: R,
    changed: bool,
}

impl<R: Region> Table<R> {
    /// An empty table. Its STags are as hard to guess as `key` (RFC 5040 section 8.1.1).
    pub fn new(key: [u8; 16]) -> Self {
        Self(Keys::new(key))
    }

    /// Gives `region` an STag, with its first byte at tagged offset `base`. Hands the region back
    /// if its end would wrap, or the table is [full](Keys::MAX).
    pub fn insert(&mut self, region: R, base: u64, access: Access) -> Result<Stag, R> {
        let (stag, grant) =
            (self.0.unused(), Grant { base, len: region.view(<[u8]>::len), access });
        let inserted = self.0.insert(stag, Some(grant), Entry { region, changed: false });
        inserted.map(|()| stag).map_err(|entry| entry.region)
    }

    /// Revokes `stag`, invalidated or not, and gives its region back.
    pub fn remove(&mut self, stag: Stag) -> Option<R> {
        self.0.get(stag)?;
        Some(self.0.remove_index(stag)?.region)
    }

    /// Ends all access through `stag`. The region stays until it is removed.
    pub fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        self.0.get_mut(stag).ok_or(AccessError::InvalidStag)?.invalidate()
    }

    /// An unguessable STag that is not zero and names no region.
    pub fn unused_stag(&mut self) -> Stag {
        self.0.unused()
    }

    /// The region behind `stag`, for its owner: no check applies.
    pub fn region_mut(&mut self, stag: Stag) -> Option<&mut R> {
        Some(&mut self.0.get_mut(stag)?.value.region)
    }

    /// Every region, for its owner.
    pub fn regions_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.0.values_mut().map(|entry| &mut entry.region)
    }

    /// Whether a [change](TaggedBuffers::note_change) was noted since the last call, if there is such
    /// a region.
    pub fn take_change(&mut self, stag: Stag) -> Option<bool> {
        Some(std::mem::take(&mut self.0.get_mut(stag)?.value.changed))
    }

    /// Checks a remote access, and gives the region and the range within it.
    #[inline]
    pub fn resolve(
        &self,
        stag: Stag,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<(&R, Range<usize>), AccessError> {
        let key = self.0.get(stag).ok_or(AccessError::InvalidStag)?;
        Ok((&key.value.region, key.grant()?.check(offset, len, needs)?))
    }

    /// Like [`resolve`](Self::resolve), for an access that changes the region.
    #[inline]
    pub fn resolve_mut(
        &mut self,
        stag: Stag,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<(&mut R, Range<usize>), AccessError> {
        let key = self.0.get_mut(stag).ok_or(AccessError::InvalidStag)?;
        let range = key.grant()?.check(offset, len, needs)?;
        Ok((&mut key.value.region, range))
    }

    /// Checks a tagged segment, places it and gives the region. An empty segment is not checked
    /// and has no region (RFC 5041 section 5.2).
    #[inline]
    pub fn place(
        &mut self,
        stag: Stag,
        offset: u64,
        payload: &[u8],
    ) -> Result<Option<&mut R>, AccessError> {
        if payload.is_empty() {
            return Ok(None);
        }
        let (region, range) = self.resolve_mut(stag, offset, payload.len(), Access::WRITE)?;
        region.edit(|bytes| bytes[range].copy_from_slice(payload));
        Ok(Some(region))
    }
}

impl<R: Region> TaggedBuffers for Table<R> {
    type Source<'a>
        = (&'a R, Range<usize>)
    where
        R: 'a;

    fn check(
        &mut self,
        stag: Stag,
        offset: u64,
        len: usize,
        needs: Access,
    ) -> Result<(), AccessError> {
        self.resolve(stag, offset, len, needs).map(drop)
    }

    fn place(&mut self, stag: Stag, offset: u64, payload: &[u8]) -> Result<(), AccessError> {
        Table::place(self, stag, offset, payload).map(drop)
    }

    fn read(&self, stag: Stag, offset: u64, len: usize) -> Result<Self::Source<'_>, AccessError> {
        self.resolve(stag, offset, len, Access::READ)
    }

    fn update(
        &mut self,
        stag: Stag,
        offset: u64,
        update: impl Fn(u64) -> u64,
    ) -> Result<u64, AccessError> {
        let (region, range) = self.resolve_mut(stag, offset, 8, Access::ATOMIC)?;
        Ok(region.edit(|bytes| {
            let word: &mut [u8; 8] = (&mut bytes[range]).try_into().expect("resolved as 8 bytes");
            let original = u64::from_ne_bytes(*word);
            *word = update(original).to_ne_bytes();
            original
        }))
    }

    fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        Table::invalidate(self, stag)
    }

    fn note_change(&mut self, stag: Stag) {
        if let Some(key) = self.0.get_mut(stag) {
            key.value.changed = true;
        }
    }
}

impl<'a, R: Region> ReadSource<'a> for (&'a R, Range<usize>) {
    fn stable(&self) -> Option<&'a [u8]> {
        Some(&self.0.stable()?[self.1.clone()])
    }

    fn copy(&self, range: Range<usize>, out: &mut Vec<u8>) {
        self.0.view(|bytes| out.extend_from_slice(&bytes[self.1.clone()][range]));
    }
}
