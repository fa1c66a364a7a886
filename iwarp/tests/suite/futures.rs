use std::{
    pin::Pin,
    sync::{Arc, Mutex, mpsc},
    task::{Context, Wake, Waker},
};

use ::futures::{FutureExt, executor, future::join_all};
use iwarp::{Arena, AsyncConnection, Atomic, Memory, PostError, RemoteBuffer, SharedRegion};

use super::*;

pub(crate) fn each_task_gets_its_own_result(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 128);
    let region = b.expose(Buffer::from(pattern(1 << 16, 1)), Access::READ).unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let tasks = (0..40).map(|task| {
        let (a, from) = (a.clone(), region.remote().slice(task * 1000, 1000).unwrap());
        runtime.spawn(async move {
            let mut buffer = Buffer::zeroed(1000);
            let place = buffer.as_ptr().addr();
            for _ in 0..5 {
                buffer.fill(0);
                buffer = a.read(buffer, from).await.unwrap();
                assert_eq!(buffer[..], pattern(1 << 16, 1)[task as usize * 1000..][..1000]);
                assert_eq!(buffer.as_ptr().addr(), place);
            }
        })
    });
    run(join_all(tasks)).into_iter().for_each(Result::unwrap);
    Ok(())
}

/// Neither the listener nor the initiator's queue has a thread of its own.
pub(crate) fn any_executor_will_do(setup: &Setup) -> Verdict {
    let (outgoing, listener) =
        setup.outgoing(&CompletionQueue::without_helper().unwrap(), &setup.configs());
    let server = async {
        let accepting = listener.accept_async().await.unwrap().prepare(&queue()).unwrap();
        let b = accepting.to_async();
        let request = b.receive(Buffer::zeroed(8));
        accepting.accept(&[]).unwrap();
        b.send(request.await.unwrap().1.to_ascii_uppercase()).await.unwrap();
        b
    };
    let client = async {
        let a = outgoing.connect_async(&[]).await.unwrap().to_async();
        a.call(b"hello", Buffer::zeroed(8)).await.unwrap()
    };
    let (_b, answer) = executor::block_on(::futures::future::join(server, client));
    assert_eq!(&answer[..], b"HELLO");
    Ok(())
}

pub(crate) fn a_full_queue_makes_callers_wait(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 4);
    let region = b.expose(Buffer::from(pattern(100, 1)), Access::READ).unwrap();
    let reads = (0..100).map(|at| a.read(Buffer::zeroed(1), region.remote().slice(at, 1).unwrap()));
    let bytes: Vec<_> = run(join_all(reads)).into_iter().map(|it| it.unwrap()[0]).collect();
    assert_eq!(bytes, pattern(100, 1));

    // The peer never has more receives than the caller's queue is deep.
    let requests: Vec<_> = (0..100).map(|_| b.receive(Buffer::zeroed(1))).collect();
    let calls = join_all((0..100).map(|n| a.call(&[n], Buffer::zeroed(1))));
    let serve = async {
        for request in requests {
            b.send(request.await.unwrap().1).await.unwrap();
        }
    };
    let (answers, ()) = run(::futures::future::join(calls, serve));
    assert!(answers.into_iter().map(|it| it.unwrap()[0]).eq(0..100));
    Ok(())
}

pub(crate) fn a_list_gives_back_each_memory(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 2);
    let region = b.expose(Buffer::zeroed(9), Access::READ | Access::WRITE).unwrap();
    let at = |offset, len| region.remote().slice(offset, len).unwrap();
    let writes = (0..3).map(|n| Work::write(0, vec![n + 1; 3], at(3 * u64::from(n), 3)));
    let memory = run(a.post_all(writes.chain([Work::read(0, Buffer::zeroed(9), at(0, 9))])));
    let bytes = |list: Vec<Memory>| list.iter().map(|it| it.as_slice().unwrap().to_vec()).collect();
    let bytes: &dyn Fn(_) -> Vec<_> = &bytes;
    assert_eq!(
        bytes(memory.unwrap()),
        [&[1; 3][..], &[2; 3], &[3; 3], &[1, 1, 1, 2, 2, 2, 3, 3, 3]]
    );

    let flawed = [Work::write(0, vec![7], at(0, 1)), Work::write(0, vec![8; 2], at(0, 1))];
    let PostError { error, memory } = run(a.post_all(flawed)).unwrap_err();
    assert!(matches!(error, Error::Invalid(_)), "{error}");
    assert_eq!(bytes(memory), [&[7][..], &[8; 2]]);
    assert_eq!(run(a.read(Buffer::zeroed(1), at(0, 1))).unwrap()[..], [1]);
    assert!(run(a.post_all([])).unwrap().is_empty());
    Ok(())
}

