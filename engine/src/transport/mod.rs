//! The byte stream under a link: TCP, or a simulation of it.

mod info;
mod options;
mod route;
mod stream;

pub use self::stream::{ByteStream, Reclaimed, Transport};
pub(crate) use self::{
    options::{open, prepare},
    stream::Input,
};
pub use route::route_source;
