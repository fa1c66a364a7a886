//! A case as the ULP of our own stack.

use std::{fmt::Display, sync::mpsc::Receiver, time::Duration};

use iwarp::{Access, Buffer, Connection, Exposed, Frame, Kind, Outcome, RemoteBuffer};

use super::own_rping::End;
use crate::{
    peer::{Address, TerminateCode},
    suite::{
        check::{Check, Stop, fail},
        session::exchange::remote,
        ulp::{App, Completion, Work},
    },
};

pub(super) struct OwnApp {
    arrival: Receiver<End>,
    end: Option<End>,
    exposed: Vec<Exposed>,
    timeout: Duration,
}

impl App for OwnApp {
    fn established(&mut self) -> Check {
        let timeout = self.timeout;
        self.connection()?
            .established(timeout)
            .map(drop)
            .or_else(|error| fail("a connection", error))
    }

    fn expose(&mut self, bytes: &[u8], access: Access) -> Check<Address> {
        let buffer = Buffer::from(bytes.to_vec());
        let exposed = local(self.connection()?.expose(buffer, access))?;
        let RemoteBuffer { stag, offset, .. } = exposed.remote();
        self.exposed.push(exposed);
        Ok(Address { stag, offset })
    }

    fn revoke(&mut self) -> Check<Vec<u8>> {
        let exposed = self.exposed.pop().expect("something is exposed");
        Ok(exposed.revoke().into_vec())
    }

    fn post(&mut self, work: Work<'_>) -> Check {
        let work = match work {
            Work::Send { data, solicited, invalidate } => {
                let send = iwarp::Work::send(0, data.to_vec());
                let send = if solicited { send.solicited() } else { send };
                invalidate.into_iter().fold(send, iwarp::Work::invalidate)
            }
            Work::Write(data, to) => iwarp::Work::write(0, data.to_vec(), remote(to, u32::MAX)),
            Work::Read(len, from) => iwarp::Work::read(0, vec![0; len as usize], remote(from, len)),
            Work::Atomic(atomic, at) => iwarp::Work::atomic(0, remote(at, 8), atomic),
            Work::Immediate(data) => iwarp::Work::immediate(0, data),
        };
        let posted = self.connection()?.post_all([work]);
        posted.or_else(|error| fail("the stack to take a post", error))
    }

    fn post_receive(&mut self, len: usize) -> Check {
        local(self.connection()?.receive(0, Buffer::zeroed(len)))
    }

    fn completion(&mut self) -> Check<Completion> {
        let iwarp::Completion { kind, result, memory, .. } = self.any_completion()?;
        let bytes = memory.as_slice().unwrap_or_default().to_vec();
        Ok(match result.or_else(|error| fail("a completion without error", error))? {
            Outcome::Received(it) => {
                let immediate = |data: u64| Completion::Immediate(data.to_be_bytes().into());
                it.immediate.map_or(Completion::Received(bytes), immediate)
            }
            Outcome::Fetched(original) => Completion::Fetched(original),
            Outcome::Closed => Completion::Closed,
            _ if kind == Kind::Read => Completion::Read(bytes),
            _ => Completion::Sent,
        })
    }

    fn terminated(&mut self) -> Check<Option<TerminateCode>> {
        match self.any_completion()?.result {
            Err(iwarp::Error::Terminated(terminate)) => Ok(Some(terminate.code)),
            other => fail("the ULP to be told of a Terminate", format!("{other:?}")),
        }
    }

    fn peer_frame(&mut self) -> Check<Frame> {
        let frame = self.connection()?.peer_frame();
        frame.map_or_else(|| fail("the ULP to be shown the frame", "none"), Ok)
    }

    fn shutdown(&mut self) -> Check {
        self.connection().map(Connection::shutdown)
    }

    fn abort(&mut self) -> Check {
        self.connection().map(Connection::abort)
    }
}

impl OwnApp {
    /// The ULP of the connection that is to come through `arrival`.
    pub(super) fn new(arrival: Receiver<End>, timeout: Duration) -> Self {
        Self { arrival, end: None, exposed: Vec::new(), timeout }
    }

    fn connection(&mut self) -> Check<&Connection> {
        Ok(&self.end()?.connection)
    }

    fn any_completion(&mut self) -> Check<iwarp::Completion> {
        let timeout = self.timeout;
        let completion = self.end()?.queue.wait(timeout);
        completion.or_else(|error| fail("the ULP to get a completion", error))
    }

    fn end(&mut self) -> Check<&End> {
        let end = self.end.take();
        let end = end.map_or_else(|| self.arrival.recv_timeout(self.timeout), Ok);
        Ok(self.end.insert(local(end)?))
    }
}

/// A failure of this host's, which says nothing of the rule.
fn local<T>(result: Result<T, impl Display>) -> Check<T> {
    result.map_err(|error| Stop::Inconclusive(format!("driving our own stack: {error}")))
}
