use std::time::Duration;

use iwarp_channel::{Channel, Config, Error};
use tokio::task::JoinSet;

use crate::{
    common::{self, PATIENCE, pattern},
    join, listen, usual,
};

#[tokio::test]
async fn a_task_for_each_stream_and_call_on_one_thread() {
    many_tasks().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_task_for_each_stream_and_call_on_many_threads() {
    many_tasks().await;
}

#[tokio::test]
async fn a_deadline_passes_and_a_dropped_future_loses_nothing() {
    let (near, far) = pair(&usual()).await;
    let soon = Duration::from_millis(10);
    let late = near.call("", soon).unwrap().await;
    assert!(matches!(late, Err(Error::Deadline)));
    let early = tokio::time::timeout(soon, far.receive_any_async()).await;
    early.unwrap_err();
    near.send_async(3, b"kept").await.unwrap();
    let message = far.receive_any_async().await.unwrap();
    assert_eq!(message, Some((3, "kept".into())));
}

#[test]
fn tokio_talks_to_threads_and_the_channel_outlives_the_runtime() {
    let (listener, runtime) = (listen(&usual()), tokio::runtime::Runtime::new().unwrap());
    let (address, config) = (listener.local_addr(), usual());
    let (near, far) = join(
        || {
            runtime.block_on(async {
                let calling = Channel::connect_and_call_async(address, &config, "hi", PATIENCE);
                let (channel, call) = calling.await.unwrap();
                assert_eq!(call.await.unwrap(), "ho");
                channel
            })
        },
        || {
            let channel = listener.accept(PATIENCE).unwrap();
            let request = channel.request(PATIENCE).unwrap().unwrap();
            request.respond("ho").unwrap();
            channel
        },
    );
    far.send(0, b"blocking", PATIENCE).unwrap();
    assert_eq!(near.receive(0, PATIENCE).unwrap().unwrap(), "blocking");
    drop(runtime);
    let call = far.call(pattern(0, 100_000), PATIENCE).unwrap();
    near.request(PATIENCE).unwrap().unwrap().respond("still here").unwrap();
    assert_eq!(call.wait().unwrap(), "still here");
}

#[tokio::test]
async fn a_handler_races_its_work_against_cancellation() {
    let (near, far) = pair(&usual()).await;
    let call = near.call("", None).unwrap();
    let request = far.request_async().await.unwrap().unwrap();
    let handler = tokio::spawn(async move { request.cancelled_async().await });
    tokio::task::yield_now().await;
    assert!(!handler.is_finished());
    drop(call);
    tokio::time::timeout(PATIENCE, handler).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_loop_over_two_busy_channels_lets_its_neighbours_run() {
    let (near, far) = pair(&usual()).await;
    near.close_async().await.unwrap();
    let neighbour = tokio::spawn(async {});
    for _ in 0..1000 {
        tokio::select! {
            _ = near.receive_async(0) => {}
            _ = far.receive_async(0) => {}
        }
    }
    assert!(neighbour.is_finished());
}

async fn many_tasks() {
    for config in common::configs(iwarp::Config::default()) {
        let (near, far) = pair(&config.streams(50, 64)).await;
        let serving = far.clone();
        let server = tokio::spawn(async move {
            while let Some(request) = serving.request_async().await.unwrap() {
                let body = request.body().clone();
                request.respond(body).unwrap();
            }
        });
        let mut tasks = JoinSet::new();
        for stream in 0..50 {
            let (near, far, seed) = (near.clone(), far.clone(), usize::from(stream));
            tasks.spawn(async move {
                for len in 0..10 {
                    let ticket = near.send_async(stream, &pattern(seed, len)).await;
                    if len == 9 {
                        near.confirm_async(ticket.unwrap()).await.unwrap();
                    }
                }
                let body = pattern(seed, seed * 1000);
                assert!(near.call(body.clone(), PATIENCE).unwrap().await.unwrap() == body);
            });
            tasks.spawn(async move {
                for len in 0..10 {
                    let message = far.receive_async(stream).await.unwrap();
                    assert_eq!(message, Some(pattern(seed, len)));
                }
            });
        }
        let all = tokio::time::timeout(PATIENCE, tasks.join_all());
        all.await.unwrap();
        assert_eq!(near.close_async().await.unwrap().in_doubt(), 0);
        server.await.unwrap();
        far.close_async().await.unwrap();
    }
}

async fn pair(config: &Config) -> (Channel, Channel) {
    let listener = listen(config);
    let connecting = Channel::connect_async(listener.local_addr(), config);
    tokio::try_join!(connecting, listener.accept_async()).unwrap()
}
