//! The agent: an application on the target's device that does what the suite tells it to.
//!
//! It uses libibverbs and librdmacm as their manual pages say, and makes up for nothing that a
//! device gets wrong. The suite directs it over one TCP connection for each case, in the
//! [`protocol`]. Whoever can reach that port can have it connect to their own address and open
//! scratch memory to them, and nothing else.
//!
//! ```no_run
//! use std::net::TcpListener;
//!
//! use iwarp_conformance::agent::Agent;
//!
//! Agent::load()?.serve(&TcpListener::bind("127.0.0.1:7174")?)?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod connection;
pub mod protocol;
mod rping;
mod server;
mod session;
mod verbs;

pub use server::Agent;
