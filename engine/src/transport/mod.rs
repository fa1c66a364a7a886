//! The byte stream under a link: TCP, or a simulation of it.

mod info;
mod options;
mod stream;

pub use self::stream::{ByteStream, Reclaimed, Transport};
pub(crate) use self::{
    options::{open, prepare},
    stream::Input,
};
