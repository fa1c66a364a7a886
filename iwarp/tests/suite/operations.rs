use std::{thread, time::Duration};

use iwarp::{
    Atomic, Kind, Memory, Payload, Pool, Refusal, RemoteBuffer, SharedBuffer, SharedRegion,
};

use super::*;

/// Around the limits of inline data, of a copied payload and of an FPDU.
const SIZES: [usize; 9] = [1, 3, 80, 81, 512, 513, 4096, 65_536, 300_001];

pub(crate) fn sends_of_many_sizes(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    for (id, len) in (0..).zip(SIZES) {
        b.receive(id, Buffer::zeroed(len + 5)).unwrap();
        a.send(id, pattern(len, id as u8)).unwrap();
    }
    for (id, len) in (0..).zip(SIZES) {
        let (sent, received) = (a.done(id), b.done(id));
        assert_eq!((sent.kind, sent.connection, sent.memory.len()), (Kind::Send, a.id(), len));
        assert_eq!((received.kind, received.connection), (Kind::Receive, b.id()));
        assert!(received.message().unwrap() == pattern(len, id as u8));
    }
    assert_eq!(b.counters().messages_received, SIZES.len() as u64);
    Ok(())
}

pub(crate) fn writes_and_reads_of_many_sizes(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let mut model = vec![0; 310_000];
    let (region, sink) = (b.region(model.clone()), a.region(model.clone()));
    for (seed, len) in (0..).zip(SIZES) {
        let at = usize::from(seed) * 11;
        let part = region.remote().slice(at as u64, len as u64).unwrap();
        model[at..][..len].copy_from_slice(&pattern(len, seed));
        a.write(1, pattern(len, seed), part).unwrap();
        a.read(2, Buffer::zeroed(len), part).unwrap();
        a.post(Work::read_into(3, &sink, 7, part)).unwrap();
        assert_eq!(a.done(1).kind, Kind::Write);
        assert!(a.bytes(2) == pattern(len, seed));
        assert_eq!(a.done(3).kind, Kind::Read);
        assert!(contents(&sink)[7..][..len] == pattern(len, seed));
        assert!(contents(&region) == model);
    }
    assert!(region.revoke()[..] == model);
    Ok(())
}

pub(crate) fn empty_operations(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (region, sink) = (b.region(Vec::new()), a.region(Vec::new()));
    b.receive(1, Buffer::zeroed(0)).unwrap();
    b.receive(2, Buffer::zeroed(9)).unwrap();
    a.send(1, Buffer::zeroed(0)).unwrap();
    a.send(2, b"").unwrap();
    a.write(3, b"", RemoteBuffer::EMPTY).unwrap();
    a.read(4, Buffer::zeroed(0), region.remote()).unwrap();
    a.post(Work::read_into(5, &sink, 0, region.remote())).unwrap();
    (1..=5).for_each(|id| assert!(a.done(id).memory.is_empty()));
    assert_eq!((b.received(1).len, b.received(2).len), (0, 0));
    Ok(())
}

pub(crate) fn gather_and_scatter_lists(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    // Each with an empty buffer in front.
    let cut = |bytes: &[u8], count: usize| -> Vec<Buffer> {
        let pieces = bytes.chunks(bytes.len().div_ceil(count));
        [&[][..]].into_iter().chain(pieces).map(|piece| piece.to_vec().into()).collect()
    };
    let joined = |completion: Completion| match completion.memory {
        Memory::List(list) => list.iter().flat_map(|it| it.iter().copied()).collect::<Vec<_>>(),
        other => panic!("not a list: {other:?}"),
    };
    for (len, count) in [(10, 2), (3000, 4), (300, 5), (6300, Memory::MAX_LIST - 1)] {
        let (data, zeros) = (pattern(len, count as u8), vec![0; len]);
        b.receive(1, cut(&vec![0; len * 2], count)).unwrap();
        a.send(1, cut(&data, count)).unwrap();
        assert_eq!(joined(a.done(1)), data);
        assert_eq!(joined(b.done(1)), data);

        let region = b.region(zeros.clone());
        let shared: Vec<SharedBuffer> = cut(&data, count).into_iter().map(Buffer::freeze).collect();
        a.write(2, shared, region.remote()).unwrap();
        a.read(3, cut(&zeros, count), region.remote()).unwrap();
        assert!(matches!(a.done(2).memory, Memory::SharedList(_)));
        assert_eq!(joined(a.done(3)), data);
    }
    Ok(())
}

