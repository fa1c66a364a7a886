//! The TCP back end on real loopback sockets, mostly against a scripted peer.

#[macro_use]
mod support;

mod absence;
mod allocation;
mod callbacks;
mod crowds;
mod drops;
mod endings;
mod floods;
mod forks;
mod many_queues;
mod resources;
mod shared_regions;
mod slowness;
mod stags;
mod startup;
mod transfer;
mod waiting;
