//! Memory that moves: whoever holds a value is the only one who can change its bytes.

mod arena;
mod buffer;
mod pool;
mod posted;
mod queued;
mod region;
mod remote;
mod view;

pub use arena::Arena;
pub use buffer::{Buffer, SharedBuffer};
pub use pool::Pool;
pub use posted::{Memory, Payload, PostError, Sink};
pub(crate) use queued::Posted;
pub(crate) use region::Range;
pub use region::{Exposable, SharedRegion};
pub use remote::RemoteBuffer;
pub(crate) use view::{Registry, Span};
