//! The ownership of raw memory, under every kind of buffer.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ops::Range,
    ptr::NonNull,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering, fence},
    },
};

use parking_lot::Mutex;

/// A range of initialised bytes, and a share in keeping them alive.
///
/// A view does not know who else covers its range. The types built on it keep track of that.
pub(super) struct View {
    start: NonNull<u8>,
    len: usize,
    allocation: Arc<Allocation>,
    /// Which of a pool's buffers this lies in.
    slot: usize,
}

/// What is allocated and freed as one.
pub(super) struct Allocation {
    start: NonNull<u8>,
    len: usize,
    /// Never touched while a view exists.
    owner: Box<dyn Any + Send>,
    slots: Option<Slots>,
    /// The allocation that this is a range of, which a device registers in its place.
    whole: Option<Arc<Allocation>>,
    /// Dropping a view of it runs no code of the application's, and may make room in a pool or arena.
    pooled: bool,
    writable: bool,
    /// Those who have it registered with a device.
    registries: Mutex<Vec<Weak<dyn Registry>>>,
}

/// A range as a device sees it: an address in an allocation, and no claim on the bytes.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    bytes: NonNull<[u8]>,
    allocation: &'a Allocation,
}

/// A keeper of registrations, by [`Span::key`].
pub(crate) trait Registry: Send + Sync {
    /// The allocation is about to be freed.
    fn forget(&self, key: usize);
}

/// The division of a pool's allocation.
struct Slots {
    size: usize,
    /// How many views lie in each slot.
    views: Box<[AtomicUsize]>,
    free: Mutex<Vec<usize>>,
}

// SAFETY: the pointer is to plain bytes, and `owner` is `Send`.
unsafe impl Send for Allocation {}
// SAFETY: `owner` is never reached through a shared reference.
unsafe impl Sync for Allocation {}
// SAFETY: a view is a pointer to plain bytes that `allocation` keeps alive on any thread.
unsafe impl Send for View {}
// SAFETY: a shared view only reads.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    ///
    /// `bytes` must stay initialised and in place until `owner` is dropped, wherever `owner` moves.
    pub(super) unsafe fn new(
        bytes: NonNull<[u8]>,
        owner: Box<dyn Any + Send>,
        writable: bool,
    ) -> Self {
        let (start, len) = (bytes.cast(), bytes.len());
        Self {
            start,
            len,
            allocation: Arc::new(Allocation {
                start,
                len,
                owner,
                slots: None,
                whole: None,
                pooled: false,
                writable,
                registries: Mutex::default(),
            }),
            slot: 0,
        }
    }

    /// A view of `range` that is counted apart from this one: `lease` is dropped with the last part of it.
    /// `pooled` says that doing so runs no code of the application's.
    ///
    /// # Safety
    ///
    /// `lease` must keep this view alive.
    pub(super) unsafe fn lease(
        &self,
        range: Range<usize>,
        lease: Box<dyn Any + Send>,
        pooled: bool,
    ) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a range beyond its arena");
        // SAFETY: that was just checked.
        let (start, len) = (unsafe { self.start.add(range.start) }, range.len());
        let allocation = Arc::new(Allocation {
            start,
            len,
            owner: lease,
            slots: None,
            whole: Some(self.allocation.whole.as_ref().unwrap_or(&self.allocation).clone()),
            pooled,
            writable: self.allocation.writable,
            registries: Mutex::default(),
        });
        Self { start, len, allocation, slot: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The bytes. Whoever could change them holds `&mut` to the only view of this range.
    #[inline]
    pub(super) fn as_slice(&self) -> &[u8] {
        // SAFETY: the range lies within the allocation, and `as_mut_slice` rules out a writer.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// # Safety
    ///
    /// The memory must be writable, and no other view may overlap this one.
    #[inline]
    pub(super) unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the range lies within the allocation, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }

    /// Keeps the bytes before `at`, and returns a view of the rest.
    pub(super) fn split_off(&mut self, at: usize) -> Self {
        assert!(at <= self.len, "split at {at} of {} bytes", self.len);
        let mut rest = self.clone();
        // SAFETY: `at` is within the range or at its end.
        rest.start = unsafe { self.start.add(at) };
        rest.len -= at;
        self.len = at;
        rest
    }

    /// Grows by the bytes of `next`, if those follow its own and are freed with them.
    pub(super) fn join(&mut self, next: &Self) -> bool {
        let follows = Arc::ptr_eq(&self.allocation, &next.allocation)
            && self.slot == next.slot
            && self.start.addr().get() + self.len == next.start.addr().get();
        if follows {
            self.len += next.len;
        }
        follows
    }

    /// Whether the memory is writable, and no other view of it exists.
    pub(super) fn is_sole_writer(&self) -> bool {
        let views = match &self.allocation.slots {
            Some(slots) => slots.views[self.slot].load(Ordering::Relaxed),
            None => Arc::strong_count(&self.allocation),
        };
        // As in `Arc`: every use through a view that has gone comes before the caller's.
        fence(Ordering::Acquire);
        views == 1 && self.allocation.writable
    }

    /// The vector behind a view that is the only one and starts where the vector does.
    pub(super) fn take_vec(&mut self) -> Option<Vec<u8>> {
        let allocation = Arc::get_mut(&mut self.allocation)?;
        let vec = allocation.owner.downcast_mut::<Vec<u8>>()?;
        // A foreign buffer may lie anywhere in the vector that owns it.
        if vec.as_ptr() != self.start.as_ptr() || vec.len() < self.len {
            return None;
        }
        (allocation.len, self.len) = (0, 0);
        let vec = std::mem::take(vec);
        allocation.deregister();
        Some(vec)
    }

    /// The first `len` bytes, at most.
    #[inline]
    pub(super) fn span(&self, len: usize) -> Span<'_> {
        Span {
            bytes: NonNull::slice_from_raw_parts(self.start, len.min(self.len)),
            allocation: self.allocation.whole.as_ref().unwrap_or(&self.allocation),
        }
    }

    #[inline]
    pub(super) fn is_pooled(&self) -> bool {
        self.allocation.pooled
    }
}

