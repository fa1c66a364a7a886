#![allow(unsafe_code)]

use std::{fmt, sync::Arc};

use orderly_allocator::{Allocation, Allocator};
use parking_lot::Mutex;

use super::{buffer::Buffer, view::View};

/// One large allocation, from which buffers of any length are cut.
///
/// A range is an ordinary [`Buffer`]: use it as a slice, post it, split it, [freeze](Buffer::freeze) it, or
/// [expose](crate::Connection::expose) it alone. It goes back to the arena when it, and every part split or
/// frozen from it, is dropped. Only taking and giving back take a lock.
///
/// On a card, a connection registers the whole arena once, when it first posts a range. Exposing a range, or
/// reading into one, still registers that range, since it opens it to the peer.
///
/// ```
/// let arena = iwarp::Arena::new(1 << 20);
/// let mut value = arena.take(1 << 20).unwrap();
/// value[..5].copy_from_slice(b"hello");
/// let greeting = value.freeze().slice(0..5);
/// assert!(arena.take(1).is_none());
/// drop(greeting);
/// assert_eq!(arena.available(), 1 << 20);
/// ```
#[derive(Clone)]
pub struct Arena(Arc<Shared>);

struct Shared {
    /// Writable, and never lent: only the ranges are.
    memory: View,
    /// The bytes in each of the allocator's units.
    unit: usize,
    /// Absent if there is not one unit.
    allocator: Option<Mutex<Allocator>>,
    /// The memory has no owner of the application's.
    pooled: bool,
}

/// Gives a range back when it is dropped.
struct Lease {
    arena: Arc<Shared>,
    units: Allocation,
}

impl Arena {
    /// Each range starts at a multiple of this address, so that no two share a cache line, and takes a
    /// multiple of this many bytes. An arena of over 256 GiB counts in larger steps.
    pub const ALIGN: usize = 64;

    /// An arena of at least `capacity` bytes. The system provides each page when it is first used.
    ///
    /// For huge pages or a mapped file, convert a [foreign](Buffer::from_foreign) buffer instead.
    pub fn new(capacity: usize) -> Self {
        let len = capacity.checked_next_multiple_of(unit_for(capacity));
        let len = len.and_then(|len| len.checked_add(Self::ALIGN - 1));
        Self::over(Buffer::zeroed(len.expect("an arena that fits in memory")), true)
    }

    /// A range of `len` zero bytes, unless no free range is that long.
    pub fn take(&self, len: usize) -> Option<Buffer> {
        let mut buffer = self.take_dirty(len)?;
        buffer.fill(0);
        Some(buffer)
    }

    /// A range that still holds its last user's bytes: for one that is about to be overwritten.
    pub fn take_dirty(&self, len: usize) -> Option<Buffer> {
        if len == 0 {
            return Some(Buffer::zeroed(0));
        }
        let Shared { memory, unit, allocator, pooled } = &*self.0;
        let units = allocator.as_ref()?.lock().alloc(len.div_ceil(*unit).try_into().ok()?)?;
        let (start, lease) = (units.offset as usize * unit, Lease { arena: self.0.clone(), units });
        // SAFETY: the lease holds the arena. Until it is dropped, the allocator gives the range to no other.
        Some(Buffer::whole(unsafe { memory.lease(start..start + len, Box::new(lease), *pooled) }))
    }

    /// How many bytes it has.
    pub fn capacity(&self) -> usize {
        self.0.memory.len() / self.0.unit * self.0.unit
    }

    /// How many bytes are not in use. They need not be in one piece.
    pub fn available(&self) -> usize {
        let units = self.0.allocator.as_ref().map_or(0, |it| it.lock().total_available());
        units as usize * self.0.unit
    }

    fn over(buffer: Buffer, pooled: bool) -> Self {
        let padding = buffer.as_ptr().align_offset(Self::ALIGN).min(buffer.len());
        let memory = buffer.into_view().split_off(padding);
        let unit = unit_for(memory.len());
        let units = u32::try_from(memory.len() / unit).expect("the unit was chosen so");
        let allocator = (units > 0).then(|| Mutex::new(Allocator::new(units)));
        Self(Arc::new(Shared { memory, unit, allocator, pooled }))
    }
}

