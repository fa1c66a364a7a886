//! The functions that C calls. `symbols.txt` gives each its real name, without the `iwarp_`.
//!
//! Their callers keep to the man pages: a pointer is valid, or null where that is checked for, and an
//! object is not used after it is destroyed. The parameter types here rest on that.
#![allow(unsafe_code)]

mod address;
mod addrinfo;
mod boundary;
mod cm_connect;
mod cm_events;
mod cm_id;
mod cm_queues;
mod completion;
mod completion_ex;
mod device;
mod files;
mod handle;
mod memory;
mod names;
mod objects;
mod post;
mod post_ex;
mod queue_pair;
mod receive_queue;
mod stubs;
