use std::{ptr::NonNull, sync::Arc};

use bytes::{Bytes, BytesMut};
use iwarp::{Arena, Blame, Pool, Refusal, SharedBuffer, SharedRegion};

use super::*;

pub(crate) fn owned_memory_is_not_copied(setup: &Setup) -> Verdict {
    static CONSTANT: [u8; 3000] = [7; 3000];
    let (a, b) = setup.pair();
    let (vec, room) = (pattern(3000, 1), BytesMut::zeroed(3000));
    let (from, to) = (vec.as_ptr(), room.as_ptr());
    b.receive(1, room).unwrap();
    a.send(1, vec).unwrap();
    let (vec, room) =
        (a.done(1).into_buffer().unwrap().into_vec(), b.done(1).into_buffer().unwrap());
    assert_eq!((vec.as_ptr(), room.as_ptr(), &room[..]), (from, to, &vec[..]));

    // Memory that cannot be written cannot be registered for writing either.
    b.receive(2, room).unwrap();
    a.send(2, Bytes::from_static(&CONSTANT)).unwrap();
    assert_eq!(a.done(2).memory.as_slice().unwrap().as_ptr(), CONSTANT.as_ptr());
    assert_eq!(b.bytes(2), CONSTANT);
    Ok(())
}

pub(crate) fn a_pool_serves_many_connections(setup: &Setup) -> Verdict {
    let pool = Pool::new(2, 1000);
    for seed in 0..3 {
        let (a, b) = setup.pair();
        let mut whole = pool.take().unwrap();
        whole.assign(&pattern(1000, seed));
        b.receive(1, pool.take().unwrap()).unwrap();
        a.send(1, whole.split_off(400)).unwrap();
        assert!(pool.take().is_none());
        assert_eq!(b.bytes(1), pattern(1000, seed)[400..]);
        drop((a.done(1), whole));
        assert_eq!(pool.available(), 2);
    }
    Ok(())
}

pub(crate) fn the_ranges_of_an_arena_are_used_in_place(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (arena, remote) = (Arena::new(1 << 16), b.region(pattern(9000, 1)));
    let mut range = arena.take(10_000).unwrap();
    let (place, mut body) = (range.as_ptr(), range.split_off(1000));
    a.receive(1, range).unwrap();
    b.send(1, pattern(1000, 2)).unwrap();
    range = a.done(1).into_buffer().unwrap();
    a.read(2, body, remote.remote()).unwrap();
    body = a.done(2).into_buffer().unwrap();
    range.try_unsplit(body).unwrap();
    let expected = [pattern(1000, 2), pattern(9000, 1)].concat();
    assert_eq!((range.as_ptr(), &range[..]), (place, &expected[..]));

    a.post(Work::write(3, range.freeze().slice(0..9000), remote.remote()).unsignalled()).unwrap();
    a.confirm();
    assert_eq!(contents(&remote), expected[..9000]);
    assert_eq!(arena.available(), arena.capacity());
    Ok(())
}

pub(crate) fn a_part_of_a_region_is_a_source_or_sink(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (region, remote) =
        (SharedRegion::new(b"0123456789ab".to_vec().into()), b.region(b"xyz".to_vec()));
    a.receive(1, &region.slice(0..3)).unwrap();
    b.send(1, b"--").unwrap();
    assert_eq!((a.received(1).len, b.done(1).id), (2, 1));
    a.read(2, &region.slice(2..12).slice(1..4), remote.remote()).unwrap();
    a.done(2);
    let part = a.expose(region.slice(8..10), Access::WRITE).unwrap();
    b.post(Work::write(3, b"++", part.remote()).unsignalled()).unwrap();
    b.confirm();
    b.receive(4, Buffer::zeroed(20)).unwrap();
    a.send(4, &region.slice(1..12)).unwrap();
    assert_eq!((&b.bytes(4)[..], part.remote().len), (&b"-2xyz67++ab"[..], 2));
    Ok(())
}

pub(crate) fn a_range_is_exposed_alone(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let arena = Arena::new(128);
    let (open, neighbour) = (arena.take(64).unwrap(), arena.take(64).unwrap());
    let open = b.expose(open, Access::WRITE).unwrap();
    a.write(1, &[1; 64], open.remote()).unwrap();
    a.done(1);
    a.confirm();
    a.write(2, &[2; 65], iwarp::RemoteBuffer { len: 65, ..open.remote() }).unwrap();
    a.assert_refused();
    assert_eq!((&open.revoke()[..], &neighbour[..]), (&[1; 64][..], &[0; 64][..]));
    Ok(())
}

