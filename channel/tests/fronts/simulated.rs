//! On the harness, under virtual time.

use std::time::Duration;

use iwarp::Buffer;
use iwarp_channel::{Channel, Config, Error, Listener};
use iwarp_harness::explore;
use tokio::{task::JoinSet, time::Instant};

use crate::common::pattern;

const SERVER: &str = "192.0.2.1:7174";
const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn many_hosts_call_with_deadlines_of_an_hour() {
    explore(0..4, |network| {
        network.delay(Duration::from_millis(20)).block_on(async {
            tokio::spawn(serve(Listener::bind(SERVER, &Config::default()).unwrap()));
            (0..3).map(client).collect::<JoinSet<_>>().join_all().await;
        })
    });
}

async fn client(seed: usize) {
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
