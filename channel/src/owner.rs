use std::{fmt, sync::Arc};

use crate::driver::Driver;

/// The application's hold on the driver, as opposed to that of its futures and its hook.
pub(crate) struct Owner(pub(crate) Arc<Driver>);

impl Drop for Owner {
    fn drop(&mut self) {
        // An endpoint drops channels under its lock.
        self.0.with_deferred(|it| it.close(self.0.now()));
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.0.connection).finish()
    }
}
