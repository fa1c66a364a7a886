//! This crate's buffers, as a device registers them.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Weak};

use iwarp_rnic::{self as rnic, Registrations};

use crate::memory::{Posted, Registry, Span};

// SAFETY: the bytes are on the heap, and those that have room are in a `Buffer`, which shares none.
unsafe impl rnic::Memory for Posted {
    #[inline]
    fn spans(&self) -> Option<impl Iterator<Item = impl rnic::Span>> {
        match self {
            Self::Owned(memory) => Some(memory.spans()),
            Self::Copied(_) => None,
        }
    }
}

impl rnic::Span for Span<'_> {
    #[inline]
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes()
    }

    #[inline]
    fn key(&self) -> usize {
        self.key()
    }

    fn allocation(&self) -> NonNull<[u8]> {
        self.allocation().0
    }

    fn is_writable(&self) -> bool {
        self.allocation().1
    }

    fn tell_when_freed(&self, registrations: Weak<Registrations>) {
        self.tell_when_freed(registrations);
    }
}

impl Registry for Registrations {
    fn forget(&self, key: usize) {
        self.forget(key);
    }
}
