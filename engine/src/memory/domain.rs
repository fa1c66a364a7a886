//! A protection domain: the keys that its queue pairs share.
#![allow(unsafe_code)]

use std::{
    io,
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering},
};

use iwarp_rdmap::ddp::{Access, AccessError, Grant, Key, Keys, Stag};

use super::pin::{Pin, outwait};
use crate::sync::{Arc, Mutex, MutexGuard, atomic::fence};

/// A table of keys that any number of queue pairs share, on any threads.
///
/// Its lock is held only to look a key up. A key that is revoked is first taken out, and then the
/// accesses that had passed their check are waited for.
#[derive(Debug)]
pub struct Domain(Mutex<Table>);

/// Memory to [register](Domain::register).
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The address of the first byte.
    pub start: NonNull<u8>,
    /// Its tagged offset, the length and the peer's rights.
    pub grant: Grant,
    /// Who can reach it.
    pub sharing: Sharing,
}

/// Which streams a key is valid on, and who else may change its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Every stream of the domain. No peer can invalidate it, [unless](Domain::set_unshared) there is only one.
    Domain,
    /// One stream, whose peer can invalidate it.
    Stream(StreamId),
    /// The same, and nothing else changes the bytes while that stream's queue pair is locked. So Reads
    /// are answered without a copy.
    Exclusive(StreamId),
}

/// Tells one queue pair's stream from every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(u64);

/// Why a domain refused a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    /// There is no such region or window.
    #[error("there is no such key")]
    Unknown,
    /// The region has a window bound to it, or the window is bound.
    #[error("the key is in use by a window")]
    Bound,
    /// A window's range does not lie within its region, or a range wraps.
    #[error("the range {0}")]
    Range(AccessError),
    /// The domain has as many keys as it can, or has that one already.
    #[error("the domain has no room for the key")]
    Exhausted,
}

/// What an access needs of a key, and the reference that keeps its memory there.
#[derive(Debug)]
pub(super) struct Pinned {
    pub(super) stag: Stag,
    pub(super) region: Region,
    pub(super) pin: Arc<Pin>,
}

#[derive(Debug)]
struct Table {
    keys: Keys<Mapping>,
    /// Those of revoked keys, so that a key for each request takes no allocation.
    spare_pins: Vec<Arc<Pin>>,
    /// The domain has only one stream.
    unshared: bool,
}

const MAX_SPARE_PINS: usize = 64;

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    sharing: Sharing,
    pin: Arc<Pin>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Region { windows: u32 },
    Window { region: Option<Stag> },
}

// SAFETY: `start` points to plain bytes, which `register` has its caller keep there for any thread.
unsafe impl Send for Mapping {}

