//! Connection management on the passive side: from a client's SYN to the answer to its Request.

mod acceptor;
mod listener;
mod request;

pub use self::{
    listener::Listener,
    request::{Greeting, Request},
};
