//! Memory that moves: whoever holds a value is the only one who can change its bytes.

mod buffer;
mod exposed;
mod pool;
mod posted;
mod region;
mod remote;
mod view;

pub use buffer::{Buffer, SharedBuffer};
pub use exposed::Exposed;
pub use pool::Pool;
pub use posted::{Memory, Payload, Sink};
pub(crate) use region::Region;
pub use region::{Exposable, SharedRegion};
pub use remote::RemoteBuffer;
pub(crate) use view::{Registry, Span};
