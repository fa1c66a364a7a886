//! A bounded number of things that any number of users share.

use std::{
    io,
    sync::{Arc, Mutex, Weak},
};

/// Keeps none of them alive.
#[derive(Debug)]
pub(super) struct Pool<T>(Mutex<Vec<Weak<T>>>);

impl<T> Pool<T> {
    /// A new one while there are fewer than `limit`, and otherwise the one with the fewest users.
    pub(super) fn take(
        &self,
        limit: usize,
        make: impl Fn() -> io::Result<Arc<T>>,
    ) -> io::Result<Arc<T>> {
        let mut members = self.0.lock().unwrap_or_else(|poison| poison.into_inner());
        loop {
            members.retain(|member| member.strong_count() > 0);
            if members.len() < limit {
                return make().inspect(|member| members.push(Arc::downgrade(member)));
            }
            if let Some(member) =
                members.iter().min_by_key(|it| it.strong_count()).and_then(Weak::upgrade)
            {
                return Ok(member);
            }
        }
    }
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
