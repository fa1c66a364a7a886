//! The kinds of memory that can be exposed.

use std::{fmt, ops::Range, sync::Arc};

use iwarp_rdmap::ddp;
use parking_lot::Mutex;

use super::{Buffer, SharedBuffer};
use crate::{Error, Result};

/// Memory that [`Connection::expose`](crate::Connection::expose) takes: a [`Buffer`], a
/// [`SharedBuffer`] (for reading only) or a [`SharedRegion`].
pub trait Exposable: sealed::Convert {}

/// Writable memory that several connections can expose at once.
///
/// Each gets an STag of its own, so no peer can invalidate another's access. Atomics are atomic
/// across all of them.
#[derive(Clone)]
pub struct SharedRegion(Arc<Mutex<Buffer>>);

impl SharedRegion {
    /// Makes `buffer` shareable.
    pub fn new(buffer: Buffer) -> Self {
        Self(Arc::new(Mutex::new(buffer)))
    }

    /// Copies the bytes at `offset` into `out`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        read_at(&self.0.lock(), offset, out)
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
        ddp::Region::view(self, <[u8]>::len)
    }

    pub(crate) fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        ddp::Region::view(self, |region| read_at(region, offset, out))
    }

    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::ReadOnly(_) => Err(Error::Invalid("a SharedBuffer cannot be written")),
            _ => ddp::Region::edit(self, |region| write_at(region, offset, bytes)),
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

fn read_at(region: &[u8], offset: usize, out: &mut [u8]) -> Result<()> {
    out.copy_from_slice(&region[within(region, offset, out.len())?]);
    Ok(())
}

fn write_at(region: &mut [u8], offset: usize, bytes: &[u8]) -> Result<()> {
    let range = within(region, offset, bytes.len())?;
    region[range].copy_from_slice(bytes);
    Ok(())
}

fn within(region: &[u8], offset: usize, len: usize) -> Result<Range<usize>> {
    ddp::locate((0, region.len()), offset as u64, len)
        .map_err(|_| Error::Invalid("the range lies outside the region"))
}