pub(crate) fn copied_sends_leave_the_original_free(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let len = |id| [5, 81, Payload::MAX_COPIED][id as usize % 3];
    let mut scratch = Vec::new();
    for id in 0..120 {
        b.receive(id, Buffer::zeroed(Payload::MAX_COPIED)).unwrap();
        scratch.splice(.., pattern(len(id), id as u8));
        a.send(id, &scratch[..]).unwrap();
        scratch.fill(0);
    }
    for id in 0..120 {
        assert!(matches!(a.done(id).memory, Memory::None));
        assert_eq!(b.bytes(id), pattern(len(id), id as u8));
    }
    Ok(())
}

pub(crate) fn unsignalled_work_completes_in_silence(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (pool, region) = (Pool::new(100, 2000), b.region(vec![0; 2000]));
    // Several times the depth of the queue, which only fits if silent successes leave it.
    for round in 0..3 {
        let list = (0..100).map(|id| {
            let mut buffer = pool.take().unwrap();
            buffer.assign(&pattern(if id % 10 == 9 { 2000 } else { 8 }, round));
            Work::write(id, buffer, region.remote()).unsignalled()
        });
        a.post_all(list).unwrap();
        a.post(Work::read(100, Buffer::zeroed(8), region.remote()).unsignalled()).unwrap();
        a.read(101, Buffer::zeroed(8), region.remote()).unwrap();
        a.done(101);
        assert_eq!(pool.available(), 100);
        assert_eq!(contents(&region), pattern(2000, round));
    }
    // A close waits for all work, so this one must finish with nothing behind it.
    a.post(Work::write(1, b"last", region.remote()).unsignalled()).unwrap();
    a.shutdown();
    b.closed(PATIENCE).unwrap();
    assert_eq!(&contents(&region)[..4], b"last");
    assert!(a.queue.poll().is_none());
    Ok(())
}

pub(crate) fn a_fence_waits_for_reads(setup: &Setup) -> Verdict {
    const LEN: usize = 2 << 20;
    let (a, b) = setup.pair();
    let region = b.region(pattern(LEN, 1));
    let tail = region.remote().slice(LEN as u64 - 4, 4).unwrap();
    // Unfenced, the Write would be placed long before the response got that far.
    a.post_all([
        Work::read(1, Buffer::zeroed(LEN), region.remote()),
        Work::write(2, b"late", tail).fence(),
        Work::read(3, Buffer::zeroed(4), tail).fence(),
    ])
    .unwrap();
    assert!(a.bytes(1) == pattern(LEN, 1));
    a.done(2);
    assert_eq!(a.bytes(3), b"late");
    Ok(())
}

pub(crate) fn a_list_leaves_in_one_call(setup: &Setup) -> Verdict {
    // With no worker, nothing else flushes the list while it is being posted.
    let (near, configs) = (CompletionQueue::without_helper().unwrap(), setup.configs());
    let (outgoing, listener) = setup.outgoing(&near, &configs);
    let far = queue();
    let responder =
        thread::spawn(move || End::new(accept(&listener).accept(&far, &[]).unwrap(), &far));
    let (a, b) = (End::new(outgoing.connect(&[]).unwrap(), &near), responder.join().unwrap());
    a.confirm();
    let (region, before) = (b.region(vec![0; 20]), a.counters().transmits);
    let data = pattern(20, 1);
    let list = (0..20).map(|at| {
        Work::write(at, &data[at as usize..][..1], region.remote().slice(at, 1).unwrap())
    });
    a.post_all(list).unwrap();
    assert_eq!(a.counters().transmits - before, 1);
    (0..20).for_each(|id| _ = a.done(id));
    a.confirm();
    assert_eq!(contents(&region), data);
    Ok(())
}

pub(crate) fn a_list_stops_at_its_first_refusal(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 4]);
    let list =
        [4, 5, 3].map(|len| Work::write(len as u64, pattern(len, len as u8), region.remote()));
    let refused = a.post_all(list).unwrap_err();
    assert!(matches!(refused.error, Error::Invalid(_)));
    assert_eq!(refused.memory.iter().map(Memory::len).collect::<Vec<_>>(), [5, 3]);
    a.done(4);
    a.confirm();
    assert_eq!(contents(&region), pattern(4, 4));
    Ok(())
}

pub(crate) fn reads_queue_behind_ord(setup: &Setup) -> Verdict {
    let Both { a, b } = setup.configs();
    let configs = Both { a: a.read_limits(0, 3), b: b.read_limits(3, 0) };
    let (a, b) = setup.pair_with(&configs, &queue(), &queue());
    let data = pattern(40_000, 1);
    let region = b.region(data.clone());
    let part = |id: u64| region.remote().slice(id * 1000, 1000).unwrap();
    a.post_all((0..40).map(|id| Work::read(id, Buffer::zeroed(1000), part(id)))).unwrap();
    for (id, expected) in (0..).zip(data.chunks(1000)) {
        assert_eq!(a.bytes(id), expected);
    }
    let refused = b.read(1, Buffer::zeroed(0), RemoteBuffer::EMPTY).unwrap_err();
    assert!(matches!(refused.error, Error::Refused(Refusal::NoReads)));
    Ok(())
}