#[allow(unsafe_code)]
pub(crate) fn foreign_memory_is_used_in_place(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (mut bytes, alive) = (vec![0_u8; 5000], Arc::new(()));
    let place = NonNull::from(&mut bytes[100..4100]);
    // SAFETY: the vector's bytes stay in place, and it is not touched again.
    let foreign = unsafe { Buffer::from_foreign(place, (bytes, alive.clone())) };
    let region = b.expose(foreign, Access::WRITE).unwrap();
    a.post(Work::write(1, pattern(4000, 1), region.remote()).unsignalled()).unwrap();
    a.confirm();
    a.receive(2, Buffer::zeroed(4000)).unwrap();
    b.send(2, region.revoke()).unwrap();
    assert_eq!(a.bytes(2), pattern(4000, 1));
    let foreign = b.done(2).into_buffer().unwrap();
    assert_eq!(
        (foreign.as_ptr(), Arc::strong_count(&alive)),
        (place.as_ptr().cast_const().cast(), 2)
    );
    drop(foreign);
    assert_eq!(Arc::strong_count(&alive), 1);
    Ok(())
}

pub(crate) fn freed_memory_is_not_confused_with_new(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    // The allocator reuses addresses, for these and for what keeps track of them.
    for seed in 0..8 {
        let len = 1000 << (seed % 4 * 2);
        b.receive(1, Buffer::zeroed(len)).unwrap();
        a.send(1, pattern(len, seed)).unwrap();
        assert!(b.done(1).into_buffer().unwrap().into_vec() == pattern(len, seed));
        a.done(1);
    }
    Ok(())
}

pub(crate) fn a_shared_buffer_is_read_only(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let shared = SharedBuffer::from(pattern(1000, 1));
    assert!(matches!(
        b.expose(shared.clone(), Access::WRITE).unwrap_err().error,
        Error::Invalid(_)
    ));
    let region = b.expose(shared.slice(10..900), Access::READ).unwrap();
    assert!(region.write_at(0, b"x").is_err());
    a.read(1, Buffer::zeroed(890), region.remote()).unwrap();
    assert_eq!(a.bytes(1), shared[10..900]);
    Ok(())
}

pub(crate) fn a_shared_region_is_one_memory(setup: &Setup) -> Verdict {
    let shared = SharedRegion::new(Buffer::zeroed(8));
    let ((writer, one), (reader, other)) = (setup.pair(), setup.pair());
    let written = one.expose(shared.clone(), Access::WRITE).unwrap();
    let read = other.expose(shared.clone(), Access::READ).unwrap();
    shared.write_at(4, b"ours").unwrap();
    writer.post(Work::write(1, b"peer", written.remote()).unsignalled()).unwrap();
    writer.confirm();
    drop(written);
    reader.read(2, Buffer::zeroed(8), read.remote()).unwrap();
    assert_eq!(reader.bytes(2), b"peerours");
    assert!(shared.read_at(5, &mut [0; 4]).is_err());
    let shared = shared.try_into_buffer().unwrap_err();
    drop(read);
    assert_eq!(&shared.try_into_buffer().unwrap()[..], b"peerours");
    Ok(())
}

pub(crate) fn an_stag_is_of_one_connection(setup: &Setup) -> Verdict {
    let far = queue();
    let (rightful, owner) = setup.pair_with(&setup.configs(), &queue(), &far);
    let (stranger, _other) = setup.pair_with(&setup.configs(), &queue(), &far);
    let region = owner.region(b"mine".to_vec());
    stranger.write(1, b"evil", region.remote()).unwrap();
    stranger.assert_refused();
    rightful.read(2, Buffer::zeroed(4), region.remote()).unwrap();
    assert_eq!(rightful.bytes(2), b"mine");
    Ok(())
}