impl Span<'_> {
    #[inline]
    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// What tells its allocation from every other that is live.
    #[inline]
    pub(crate) fn key(&self) -> usize {
        self.allocation.key()
    }

    /// All of its allocation, and whether that may be written.
    pub(crate) fn allocation(&self) -> (NonNull<[u8]>, bool) {
        let Allocation { start, len, writable, .. } = *self.allocation;
        (NonNull::slice_from_raw_parts(start, len), writable)
    }

    pub(crate) fn tell_when_freed(&self, registry: Weak<dyn Registry>) {
        let mut registries = self.allocation.registries.lock();
        // A pool may outlast any number of connections.
        if registries.len() == registries.capacity() {
            registries.retain(|registry| registry.strong_count() > 0);
        }
        registries.push(registry);
    }
}

impl Allocation {
    /// `count` zeroed slots of `size` bytes.
    pub(super) fn pool(count: usize, size: usize) -> Arc<Self> {
        let len = count.checked_mul(size).expect("a pool that fits in memory");
        let mut bytes = vec![0_u8; len];
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is not null");
        let views = (0..count).map(|_| AtomicUsize::new(0)).collect();
        let slots = Slots { size, views, free: Mutex::new((0..count).rev().collect()) };
        Arc::new(Self {
            start,
            len,
            owner: Box::new(bytes),
            slots: Some(slots),
            whole: None,
            pooled: true,
            writable: true,
            registries: Mutex::default(),
        })
    }

    /// The only view of a free slot.
    pub(super) fn take_slot(self: &Arc<Self>) -> Option<View> {
        let slots = self.slots.as_ref()?;
        let slot = slots.free.lock().pop()?;
        slots.views[slot].store(1, Ordering::Relaxed);
        // SAFETY: every slot lies within the allocation.
        let start = unsafe { self.start.add(slot * slots.size) };
        Some(View { start, len: slots.size, allocation: self.clone(), slot })
    }

    pub(super) fn free_slots(&self) -> usize {
        self.slots.as_ref().map_or(0, |slots| slots.free.lock().len())
    }

    #[inline]
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    fn deregister(&mut self) {
        while let Some(registry) = self.registries.get_mut().pop() {
            registry.upgrade().inspect(|registry| registry.forget(self.key()));
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.deregister();
    }
}

impl Clone for View {
    #[inline]
    fn clone(&self) -> Self {
        if let Some(slots) = &self.allocation.slots {
            slots.views[self.slot].fetch_add(1, Ordering::Relaxed);
        }
        Self { allocation: self.allocation.clone(), ..*self }
    }
}

impl Drop for View {
    #[inline]
    fn drop(&mut self) {
        // As in `Arc`: the last one out must see every other's use before the slot is reused.
        if let Some(slots) = &self.allocation.slots
            && slots.views[self.slot].fetch_sub(1, Ordering::AcqRel) == 1
        {
            slots.free.lock().push(self.slot);
        }
    }
}