pub(crate) fn a_confirmed_write_is_in_place(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 128);
    let region = b.expose(Buffer::zeroed(1 << 20), Access::WRITE).unwrap();
    let memory = run(a.write_confirmed(pattern(1 << 20, 1), region.remote())).unwrap();
    assert!(contents(&region) == pattern(1 << 20, 1) && memory.len() == 1 << 20);
    let gone = region.remote();
    drop(region);
    assert_eq!(run(a.write_confirmed(vec![1; 5], gone)).unwrap_err().memory.len(), 5);
    Ok(())
}

pub(crate) fn atomics_give_what_they_fetched(setup: &Setup) -> Verdict {
    need!(setup: a.atomics, b.atomics);
    let (a, b) = pair(setup, 128);
    let word = b.expose(Buffer::zeroed(8), Access::ATOMIC).unwrap();
    let adds = (0..50).map(|_| a.atomic(word.remote(), Atomic::FetchAdd { add: 1, mask: 0 }));
    assert!(run(join_all(adds)).into_iter().map(Result::unwrap).eq(0..50));
    Ok(())
}

pub(crate) fn a_dropped_receive_loses_no_message(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 4);
    // Far more than the queue takes: each adopts the receive of the one before.
    for _ in 0..100 {
        assert!(b.receive(Buffer::zeroed(1)).now_or_never().is_none());
    }
    let [first, second, third] = [(); 3].map(|()| b.receive(Buffer::zeroed(1)));
    drop(first);
    for n in 1..=3 {
        run(a.send(&[n])).unwrap();
    }
    assert_eq!(run(third).unwrap().1[..], [2]);
    // It has its message, but was never polled.
    drop(second);
    for n in [1, 3] {
        assert_eq!(run(b.receive(Buffer::zeroed(1))).unwrap().1[..], [n]);
    }
    Ok(())
}

pub(crate) fn a_dropped_read_keeps_its_sink(setup: &Setup) -> Verdict {
    let (outgoing, listener) = setup.outgoing(&queue(), &setup.configs());
    let a = outgoing.start(&[]).unwrap().to_async();
    let accepting = accept(&listener).prepare(&queue()).unwrap();
    let region = accepting.expose(Buffer::from(pattern(64, 1)), Access::READ).unwrap();
    let (arena, from) = (Arena::new(128), region.remote());
    // No response can come before the Reply.
    drop(a.read(arena.take(64).unwrap(), from));
    let sink = a.expose(arena.take(64).unwrap(), Access::WRITE).unwrap();
    assert!(matches!(
        run(a.post(Work::read_into(0, &sink, 0, from))).unwrap_err().error,
        Error::Invalid(_)
    ));
    drop(a.read_into(sink, 0, from));
    let shared = SharedRegion::new(Buffer::zeroed(64));
    drop(a.post(Work::read(0, &shared, from)));
    assert_eq!(arena.available(), 0);

    let _b = accepting.accept(&[]).unwrap();
    assert_eq!(run(a.read(Buffer::zeroed(64), from)).unwrap()[..], pattern(64, 1));
    until(|| arena.available() == 128);
    let mut bytes = [1; 64];
    shared.read_at(0, &mut bytes).unwrap();
    assert_eq!(bytes, [0; 64]);
    Ok(())
}

pub(crate) fn a_dropped_call_holds_what_it_named(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 4);
    let (arena, request) = (Arena::new(4096), b.receive(Buffer::zeroed(RemoteBuffer::LEN)));
    let mut value = arena.take(4096).unwrap();
    value.assign(&pattern(4096, 1));
    let exposed = a.expose(value, Access::READ | Access::WRITE).unwrap();
    drop(a.call(&exposed.remote().to_bytes(), Buffer::zeroed(8)).holding(exposed));

    // The peer gets round to it late, and finds the memory as it was.
    let remote = RemoteBuffer::from_bytes(&run(request).unwrap().1).unwrap();
    assert_eq!(run(b.read(Buffer::zeroed(4096), remote)).unwrap()[..], pattern(4096, 1));
    run(b.write(pattern(4096, 2), remote)).unwrap();
    assert_eq!(arena.available(), 0);
    let (request, next) = (b.receive(Buffer::zeroed(8)), a.call(b"next", Buffer::zeroed(8)));
    run(b.send(b"late")).unwrap();
    run(b.send(run(request).unwrap().1)).unwrap();
    assert_eq!(&run(next).unwrap()[..], b"next");
    until(|| arena.available() == 4096);
    Ok(())
}