pub(crate) fn completions_keep_posting_order(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (source, target) = (b.region(pattern(100_000, 1)), b.region(vec![0; 8]));
    // Each Write is sent while the Read before it is unanswered.
    let list = (0..10).map(|id| match id % 2 {
        0 => Work::read(id, Buffer::zeroed(100_000), source.remote()),
        _ => Work::write(id, b"between", target.remote()),
    });
    a.post_all(list).unwrap();
    (0..10).for_each(|id| assert_eq!(a.done(id).memory.len(), [100_000, 0][id as usize % 2]));
    Ok(())
}

pub(crate) fn a_send_invalidates(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 4]);
    b.receive(1, Buffer::zeroed(8)).unwrap();
    a.write(1, b"good", region.remote()).unwrap();
    a.post(Work::send(2, b"over").invalidate(region.remote().stag).solicited()).unwrap();
    assert_eq!(b.bytes(1), b"over");
    a.write(3, b"late", region.remote()).unwrap();
    a.assert_refused();
    assert_eq!(&region.revoke()[..], b"good");
    Ok(())
}

pub(crate) fn the_receiver_learns_of_invalidation(setup: &Setup) -> Verdict {
    need!(setup: b.reports_invalidation);
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 4]);
    let stag = region.remote().stag;
    (1..=2).for_each(|id| b.receive(id, Buffer::zeroed(8)).unwrap());
    a.post_all([Work::send(1, b"plain"), Work::send(2, b"over").invalidate(stag)]).unwrap();
    assert_eq!((b.received(1).invalidated, b.received(2).invalidated), (None, Some(stag)));
    Ok(())
}

pub(crate) fn a_solicited_message_wakes(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    b.receive(1, Buffer::zeroed(8)).unwrap();
    a.post(Work::send(1, b"wake").solicited()).unwrap();
    b.queue.wait_solicited(PATIENCE).unwrap();
    assert!(matches!(b.queue.poll().unwrap().result, Ok(Outcome::Received(it)) if it.solicited));
    Ok(())
}

pub(crate) fn other_messages_do_not_wake(setup: &Setup) -> Verdict {
    need!(setup: b.reports_solicited);
    let (a, b) = setup.pair();
    b.receive(1, Buffer::zeroed(8)).unwrap();
    a.post(Work::send(1, b"hush").unsignalled()).unwrap();
    a.confirm();
    assert!(b.queue.wait_solicited(Duration::ZERO).unwrap_err().is_elapsed());
    assert!(!b.received(1).solicited);
    Ok(())
}

pub(crate) fn atomics_apply_their_masks(setup: &Setup) -> Verdict {
    need!(setup: a.atomics, b.atomics);
    let (a, b) = setup.pair();
    let region = b.expose(Buffer::zeroed(8), Access::ATOMIC).unwrap();
    let masked_swap = Atomic::CompareSwap {
        compare: 0x0100,
        compare_mask: 0xff00,
        swap: 0xabcd,
        swap_mask: 0x00ff,
    };
    let steps = [
        (Atomic::fetch_add(0xff), 0),
        (Atomic::compare_swap(1, 7), 0xff),
        (Atomic::compare_swap(0xff, 0x01ff), 0xff),
        // The low byte is a field, so its carry is dropped (RFC 7306 section 5.1.1).
        (Atomic::FetchAdd { add: 2, mask: 0x80 }, 0x01ff),
        (masked_swap, 0x0101),
    ];
    // Verbs have no masks.
    let (count, last) =
        if a.backend() == iwarp::Backend::Tcp { (5, 0x01cd_u64) } else { (3, 0x01ff) };
    for &(atomic, _) in &steps[count..] {
        let refused = a.post(Work::atomic(1, region.remote(), atomic)).unwrap_err();
        assert!(matches!(refused.error, Error::Unsupported(_)), "{refused}");
    }
    for &(atomic, before) in &steps[..count] {
        a.post(Work::atomic(1, region.remote(), atomic)).unwrap();
        assert_eq!(a.done(1).result.unwrap(), Outcome::Fetched(before));
    }
    assert_eq!(contents(&region), last.to_ne_bytes());
    Ok(())
}