pub(crate) fn rights_are_enforced(setup: &Setup) -> Verdict {
    for (access, write, len) in
        [(Access::READ, true, 4), (Access::WRITE, false, 4), (Access::WRITE, true, 5)]
    {
        let (a, b) = setup.pair();
        let mut memory = Buffer::from(b"mine, and more".to_vec());
        let rest = memory.split_off(4);
        let region = b.expose(memory, access).unwrap();
        let remote = iwarp::RemoteBuffer { len: len as u64, ..region.remote() };
        match write {
            true => a.write(1, vec![0; len], remote).unwrap(),
            false => a.read(1, vec![0; len], remote).unwrap(),
        }
        a.assert_refused();
        assert_eq!(b.failure().blame(), Blame::Peer);
        assert_eq!((&region.revoke()[..], &rest[..]), (&b"mine"[..], &b", and more"[..]));
    }
    Ok(())
}

pub(crate) fn a_revoked_region_is_untouched(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let region = b.region(b"mine".to_vec());
    let (remote, buffer) = (region.remote(), region.revoke());
    a.write(1, b"late", remote).unwrap();
    a.assert_refused();
    assert_eq!(&buffer[..], b"mine");
    Ok(())
}

pub(crate) fn revoking_in_mid_message_stops_placement(setup: &Setup) -> Verdict {
    const LEN: usize = 1 << 20;
    let (a, b) = setup.pair();
    let region = b.region(vec![0; LEN]);
    let remote = region.remote();
    // Each differs from the last, and they keep coming until the connection ends.
    let sources = [1, 2].map(|fill| SharedBuffer::from(vec![fill; LEN]));
    let writer = std::thread::spawn(move || {
        let write = |id: u64| a.write(id, sources[id as usize % 2].clone(), remote);
        write(0).unwrap();
        (1..).find(|&id| write(id).is_err() || a.next().result.is_err())
    });
    let mut first = [0];
    while first == [0] {
        assert!(!writer.is_finished());
        _ = b.queue.wait(Duration::from_millis(1));
        region.read_at(0, &mut first).unwrap();
    }
    let buffer = region.revoke();
    let snapshot = buffer.to_vec();
    // siw does not always tell of the Terminate that it sends.
    assert!(!b.closed(PATIENCE).is_err_and(|error| error.is_elapsed()));
    writer.join().unwrap();
    assert!(buffer[..] == snapshot);
    Ok(())
}

pub(crate) fn revoking_the_sink_of_a_read_fails_it(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (source, sink) = (b.region(pattern(8, 1)), a.region(vec![0; 8]));
    let read = Work::read_into(1, &sink, 0, source.remote());
    // The fence and the long Read keep it unanswered for a while, but not for certain.
    let long = b.region(vec![0; 1 << 20]);
    a.post_all([Work::read(0, vec![0; 1 << 20], long.remote()).unsignalled(), read.fence()])
        .unwrap();
    let buffer = sink.revoke();
    let snapshot = buffer.to_vec();
    match std::iter::repeat_with(|| a.next()).find(|it| it.id == 1).unwrap().result {
        Ok(_) => assert_eq!(snapshot, pattern(8, 1)),
        Err(error) => assert!(
            matches!(error, Error::Refused(Refusal::Sink(_)) | Error::Protocol(_)),
            "{error}"
        ),
    }
    assert_eq!(buffer[..], snapshot);
    Ok(())
}

pub(crate) fn a_watch_sees_a_write(setup: &Setup) -> Verdict {
    need!(setup: b.memory_watches);
    let (a, b) = setup.pair();
    let region = b.region(vec![0; 100_000]);
    region.watch(1).unwrap();
    assert!(b.queue.poll().is_none());
    a.write(1, pattern(100_000, 1), region.remote()).unwrap();
    b.done(1);
    assert!(contents(&region) == pattern(100_000, 1));
    region.watch(2).unwrap();
    drop(region);
    assert!(b.next().is_closed());
    Ok(())
}

pub(crate) fn the_offset_can_be_chosen(setup: &Setup) -> Verdict {
    need!(setup: b.chosen_offsets);
    let (a, b) = setup.pair();
    let region = b.expose_at(Buffer::from(b"abcdef".to_vec()), Access::READ, 1 << 40).unwrap();
    let part = iwarp::RemoteBuffer { offset: (1 << 40) + 2, ..region.remote() };
    a.read(1, Buffer::zeroed(3), part).unwrap();
    assert_eq!(a.bytes(1), b"cde");
    Ok(())
}
