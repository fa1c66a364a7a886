//! A session that uses every feature, for any pair of back ends.

use std::{net::SocketAddr, time::Duration};

use iwarp_channel::{Bytes, Channel, Config, Error, Listener, wire::Limits};

/// Long enough for an emulated guest on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(150);

const STALLED: u16 = 0;
const ECHOED: u16 = 1;

/// The least that works, and the defaults. A Send that finds no receive is fatal in both.
pub(crate) fn configs(transport: iwarp::Config) -> [Config; 2] {
    let transport = transport.startup_timeout(PATIENCE).close_timeout(PATIENCE);
    let usual = Config::default()
        .transport(transport.receive_timeout(Duration::ZERO))
        .close_timeout(PATIENCE);
    let least = Limits::MINIMUM;
    let tight = usual
        .clone()
        .receives(least.receives, least.receive_size)
        .streams(2, least.stream_window)
        .calls(least.calls);
    [tight, usual]
}

pub(crate) fn pattern(seed: usize, len: usize) -> Bytes {
    let period: Vec<u8> = (0..251).map(|at| (at + seed) as u8).collect();
    Bytes::from(period.repeat(len / 251 + 1)).slice(..len)
}

/// Gives the channel once it is closed.
pub(crate) fn client(address: SocketAddr, config: &Config) -> Channel {
    let (channel, first) = Channel::connect_and_call(address, config, "first", PATIENCE).unwrap();
    assert_eq!(first.wait().unwrap(), "first");

    let longest = pattern(0, channel.max_message());
    let mut stalled = Vec::new();
    while let Ok(ticket) = channel.send(STALLED, &longest, Duration::ZERO) {
        stalled.push(ticket);
    }
    let messages = (0..60).map(|number| pattern(number, number * longest.len() / 59));
    for message in messages {
        channel.send(ECHOED, &message, PATIENCE).unwrap();
        assert!(channel.receive(ECHOED, PATIENCE).unwrap() == Some(message));
    }
    let unread = channel.confirm(stalled[0], Duration::ZERO);
    assert!(matches!(unread, Err(Error::Elapsed)), "{unread:?}");
    channel.send(ECHOED, b"enough", PATIENCE).unwrap();
    channel.confirm(stalled.pop().unwrap(), PATIENCE).unwrap();

    // Around each length at which a body stops fitting in a Send.
    let lengths = [0, 48, 49, 52, 53, 16368, 16369, 16372, 16373, 300_000];
    let call = |len| channel.call(pattern(len, len), PATIENCE).unwrap();
    let calls = lengths.map(|len| (drop(call(100_000)), call(len)).1);
    for (len, call) in lengths.into_iter().zip(calls) {
        assert!(call.wait().unwrap() == pattern(len, len));
    }
    // In several pieces, each way.
    let (body, sink) = (pattern(3, (1 << 20) + 1000), iwarp::Buffer::zeroed(2 << 20));
    let response =
        channel.call_into(b"header", body.clone(), sink, PATIENCE).unwrap().wait().unwrap();
    assert!(response.header == "header" && *response.body == body);
    let narrow = channel.call_with_window("ten bytes.", 9, PATIENCE);
    let narrow = narrow.unwrap().wait();
    assert!(matches!(narrow, Err(Error::TooLong { len: 10, limit: 9 })));
    let late = channel.call("ignore", Duration::from_millis(20));
    assert!(matches!(late.unwrap().wait(), Err(Error::Deadline)));

    assert_eq!(channel.close().unwrap().in_doubt(), 0);
    channel
}

pub(crate) fn server(listener: &Listener) -> Channel {
    let channel = listener.accept(PATIENCE).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            loop {
                match channel.receive(ECHOED, PATIENCE).unwrap().unwrap() {
                    message if message == "enough" => break,
                    message => channel.send(ECHOED, &message, PATIENCE).unwrap(),
                };
            }
            while let Some(message) = channel.receive(STALLED, PATIENCE).unwrap() {
                assert!(message == pattern(0, message.len()));
            }
        });
        let mut ignored = Vec::new();
        while let Some(request) = channel.request(PATIENCE).unwrap() {
            match (request.header().clone(), request.body().clone()) {
                (_, body) if body == "ignore" => ignored.push(request),
                (header, body) => _ = request.respond_with_header(&header, body),
            }
        }
    });
    channel.close().unwrap();
    channel
}
