//! The lines on standard error that say why something failed.

use std::{env, fmt::Display, io, process, sync::LazyLock};

use crate::variables;

static QUIET: LazyLock<bool> =
    LazyLock::new(|| env::var_os(variables::QUIET).is_some_and(|value| value == "1"));

/// Prints one line, in one write, so that those of several processes do not mix.
#[cold]
pub(crate) fn say(cause: impl Display) {
    if !*QUIET {
        let line = format!("iwarp[{}]: {cause}\n", process::id());
        _ = nix::unistd::write(io::stderr(), line.as_bytes());
    }
}
