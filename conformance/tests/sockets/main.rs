//! The TCP back end on real loopback sockets, mostly against a scripted peer.

#[macro_use]
mod support;

mod allocation;
mod crowds;
mod drops;
mod endings;
mod floods;
mod resources;
mod slowness;
mod stags;
mod startup;
mod transfer;
mod waiting;
