//! A case as the ULP of a foreign target, through its agent.

use std::{rc::Rc, thread, time::Duration};

use iwarp::Access;

use super::remote::{Remote, Trouble};
use crate::{
    agent::protocol::{self as side, Answer, Place, Request, Rights},
    peer::{self, Address, Atomic, Enhanced, Frame, RtrSet, Stag, TerminateCode},
    suite::{
        check::{Check, Stop, fail, skip},
        session::SINK,
        skip::SkipReason,
        ulp::{App, Completion, Work},
    },
};

pub(super) struct AgentApp {
    pub(super) remote: Rc<Remote>,
    pub(super) quiet: Duration,
}

impl App for AgentApp {
    fn established(&mut self) -> Check {
        self.peer_frame().map(drop)
    }

    fn expose(&mut self, bytes: &[u8], access: Access) -> Check<Address> {
        exposed(self.prepare(Request::Expose(bytes.to_vec(), rights(access)))?)
    }

    fn expose_window(&mut self, bytes: &[u8], access: Access) -> Check<Option<Address>> {
        match self.prepare(Request::ExposeWindow(bytes.to_vec(), rights(access)))? {
            Answer::None => Ok(None),
            answer => exposed(answer).map(Some),
        }
    }

    fn revoke(&mut self) -> Check<Vec<u8>> {
        match self.prepare(Request::Revoke)? {
            Answer::Bytes(bytes) => Ok(bytes),
            _ => out_of_turn(),
        }
    }

    fn post(&mut self, work: Work<'_>) -> Check {
        let place = |at: Address| Place(at.stag.0, at.offset);
        let work = match work {
            Work::Send { data, solicited, invalidate } => {
                let invalidate = invalidate.map(|it| it.0);
                side::Work::Send { data: data.to_vec(), solicited, invalidate }
            }
            Work::Write(data, to) => side::Work::Write(data.to_vec(), place(to)),
            Work::Read(len, from) => side::Work::Read(len, place(from)),
            Work::Atomic(Atomic::FetchAdd { add, mask: 0 }, at) => {
                side::Work::FetchAdd(add, place(at))
            }
            Work::Atomic(..) => return skip(SkipReason::Verbs, "the agent posts no other atomic"),
            Work::Immediate(data) => {
                side::Work::Immediate((data as u32).to_be_bytes(), place(SINK))
            }
        };
        self.demand(Request::Post(work), "the device to take a post").map(drop)
    }

    fn post_receive(&mut self, len: usize) -> Check {
        self.prepare(Request::Post(side::Work::Receive(len as u32))).map(drop)
    }

    fn completion(&mut self) -> Check<Completion> {
        const EXPECTED: &str = "a completion without error";
        Ok(match self.any_completion()? {
            side::Completion::Sent => Completion::Sent,
            side::Completion::Read(bytes) => Completion::Read(bytes),
            side::Completion::Fetched(original) => Completion::Fetched(original),
            side::Completion::Received(message) => Completion::Received(message),
            side::Completion::Immediate(data) => Completion::Immediate(data.to_vec()),
            side::Completion::Flushed => return fail(EXPECTED, "one that was flushed"),
            side::Completion::Failed(status) => return fail(EXPECTED, status),
        })
    }

    fn terminated(&mut self) -> Check<Option<TerminateCode>> {
        const EXPECTED: &str = "the ULP to be told of a Terminate";
        match self.any_completion()? {
            side::Completion::Failed(_) => return Ok(None),
            side::Completion::Flushed => {}
            _ => return fail(EXPECTED, "a completion without error"),
        }
        // A graceful close flushes work too. The event that tells them apart may come later.
        for pause in [Duration::ZERO, 5 * self.quiet] {
            thread::sleep(pause);
            if let Answer::Event(_) = self.prepare(Request::ErrorEvent)? {
                return Ok(None);
            }
        }
        fail(EXPECTED, "a flush and no asynchronous event, as for a graceful close")
    }

    fn peer_frame(&mut self) -> Check<Frame> {
        let Answer::Terms(terms) = self.demand(Request::Established, "a connection")? else {
            return out_of_turn();
        };
        // An event gives them as this end's limits: see rdma_get_cm_event(3).
        let (ird, ord) = (terms.initiator_depth.into(), terms.responder_resources.into());
        let enhanced = Some(Enhanced { peer_to_peer: false, rtr: RtrSet::empty(), ird, ord });
        Ok(Frame { enhanced, private_data: terms.private_data.into(), ..peer::request() })
    }

    fn shutdown(&mut self) -> Check {
        self.prepare(Request::Disconnect).map(drop)
    }

    fn abort(&mut self) -> Check {
        match self.remote.call(&Request::Post(side::Work::BadKey)) {
            Err(Trouble::Refused(_)) => {
                skip(SkipReason::Verbs, "a wrong key is refused as it is posted")
            }
            other => other.map(drop).map_err(inconclusive),
        }
    }
}

impl AgentApp {
    /// A request whose failure says nothing of the rule.
    fn prepare(&self, request: Request) -> Check<Answer> {
        self.remote.call(&request).map_err(inconclusive)
    }

    /// A request that the device must grant.
    fn demand(&self, request: Request, expected: &str) -> Check<Answer> {
        match self.remote.call(&request) {
            Err(Trouble::Refused(why)) => fail(expected, why),
            other => other.map_err(inconclusive),
        }
    }

    fn any_completion(&self) -> Check<side::Completion> {
        match self.prepare(Request::Completion)? {
            Answer::Completed(completion) => Ok(completion),
            Answer::None => fail("the ULP to get a completion", "none in time"),
            _ => out_of_turn(),
        }
    }
}

fn rights(access: Access) -> Rights {
    let [read, write, atomic] =
        [Access::READ, Access::WRITE, Access::ATOMIC].map(|it| access.contains(it));
    Rights { read, write, atomic }
}

fn exposed(answer: Answer) -> Check<Address> {
    match answer {
        Answer::Exposed(Place(stag, offset)) => Ok(Address { stag: Stag(stag), offset }),
        _ => out_of_turn(),
    }
}

fn inconclusive(trouble: Trouble) -> Stop {
    Stop::Inconclusive(trouble.into())
}

fn out_of_turn<T>() -> Check<T> {
    Err(Stop::Inconclusive("the agent answered another request than was made".into()))
}
