//! Unreliable-datagram queue pairs. Each is a UDP socket, whose port gives it its number.

mod link;
mod pair;
mod socket;

pub(super) use self::pair::destroy_all_in;
pub(crate) use self::{
    link::Destination,
    pair::{DatagramPair, DatagramPoster},
};
