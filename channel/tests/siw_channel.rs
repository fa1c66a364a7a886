//! The TCP back end on the host, against siw through the rnic back end in the guest.

mod common;

use std::net::SocketAddr;

use common::{PATIENCE, client, configs, server};
use iwarp::Backend;
use iwarp_channel::{
    Config, Error, Listener,
    datagram::{Address, Endpoint},
    wire::Hello,
};
use iwarp_conformance::lab::{self, GUEST, HOST, Lab};

#[test]
#[ignore = "needs the siw lab"]
fn siw_serves() {
    if let Some(port) = lab::twin_argument() {
        let address = SocketAddr::from((GUEST, port.parse().unwrap()));
        let [_, usual] = on(Backend::Rnic);
        let listener = Listener::bind(address, &usual).unwrap();
        for _ in 0..2 {
            assert_eq!(server(&listener).backend(), Backend::Rnic);
        }
        return;
    }
    let lab = Lab::enter();
    let port = lab.port();
    let mut twin = lab.twin(port);
    twin.await_port(port);
    for config in on(Backend::Tcp) {
        client((GUEST, port).into(), &config);
    }
    twin.succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_calls() {
    if let Some(address) = lab::twin_argument() {
        for config in on(Backend::Rnic) {
            let channel = client(address.parse().unwrap(), &config);
            assert_eq!(channel.backend(), Backend::Rnic);
        }
        return;
    }
    let lab = Lab::enter();
    let [_, usual] = on(Backend::Tcp);
    let listener = Listener::bind((HOST, 0), &usual).unwrap();
    let twin = lab.twin(listener.local_addr());
    for _ in 0..2 {
        server(&listener);
    }
    twin.succeed();
}

/// Only siw can be kept from sending its Request twice, and it stands in here for the cards.
#[test]
#[ignore = "needs the siw lab"]
fn a_device_leaves_the_first_call_out_of_its_request() {
    if let Some(address) = lab::twin_argument() {
        let [_, usual] = on(Backend::Rnic);
        let address: SocketAddr = address.parse().unwrap();
        iwarp_channel::Channel::connect_and_call(address, &usual, "once", PATIENCE).unwrap_err();
        return;
    }
    let lab = Lab::enter();
    let patient = iwarp::Config::default().startup_timeout(PATIENCE);
    let listener = iwarp::Listener::bind((HOST, 0), &patient).unwrap();
    let twin = lab.twin(listener.local_addr());
    let incoming = listener.accept_timeout(PATIENCE).unwrap();
    let hello = Hello::parse(incoming.private_data()).unwrap();
    assert_eq!(hello.first_call, None);
    incoming.reject(b"seen").unwrap();
    twin.succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn siw_rejects_a_stranger_and_reports_a_loss() {
    if let Some(port) = lab::twin_argument() {
        let [_, usual] = on(Backend::Rnic);
        let listener = Listener::bind((GUEST, port.parse().unwrap()), &usual).unwrap();
        let channel = listener.accept(PATIENCE).unwrap();
        let [taken, unread] = [0, 1].map(|stream| channel.send(stream, b"hi", PATIENCE).unwrap());
        channel.confirm(taken, PATIENCE).unwrap();
        channel.send(0, b"now", PATIENCE).unwrap();
        let Err(Error::Lost { ledger, .. }) = channel.confirm(unread, PATIENCE) else {
            panic!("no loss");
        };
        let in_doubt: Vec<_> = ledger.0.iter().map(|it| it.in_doubt()).collect();
        return assert_eq!(in_doubt, [1..2, 0..1]);
    }
    let lab = Lab::enter();
    let port = lab.port();
    let mut twin = lab.twin(port);
    twin.await_port(port);
    let queue = iwarp::CompletionQueue::new().unwrap();
    let patient = iwarp::Config::default().startup_timeout(PATIENCE);
    let stranger = iwarp::Connection::connect((GUEST, port), &queue, &patient);
    let error = Error::from(stranger.unwrap_err()).to_string();
    assert!(error.contains("not an iwarp-channel hello"), "{error}");
    let [_, usual] = on(Backend::Tcp);
    let channel = iwarp_channel::Channel::connect((GUEST, port), &usual).unwrap();
    for expected in ["hi", "now"] {
        assert_eq!(channel.receive(0, PATIENCE).unwrap().unwrap(), expected);
    }
    channel.abort();
    twin.succeed();
}

#[test]
#[ignore = "needs the siw lab"]
fn datagrams_cross_both_ways() {
    if let Some(host) = lab::twin_argument() {
        let [_, usual] = on(Backend::Rnic);
        let endpoint = Endpoint::bind((GUEST, 0), &usual).unwrap();
        let host = host.parse().unwrap();
        let to = Address { host, port: 7 };
        endpoint.send(9, to, b"ping", PATIENCE).unwrap();
        assert_eq!(endpoint.receive(9, PATIENCE).unwrap(), (to, "pong".into()));
        return drop(endpoint.close());
    }
    let lab = Lab::enter();
    let [_, usual] = on(Backend::Tcp);
    let endpoint = Endpoint::bind((HOST, 0), &usual).unwrap();
    let twin = lab.twin(endpoint.local_addr());
    let (from, datagram) = endpoint.receive(7, PATIENCE).unwrap();
    assert_eq!((from.host.ip(), datagram), (GUEST.into(), "ping".into()));
    let receipt = endpoint.send(7, from, b"pong", PATIENCE).unwrap();
    receipt.confirm(PATIENCE).unwrap();
    twin.succeed();
}

fn on(backend: Backend) -> [Config; 2] {
    configs(iwarp::Config::default().backend(backend))
}
