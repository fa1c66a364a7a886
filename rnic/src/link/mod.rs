//! One offloaded connection.
//!
//! `state` declares it. Each later file adds methods, and calls only those of the files before it:
//! `completions`, `linger`, `ending`, `startup`, `polling`, `calls`.

mod calls;
mod completions;
mod ending;
mod linger;
mod phase;
mod polling;
mod quota;
mod settings;
mod startup;
mod state;

pub use ending::Unsent;
pub(crate) use phase::Role;
pub(crate) use quota::admits;
pub use settings::{Fallback, Settings};
pub use state::RnicLink;
