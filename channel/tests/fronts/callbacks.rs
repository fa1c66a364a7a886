//! The application's wakers and destructors may use the channel, and its neighbours get their turns.

use std::{
    pin::{Pin, pin},
    sync::{Arc, Mutex, mpsc},
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use iwarp_channel::{
    Bytes, Call, Channel,
    datagram::{Address, Endpoint},
};

use crate::{common::PATIENCE, pair, usual};

/// Runs its code when it is dropped, as a waker or as the owner of a body.
struct OnDrop(Option<Box<dyn FnOnce() + Send + Sync>>, Vec<u8>);

#[test]
fn a_waker_may_own_its_call() {
    struct Task(Mutex<Option<Call>>, mpsc::Sender<Bytes>);

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            let mut call = self.0.lock().unwrap();
            let waker = Waker::from(self.clone());
            if let Some(pending) = &mut *call
                && let Poll::Ready(result) =
                    Pin::new(pending).poll(&mut Context::from_waker(&waker))
            {
                *call = None;
                self.1.send(result.unwrap()).unwrap();
            }
        }
    }

    let ((near, far), (sender, responses)) = (pair(&usual()), mpsc::channel());
    Arc::new(Task(Some(near.call("", None).unwrap()).into(), sender)).wake();
    far.request(PATIENCE).unwrap().unwrap().respond("answer").unwrap();
    assert_eq!(responses.recv_timeout(PATIENCE).unwrap(), "answer");
}

#[test]
fn a_waker_that_is_replaced_or_left_behind_may_use_the_channel() {
    let ((near, _far), (sender, drops)) = (pair(&usual()), mpsc::channel());
    let mut call = near.call("", None).unwrap();
    for _ in 0..2 {
        let waker = Waker::from(Arc::new(flusher(&near, &sender, 0)));
        assert!(Pin::new(&mut call).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    drop(call);
    assert_eq!(drops.try_iter().count(), 2);
}

#[test]
fn the_owner_of_a_body_may_use_the_channel() {
    let ((near, far), (sender, drops)) = (pair(&usual().max_body(1 << 20)), mpsc::channel());
    let body = |channel, len| Bytes::from_owner(flusher(channel, &sender, len));
    for len in [1, 100_000] {
        let call = near.call(body(&near, len), PATIENCE).unwrap();
        far.request(PATIENCE).unwrap().unwrap().respond(body(&far, len)).unwrap();
        call.wait().unwrap();
    }
    near.call(body(&near, 2 << 20), None).unwrap_err();
    drop(near.call(body(&near, 100_000), None));
    let _lost = near.call(body(&near, 100_000), None).unwrap();
    far.abort();
    (0..7).for_each(|_| drops.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn a_waker_may_use_its_endpoint() {
    let [near, far] = [(); 2].map(|()| Arc::new(Endpoint::bind("127.0.0.1:0", &usual()).unwrap()));
    let (sender, wakes) = mpsc::channel();
    let mut receiving = pin!(far.receive_async(1));
    let (endpoint, to) = (far.clone(), Address { host: far.local_addr(), port: 1 });
    let look = move || sender.send(endpoint.receive(2, Duration::ZERO).is_err()).unwrap();
    let waker = Waker::from(Arc::new(OnDrop(Some(Box::new(look)), Vec::new())));
    assert!(receiving.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    near.send(0, to, b"", PATIENCE).unwrap();
    assert!(wakes.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn a_loop_that_never_has_to_wait_yields_on_any_executor() {
    let (near, far) = pair(&usual());
    for _ in 0..1000 {
        near.send(0, b"", PATIENCE).unwrap();
    }
    near.close().unwrap();
    let (mut taken, mut polls) = (0, 1);
    {
        let mut all = pin!(async {
            while far.receive_async(0).await.unwrap().is_some() {
                taken += 1;
            }
        });
        while all.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            polls += 1;
        }
    }
    assert_eq!((taken, polls), (1000, 4));
}

fn flusher(channel: &Channel, drops: &mpsc::Sender<()>, len: usize) -> OnDrop {
    let (channel, drops) = (channel.clone(), drops.clone());
    let flush = move || {
        channel.flush();
        drops.send(()).unwrap();
    };
    OnDrop(Some(Box::new(flush)), vec![0; len])
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().unwrap()();
    }
}

impl Wake for OnDrop {
    fn wake(self: Arc<Self>) {}
}

impl AsRef<[u8]> for OnDrop {
    fn as_ref(&self) -> &[u8] {
        &self.1
    }
}
