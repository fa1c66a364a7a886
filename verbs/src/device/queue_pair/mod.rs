//! Queue pairs: reliable-connected ones, and in `unreliable` those for datagrams.

mod confirmed;
mod failure;
mod link;
mod numbers;
mod pair;
mod path;
mod post;
mod promises;
mod registry;
mod request;
mod service;
mod state;
mod unreliable;
mod work_queue;

pub(crate) use self::{
    link::{Milestone, Observer},
    pair::{Opening, QueuePair, Resources},
    path::listening,
    post::Poster,
    registry::{Reach, close_all, find},
    request::{Action, Payload, Request},
    service::{Service, destroy_all_in},
    unreliable::{DatagramPoster, Destination},
};