impl Domain {
    /// An empty domain, whose keys nobody can guess.
    pub fn new() -> io::Result<Self> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self::with_secret(secret))
    }

    /// An empty domain, whose keys follow from `secret`.
    pub fn with_secret(secret: [u8; 16]) -> Self {
        Self(Mutex::new(Table { keys: Keys::new(secret), spare_pins: Vec::new(), unshared: false }))
    }

    /// Gives `region` a key: `stag`, if one was issued elsewhere.
    ///
    /// # Safety
    ///
    /// Until the key is [revoked](Self::revoke) or the domain dropped, the bytes must stay in place and
    /// readable. If it or a window on it allows Writes or atomics, they must be writable too, and no
    /// reference to them may exist. What [`Sharing::Exclusive`] says must be true.
    pub unsafe fn register(&self, region: Region, stag: Option<Stag>) -> Result<Stag, KeyError> {
        let Region { start, grant, sharing } = region;
        if grant.wraps() {
            return Err(KeyError::Range(AccessError::Wrap));
        }
        let kind = Kind::Region { windows: 0 };
        self.insert(stag, Some(grant), (start, sharing, kind))
    }

    /// Says whether the domain has only one stream. Then its peer can invalidate any region that it has
    /// a right to, since no other stream shares the key (RFC 5040 section 8.1.1).
    pub fn set_unshared(&self, unshared: bool) {
        self.0.lock().unshared = unshared;
    }

    /// Makes a window, which grants nothing until it is [bound](Self::bind).
    pub fn allocate_window(&self) -> Result<Stag, KeyError> {
        let (start, kind) = (NonNull::dangling(), Kind::Window { region: None });
        self.insert(None, None, (start, Sharing::Domain, kind))
    }

    /// Opens the part of `region` at tagged offset `offset` through a window that is not bound. The
    /// window has the index of `window`, and takes its lower 8 bits. A peer can invalidate it only if
    /// it is bound to one `stream`.
    ///
    /// # Safety
    ///
    /// What [`register`](Self::register) asks for the rights of `grant` must hold of the region.
    pub unsafe fn bind(
        &self,
        window: Stag,
        (region, offset): (Stag, u64),
        grant: Grant,
        stream: Option<StreamId>,
    ) -> Result<(), KeyError> {
        let mut table = self.0.lock();
        let keys = &mut table.keys;
        let parent = keys.get(region).filter(|key| matches!(key.value.kind, Kind::Region { .. }));
        let parent =
            parent.filter(|key| key.value.sharing == Sharing::Domain).ok_or(KeyError::Unknown)?;
        let range =
            parent.grant().and_then(|whole| whole.check(offset, grant.len, Access::empty()));
        // SAFETY: the range lies within the region.
        let start = unsafe { parent.value.start.add(range.map_err(KeyError::Range)?.start) };
        let key = keys.by_index(window).ok_or(KeyError::Unknown)?;
        match key.value.kind {
            Kind::Region { .. } => return Err(KeyError::Unknown),
            Kind::Window { region: Some(_) } => return Err(KeyError::Bound),
            Kind::Window { region: None } => {
                key.revalidate(window.0 as u8, grant).map_err(KeyError::Range)?
            }
        };
        let mapping = &mut key.value;
        (mapping.start, mapping.kind) = (start, Kind::Window { region: Some(region) });
        mapping.sharing = stream.map_or(Sharing::Domain, Sharing::Stream);
        count_window(keys, Some(region), 1);
        Ok(())
    }

    /// Ends all access through a window, which can then be bound again. Once this returns, not one
    /// more byte is touched through it.
    pub fn unbind(&self, window: Stag) -> Result<(), KeyError> {
        let mut table = self.0.lock();
        let keys = &mut table.keys;
        let key = keys.get_mut(window).filter(|key| matches!(key.value.kind, Kind::Window { .. }));
        let key = key.ok_or(KeyError::Unknown)?;
        let (region, pin) = (detach(key), std::mem::take(&mut key.value.pin));
        // Whoever else ends the window meanwhile must wait for the same accesses, and so for this call.
        let _successor = key.value.pin.clone();
        self.finish_revoking(table, pin, region);
        Ok(())
    }

    /// Takes out a region, or the window that has the index of `stag`. Once this returns, not one more
    /// byte is touched through it. No queue pair of the domain may be locked by the caller.
    pub fn revoke(&self, stag: Stag) -> Result<(), KeyError> {
        let mut table = self.0.lock();
        let keys = &mut table.keys;
        let known = keys.get(stag).is_some();
        let key = keys.by_index(stag).ok_or(KeyError::Unknown)?;
        match key.value.kind {
            Kind::Region { .. } if !known => return Err(KeyError::Unknown),
            Kind::Region { windows: 1.. } => return Err(KeyError::Bound),
            _ => {}
        }
        let region = detach(key);
        let mapping = keys.remove_index(stag).expect("it was just found");
        self.finish_revoking(table, mapping.pin, region);
        Ok(())
    }

    /// What `stag` opens, while it is valid. The memory is there only for as long as its owner says.
    pub fn describe(&self, stag: Stag) -> Option<Region> {
        region_of(self.0.lock().keys.get(stag)?).ok()
    }

    /// Whether a Write or an atomic has come for `stag` since the last call, with no watch waiting.
    pub(crate) fn take_change(&self, stag: Stag) -> bool {
        self.0
            .lock()
            .keys
            .get(stag)
            .is_some_and(|key| key.value.pin.changed.swap(false, Ordering::Relaxed))
    }

    /// An STag that names nothing.
    pub(crate) fn unused_stag(&self) -> Stag {
        self.0.lock().keys.unused()
    }

    /// Keeps the memory of `stag` there, if `stream` may use that.
    #[inline]
    pub(super) fn pin(&self, stag: Stag, stream: StreamId) -> Result<Pinned, AccessError> {
        let keys = &self.0.lock().keys;
        let key =
            keys.get(stag).filter(|key| key.value.sharing.stream().is_none_or(|it| it == stream));
        let key = key.ok_or(AccessError::InvalidStag)?;
        Ok(Pinned { stag, region: region_of(key)?, pin: key.value.pin.clone() })
    }

    /// Invalidates `stag` for the peer of `stream`. Only that stream can be using it, so there is
    /// nothing to wait for.
    pub(super) fn invalidate(&self, stag: Stag, stream: StreamId) -> Result<(), AccessError> {
        let mut table = self.0.lock();
        let Table { keys, unshared, .. } = &mut *table;
        let key = keys.get_mut(stag).ok_or(AccessError::InvalidStag)?;
        let is_offered = !key.grant()?.access.is_empty();
        let allowed = match (key.value.sharing.stream(), key.value.kind) {
            (None, Kind::Region { windows: 0 }) => *unshared && is_offered,
            (bound_to, _) => bound_to == Some(stream),
        };
        if !allowed {
            return Err(AccessError::InvalidStag);
        }
        let region = detach(key);
        count_window(keys, region, -1);
        Ok(())
    }

    fn insert(
        &self,
        stag: Option<Stag>,
        grant: Option<Grant>,
        (start, sharing, kind): (NonNull<u8>, Sharing, Kind),
    ) -> Result<Stag, KeyError> {
        let Table { keys, spare_pins, .. } = &mut *self.0.lock();
        let mapping = Mapping { start, sharing, pin: spare_pins.pop().unwrap_or_default(), kind };
        let stag = stag.unwrap_or_else(|| keys.unused());
        keys.insert(stag, grant, mapping).map(|()| stag).map_err(|_| KeyError::Exhausted)
    }

    /// A window holds its `region` until the accesses through it are over.
    fn finish_revoking<'a>(
        &'a self,
        mut table: MutexGuard<'a, Table>,
        pin: Arc<Pin>,
        region: Option<Stag>,
    ) {
        let in_use = Arc::strong_count(&pin) > 1;
        // As in `Arc`: the accesses that are over must be seen to be.
        fence(Ordering::Acquire);
        if in_use {
            drop(table);
            outwait(pin);
            table = self.0.lock();
        } else if table.spare_pins.len() < MAX_SPARE_PINS {
            pin.changed.store(false, Ordering::Relaxed);
            table.spare_pins.push(pin);
        }
        count_window(&mut table.keys, region, -1);
    }
}

impl Sharing {
    #[inline]
    fn stream(self) -> Option<StreamId> {
        match self {
            Self::Domain => None,
            Self::Stream(stream) | Self::Exclusive(stream) => Some(stream),
        }
    }
}

impl StreamId {
    /// One that no other stream has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[inline]
fn region_of(key: &Key<Mapping>) -> Result<Region, AccessError> {
    Ok(Region { start: key.value.start, grant: key.grant()?, sharing: key.value.sharing })
}

/// Makes `key` invalid, and gives the region that it was bound to, if it is a window.
fn detach(key: &mut Key<Mapping>) -> Option<Stag> {
    _ = key.invalidate();
    match &mut key.value.kind {
        Kind::Window { region } => region.take(),
        Kind::Region { .. } => None,
    }
}

fn count_window(keys: &mut Keys<Mapping>, region: Option<Stag>, change: i32) {
    let kind = region.and_then(|region| keys.get_mut(region)).map(|key| &mut key.value.kind);
    if let Some(Kind::Region { windows }) = kind {
        *windows = windows.strict_add_signed(change);
    }
}
