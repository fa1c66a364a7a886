//! A protection domain: its regions and windows, and the checks on local keys.
//!
//! The engine checks what peers do with the same keys.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ffi::c_uint,
    ptr::NonNull,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use iwarp_engine::{self as engine, KeyError, Sharing, StreamId};
use iwarp_rdmap::ddp::{Access, Grant, Stag};
use iwarp_verbs_sys::*;
use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::{
    attributes::{MAX_MESSAGE, ensure, support},
    buffer::{Buffer, Piece, RegionId},
};
use crate::events::lock;

pub(crate) struct Domain {
    pub(crate) keys: Arc<engine::Domain>,
    tables: Mutex<Tables>,
}

/// A queue that may hold buffers in a domain's regions.
pub(crate) trait Holder: Send + Sync {
    /// Has its cache and its buffers forget `region`.
    fn forget(&self, region: RegionId);
}

/// The regions that a [`Holder`] used last. It is kept under the same lock as the buffers.
#[derive(Default)]
pub(crate) struct KeyCache([Option<Region>; 4]);

/// A request to bind a type 2 window.
#[derive(Clone, Copy)]
pub(crate) struct Bind {
    /// The window's index, and the 8 bits that the program chose.
    pub(crate) rkey: u32,
    /// The key of the region, and a range within that.
    pub(crate) region: u32,
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) access: c_uint,
}

#[derive(Default)]
struct Tables {
    regions: FxHashMap<u32, Region>,
    holders: Vec<Weak<dyn Holder>>,
    queue_pairs: usize,
    paths: usize,
    /// The latest keys to be deregistered, to say so when one is used.
    deregistered: VecDeque<u32>,
}

#[derive(Clone, Copy)]
struct Region {
    key: u32,
    id: RegionId,
    start: NonNull<u8>,
    grant: Grant,
    access: c_uint,
    /// A work request has named it.
    posted: bool,
}

// SAFETY: `start` points to plain bytes, which any thread may use while they are registered.
unsafe impl Send for Region {}

type Result<T, E = Errno> = std::result::Result<T, E>;

const REMEMBERED_KEYS: usize = 256;
const CHANGES_BY_PEERS: c_uint = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

impl Domain {
    pub(crate) fn new() -> Result<Self> {
        let keys = engine::Domain::new().map_err(|_| Errno::EIO)?;
        Ok(Self { keys: Arc::new(keys), tables: Mutex::default() })
    }

