use std::{io::ErrorKind, thread};

use iwarp::{Blame, Buffer, Error, Event, Outgoing, RemoteBuffer, State, policy::Early};

use super::*;

pub(crate) fn private_data_goes_both_ways(setup: &Setup) -> Verdict {
    let Both { a, b } = setup.capabilities();
    let most = a.max_private_data.min(b.max_private_data);
    for len in [0, 1, most] {
        let queue = queue();
        let Both { a: near, b: far } = setup.configs();
        let configs = Both { a: near.max_private_data(most), b: far.max_private_data(most) };
        let (outgoing, listener) = setup.outgoing(&queue, &configs);
        let a = outgoing.start(&pattern(len, 1)).unwrap();
        let incoming = accept(&listener);
        assert_eq!(incoming.private_data(), pattern(len, 1));
        assert_eq!((incoming.backend(), incoming.capabilities()), (setup.backends.b, b));
        let from = incoming.peer_addr();
        let b = incoming.accept(&queue, &pattern(len, 2)).unwrap();
        await_startup(&a, &b);
        assert_eq!(a.peer_private_data(), pattern(len, 2));
        assert_eq!(b.peer_private_data(), pattern(len, 1));
        assert_eq!((a.local_addr(), b.peer_addr()), (Some(from), from));
        assert_eq!(
            (b.local_addr(), a.peer_addr()),
            (Some(listener.local_addr()), listener.local_addr())
        );
    }
    Ok(())
}

pub(crate) fn a_rejection_carries_private_data(setup: &Setup) -> Verdict {
    let queue = queue();
    let (outgoing, listener) = setup.outgoing(&queue, &setup.configs());
    outgoing.receive(1, Buffer::zeroed(8)).unwrap();
    let a = End::new(outgoing.start(b"may I").unwrap(), &queue);
    accept(&listener).reject(b"no").unwrap();
    match a.failure() {
        Error::Rejected(rejection) => assert_eq!(rejection.reply.private_data, b"no"[..]),
        other => panic!("{other}"),
    }
    let flushed = a.next();
    assert!(matches!(flushed.result, Err(Error::Rejected(_))));
    assert_eq!(flushed.memory.into_buffer().unwrap().capacity(), 8);
    Ok(())
}

pub(crate) fn too_much_private_data_is_refused(setup: &Setup) -> Verdict {
    let most = setup.capabilities().a.max_private_data;
    let (outgoing, _listener) = setup.outgoing(&queue(), &setup.configs());
    let error = outgoing.connect(&vec![0; most + 1]).unwrap_err();
    assert!(error.to_string().contains(&most.to_string()), "{error}");
    assert_eq!(error.blame(), Blame::Local);
    Ok(())
}

pub(crate) fn work_posted_before_connecting_is_sent(setup: &Setup) -> Verdict {
    let (near, far) = (queue(), queue());
    let (outgoing, listener) = setup.outgoing(&near, &setup.configs());
    let region = outgoing.expose(Buffer::from(pattern(99, 1)), Access::READ).unwrap();
    outgoing.send(1, b"first").unwrap();
    assert_eq!(outgoing.state(), State::Idle);
    let a = End::new(outgoing.start(&region.remote().to_bytes()).unwrap(), &near);
    let incoming = accept(&listener);
    let remote = RemoteBuffer::from_bytes(incoming.private_data()).unwrap();
    let accepting = incoming.prepare(&far).unwrap();
    accepting.receive(2, Buffer::zeroed(8)).unwrap();
    let b = End::new(accepting.accept(&[]).unwrap(), &far);
    a.done(1);
    assert_eq!(b.bytes(2), b"first");
    b.read(3, Buffer::zeroed(99), remote).unwrap();
    assert_eq!(b.bytes(3), pattern(99, 1));
    Ok(())
}

pub(crate) fn the_responder_can_speak_first(setup: &Setup) -> Verdict {
    let (near, far) = (queue(), queue());
    let (outgoing, listener) = setup.outgoing(&near, &setup.configs());
    outgoing.receive(1, Buffer::zeroed(8)).unwrap();
    let a = End::new(outgoing.start(&[]).unwrap(), &near);
    let accepting = accept(&listener).prepare(&far).unwrap();
    accepting.watch(2, Event::Established);
    accepting.send(3, b"greeting").unwrap();
    let b = End::new(accepting.accept(&[]).unwrap(), &far);
    assert_eq!(a.bytes(1), b"greeting");
    let mut done = [b.next(), b.next()].map(|it| (it.id, it.result.unwrap()));
    done.sort_by_key(|it| it.0);
    assert_eq!(done, [(2, Outcome::Done), (3, Outcome::Done)]);
    assert!(!a.counters().early_fpdu);
    Ok(())
}

pub(crate) fn read_limits_are_negotiated(setup: &Setup) -> Verdict {
    let Both { a, b } = setup.configs();
    let configs = Both { a: a.read_limits(2, 8), b: b.read_limits(16, 4) };
    let (a, b) = setup.pair_with(&configs, &queue(), &queue());
    let asked = b.peer_frame().unwrap().enhanced.unwrap();
    assert_eq!((asked.ird, asked.ord), (2, 8));
    // RFC 6581 section 9.1: neither end's ORD exceeds the other's IRD.
    let (a, b) = (a.negotiated().unwrap(), b.negotiated().unwrap());
    assert_eq!((a.ord, a.ird, b.ord), (8, 2, 2));
    assert!((8..=16).contains(&b.ird));
    Ok(())
}

pub(crate) fn nobody_listens(setup: &Setup) -> Verdict {
    // Bound and not listening, so that the port stays this test's.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from((setup.address, 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let error =
        Outgoing::new(address, &queue(), &setup.configs().a).unwrap().connect(&[]).unwrap_err();
    assert!(
        matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::ConnectionRefused),
        "{error}"
    );
    assert!(error.to_string().starts_with(&format!("connecting to {address}")));
    Ok(())
}

pub(crate) fn an_initiator_can_pause_after_the_reply(setup: &Setup) -> Verdict {
    need!(setup: a.pauses_after_reply);
    let (near, far) = (queue(), queue());
    let (outgoing, listener) = setup.outgoing(&near, &setup.configs());
    let responder = thread::spawn(move || {
        let accepting = accept(&listener).prepare(&far).unwrap();
        accepting.send(1, &pattern(200, 1)[..]).unwrap();
        End::new(accepting.accept(&[200]).unwrap(), &far)
    });
    let replied = outgoing.request(&[]).unwrap();
    replied.receive(2, Buffer::zeroed(replied.peer_private_data()[0].into())).unwrap();
    let a = End::new(replied.confirm().unwrap(), &near);
    assert_eq!(a.bytes(2), pattern(200, 1));
    responder.join().unwrap().done(1);
    Ok(())
}

pub(crate) fn an_early_reply_arrives(setup: &Setup) -> Verdict {
    need!(setup: a.early_fpdus, b.early_fpdus);
    let queue = queue();
    let (outgoing, listener) = setup.outgoing(&queue, &setup.configs());
    outgoing.receive(1, Buffer::zeroed(8)).unwrap();
    let a = End::new(outgoing.start(&[]).unwrap(), &queue);
    let accepting = accept(&listener).policy(Early).prepare(&super::queue()).unwrap();
    accepting.send(2, b"early").unwrap();
    let _b = accepting.accept(&[]).unwrap();
    assert_eq!(a.bytes(1), b"early");
    assert!(a.counters().early_fpdu);
    Ok(())
}
