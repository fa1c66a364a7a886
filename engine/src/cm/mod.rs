//! Connection management on the passive side, from a client's SYN to the answer to its Request; and the
//! port mapper.

mod acceptor;
mod listener;
pub mod port_mapper;
mod request;

pub use self::{
    listener::Listener,
    request::{Greeting, Request},
};
