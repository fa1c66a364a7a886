//! Reliable-connected queue pairs.

mod failure;
mod link;
mod pair;
mod post;
mod registry;
mod request;
mod state;
mod work_queue;

pub(crate) use self::{
    link::{Milestone, Observer},
    pair::{Opening, QueuePair, Resources},
    post::Poster,
    registry::{close_all, destroy_all_in, find},
    request::{Action, Payload, Request},
};