    /// Gives the key, which is both the lkey and the rkey.
    ///
    /// # Safety
    ///
    /// The range must stay mapped as it is until it is deregistered.
    pub(crate) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: c_uint,
    ) -> Result<u32> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let access = access & !IBV_ACCESS_OPTIONAL_RANGE;
        support(access & IBV_ACCESS_ON_DEMAND == 0)?;
        ensure(access < IBV_ACCESS_HUGETLB << 1 && start.addr().checked_add(len).is_some())?;
        let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        ensure(writable || access & CHANGES_BY_PEERS == 0)?;
        fault_in(start, len, writable)?;

        let start = NonNull::new(start).unwrap_or(NonNull::dangling());
        let grant = grant(iova, len, access);
        let region = engine::Region { start, grant, sharing: Sharing::Domain };
        // SAFETY: it is mapped with these rights, and the caller keeps it so.
        let Stag(key) = unsafe { self.keys.register(region, None) }.map_err(errno)?;
        let id = RegionId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let region = Region { key, id, start, grant, access, posted: false };
        lock(&self.tables).regions.insert(key, region);
        Ok(key)
    }

    /// Once this returns, neither a peer nor posted work touches the region. No lock may be held.
    pub(crate) fn deregister(&self, key: u32) -> Result<()> {
        self.keys.revoke(Stag(key)).map_err(errno)?;
        let mut tables = lock(&self.tables);
        let region = tables.regions.remove(&key).ok_or(Errno::EINVAL)?;
        if tables.deregistered.len() == REMEMBERED_KEYS {
            tables.deregistered.pop_front();
        }
        tables.deregistered.push_back(key);
        let holders = if region.posted { tables.holders.clone() } else { Vec::new() };
        drop(tables);
        // In order of creation. So a shared queue comes before the queue pairs that take from it.
        holders.iter().filter_map(Weak::upgrade).for_each(|holder| holder.forget(region.id));
        Ok(())
    }

    pub(crate) fn add_holder(&self, holder: Weak<dyn Holder>) {
        let holders = &mut lock(&self.tables).holders;
        if holders.len() == holders.capacity() {
            holders.retain(|holder| holder.strong_count() > 0);
        }
        holders.push(holder);
    }

    /// Notes that a queue pair has come or gone.
    pub(crate) fn count_queue_pairs(&self, change: isize) {
        let count = &mut lock(&self.tables).queue_pairs;
        *count = count.strict_add_signed(change);
        self.keys.set_unshared(*count == 1);
    }

    /// Notes that `ibv_modify_qp` has given one of its queue pairs a peer on an iWARP device.
    pub(crate) fn count_path(&self) {
        lock(&self.tables).paths += 1;
    }

    /// The key of the region that perftest forgets, if that is the only one left. On iWARP it registers
    /// 8 bytes of credits for each queue pair, and deregisters them only if it used rdma_cm.
    pub(crate) fn forgotten_credits(&self) -> Option<u32> {
        let Tables { regions, paths, .. } = &*lock(&self.tables);
        let region = regions.values().next().filter(|_| regions.len() == 1 && *paths > 0)?;
        (region.grant.len == 8 * paths).then_some(region.key)
    }

    pub(crate) fn allocate_window(&self) -> Result<u32> {
        self.keys.allocate_window().map(|Stag(key)| key).map_err(errno)
    }

    pub(crate) fn free_window(&self, rkey: u32) -> Result<()> {
        self.keys.revoke(Stag(rkey)).map_err(errno)
    }

    /// Opens a window to the peer of `stream`, or says why not.
    pub(crate) fn bind(&self, bind: Bind, stream: StreamId) -> Result<(), String> {
        let Bind { rkey, region, address, len, access } = bind;
        let failed = |why: &str| {
            format!("binding window {rkey:#010x} to {len} bytes at {address:#x}: {why}")
        };
        let found = lock(&self.tables).regions.get(&region).map(|region| region.access);
        let rights = found.ok_or_else(|| failed(self.explain_unknown(region)))?;
        if rights & IBV_ACCESS_MW_BIND == 0 {
            return Err(failed("the region lacks IBV_ACCESS_MW_BIND"));
        } else if rights & IBV_ACCESS_LOCAL_WRITE == 0 && access & CHANGES_BY_PEERS != 0 {
            return Err(failed("the region lacks IBV_ACCESS_LOCAL_WRITE"));
        }
        let grant = grant(address, len.try_into().unwrap_or(usize::MAX), access);
        // SAFETY: a region with the right to local writes was found writable when it was registered.
        let bound =
            unsafe { self.keys.bind(Stag(rkey), (Stag(region), address), grant, Some(stream)) };
        bound.map_err(|error| match error {
            KeyError::Bound => failed("it is still bound: invalidate it first"),
            error => failed(&error.to_string()),
        })
    }

    /// Closes a window, or says why not.
    pub(crate) fn invalidate(&self, rkey: u32) -> Result<(), String> {
        let unbound = self.keys.unbind(Stag(rkey));
        unbound.map_err(|_| format!("invalidating {rkey:#010x}: it is no window of this domain"))
    }

    /// The memory of `list`, which is [invalid](Buffer::fault) unless its keys allow `needs`.
    #[inline]
    pub(crate) fn resolve(&self, list: &[ibv_sge], needs: c_uint, cache: &mut KeyCache) -> Buffer {
        match list {
            [sge @ ibv_sge { length: 1..=MAX_MESSAGE, .. }] => {
                self.piece(sge, needs, cache).map_or_else(Buffer::invalid, Buffer::one)
            }
            _ => self.resolve_many(list, needs, cache),
        }
    }

    /// What became of `key`, which is not valid here.
    pub(crate) fn explain_unknown(&self, key: u32) -> &'static str {
        let tables = lock(&self.tables);
        match (tables.regions.contains_key(&key), tables.deregistered.contains(&key)) {
            (true, _) => "a Send with Invalidate has closed the region",
            (false, true) => "the region was deregistered",
            (false, false) => "the protection domain has no such key",
        }
    }

    fn resolve_many(&self, list: &[ibv_sge], needs: c_uint, cache: &mut KeyCache) -> Buffer {
        let len: u64 = list.iter().map(|sge| u64::from(sge.length)).sum();
        if len > MAX_MESSAGE.into() {
            return Buffer::invalid(format!("{len} bytes: a message has at most {MAX_MESSAGE}"));
        }
        // An empty element names no memory, so its key is not looked at.
        let pieces = list.iter().filter(|it| it.length > 0).map(|it| self.piece(it, needs, cache));
        pieces.collect::<Result<_, _>>().map_or_else(Buffer::invalid, Buffer::many)
    }

    #[inline]
    fn piece(&self, sge: &ibv_sge, needs: c_uint, cache: &mut KeyCache) -> Result<Piece, String> {
        let region = match &mut cache.0[(sge.lkey >> 8) as usize % 4] {
            Some(region) if region.key == sge.lkey => region,
            slot => slot.insert(self.look_up(sge)?),
        };
        match region.grant.check(sge.addr, sge.length as usize, Access::empty()) {
            Ok(range) if region.access & needs == needs => {
                // SAFETY: the range lies in a region with these rights. Whoever deregisters that has
                // the cache and the buffer forget it.
                Ok(unsafe { Piece::new(region.start.add(range.start), sge.length, region.id) })
            }
            Ok(_) => Err(refusal(sge, " lacks IBV_ACCESS_LOCAL_WRITE")),
            Err(_) => Err(refusal(sge, &coverage(region.grant))),
        }
    }

    #[cold]
    fn look_up(&self, sge: &ibv_sge) -> Result<Region, String> {
        let found = lock(&self.tables).regions.get_mut(&sge.lkey).map(|region| {
            region.posted = true;
            *region
        });
        found.ok_or_else(|| refusal(sge, &format!(": {}", self.explain_unknown(sge.lkey))))
    }
}

