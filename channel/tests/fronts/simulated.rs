//! On the harness, under virtual time.

use std::time::Duration;

use iwarp::Buffer;
use iwarp_channel::{Channel, Config, Error, Listener};
use iwarp_harness::{Network, explore};
use tokio::{task::JoinSet, time::Instant};

use crate::common::pattern;

const SERVER: &str = "192.0.2.1:7174";
const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn many_hosts_call_with_deadlines_of_an_hour_and_a_seed_replays() {
    let run = |network: Network| {
        network.delay(Duration::from_millis(20)).block_on(async {
            tokio::spawn(serve(Listener::bind(SERVER, &Config::default()).unwrap()));
            (0..3).map(client).collect::<JoinSet<_>>().join_all().await
        })
    };
    explore(0..2, |network| assert_eq!(run(network.clone()), run(network)));
}

/// Gives how long it took.
async fn client(seed: usize) -> Duration {
    let start = Instant::now();
    let (channel, first) =
        Channel::connect_and_call_async(SERVER, &Config::default(), "first", HOUR).await.unwrap();
    assert_eq!(first.await.unwrap(), "first");

    let asked = Instant::now();
    let ignored = channel.call_with_header(b"ignore", pattern(seed, 20_000), HOUR).unwrap();
    assert!(matches!(ignored.await, Err(Error::Deadline)));
    assert!((HOUR..HOUR + Duration::from_millis(2)).contains(&asked.elapsed()));

    let call = channel.call_into(b"", pattern(seed, 20_000), Buffer::zeroed(20_000), HOUR).unwrap();
    channel.graceful_shutdown();
    assert!(*call.await.unwrap().body == pattern(seed, 20_000));
    channel.closed_async().await.unwrap();
    start.elapsed()
}

async fn serve(listener: Listener) {
    loop {
        let channel = listener.accept_async().await.unwrap();
        tokio::spawn(async move {
            while let Some(request) = channel.request_async().await.unwrap() {
                match request.body().clone() {
                    _ if request.header() == "ignore" => request.cancelled_async().await,
                    body => request.respond(body).unwrap(),
                }
            }
        });
    }
}
