//! The working memory of one thread, lent to the connection that it drives. So idle ones hold none.

use std::cell::Cell;

use iwarp_rdmap::Scratch;

#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) scratch: Scratch,
    /// Input is verified here before any of it is placed.
    pub(crate) staging: Vec<u8>,
}

thread_local!(static WORKSPACE: Cell<Option<Box<Workspace>>> = const { Cell::new(None) });

#[inline(always)]
pub(crate) fn with_workspace<T>(f: impl FnOnce(&mut Workspace) -> T) -> T {
    // A thread's own is gone by the time that some of its destructors run.
    let mut workspace = WORKSPACE.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let value = f(&mut workspace);
    _ = WORKSPACE.try_with(|slot| slot.set(Some(workspace)));
    value
}

/// Whether this thread has one.
pub(crate) fn has_workspace() -> bool {
    let workspace = WORKSPACE.take();
    let has = workspace.is_some();
    WORKSPACE.set(workspace);
    has
}

pub(crate) fn free_workspace() {
    WORKSPACE.take();
}
