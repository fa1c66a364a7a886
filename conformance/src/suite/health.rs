//! What the cases of one run know of the target between them.

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicBool, AtomicUsize, Ordering},
};

use super::{
    check::{Check, Stop},
    options::Options,
    ulp::Application,
};

pub(super) struct Health<'a> {
    pub(super) options: &'a Options,
    pub(super) application: Application,
    /// Whether the target is other than our own stack, so that it may die, hang or have siw's races.
    pub(super) foreign: bool,
    /// Held by the one case that is starting a connection to rping.
    pub(super) turn: Mutex<()>,
    /// How many connections to the target are open.
    pub(super) open: AtomicUsize,
    /// Whether the target has ever been reached.
    pub(super) met: AtomicBool,
    /// How many Requests it has accepted.
    pub(super) accepted: AtomicUsize,
    pub(super) lost: OnceLock<String>,
}

/// Counts one open connection to the target, for as long as it lives.
pub(super) struct Lease<'a>(&'a AtomicUsize);

impl<'a> Lease<'a> {
    pub(super) fn new(open: &'a AtomicUsize) -> Self {
        open.fetch_add(1, Ordering::Relaxed);
        Self(open)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl<'a> Health<'a> {
    pub(super) fn new(options: &'a Options, application: Application) -> Self {
        Self {
            options,
            application,
            foreign: application != Application::Own,
            turn: Mutex::new(()),
            open: AtomicUsize::new(0),
            met: AtomicBool::new(false),
            accepted: AtomicUsize::new(0),
            lost: OnceLock::new(),
        }
    }

    /// Fails once the target has died or hung, or the run is interrupted.
    pub(super) fn alive(&self) -> Check {
        if (self.options.interrupted)() {
            self.lost.get_or_init(|| "interrupted".to_owned());
        }
        let stop = |why| Err(Stop::Inconclusive(format!("not run: {why}")));
        self.lost.get().map_or(Ok(()), stop)
    }

    /// Records that the target has died or hung.
    pub(super) fn lose(&self, what: &str, cause: &str) -> Stop {
        let hint = match self.accepted.load(Ordering::Relaxed) {
            1 if self.application == Application::Rping => {
                "; it served one connection only, as `rping -s` does without -P"
            }
            _ => "",
        };
        let why = self.lost.get_or_init(|| match self.met.load(Ordering::Relaxed) {
            true => format!("the target {what}: {cause}{hint}"),
            false => format!("the target cannot be reached: {cause}"),
        });
        Stop::Inconclusive(format!("not run: {why}"))
    }
}