/// Divides the contents of a buffer, less what [alignment](Arena::ALIGN) takes at either end.
impl From<Buffer> for Arena {
    fn from(buffer: Buffer) -> Self {
        Self::over(buffer, false)
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} of {} bytes available)", self.available(), self.capacity())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(allocator) = &self.arena.allocator {
            allocator.lock().free(self.units);
        }
    }
}

/// The allocator counts in 32 bits.
fn unit_for(len: usize) -> usize {
    len.div_ceil(u32::MAX as usize).next_power_of_two().max(Arena::ALIGN)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;
    use crate::memory::{Pool, SharedBuffer};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn ranges_never_overlap_and_all_come_back(
            steps in prop::collection::vec((0..3, 0..3000_usize, any::<Index>()), 0..100),
        ) {
            let (arena, mut live) = (Arena::new(20_000), Vec::<(u8, Buffer)>::new());
            for (mark, (step, len, which)) in (1..).zip(steps) {
                let which = (!live.is_empty()).then(|| which.index(live.len()));
                match (step, which) {
                    (0, Some(which)) => drop(live.swap_remove(which)),
                    (1, Some(which)) => {
                        let (mark, buffer) = &mut live[which];
                        let rest = (*mark, buffer.split_off(len.min(buffer.len())));
                        live.push(rest);
                    }
                    _ => if let Some(mut buffer) = arena.take(len) {
                        prop_assert_eq!(&buffer[..], &vec![0; len][..]);
                        prop_assert!(len == 0 || buffer.as_ptr().addr().is_multiple_of(Arena::ALIGN));
                        buffer.fill(mark);
                        live.push((mark, buffer));
                    },
                }
            }
            prop_assert!(live.iter().all(|(mark, buffer)| buffer.iter().all(|byte| byte == mark)));
            drop(live);
            prop_assert!(arena.capacity() >= 20_000 && arena.take(arena.capacity()).is_some());
        }
    }

    #[test]
    fn a_device_sees_one_allocation() {
        let outer = Arena::new(4096);
        let inner = Arena::from(outer.take(1024).unwrap());
        let ranges = [outer.take(1).unwrap(), outer.take(1).unwrap(), inner.take(1).unwrap()];
        assert!(ranges.iter().all(|range| range.span().key() == ranges[0].span().key()));
        assert!(ranges[2].span().allocation().0.len() >= 4096);
        drop(inner);
        assert_eq!(outer.available(), 4096 - 1024 - 128);
    }

    #[test]
    fn what_cannot_fit_is_refused() {
        assert!(Arena::new(0).take(1).is_none());
        assert!(Arena::from(Buffer::zeroed(5)).take(1).is_none());
        assert!(Arena::new(64).take_dirty(usize::MAX).is_none());
    }

    #[test]
    fn only_the_parts_of_one_buffer_join() {
        let (arena, pool) = (Arena::new(128), Pool::new(2, 64));
        for [mut first, second] in
            [[(); 2].map(|()| arena.take(64).unwrap()), [(); 2].map(|()| pool.take().unwrap())]
        {
            assert_eq!(first.as_ptr_range().end, second.as_ptr());
            first.try_unsplit(second).unwrap_err();
            let (last, middle) = (first.split_off(40), first.split_off(20));
            let last = first.try_unsplit(last).unwrap_err();
            first.try_unsplit(middle).unwrap();
            first.try_unsplit(last).unwrap();
            assert_eq!((first.len(), first.capacity()), (64, 64));
        }
    }

    #[test]
    fn only_the_last_handle_thaws() {
        for buffer in [Arena::new(64).take(8), Pool::new(2, 8).take(), Some(Buffer::zeroed(8))] {
            let frozen = buffer.unwrap().freeze();
            let other = frozen.slice(0..1);
            let frozen = frozen.try_into_buffer().unwrap_err();
            drop(other);
            assert_eq!(frozen.try_into_buffer().unwrap().len(), 8);
        }
        SharedBuffer::from(bytes::Bytes::from_static(b"constant")).try_into_buffer().unwrap_err();
    }
}
