use std::{collections::HashMap, sync::mpsc, thread};

use iwarp::{ConnectionId, Event, Kind, ReceiveQueue};

use super::*;

pub(crate) fn one_completion_queue_serves_many(setup: &Setup) -> Verdict {
    let (near, far) = (queue(), queue());
    let pairs = [(); 3].map(|()| setup.pair_with(&setup.configs(), &near, &far));
    let mut expected = HashMap::new();
    for (seed, (a, b)) in (0..).zip(&pairs) {
        for id in 0..5 {
            b.receive(id, Buffer::zeroed(200)).unwrap();
            a.send(id, pattern(200, seed)).unwrap();
        }
        expected.insert(b.id(), (0, seed));
    }
    for _ in 0..15 {
        let completion = far.wait(PATIENCE).unwrap();
        let (next, seed) = expected.get_mut(&completion.connection).unwrap();
        assert_eq!(
            (completion.id, completion.message().unwrap()),
            (*next, &pattern(200, *seed)[..])
        );
        *next += 1;
    }
    Ok(())
}

pub(crate) fn one_receive_queue_serves_many(setup: &Setup) -> Verdict {
    let far = queue();
    let shared = ReceiveQueue::new(&far, 4);
    (0..2).for_each(|id| shared.receive(id, Buffer::zeroed(100)).unwrap());
    let Both { a, b } = setup.configs();
    let configs = Both { a, b: b.receive_queue(&shared) };
    let pairs = [(); 2].map(|()| setup.pair_with(&configs, &queue(), &far));
    (2..4).for_each(|id| shared.receive(id, Buffer::zeroed(100)).unwrap());
    assert!(matches!(shared.receive(4, vec![0]).unwrap_err().error, Error::QueueFull));
    assert!(matches!(pairs[0].1.receive(4, vec![0]).unwrap_err().error, Error::Invalid(_)));

    for round in 0..10 {
        let (a, b) = &pairs[usize::from(round % 3 == 0)];
        a.send(0, pattern(100, round)).unwrap();
        let completion = b.done(u64::from(round % 4));
        assert_eq!(
            (completion.connection, completion.message().unwrap()),
            (b.id(), &pattern(100, round)[..])
        );
        shared.receive(completion.id, completion.into_buffer().unwrap()).unwrap();
    }

    // A close takes none of the receives with it.
    for (a, b) in pairs {
        b.watch(9, Event::Closed);
        drop(a);
        assert_eq!(b.next().kind, Kind::Watch);
        b.close().unwrap();
    }
    assert!(far.poll().is_none());
    drop((shared, configs));
    for _ in 0..4 {
        let unused = far.wait(PATIENCE).unwrap();
        assert!(unused.is_closed() && unused.connection == ConnectionId::NONE);
    }
    Ok(())
}

pub(crate) fn a_failure_harms_no_neighbour(setup: &Setup) -> Verdict {
    let far = queue();
    let [(good, served), (bad, spoilt)] =
        [(); 2].map(|()| setup.pair_with(&setup.configs(), &queue(), &far));
    served.receive(1, Buffer::zeroed(8)).unwrap();
    spoilt.receive(2, Buffer::zeroed(8)).unwrap();
    bad.send(0, b"much too long").unwrap();
    let failed = spoilt.next();
    assert!(failed.id == 2 && failed.result.is_err());
    good.send(0, b"fine").unwrap();
    assert_eq!(served.bytes(1), b"fine");
    Ok(())
}

pub(crate) fn a_sleeping_application_is_served(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 1000]);
    // The responder's application has spun for long enough to renew its lease, and now does not
    // look at all.
    assert!((0..20_000).all(|_| b.queue.poll().is_none()));
    a.write(1, pattern(1000, 1), region.remote()).unwrap();
    a.read(2, Buffer::zeroed(1000), region.remote()).unwrap();
    a.done(1);
    assert_eq!(a.bytes(2), pattern(1000, 1));

    // Nor does the initiator's, whose Send waits behind a fence.
    b.receive(3, Buffer::zeroed(8)).unwrap();
    a.post_all([Work::read(3, vec![0], region.remote()), Work::send(4, b"after").fence()]).unwrap();
    assert_eq!(b.bytes(3), b"after");
    Ok(())
}

pub(crate) fn one_thread_posts_while_another_waits(setup: &Setup) -> Verdict {
    const COUNT: u64 = 200;
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 8]);
    let (credits, credit) = mpsc::channel();
    (0..7).for_each(|_| credits.send(()).unwrap());
    thread::scope(|scope| {
        let (a, remote) = (&a, region.remote());
        scope.spawn(move || {
            for id in 0..COUNT {
                credit.recv_timeout(PATIENCE).unwrap();
                a.write(id, &id.to_be_bytes(), remote).unwrap();
            }
        });
        for id in 0..COUNT {
            a.done(id);
            _ = credits.send(());
        }
    });
    a.confirm();
    assert_eq!(contents(&region), (COUNT - 1).to_be_bytes());
    Ok(())
}

pub(crate) fn a_late_receive_is_waited_for(setup: &Setup) -> Verdict {
    need!(setup: b.waits_for_receives);
    let Both { a, b } = setup.configs();
    let (a, b) = setup.pair_with(&Both { a, b: b.receive_timeout(PATIENCE) }, &queue(), &queue());
    a.send(1, b"eager").unwrap();
    while b.counters().receiver_not_ready == 0 {
        assert!(b.queue.wait(Duration::from_millis(1)).is_err() && b.error().is_none());
    }
    b.receive(1, Buffer::zeroed(8)).unwrap();
    assert_eq!(b.bytes(1), b"eager");
    Ok(())
}
