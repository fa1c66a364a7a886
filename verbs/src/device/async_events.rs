//! Asynchronous events, which go to the context that their object was made in.

use std::{ffi::c_uint, sync::Arc};

use crate::events::{EventQueue, Subject};

/// Holds values of `ibv_event_type`.
pub(crate) type AsyncQueue = EventQueue<c_uint>;

/// One object's way to raise them.
#[derive(Clone)]
pub(crate) struct AsyncEvents {
    queue: Arc<AsyncQueue>,
    pub(crate) subject: Arc<Subject>,
}

impl AsyncEvents {
    pub(crate) fn new(queue: &Arc<AsyncQueue>) -> Self {
        Self { queue: queue.clone(), subject: Arc::default() }
    }

    pub(crate) fn raise(&self, event: c_uint) {
        self.queue.push(&self.subject, event);
    }

    pub(crate) fn go_to(&self, queue: &Arc<AsyncQueue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    /// Raises no more, and waits for those that the program holds.
    pub(crate) fn retire(&self) {
        self.queue.retire(&self.subject, "ibv_ack_async_event");
    }
}