pub(crate) fn a_dropped_call_that_waited_is_never_sent(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 1);
    let (arena, requests) = (Arena::new(64), [(); 2].map(|()| b.receive(Buffer::zeroed(1))));
    let first = a.call(&[1], Buffer::zeroed(1));
    for _ in 0..1000 {
        drop(a.call(&[2], Buffer::zeroed(1)).holding(arena.take(64).unwrap()));
    }
    let last = a.call(&[3], Buffer::zeroed(1));
    for request in requests {
        run(b.send(run(request).unwrap().1)).unwrap();
    }
    assert_eq!([run(first).unwrap()[0], run(last).unwrap()[0]], [1, 3]);
    Ok(())
}

pub(crate) fn a_failure_ends_every_future(setup: &Setup) -> Verdict {
    let mut configs = setup.configs();
    configs.a = configs.a.queue_depths(2, 2);
    let (outgoing, listener) = setup.outgoing(&queue(), &configs);
    let a = outgoing.start(&[]).unwrap().to_async();
    let receives: Vec<_> = (1..6).map(|len| a.receive(Buffer::zeroed(len))).collect();
    let sends: Vec<_> = (1..6).map(|len| a.send(vec![0; len])).collect();
    accept(&listener).reject(&[]).unwrap();
    for (len, (receive, send)) in (1..).zip(receives.into_iter().zip(sends)) {
        let (receive, send) = (run(receive).unwrap_err(), run(send).unwrap_err());
        assert!(matches!((&receive.error, &send.error), (Error::Rejected(_), Error::Rejected(_))));
        assert_eq!((receive.memory.capacity(), send.memory.len()), (len, len));
    }
    Ok(())
}

pub(crate) fn a_close_ends_receives_and_calls(setup: &Setup) -> Verdict {
    let (a, b) = pair(setup, 4);
    let request = b.receive(Buffer::zeroed(1));
    let (call, receive) = (a.call(&[1], Buffer::zeroed(1)), a.receive(Buffer::zeroed(1)));
    // The future is a handle too, and the connection outlasts all the others.
    drop(b);
    assert_eq!(run(request).unwrap().1[..], [1]);
    assert!(matches!(run(call).unwrap_err().error, Error::Cut(_)));
    assert!(matches!(run(receive).unwrap(), (None, buffer) if buffer.is_empty()));
    Ok(())
}

pub(crate) fn a_busy_task_lets_others_run(setup: &Setup) -> Verdict {
    let (a, _b) = pair(setup, 4);
    a.abort();
    run(async {
        let neighbour = tokio::spawn(async {});
        let mut rounds = 0..1000;
        while !neighbour.is_finished() {
            a.send(b"refused at once").await.unwrap_err();
            rounds.next().expect("the neighbour never ran");
        }
    });
    Ok(())
}

pub(crate) fn a_waker_may_own_its_future(setup: &Setup) -> Verdict {
    struct Task(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>, mpsc::Sender<()>);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for Task {
        fn drop(&mut self) {
            drop(self.0.get_mut().unwrap().take());
            self.1.send(()).unwrap();
        }
    }
    let (a, b) = pair(setup, 4);
    let (sender, dropped) = mpsc::channel();
    let task = Arc::new(Task(Mutex::new(None), sender));
    let mut future = b.receive(Buffer::zeroed(1)).map(drop).boxed();
    assert!(future.poll_unpin(&mut Context::from_waker(&Waker::from(task.clone()))).is_pending());
    *task.0.lock().unwrap() = Some(future);
    drop(task);
    run(a.send(&[7])).unwrap();
    dropped.recv_timeout(PATIENCE).unwrap();
    assert_eq!(run(b.receive(Buffer::zeroed(1))).unwrap().1[..], [7]);
    Ok(())
}

/// Two ends whose queues are all `depth` deep.
fn pair(setup: &Setup, depth: usize) -> (AsyncConnection, AsyncConnection) {
    let Both { a, b } = setup.configs();
    let configs = Both { a: a.queue_depths(depth, depth), b: b.queue_depths(depth, depth) };
    let (a, b) = setup.pair_with(&configs, &queue(), &queue());
    (a.connection.into(), b.connection.into())
}

#[track_caller]
fn run<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, future).await }).unwrap()
}

/// Waits for what another thread is about to do.
#[track_caller]
fn until(mut done: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE);
        std::thread::yield_now();
    }
}
