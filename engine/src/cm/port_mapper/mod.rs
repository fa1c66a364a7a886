//! The protocol of `iwpmd`, the port mapper that runs on every host with an iWARP card.
//!
//! A card shares its address with the host's TCP. So the daemon moves each of the card's listeners to a
//! port that it has reserved, and an initiator asks for that on UDP port 3935. No RFC describes this.

mod answerer;
mod message;
mod query;

pub use self::{
    answerer::Answerer,
    message::{Kind, Message, PORT},
    query::{connect, connect_mapped, is_present},
};
pub(crate) use query::{Answer, Query};
