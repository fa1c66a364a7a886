//! The kinds of memory that can be exposed.
#![allow(unsafe_code)]

use std::{
    fmt,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

use iwarp_rdmap::ddp;
use parking_lot::Mutex;

use super::{Buffer, SharedBuffer, Span};
use crate::{Error, Result};

/// Memory that [`Connection::expose`](crate::Connection::expose) takes: a [`Buffer`], a
/// [`SharedBuffer`] (for reading only) or a [`SharedRegion`].
pub trait Exposable: sealed::Convert {}

/// Writable memory that several connections can expose at once.
///
/// Each gets an STag of its own, so no peer can invalidate another's access. Atomics are atomic
/// across all of them that are on TCP, or on one device.
#[derive(Clone)]
pub struct SharedRegion(Arc<Mutex<Buffer>>);

impl SharedRegion {
    /// Makes `buffer` shareable.
    pub fn new(buffer: Buffer) -> Self {
        Self(Arc::new(Mutex::new(buffer)))
    }

    /// Copies the bytes at `offset` into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        read_at(self.0.lock().span(), offset, out)
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        write_at(&mut self.0.lock(), offset, bytes)
    }

    /// The buffer, if this is the last handle and it is exposed nowhere.
    pub fn try_into_buffer(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.0).map(Mutex::into_inner).map_err(Self)
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").finish_non_exhaustive()
    }
}

pub(crate) use sealed::Region;

mod sealed {
    use super::*;

    #[derive(Debug)]
    pub enum Region {
        Owned(Buffer),
        ReadOnly(SharedBuffer),
        Shared(SharedRegion),
    }

    pub trait Convert: Sized {
        fn into_region(self) -> Region;

        /// Undoes `into_region`.
        fn from_region(region: Region) -> Self;
    }
}

macro_rules! exposable {
    ($($type:ty => $variant:ident),*) => {$(
        impl Exposable for $type {}

        impl sealed::Convert for $type {
            fn into_region(self) -> Region {
                Region::$variant(self)
            }

            fn from_region(region: Region) -> Self {
                match region {
                    Region::$variant(memory) => memory,
                    _ => unreachable!("a region keeps its kind"),
                }
            }
        }
    )*};
}

exposable!(Buffer => Owned, SharedBuffer => ReadOnly, SharedRegion => Shared);

impl Region {
    pub(crate) fn len(&self) -> usize {
        self.bytes().len()
    }

    /// Where the bytes are, for as long as the region lives.
    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        match self {
            Self::Owned(buffer) => buffer.span().bytes(),
            Self::ReadOnly(buffer) => buffer.span().bytes(),
            Self::Shared(region) => region.0.lock().span().bytes(),
        }
    }

    pub(crate) fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Owned(buffer) => read_at(buffer.span(), offset, out),
            Self::ReadOnly(buffer) => read_at(buffer.span(), offset, out),
            Self::Shared(region) => region.read_at(offset, out),
        }
    }

    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Owned(buffer) => write_at(buffer, offset, bytes),
            Self::ReadOnly(_) => Err(Error::Invalid("a SharedBuffer cannot be written")),
            Self::Shared(region) => region.write_at(offset, bytes),
        }
    }
}

impl ddp::Region for Region {
    #[inline]
    fn stable(&self) -> Option<&[u8]> {
        match self {
            Self::Owned(buffer) => Some(buffer),
            Self::ReadOnly(buffer) => Some(buffer),
            Self::Shared(_) => None,
        }
    }

    #[inline]
    fn view<T>(&self, f: impl FnOnce(&[u8]) -> T) -> T {
        match self {
            Self::Owned(buffer) => f(buffer),
            Self::ReadOnly(buffer) => f(buffer),
            Self::Shared(region) => f(&region.0.lock()),
        }
    }

    #[inline]
    fn edit<T>(&mut self, f: impl FnOnce(&mut [u8]) -> T) -> T {
        match self {
            Self::Owned(buffer) => f(buffer),
            Self::ReadOnly(_) => unreachable!("a SharedBuffer is exposed for reading only"),
            Self::Shared(region) => f(&mut region.0.lock()),
        }
    }
}

// A device may write a region at any moment, so these two make no reference to its bytes, and fence
// the copy against the caller's earlier and later ones.

fn read_at(region: Span<'_>, offset: usize, out: &mut [u8]) -> Result<()> {
    let from = within(region, offset, out.len())?;
    // SAFETY: the range is in bounds, and `out` is borrowed so that it cannot overlap.
    unsafe { from.as_ptr().copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
    fence(Ordering::Acquire);
    Ok(())
}

fn write_at(region: &mut Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
    let to = within(region.span(), offset, bytes.len())?;
    fence(Ordering::Release);
    // SAFETY: the range is in bounds, and of a writable buffer that is borrowed here alone.
    unsafe { to.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

fn within(region: Span<'_>, offset: usize, len: usize) -> Result<NonNull<u8>> {
    let range = ddp::locate((0, region.bytes().len()), offset as u64, len)
        .map_err(|_| Error::Invalid("the range lies outside the region"))?;
    // SAFETY: it was just checked.
    Ok(unsafe { region.bytes().cast().add(range.start) })
}
