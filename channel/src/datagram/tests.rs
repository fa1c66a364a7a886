//! Hosts that come and go, at endpoints small enough to fill.

use iwarp::{CompletionQueue, Outgoing};

use super::*;
use crate::{connect::post_receives, wire::Hello};

const PATIENCE: Duration = Duration::from_secs(150);

#[test]
fn ended_channels_keep_no_host_out_and_the_oldest_are_dropped() {
    let server = bind();
    for (number, client) in (0..).zip([(); 5].map(|()| bind())) {
        client.send(0, at(&server, 1), &[number], PATIENCE).unwrap();
        leave(client, &server);
    }
    let next = || server.receive(1, Duration::ZERO).ok();
    let mut kept: Vec<_> = std::iter::from_fn(next).map(|(_, it)| it[0]).collect();
    kept.sort();
    // The limit was last applied when the fifth connected.
    assert_eq!(kept, [2, 3, 4]);
}

#[test]
fn only_the_latest_losses_are_remembered() {
    let (server, clients) = (bind(), [(); 5].map(|()| bind()));
    let hosts = clients.each_ref().map(Endpoint::local_addr);
    for client in clients {
        server.send(0, at(&client, 1), b"unread", PATIENCE).unwrap();
        leave(client, &server);
    }
    let closed = server.close();
    let lost = hosts.map(|host| closed.iter().any(|it| it.0 == host && it.1.is_err()));
    // The fifth still has its route, which gives a ledger.
    assert_eq!(lost, [false, false, true, true, false]);
}

#[test]
fn a_channel_with_no_introduction_is_rejected() {
    let (server, config) = (bind(), config());
    let silent = Channel::connect(server.local_addr(), &config).map(drop);
    let short = Channel::connect_and_call(server.local_addr(), &config, "1", PATIENCE).map(drop);
    for result in [silent, short] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("only other endpoints"), "{error}");
    }
}

#[test]
fn a_refused_channel_counts_until_it_ends() {
    let mut pair = [bind(), bind()];
    pair.sort_by_key(Endpoint::local_addr);
    let [low, high] = &pair;
    low.send(0, at(high, 1), b"", PATIENCE).unwrap();
    // As if the higher had dialled at the same time, and then never sent Close.
    let (queue, config) = (CompletionQueue::new().unwrap(), config());
    let port = high.local_addr().port().to_be_bytes();
    let hello = Hello {
        version: Hello::VERSION,
        early: false,
        limits: config.limits(),
        first_call: Some((0, &port)),
    };
    let connect = || {
        let outgoing = Outgoing::new(low.local_addr(), &queue, &config.connection())?;
        post_receives(&outgoing, &hello.limits)?;
        outgoing.connect(&hello.emit())
    };
    let refused = connect().unwrap();
    let error = Error::from(connect().unwrap_err()).to_string();
    assert!(error.contains("too many hosts"), "{error}");
    drop(refused);
    let began = Instant::now();
    while let Err(error) = connect() {
        assert!(began.elapsed() < PATIENCE, "{error}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_host_keeps_its_order_across_a_lost_channel() {
    let (near, far) = (bind(), bind());
    let send = |port, number| near.send(0, at(&far, port), &[number], PATIENCE);
    // What goes by another port shows that all before it has arrived.
    let deliver = |numbers: &[u8]| {
        numbers.iter().for_each(|&it| _ = send(1, it).unwrap());
        let receipt = send(2, 0).unwrap();
        far.receive(2, PATIENCE).unwrap();
        receipt.channel
    };
    deliver(&[1, 2, 3, 4, 5]).abort();
    assert!(matches!(send(1, 6), Err(Error::Lost { .. })));
    deliver(&[6]);
    let received = [(); 6].map(|()| far.receive(1, PATIENCE).unwrap().1[0]);
    assert_eq!(received, [1, 2, 3, 4, 5, 6]);
}

/// A card cannot be told not to reconnect, so an endpoint must not ask that.
#[test]
fn an_introduction_may_be_sent_twice() {
    use std::{io::Read, net::TcpListener};

    let (near, far) = (bind(), TcpListener::bind("127.0.0.1:0").unwrap());
    let host = far.local_addr().unwrap();
    let revisions = thread::spawn(move || {
        [(); 2].map(|()| {
            let mut header = [0; 20];
            far.accept().unwrap().0.read_exact(&mut header).unwrap();
            header[17]
        })
    });
    let dropped = near.send(0, Address { host, port: 1 }, b"", PATIENCE);
    assert!(matches!(dropped, Err(Error::Setup(_))), "{dropped:?}");
    let began = Instant::now();
    while !revisions.is_finished() {
        assert!(began.elapsed() < PATIENCE, "no second Request");
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(revisions.join().unwrap(), [2, 1]);
}

fn config() -> Config {
    let transport = iwarp::Config::default().startup_timeout(PATIENCE);
    let config = Config::default().transport(transport);
    config.close_timeout(PATIENCE)
}

fn bind() -> Endpoint {
    Endpoint::with_capacity("127.0.0.1:0", &config(), 2).unwrap()
}

fn at(endpoint: &Endpoint, port: u16) -> Address {
    let host = endpoint.local_addr();
    Address { host, port }
}

/// Closes `client`, and waits until its channel has ended at `server` too.
fn leave(client: Endpoint, server: &Endpoint) {
    let channel = block_on(server.hosts.route(client.local_addr()), Some(PATIENCE)).unwrap();
    client.close();
    channel.close().unwrap();
}
