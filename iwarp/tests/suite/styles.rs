//! The same exchange in each way of waiting: from the listener, through echoes, to the close.

use std::{thread, time::Instant};

use iwarp::Kind;
use mio::{Events, Interest, Poll, Token};

use super::*;

const ROUNDS: u8 = 20;

/// Both ends of the exchange. They share one queue, so that a missed wake-up stalls them.
struct Echo {
    a: Connection,
    b: Option<Connection>,
    rounds: u8,
}

impl Echo {
    fn start(setup: &Setup, queue: &CompletionQueue) -> (Self, Listener) {
        let (outgoing, listener) = setup.outgoing(queue, &setup.configs());
        outgoing.receive(0, Buffer::zeroed(100)).unwrap();
        outgoing.send(0, pattern(100, 0)).unwrap();
        (Self { a: outgoing.start(&[]).unwrap(), b: None, rounds: 0 }, listener)
    }

    fn accept(&mut self, incoming: Incoming, queue: &CompletionQueue) {
        let accepting = incoming.prepare(queue).unwrap();
        accepting.receive(0, Buffer::zeroed(100)).unwrap();
        self.b = Some(accepting.accept(&[]).unwrap());
    }

    /// Gives whether the exchange is over.
    fn handle(&mut self, completion: Completion) -> bool {
        let b = self.b.as_ref().unwrap();
        if completion.is_closed() {
            assert_eq!((completion.connection, self.rounds), (b.id(), ROUNDS));
            return true;
        }
        let (kind, at_b) = (completion.kind, completion.connection == b.id());
        let buffer = completion.into_buffer().unwrap();
        match (kind, at_b) {
            (Kind::Receive, true) => {
                b.receive(0, Buffer::zeroed(100)).unwrap();
                b.send(0, buffer).unwrap();
            }
            (Kind::Receive, false) => {
                assert_eq!(buffer[..], pattern(100, self.rounds));
                self.rounds += 1;
                if self.rounds == ROUNDS {
                    self.a.shutdown();
                } else {
                    self.a.receive(0, buffer).unwrap();
                    self.a.send(0, pattern(100, self.rounds)).unwrap();
                }
            }
            _ => {}
        }
        false
    }
}

fn bare_queue() -> CompletionQueue {
    CompletionQueue::without_helper().unwrap()
}

/// Runs the exchange with nothing but `next` to drive it, once the Request is in.
fn exchange(
    setup: &Setup,
    mut next: impl FnMut(&CompletionQueue) -> Option<Completion>,
) -> Verdict {
    let (queue, deadline) = (bare_queue(), Instant::now() + PATIENCE);
    let (mut echo, listener) = Echo::start(setup, &queue);
    while echo.b.is_none() {
        assert!(queue.poll().is_none() && Instant::now() < deadline);
        if let Ok(incoming) = listener.accept_timeout(Duration::from_millis(1)) {
            echo.accept(incoming, &queue);
        }
    }
    while !next(&queue).is_some_and(|completion| echo.handle(completion)) {
        assert!(Instant::now() < deadline);
        thread::yield_now();
    }
    Ok(())
}

pub(crate) fn blocking(setup: &Setup) -> Verdict {
    exchange(setup, |queue| queue.wait(PATIENCE).ok())
}

pub(crate) fn polling(setup: &Setup) -> Verdict {
    exchange(setup, CompletionQueue::poll)
}

pub(crate) fn polling_then_blocking(setup: &Setup) -> Verdict {
    exchange(setup, |queue| {
        (0..10).find_map(|_| queue.poll()).or_else(|| queue.wait(PATIENCE).ok())
    })
}

/// With no receive to flush, a device tells of the close only through its descriptor.
pub(crate) fn polling_sees_a_close(setup: &Setup) -> Verdict {
    let (near, deadline) = (bare_queue(), Instant::now() + PATIENCE);
    let (outgoing, listener) = setup.outgoing(&near, &setup.configs());
    let responder = thread::spawn(move || accept(&listener).accept(&queue(), &[]).unwrap());
    let (a, b) = (End::new(outgoing.connect(&[]).unwrap(), &near), responder.join().unwrap());
    a.confirm();
    a.watch(1, iwarp::Event::Closed);
    assert!((0..1000).all(|_| near.poll().is_none()));
    b.shutdown();
    let closed =
        std::iter::repeat_with(|| near.poll()).find(|it| it.is_some() || Instant::now() > deadline);
    assert!(closed.flatten().is_some_and(|it| it.id == 1 && it.is_closed()));
    Ok(())
}

pub(crate) fn in_a_mio_loop(setup: &Setup) -> Verdict {
    let (mut poll, mut events, mut queue) =
        (Poll::new().unwrap(), Events::with_capacity(4), bare_queue());
    let (mut echo, mut listener) = Echo::start(setup, &queue);
    poll.registry().register(&mut queue, Token(0), Interest::READABLE).unwrap();
    poll.registry().register(&mut listener, Token(1), Interest::READABLE).unwrap();
    loop {
        poll.poll(&mut events, Some(PATIENCE)).unwrap();
        assert!(!events.is_empty(), "no wake-up came");
        for event in &events {
            if event.token() == Token(1) {
                std::iter::from_fn(|| listener.try_accept()).for_each(|it| echo.accept(it, &queue));
            } else if std::iter::from_fn(|| queue.poll()).any(|it| echo.handle(it)) {
                return Ok(());
            }
        }
    }
}

pub(crate) fn on_tokio(setup: &Setup) -> Verdict {
    let queue = bare_queue();
    let exchange = async {
        let (mut echo, listener) = Echo::start(setup, &queue);
        loop {
            // The future that loses is dropped, which must lose nothing.
            tokio::select! {
                incoming = listener.accept_async() => echo.accept(incoming.unwrap(), &queue),
                completion = queue.wait_async() => if echo.handle(completion.unwrap()) { break },
            }
        }
        let (a, b) = tokio::join!(echo.a.close_async(), echo.b.as_ref().unwrap().close_async());
        a.and(b).unwrap();
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await }).unwrap();
    Ok(())
}
