//! What is owed when the process exits: bytes to peers, and the statistics.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    panic::catch_unwind,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use iwarp_engine::PerProcess;

use crate::{device::queue_pair, report::say, settings::Settings, stats::Stats};

thread_local! {
    /// The thread is in one of our calls, so that it can only be exiting from a signal handler.
    pub(crate) static IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// A forked child inherits the handler, and owes nothing unless it uses the device too.
static USED: PerProcess<AtomicBool> = PerProcess::new();

/// Notes that this process uses the device.
pub(crate) fn arrange() {
    static HANDLER: Once = Once::new();
    USED.get().store(true, Relaxed);
    // SAFETY: the library is never unloaded, so the handler is still there at exit.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

extern "C" fn at_exit() {
    if !USED.get().load(Relaxed) {
        return;
    }
    _ = catch_unwind(|| {
        // An interrupted call may hold any lock.
        if !IN_CALL.get() {
            queue_pair::close_all();
        }
        if let Ok(Settings { stats: Some(path), .. }) = Settings::get()
            && let Err(why) = Stats::get().append_to(path)
        {
            say(format_args!("{}: {why}", path.display()));
        }
    });
}
