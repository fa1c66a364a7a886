//! Hosts that come and go, at endpoints small enough to fill.

use iwarp::{CompletionQueue, Connection, Outgoing};

use super::{
    introduction::{Introduction, Stamp},
    *,
};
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
    let crossing = high.hosts.begin_dial();
    low.send(0, at(high, 1), b"", PATIENCE).unwrap();
    // As if the higher had dialled at the same time, and then never sent Close.
    let introduction = Introduction { port: high.local_addr().port(), stamp: Some(crossing) };
    let (queue, introduction) = (CompletionQueue::new().unwrap(), introduction.emit());
    let connect = || introduce(low, &introduction, &queue);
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

/// The lower host's channel looks alive all along, as it does when the other's power fails.
#[test]
fn a_higher_host_that_comes_back_is_admitted_at_once() {
    for way in ["restarted", "lost the channel", "went back to 0.1.0"] {
        let mut pair = [bind(), bind()];
        pair.sort_by_key(Endpoint::local_addr);
        let [low, high] = &pair;
        high.hosts.begin_dial();
        low.send(0, at(high, 1), b"unread", PATIENCE).unwrap();
        let stamp = match way {
            "restarted" => Some(Stamp::first()),
            "lost the channel" => Some(high.hosts.begin_dial()),
            _ => None,
        };
        let request = Introduction { port: high.local_addr().port(), stamp }.emit();
        let config = config();
        let dial = Channel::connect_and_introduce(low.local_addr(), &config, request, PATIENCE);
        let (channel, call) = block_on(dial, None).unwrap();
        assert!(call.wait().is_ok(), "{way}");
        let send = || low.send(0, at(high, 1), b"new", PATIENCE);
        assert!(matches!(send(), Err(Error::Lost { .. })));
        send().unwrap();
        assert_eq!(channel.receive(1, PATIENCE).unwrap().unwrap(), "\0\0new");
    }
}

#[test]
fn a_dial_that_is_refused_for_one_that_never_comes_tries_again() {
    let (near, listener) = (bind(), Listener::bind("127.0.0.1:0", &config()).unwrap());
    let to = Address { host: listener.local_addr(), port: 1 };
    let sending = thread::spawn(move || near.send(0, to, b"hi", PATIENCE).map(|_| near));
    drop(listener.accept(PATIENCE).unwrap().request(PATIENCE));
    let channel = listener.accept(PATIENCE).unwrap();
    channel.request(PATIENCE).unwrap().unwrap().respond("").unwrap();
    assert_eq!(channel.receive(1, PATIENCE).unwrap().unwrap(), "\0\0hi");
    sending.join().unwrap().unwrap();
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

/// A connection that says hello as an endpoint does, and no more.
fn introduce(to: &Endpoint, request: &[u8], queue: &CompletionQueue) -> iwarp::Result<Connection> {
    let (config, first_call) = (config(), Some((0, request)));
    let hello =
        Hello { version: Hello::VERSION, early: false, limits: config.limits(), first_call };
    let outgoing = Outgoing::new(to.local_addr(), queue, &config.connection())?;
    post_receives(&outgoing, &hello.limits)?;
    outgoing.connect(&hello.emit())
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
