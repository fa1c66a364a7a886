//! The tagged buffers of one stream (RFC 5041 sections 5.1.1 and 7.1).

use std::{collections::hash_map, fmt, ops::Range};

use rustc_hash::FxHashMap;
use siphasher::sip::SipHasher13;

use crate::{AccessError, Region, Stag};

bitflags::bitflags! {
    /// What the peer may do with a region. No right implies another.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Be the source of an RDMA Read.
        const READ = 1;
        /// Be the target of an RDMA Write.
        const WRITE = 2;
        /// Be the target of FetchAdd and CmpSwap.
        const ATOMIC = 4;
    }
}

/// The regions that one stream's peer may use, by STag.
///
/// A table belongs to one stream, so another stream's STag is simply unknown here.
pub struct Table<R> {
    // We draw the keys at random, so a peer cannot make them collide in a weak hash.
    entries: FxHashMap<Stag, Entry<R>>,
    generator: SipHasher13,
    drawn: u64,
}

impl<R: Region> Table<R> {
    /// An empty table. Its STags are as hard to guess as `key` (RFC 5040 section 8.1.1).
    pub fn new(key: [u8; 16]) -> Self {
        Self { entries: FxHashMap::default(), generator: SipHasher13::new_with_key(&key), drawn: 0 }
    }

    /// Gives `region` an STag, with its first byte at tagged offset `base`. Hands the region back
    /// if its end would wrap.
    pub fn insert(&mut self, region: R, base: u64, access: Access) -> Result<Stag, R> {
        let stag = self.unused_stag();
        self.insert_as(stag, region, base, access)
    }

    /// Like [`insert`](Self::insert), under an STag that was issued elsewhere. Also hands the region
    /// back if that is in use.
    pub fn insert_as(
        &mut self,
        stag: Stag,
        region: R,
        base: u64,
        access: Access,
    ) -> Result<Stag, R> {
        let len = region.view(<[u8]>::len);
        let (Some(_), hash_map::Entry::Vacant(place)) =
            (base.checked_add(len as u64), self.entries.entry(stag))
        else {
            return Err(region);
        };
        place.insert(Entry { region, base, len, access: Some(access) });
        Ok(stag)
    }

    /// Revokes `stag`, invalidated or not, and gives its region back.
    pub fn remove(&mut self, stag: Stag) -> Option<R> {
        Some(self.entries.remove(&stag)?.region)
    }

    /// Ends all access through `stag`. The region stays until it is removed.
    pub fn invalidate(&mut self, stag: Stag) -> Result<(), AccessError> {
        let access = self.entries.get_mut(&stag).and_then(|entry| entry.access.take());
        access.map(drop).ok_or(AccessError::InvalidStag)
    }

    /// An unguessable STag that is not zero and names no region.
    pub fn unused_stag(&mut self) -> Stag {
        loop {
            self.drawn += 1;
            let stag = Stag(self.generator.hash(&self.drawn.to_le_bytes()) as u32);
            if stag.0 != 0 && !self.entries.contains_key(&stag) {
                return stag;
            }
        }
    }

    /// The region behind `stag`, for its owner: no check applies.
    pub fn region_mut(&mut self, stag: Stag) -> Option<&mut R> {
        Some(&mut self.entries.get_mut(&stag)?.region)
    }

    /// Every region, for its owner.
    pub fn regions_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.entries.values_mut().map(|entry| &mut entry.region)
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
        let entry = self.entries.get(&stag).ok_or(AccessError::InvalidStag)?;
        Ok((&entry.region, entry.check(offset, len, needs)?))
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
        let entry = self.entries.get_mut(&stag).ok_or(AccessError::InvalidStag)?;
        let range = entry.check(offset, len, needs)?;
        Ok((&mut entry.region, range))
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

/// Where `len` bytes at tagged offset `offset` lie within `size` bytes that start at `base`.
#[inline]
pub fn locate(
    (base, size): (u64, usize),
    offset: u64,
    len: usize,
) -> Result<Range<usize>, AccessError> {
    let end = offset.checked_add(len as u64).ok_or(AccessError::Wrap)?;
    if offset < base || end - base > size as u64 {
        return Err(AccessError::Bounds);
    }
    Ok((offset - base) as usize..(end - base) as usize)
}

impl<R> fmt::Debug for Table<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("regions", &self.entries.len()).finish_non_exhaustive()
    }
}

struct Entry<R> {
    region: R,
    base: u64,
    len: usize,
    /// `None` once invalidated.
    access: Option<Access>,
}

impl<R> Entry<R> {
    #[inline]
    fn check(&self, offset: u64, len: usize, needs: Access) -> Result<Range<usize>, AccessError> {
        if !self.access.ok_or(AccessError::InvalidStag)?.contains(needs) {
            return Err(AccessError::Rights);
        }
        locate((self.base, self.len), offset, len)
    }
}
