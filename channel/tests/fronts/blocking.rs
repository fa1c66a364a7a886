use std::{sync::Arc, thread, time::Duration};

use iwarp_channel::{Bytes, Cause, Entry, Error};

use crate::{
    common::{self, PATIENCE, pattern},
    join, listen, pair, usual,
};

#[test]
fn a_whole_session_runs_between_any_limits() {
    let configs = common::configs(iwarp::Config::default());
    for (near, far) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let listener = listen(&configs[far]);
        join(
            || common::client(listener.local_addr(), &configs[near]),
            || common::server(&listener),
        );
    }
}

#[test]
fn threads_flood_both_ways_without_outrunning_the_receives() {
    for config in common::configs(iwarp::Config::default()) {
        let (near, far) = pair(&config);
        thread::scope(|scope| {
            for (channel, stream) in [(&near, 0), (&near, 1), (&far, 0), (&far, 1)] {
                let messages = || (0..500_u32).map(u32::to_be_bytes);
                scope.spawn(move || {
                    messages().for_each(|it| _ = channel.send(stream, &it, PATIENCE).unwrap());
                });
                scope.spawn(move || {
                    for expected in messages() {
                        let message = channel.receive(stream, PATIENCE).unwrap();
                        assert_eq!(message.unwrap(), expected[..]);
                    }
                });
            }
        });
    }
}

#[test]
fn a_burst_shares_sends_and_leaves_with_nobody_waiting() {
    let (near, far) = pair(&usual());
    for _ in 0..1000 {
        near.send(0, b"small", PATIENCE).unwrap();
    }
    for _ in 0..1000 {
        far.receive(0, PATIENCE).unwrap().unwrap();
    }
    assert!(far.counters().messages_received < 1000);
}

#[test]
fn ten_thousand_streams_each_keep_their_own() {
    let (near, far) = pair(&usual().streams(10_000, 64));
    for round in 0..2_u16 {
        for stream in 0..10_000 {
            let message = [stream, round].map(u16::to_be_bytes).concat();
            near.send(stream, &message, PATIENCE).unwrap();
        }
    }
    let beyond = near.send(10_000, b"", PATIENCE).unwrap_err();
    assert!(matches!(beyond, Error::NoSuchStream { .. }));
    near.close().unwrap();
    let mut rounds = vec![0_u16; 10_000];
    while let Some((stream, message)) = far.receive_any(PATIENCE).unwrap() {
        let round = &mut rounds[usize::from(stream)];
        assert_eq!(message, [stream, *round].map(u16::to_be_bytes).concat());
        *round += 1;
    }
    assert!(rounds.iter().all(|&count| count == 2));
}

#[test]
fn credits_are_off_only_if_both_ends_say_so() {
    for (wanted, grants) in [(false, false), (true, true)] {
        let (listener, config) = (listen(&usual().credits(wanted)), usual().credits(false));
        let (near, far) = join(
            || iwarp_channel::Channel::connect(listener.local_addr(), &config).unwrap(),
            || listener.accept(PATIENCE).unwrap(),
        );
        for _ in 0..100 {
            near.send(0, &[0; 8000], PATIENCE).unwrap();
            near.flush();
            far.receive(0, PATIENCE).unwrap().unwrap();
        }
        assert_eq!(far.counters().bytes_sent > 150, grants, "{:?}", far.counters());
    }
}

#[test]
fn a_loss_tells_what_was_confirmed_and_keeps_what_arrived() {
    let (near, far) = pair(&usual());
    let [first, _, third] = [b"a", b"b", b"c"].map(|it| near.send(5, it, PATIENCE).unwrap());
    assert_eq!(far.receive(5, PATIENCE).unwrap().unwrap(), "a");
    near.confirm(first, PATIENCE).unwrap();
    let call = near.call("pending", None).unwrap();
    let request = far.request(PATIENCE).unwrap().unwrap();
    far.abort();

    let Err(Error::Lost { cause, ledger }) = near.confirm(third, PATIENCE) else {
        panic!("no loss");
    };
    assert!(matches!(cause, Cause::Connection(_)), "{cause}");
    let expected = Entry { stream: 5, confirmed: 1, sent: 3 };
    assert_eq!(*ledger.0, [expected]);
    assert!(matches!(call.wait(), Err(Error::Lost { .. })));
    assert!(request.is_cancelled());
    for expected in ["b", "c"] {
        assert_eq!(far.receive(5, PATIENCE).unwrap().unwrap(), expected);
    }
    assert!(matches!(far.receive(5, PATIENCE), Err(Error::Lost { .. })));
}

#[test]
fn what_is_too_long_is_refused_and_harms_nothing() {
    let (near, far) = pair(&usual().max_body(1 << 20));
    let message = vec![0; near.max_message() + 1];
    let refused = near.send(0, &message, PATIENCE);
    assert!(matches!(refused, Err(Error::TooLong { .. })));
    let refused = near.call(vec![0; (1 << 20) + 1], PATIENCE);
    assert!(matches!(refused, Err(Error::TooLong { .. })));
    let call = near.call(pattern(1, 1 << 20), PATIENCE).unwrap();
    let request = far.request(PATIENCE).unwrap().unwrap();
    assert!(*request.body() == pattern(1, 1 << 20));
    assert_eq!(request.window(), 1 << 20);
    drop(request);
    assert!(matches!(call.wait(), Err(Error::Unanswered)));
}

#[test]
fn a_large_request_is_lent_for_its_call_only() {
    let (near, far) = pair(&usual());
    let memory: Arc<[u8]> = vec![7; 100_000].into();
    let call = near.call(Bytes::from_owner(memory.clone()), PATIENCE);
    let request = far.request(PATIENCE).unwrap().unwrap();
    assert_eq!(Arc::strong_count(&memory), 2, "it was copied");
    request.respond("").unwrap();
    call.unwrap().wait().unwrap();
    assert_eq!(Arc::strong_count(&memory), 1);
}

#[test]
fn a_large_response_outlives_the_server_s_handles() {
    let (near, far) = pair(&usual());
    let call = near.call("", PATIENCE).unwrap();
    let request = far.request(PATIENCE).unwrap().unwrap();
    drop(far);
    request.respond(pattern(2, 3 << 20)).unwrap();
    assert!(call.wait().unwrap() == pattern(2, 3 << 20));
    assert_eq!(near.receive(0, PATIENCE).unwrap(), None);
    assert!(matches!(near.call("", None), Err(Error::Closed)));
}

#[test]
fn a_dropped_call_is_cancelled_at_the_server() {
    let (near, far) = pair(&usual());
    let call = near.call("", None).unwrap();
    let request = far.request(PATIENCE).unwrap().unwrap();
    assert!(!request.is_cancelled());
    drop(call);
    near.send(0, b"behind the cancellation", PATIENCE).unwrap();
    far.receive(0, PATIENCE).unwrap();
    assert!(request.is_cancelled());
}

#[test]
fn a_deadline_and_an_abort_reach_past_a_thread_that_waits() {
    let (near, _far) = pair(&usual());
    let ((), waited) = join(
        || {
            for _ in 0..5 {
                let call = near.call("", Duration::from_millis(10)).unwrap();
                assert!(matches!(call.wait(), Err(Error::Deadline)));
            }
            near.abort();
        },
        || near.receive(0, PATIENCE),
    );
    assert!(matches!(waited, Err(Error::Lost { .. })), "{waited:?}");
}
