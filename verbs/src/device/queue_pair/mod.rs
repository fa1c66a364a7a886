//! Queue pairs: reliable-connected ones, and in `unreliable` those for datagrams.

mod failure;
mod link;
mod pair;
mod post;
mod registry;
mod request;
mod service;
mod state;
mod unreliable;
mod work_queue;

pub(crate) use self::{
    link::{Milestone, Observer},
    pair::{Opening, QueuePair, Resources},
    post::Poster,
    registry::{close_all, find},
    request::{Action, Payload, Request},
    service::{Service, destroy_all_in},
    unreliable::{DatagramPoster, Destination},
};
