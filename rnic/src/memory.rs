//! What a device must know of a front's buffers.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Weak};

use iwarp_engine::rdmap::ddp::{Sink, Source};

use crate::registrations::Registrations;

/// The memory of one operation.
///
/// # Safety
///
/// Its bytes must stay in place wherever the value moves, and the spans must be those bytes, in order.
/// If it has [room](Sink::room), nothing else may use them.
pub unsafe trait Memory: Source + Sink + Send + 'static {
    /// Its pieces that are not empty. `None` has the device use a copy, and registers nothing.
    fn spans(&self) -> Option<impl Iterator<Item = impl Span>>;
}

/// A range within an allocation. A domain registers the whole allocation, once.
pub trait Span {
    /// The range.
    fn bytes(&self) -> NonNull<[u8]>;

    /// What tells its allocation from every other that is live.
    fn key(&self) -> usize;

    /// All of its allocation.
    fn allocation(&self) -> NonNull<[u8]>;

    /// Whether the allocation may be written.
    fn is_writable(&self) -> bool;

    /// Has `registrations` [forget](Registrations::forget) the allocation before it is freed.
    fn tell_when_freed(&self, registrations: Weak<Registrations>);
}
