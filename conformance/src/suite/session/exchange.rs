//! The suite's half of the rping exchange, which is all that a foreign target can be made to do.
//!
//! Each step is one Send and what it draws. A server answers one advertisement with a Read and the
//! next with a Write, each followed by a Send. A client answers a Send with an advertisement.

use iwarp::RemoteBuffer;

use super::Session;
use crate::{
    peer::{Address, Opcode, Segment, Stag},
    rping::{self, DEFAULT_SIZE as SIZE},
    suite::{
        check::{Check, ensure, fail, same},
        role::Role,
        ulp::Application,
    },
};

/// What the suite advertises to a server. The offset needs all 64 bits.
pub(crate) const ADVERTISED: Address =
    Address { stag: Stag(0x5afe_c0de), offset: 0x8877_6655_4433_2200 };

impl Session<'_> {
    /// The start of a buffer that rping has opened to Reads and Writes.
    pub(crate) fn region(&self) -> Address {
        self.rping.region.expect("the exchange has begun").0
    }

    /// Its least size.
    pub(crate) fn region_len(&self) -> u32 {
        self.rping.region.expect("the exchange has begun").1
    }

    /// Goes from the startup frames to the end of the first step.
    pub(crate) fn begin(&mut self) -> Check {
        self.send_rtr()?;
        match self.role {
            Role::Responder => self.ping(),
            Role::Initiator => self.answered(),
        }
    }

    /// Goes through one step.
    pub(crate) fn ping(&mut self) -> Check {
        self.send(self.due());
        self.answered()
    }

    /// The Send that the target waits for.
    pub(crate) fn due(&self) -> Segment {
        Segment::send(rping::advertise(remote(ADVERTISED, SIZE)))
    }

    /// Checks that the target took that Send, and plays out the rest of the step.
    pub(crate) fn answered(&mut self) -> Check {
        match self.role {
            Role::Responder if self.rping.steps.is_multiple_of(2) => {
                let sink = self.asked_to_read()?;
                self.send(Segment::read_response(sink, text()));
            }
            Role::Responder => {
                let write = self.message(Opcode::Write)?;
                same("a Write to", write.address(), ADVERTISED)?;
                same("a Write of the bytes it read,", write.payload, text())?;
            }
            Role::Initiator => {}
        }
        self.step_ended()
    }

    /// Takes a server's Read Request, and gives its sink.
    pub(crate) fn asked_to_read(&mut self) -> Check<Address> {
        let request = self.read_request()?;
        same("a Read from", request.source, ADVERTISED)?;
        same("a Read of length", request.len, SIZE)?;
        self.rping.region.get_or_insert((request.sink, SIZE));
        Ok(request.sink)
    }

    /// Takes the Send that ends a step.
    pub(crate) fn step_ended(&mut self) -> Check {
        let send = self.message(Opcode::Send)?;
        let Ok(message) = send.payload[..].try_into() else {
            return fail("an rping message of 16 bytes", send);
        };
        self.rping.steps += 1;
        let advertises =
            self.role == Role::Initiator || self.health.application == Application::Agent;
        if advertises && self.rping.steps == 1 {
            let RemoteBuffer { stag, offset, len } = rping::advertised(message);
            ensure(len >= 24, "an rping buffer of 24 bytes or more", len)?;
            self.rping.region = Some((Address { stag, offset }, len as u32));
        }
        Ok(())
    }
}

/// `len` bytes at `at`, as the library names them.
pub(crate) const fn remote(Address { stag, offset }: Address, len: u32) -> RemoteBuffer {
    let len = len as u64;
    RemoteBuffer { stag, offset, len }
}

/// What a server reads. It writes back all up to the first NUL.
pub(crate) fn text() -> Vec<u8> {
    (b'0'..).take(SIZE as usize - 1).chain([0]).collect()
}
