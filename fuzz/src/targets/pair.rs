use std::{collections::VecDeque, sync::Arc, time::Duration};

use iwarp_rdmap::{Operation, Outcome, State, mpa::policy::Tolerant};
use iwarp_testkit::Buffer;

use crate::{
    dice::Dice,
    oracle::{Oracle, is_early, is_strict},
};

/// Two endpoints, each against the reference model, with any mix of operations, revocations,
/// closes, splits and delays. Where the input asks that no rule be broken, all work must succeed.
pub fn pair(input: &[u8]) {
    let dice = &mut Dice::new(input);
    dice.lawful = dice.any();
    let mut ends = connect(dice);
    // The receives that each end owes for the Sends of the other.
    let mut owed = [VecDeque::new(), VecDeque::new()];
    for end in &mut ends {
        let len = 64 + dice.len();
        end.expose(dice.buffer(len), 0x1000, dice.access());
    }
    if !dice.rarely() {
        settle(&mut ends);
    }
    while !dice.is_empty() {
        let side = dice.upto(1);
        let [this, other] = ends.get_disjoint_mut([side, 1 - side]).expect("two sides");
        match dice.upto(15) {
            0..=4 => owed[1 - side].extend(this.post_any(dice, &other.grants)),
            5..=6 => {
                let len = owed[side].pop_front().filter(|_| !dice.fault());
                if let Some(len) = len.or_else(|| dice.fault().then(|| dice.len())) {
                    this.post_receive(dice.buffer(len));
                }
            }
            7..=8 => {
                other.transmit(usize::MAX);
                let len = if dice.any() { dice.len() } else { usize::MAX };
                carry(other, this, len, dice.pick(&[usize::MAX, 1, 7, 100]));
                if dice.rarely() {
                    this.report_fin();
                }
            }
            9 => settle(&mut ends),
            _ => this.act(dice),
        }
    }
    // A client-server responder is held until the initiator speaks.
    if ends[0].post(Operation::SEND, Buffer::default(), false) {
        owed[1].push_back(0);
    }
    for (end, owed) in ends.iter_mut().zip(owed) {
        owed.into_iter().for_each(|len| end.post_receive(Buffer::stale(len)));
    }
    settle(&mut ends);
    for side in 0..2 {
        ends[side].close();
        settle(&mut ends);
    }
    for end in &mut ends {
        end.finish();
        if dice.lawful {
            assert_eq!(end.end.conn.state(), State::Closed, "{:?}", end.end.conn.error());
            assert!(end.log.iter().all(|it| it.1 != Outcome::Flushed));
        }
    }
}

fn connect(dice: &mut Dice<'_>) -> [Oracle; 2] {
    let [mut client, mut server] = [dice.config(), dice.config()];
    server.mpa.revision = server.mpa.revision.max(client.mpa.revision);
    server.first_msn = client.first_msn;
    if dice.lawful {
        if is_strict(&client) && is_early(&server) {
            client.policy = Arc::new(Tolerant);
        }
        // Where startup does not agree on IRD and ORD, the ULPs do.
        client.mpa.ord = client.mpa.ord.min(server.mpa.ird);
        server.mpa.ord = server.mpa.ord.min(client.mpa.ird);
        for config in [&mut client, &mut server] {
            config.startup_timeout = Duration::from_secs(3600);
            config.receive_timeout = Duration::from_secs(3600);
        }
    }
    let emss = dice.pick(&[1448, 128, 537, 9000, 65535]);
    let mut client = Oracle::new(client, None, dice.any(), emss);
    client.flush();
    let server = Oracle::new(server, Some(&std::mem::take(&mut client.end.wire)), false, emss);
    [client, server]
}

/// Moves up to `len` bytes, and then any FIN.
fn carry(from: &mut Oracle, to: &mut Oracle, len: usize, chunk: usize) {
    let wire = &mut from.end.wire;
    to.socket.extend_from_slice(wire.drain(..len.min(wire.len())).as_slice());
    to.socket_fin = from.end.fin && wire.is_empty();
    to.chunk = chunk;
    to.read();
}

/// Runs both until nothing moves.
fn settle(ends: &mut [Oracle; 2]) {
    let progress = |ends: &[Oracle; 2]| {
        ends.each_ref().map(|it| (it.end.conn.counters(), it.end.conn.state(), it.end.fin))
    };
    loop {
        let before = progress(ends);
        for sides in [[1, 0], [0, 1]] {
            let [from, to] = ends.get_disjoint_mut(sides).expect("two sides");
            from.go_ahead();
            from.flush();
            from.poll();
            carry(from, to, usize::MAX, usize::MAX);
        }
        if progress(ends) == before {
            return;
        }
    }
}