pub(crate) fn atomics_are_atomic_across_connections(setup: &Setup) -> Verdict {
    need!(setup: a.atomics, b.atomics);
    let counter = SharedRegion::new(Buffer::zeroed(8));
    let add = || {
        let (a, b) = setup.pair();
        let region = b.expose(counter.clone(), Access::ATOMIC).unwrap();
        a.post_all((0..100).map(|id| Work::atomic(id, region.remote(), Atomic::fetch_add(1))))
            .unwrap();
        let fetched = (0..100).map(|id| match a.done(id).result {
            Ok(Outcome::Fetched(value)) => value,
            other => panic!("{other:?}"),
        });
        fetched.collect::<Vec<_>>()
    };
    let mut seen =
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(add)).map(|it| it.join().unwrap()))
            .concat();
    seen.sort_unstable();
    assert_eq!(seen, (0..400).collect::<Vec<_>>());
    assert_eq!(counter.try_into_buffer().unwrap()[..], 400_u64.to_ne_bytes());
    Ok(())
}

pub(crate) fn immediate_data(setup: &Setup) -> Verdict {
    need!(setup: a.immediate_data, b.immediate_data);
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 4]);
    b.receive(1, Buffer::zeroed(8)).unwrap();
    a.post_all([Work::write(1, b"data", region.remote()), Work::immediate(2, 0x0102_0304)])
        .unwrap();
    let received = b.received(1);
    assert_eq!((received.immediate, received.len), (Some(0x0102_0304), 0));
    assert_eq!(contents(&region), b"data");
    assert_eq!((a.done(1).kind, a.done(2).kind), (Kind::Write, Kind::Immediate));
    Ok(())
}

pub(crate) fn what_is_lacking_is_refused(setup: &Setup) -> Verdict {
    let (outgoing, _listener) = setup.outgoing(&queue(), &setup.configs());
    let (can, region) =
        (outgoing.capabilities(), outgoing.expose(Buffer::zeroed(8), Access::WRITE).unwrap());
    let target = RemoteBuffer { offset: 0, ..region.remote() };
    let attempts: [(bool, iwarp::Result<()>); 5] = [
        (
            can.atomics,
            outgoing.post(Work::atomic(1, target, Atomic::fetch_add(1))).map_err(Error::from),
        ),
        (
            can.atomics,
            outgoing.expose(Buffer::zeroed(8), Access::ATOMIC).map(drop).map_err(Error::from),
        ),
        (can.immediate_data, outgoing.post(Work::immediate(1, 1)).map_err(Error::from)),
        (
            can.chosen_offsets,
            outgoing.expose_at(Buffer::zeroed(8), Access::READ, 8).map(drop).map_err(Error::from),
        ),
        (can.memory_watches, region.watch(1)),
    ];
    for (able, result) in attempts {
        assert!(
            matches!((able, &result), (true, Ok(())) | (false, Err(Error::Unsupported(_)))),
            "{result:?}"
        );
    }
    Ok(())
}

pub(crate) fn bad_work_comes_back(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 8]);
    let wrapping = RemoteBuffer { offset: u64::MAX - 2, ..region.remote() };
    let unwritable = a.expose(Buffer::zeroed(8), Access::READ).unwrap();
    let too_many: Vec<_> = (0..=Memory::MAX_LIST).map(|_| Buffer::zeroed(1)).collect();
    for (work, len) in [
        (Work::write(1, vec![0; 9], region.remote()), 9),
        (Work::read(1, vec![0; 9], region.remote()), 9),
        (Work::write(1, vec![0; 8], wrapping), 8),
        (Work::write(1, vec![0; 8], region.remote()).solicited(), 8),
        (Work::read_into(1, &unwritable, 0, region.remote()), 0),
        (Work::send(1, &[0; Payload::MAX_COPIED + 1]), 0),
        (Work::send(1, too_many), Memory::MAX_LIST + 1),
    ] {
        let refused = a.post(work).unwrap_err();
        assert_eq!((refused.error.blame(), refused.memory.len()), (iwarp::Blame::Local, len));
    }
    a.confirm();
    Ok(())
}

pub(crate) fn a_full_queue_refuses(setup: &Setup) -> Verdict {
    let Both { a, b } = setup.configs();
    let (outgoing, _listener) = setup.outgoing(&queue(), &Both { a: a.queue_depths(2, 3), b });
    let sends = (0..).map_while(|id| outgoing.send(id, b"x").ok()).count();
    let receives = (0..).map_while(|id| outgoing.receive(id, vec![0]).ok()).count();
    assert_eq!((sends, receives), (2, 3));
    assert!(matches!(outgoing.send(9, b"x").unwrap_err().error, Error::QueueFull));
    Ok(())
}