/// The words that follow a key to say what it covers.
pub(crate) fn coverage(Grant { base, len, .. }: Grant) -> String {
    format!(" covers only {base:#x}-{:#x}", base + len as u64)
}

#[cold]
fn refusal(ibv_sge { addr, length, lkey }: &ibv_sge, why: &str) -> String {
    format!("{length} bytes at {addr:#x}: lkey {lkey:#010x}{why}")
}

fn grant(address: u64, len: usize, flags: c_uint) -> Grant {
    let base = if flags & IBV_ACCESS_ZERO_BASED == 0 { address } else { 0 };
    Grant { base, len, access: remote_rights(flags) }
}

/// What `ibv_access_flags` allow a peer.
pub(crate) fn remote_rights(flags: c_uint) -> Access {
    let mut access = Access::empty();
    access.set(Access::READ, flags & IBV_ACCESS_REMOTE_READ != 0);
    access.set(Access::WRITE, flags & IBV_ACCESS_REMOTE_WRITE != 0);
    access.set(Access::ATOMIC, flags & IBV_ACCESS_REMOTE_ATOMIC != 0);
    access
}

/// Does what pinning would: finds memory that is not there or not writable now, and not in a copy.
fn fault_in(start: *mut u8, len: usize, writable: bool) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    // SAFETY: it only reads a setting.
    let lead = start.addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (page, len) = (start.wrapping_sub(lead).cast(), len + lead);
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes a byte or a mapping, whatever the range.
    let result = unsafe {
        match libc::madvise(page, 0, advice) {
            0 => libc::madvise(page, len, advice),
            // Before Linux 5.14, only a missing mapping can be found.
            _ => libc::msync(page, len, libc::MS_ASYNC),
        }
    };
    if result == 0 { Ok(()) } else { Err(Errno::EFAULT) }
}

fn errno(error: KeyError) -> Errno {
    match error {
        KeyError::Unknown | KeyError::Range(_) => Errno::EINVAL,
        KeyError::Bound => Errno::EBUSY,
        KeyError::Exhausted => Errno::ENOMEM,
    }
}
