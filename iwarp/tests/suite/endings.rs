use iwarp::{Blame, Fault, Refusal, State, TerminateCode};

use super::*;

pub(crate) fn a_close_delivers_all_that_was_posted(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    for id in 0..=8 {
        b.receive(id, Buffer::zeroed(50_000)).unwrap();
    }
    (0..8).for_each(|id| a.send(id, pattern(50_000, id as u8)).unwrap());
    a.shutdown();
    assert!(matches!(a.send(8, b"late").unwrap_err().error, Error::Refused(Refusal::Closed)));
    for id in 0..8 {
        assert!(b.bytes(id) == pattern(50_000, id as u8));
        a.done(id);
    }
    let unused = b.next();
    assert!(unused.is_closed() && unused.into_buffer().unwrap().is_empty());
    b.receive(9, Buffer::zeroed(1)).unwrap();
    assert!(b.next().is_closed());
    b.close().unwrap();
    a.close().unwrap();
    assert_eq!((a.state(), b.state()), (State::Closed, State::Closed));
    Ok(())
}

pub(crate) fn a_drop_closes(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    b.receive(1, Buffer::zeroed(100_000)).unwrap();
    a.send(1, pattern(100_000, 1)).unwrap();
    drop(a);
    assert!(b.bytes(1) == pattern(100_000, 1));
    b.closed(PATIENCE).unwrap();
    Ok(())
}

pub(crate) fn one_half_outlives_the_other(setup: &Setup) -> Verdict {
    need!(setup: a.half_close, b.half_close);
    let (a, b) = setup.pair();
    a.receive(1, Buffer::zeroed(8)).unwrap();
    a.shutdown();
    b.closed(PATIENCE).unwrap();
    assert_eq!(b.state(), State::PeerClosed);
    b.send(1, b"farewell").unwrap();
    assert_eq!(a.bytes(1), b"farewell");
    Ok(())
}

pub(crate) fn an_abort_returns_all_memory(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    let (region, own) = (b.region(vec![0; 1 << 20]), a.region(b"mine".to_vec()));
    a.receive(0, Buffer::zeroed(10)).unwrap();
    a.post_all((1..=8).map(|id| Work::read(id, Buffer::zeroed(1 << 20), region.remote()))).unwrap();
    a.abort();
    let mut sends = 1..=8;
    for completion in (0..=8).map(|_| a.next()) {
        assert!(
            matches!(completion.result, Err(Error::Aborted) | Ok(Outcome::Done)),
            "{completion:?}"
        );
        let (id, capacity) = (completion.id, completion.memory.into_buffer().unwrap().capacity());
        match id {
            0 => assert_eq!(capacity, 10),
            _ => assert_eq!((Some(id), capacity), (sends.next(), 1 << 20)),
        }
    }
    assert!(sends.is_empty() && a.queue.poll().is_none());
    assert!(matches!(a.send(9, b"late").unwrap_err().error, Error::Aborted));
    assert!(matches!(a.receive(9, vec![0]).unwrap_err().error, Error::Aborted));
    assert_eq!((a.state(), &own.revoke()[..]), (State::Failed, &b"mine"[..]));
    assert!(!b.closed(PATIENCE).is_err_and(|error| error.is_elapsed()));
    Ok(())
}

pub(crate) fn a_terminate_reaches_the_peer(setup: &Setup) -> Verdict {
    need!(setup: b.reports_terminate);
    let (a, b) = setup.pair();
    a.confirm();
    b.receive(1, Buffer::zeroed(8)).unwrap();
    a.abort();
    let error = b.next().result.unwrap_err();
    assert!(matches!(error, Error::Terminated(_)), "{error}");
    assert_eq!((error.blame(), b.failure().to_string()), (Blame::Peer, error.to_string()));
    Ok(())
}

pub(crate) fn a_long_message_fails_its_receive(setup: &Setup) -> Verdict {
    let (a, b) = setup.pair();
    b.receive(1, Buffer::zeroed(4)).unwrap();
    b.receive(2, Buffer::zeroed(400)).unwrap();
    a.send(1, b"too long").unwrap();
    for id in 1..=2 {
        let failed = b.next();
        let error = failed.result.unwrap_err();
        assert!(matches!(error, Error::Protocol(Fault::Ddp(_))), "{error}");
        // RFC 5041 section 7.2.
        assert_eq!((failed.id, error.terminate_code()), (id, Some(TerminateCode::new(1, 2, 5))));
    }
    a.assert_refused();
    Ok(())
}
