//! Answering in place of the daemon.

use std::{
    fmt,
    io::{self, ErrorKind},
    net::{SocketAddr, UdpSocket},
    sync::Arc,
};

use super::message::{Datagram, Message, PORT};
use crate::{
    shard::{Events, Interest, Next, Ran, Registration, Shard, Task, Turn},
    sync::Mutex,
};

/// Tells initiators that one listener's port is not mapped, until it is dropped. A card's initiator
/// waits 10 s for that. Those who ask about another port are told to go ahead too.
///
/// It runs on a worker thread, keeps no state, and answers with no more bytes than it was sent.
pub struct Answerer(Arc<Answering>);

struct Answering {
    /// Absent once it is closed.
    socket: Mutex<Option<UdpSocket>>,
    port: u16,
    registration: Registration,
}

const DATAGRAMS_PER_TURN: usize = 16;

impl Answerer {
    /// Answers at the address of `listener`, unless that is on loopback, where no card can ask.
    ///
    /// If the UDP port cannot be had, that is only logged. Whoever has it, the daemon or another
    /// listener, lets initiators go ahead. While this holds it, the daemon cannot start.
    pub fn beside(listener: SocketAddr) -> Option<Self> {
        if listener.ip().to_canonical().is_loopback() {
            return None;
        }
        let mut address = listener;
        address.set_port(PORT);
        let answerer = UdpSocket::bind(address).and_then(|it| Self::on(it, listener.port()));
        answerer
            .inspect_err(
                |error| tracing::info!(target: "iwarp", %error, "not the port mapper at {address}"),
            )
            .ok()
    }

    fn on(socket: UdpSocket, port: u16) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let registration = Shard::shared()?.register();
        let answerer =
            Self(Arc::new(Answering { socket: Mutex::new(Some(socket)), port, registration }));
        let Answering { socket, registration, .. } = &*answerer.0;
        registration.start(answerer.0.clone());
        socket
            .lock()
            .iter()
            .try_for_each(|socket| registration.watch(socket, 0, Interest::Read))?;
        Ok(answerer)
    }
}

impl Task for Answering {
    fn run(&self, _: Events, _: Turn) -> Ran {
        let next = self.socket.lock().as_ref().map_or(Next::Event, |it| answer(it, self.port));
        Ran { next, found_work: false }
    }

    fn is_auxiliary(&self) -> bool {
        true
    }
}

impl Drop for Answerer {
    fn drop(&mut self) {
        let Answering { socket, registration, .. } = &*self.0;
        if !registration.shard().is_inherited() {
            // The port is free when this returns, even if the worker is in the middle of a run.
            socket.lock().take().inspect(|socket| registration.unwatch(socket));
        }
        registration.stop();
    }
}

impl fmt::Debug for Answerer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Answerer").field(&self.0.port).finish()
    }
}

fn answer(socket: &UdpSocket, port: u16) -> Next {
    let mut datagram: Datagram = [0; _];
    for _ in 0..DATAGRAMS_PER_TURN {
        match socket.recv_from(&mut datagram) {
            Ok((len, from)) => {
                if let Some(answer) =
                    Message::parse(&datagram[..len]).and_then(|it| it.answer(port))
                {
                    // The daemon asks again if this is lost.
                    _ = socket.send_to(&answer.to_bytes(), from);
                }
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) => return Next::Event,
        }
    }
    Next::Turn
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{
        super::query::{Answer, Query},
        *,
    };

    #[test]
    fn it_accepts_its_own_port_and_rejects_others_even_after_junk() {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
        for len in 0..3 * DATAGRAMS_PER_TURN + 30 {
            stranger.send_to(&vec![0x14; len], address).unwrap();
        }
        let _answerer = Answerer::on(socket, 7174).unwrap();
        for (port, expected) in [(7174, Answer::Port(7174)), (7175, Answer::NotMapped)] {
            let query = Query::send(address, SocketAddr::new(address.ip(), port), address.port());
            assert_eq!(query.unwrap().wait(Duration::from_secs(120)), expected);
        }
        stranger.set_nonblocking(true).unwrap();
        assert_eq!(stranger.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}
