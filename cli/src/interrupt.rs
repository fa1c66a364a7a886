//! Ctrl-C: the first ends a run with its summary, and a second ends the process.

use std::{
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use iwarp::{Incoming, Listener};

pub(crate) static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// How often a wait looks for an interrupt.
const GLANCE: Duration = Duration::from_millis(200);

pub(crate) fn catch() -> anyhow::Result<()> {
    Ok(ctrlc::set_handler(|| {
        if INTERRUPTED.swap(true, Ordering::Relaxed) {
            std::process::exit(130);
        }
    })?)
}

pub(crate) fn happened() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// What `job` gives, or `None` on an interrupt, which leaves it running on a thread of its own.
pub(crate) fn run<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(job()));
    loop {
        match result.recv_timeout(GLANCE) {
            Ok(value) => return Some(value),
            Err(RecvTimeoutError::Timeout) if happened() => return None,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => panic!("a thread panicked"),
        }
    }
}

/// The next Request, or `None` on an interrupt.
pub(crate) fn accept(listener: &Listener) -> iwarp::Result<Option<Incoming>> {
    while !happened() {
        match listener.accept_timeout(GLANCE) {
            Err(error) if error.is_elapsed() => {}
            other => return other.map(Some),
        }
    }
    Ok(None)
}
