use std::{mem::take, time::Duration};

use iwarp_rdmap::Config;

use crate::End;

/// Two ends joined in memory.
#[derive(Debug)]
pub struct Pair {
    /// The initiator.
    pub client: End,
    /// The responder.
    pub server: End,
}

impl Pair {
    /// Ends between which the Request of `client`, which has connected, has passed.
    pub fn requested(mut client: End, server: Config) -> Self {
        client.drive();
        let server = End::responder(server, &take(&mut client.wire));
        Self { client, server }
    }

    /// Ends that have the same `config`, are through startup, and have forgotten what it sent.
    pub fn open(config: Config) -> Self {
        let mut client = End::initiator(config.clone());
        client.conn.connect(b"", false).expect("an idle initiator");
        let mut pair = Self::requested(client, config);
        pair.server.conn.accept(b"").expect("an acceptable Request");
        pair.run();
        pair.client.sent.clear();
        pair.server.sent.clear();
        pair
    }

    /// Runs both until nothing moves.
    pub fn run(&mut self) {
        self.run_split(usize::MAX);
    }

    /// Like [`run`](Self::run), with at most `chunk` bytes in each read.
    pub fn run_split(&mut self, chunk: usize) {
        while carry(&mut self.server, &mut self.client, chunk)
            | carry(&mut self.client, &mut self.server, chunk)
        {}
        self.server.drive();
    }

    /// Lets `time` pass, running both at each deadline on the way.
    pub fn wait(&mut self, time: Duration) {
        let until = self.client.now + time;
        self.run();
        while self.client.now < until {
            let deadlines = [self.client.poll(), self.server.poll()];
            let next = deadlines.into_iter().flatten().fold(until, Duration::min);
            self.client.set_time(next);
            self.server.set_time(next);
            self.run();
        }
    }
}

/// One read's worth, or the FIN. Gives whether anything passed.
fn carry(from: &mut End, to: &mut End, chunk: usize) -> bool {
    from.drive();
    to.input(&[]);
    if !to.conn.wants_input() || from.wire.is_empty() && !from.fin {
        return false;
    }
    match from.wire.len().min(chunk) {
        0 => to.conn.handle_eof(),
        len => to.input(from.wire.drain(..len).as_slice()),
    }
    true
}
