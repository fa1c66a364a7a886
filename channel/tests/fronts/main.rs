//! Channels and endpoints over loopback.

mod blocking;
mod bulk;
mod callbacks;
#[path = "../common/mod.rs"]
mod common;
mod datagram;
mod on_tokio;
mod simulated;
mod slowness;
mod startup;

use std::thread;

use common::PATIENCE;
use iwarp_channel::{Channel, Config, Listener};

fn usual() -> Config {
    let [_, usual] = common::configs(iwarp::Config::default());
    usual
}

fn listen(config: &Config) -> Listener {
    Listener::bind("127.0.0.1:0", config).unwrap()
}

/// Runs both at once.
fn join<A, B: Send>(near: impl FnOnce() -> A, far: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let far = scope.spawn(far);
        (near(), far.join().unwrap())
    })
}

/// An initiator and its responder.
fn pair(config: &Config) -> (Channel, Channel) {
    let listener = listen(config);
    join(
        || Channel::connect(listener.local_addr(), config).unwrap(),
        || listener.accept(PATIENCE).unwrap(),
    )
}
