//! Making way for others while a program spins on empty completion queues.
//!
//! A card needs no processor. Here the awaited work may be that of a worker, or of a peer on this host,
//! that shares the spinning thread's.

use std::{cell::Cell, thread};

thread_local! {
    /// How many polls in a row have found nothing, on any queue.
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

/// Enough to outlast a round trip several times over.
const PATIENCE: u32 = 512;
const POLLS_PER_YIELD: u32 = 4;

#[inline]
pub(super) fn note_completion() {
    EMPTY_POLLS.set(0);
}

#[inline]
pub(super) fn note_empty_poll() {
    let count = EMPTY_POLLS.get() + 1;
    EMPTY_POLLS.set(count);
    if count == PATIENCE {
        EMPTY_POLLS.set(PATIENCE - POLLS_PER_YIELD);
        thread::yield_now();
    }
}
