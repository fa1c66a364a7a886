//! An offloaded link, and what it takes to go over TCP after all.
#![allow(unsafe_code)]

use std::{collections::HashMap, net::SocketAddr};

use iwarp_engine::{
    Io, Queue, Status, Step, TcpLink,
    rdmap::{
        AfterReply, Kind, State,
        ddp::{Access, Stag},
    },
};
use iwarp_rnic::{self as rnic, RnicLink, Unsent};

use crate::{
    backend::Capabilities,
    completion::{Completion, Outcome},
    error::{Error, Result},
    memory::{Posted, Range, RemoteBuffer},
    report::{Context, Reporter},
};

pub(crate) struct Offloaded {
    pub(crate) rnic: RnicLink<Posted>,
    pub(crate) capabilities: Capabilities,
    /// A card may send the Request twice, and the application has not allowed that for private data.
    pub(crate) may_repeat: bool,
    /// Present until the Reply is in, if [`Backend::Auto`](crate::Backend::Auto) chose the device.
    pub(crate) standby: Option<Box<Standby>>,
}

/// An idle TCP link, and what the application has asked of the offloaded one so far.
pub(crate) struct Standby {
    pub(crate) tcp: TcpLink<Posted>,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) regions: HashMap<Stag, (u64, Range, Access)>,
    pub(crate) private_data: Vec<u8>,
    pub(crate) after_reply: AfterReply,
    pub(crate) closing: bool,
}

const SENT_ONCE: &str = "sending private data only once, which `Config::reconnect(true)` waives";

impl Offloaded {
    pub(crate) fn attach(&mut self, io: &Io<'_>) -> Result<()> {
        Ok(self.rnic.attach(io)?)
    }

    pub(crate) fn start(&mut self, step: Step<'_>, io: &mut Io<'_>) -> Result<()> {
        let Step::Connect(private_data, after_reply) = step else {
            return Ok(self.rnic.start(step, io)?);
        };
        let started =
            match self.may_repeat && !private_data.is_empty() && self.rnic.error().is_none() {
                true => Err(rnic::Error::Setting(SENT_ONCE)),
                false => self.rnic.start(step, io),
            };
        let Some(standby) = &mut self.standby else { return Ok(started?) };
        (standby.private_data, standby.after_reply) = (private_data.to_vec(), after_reply);
        match started {
            Err(setting @ rnic::Error::Setting(_)) => self.rnic.abandon(setting),
            started => started?,
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The memory must stay, and be lent to nobody, until it is revoked.
    pub(crate) unsafe fn expose(
        &mut self,
        range: Range,
        access: Access,
        base: Option<u64>,
    ) -> Result<RemoteBuffer> {
        if base.is_some() {
            return Err(Error::Unsupported("a choice of tagged offset"));
        }
        // SAFETY: the caller's promise.
        let start = unsafe { self.rnic.expose(range.bytes, access) }?;
        if let Some(standby) = &mut self.standby {
            standby.regions.insert(start.stag, (start.offset, range, access));
        }
        Ok(RemoteBuffer { stag: start.stag, offset: start.offset, len: range.bytes.len() as u64 })
    }

    pub(crate) fn revoke(&mut self, stag: Stag, io: &mut Io<'_>) {
        self.rnic.revoke(stag, io);
        if let Some(standby) = &mut self.standby {
            standby.regions.remove(&stag);
        }
    }

    pub(crate) fn set_read_limits(&mut self, ird: u16, ord: u16) -> Result<()> {
        self.rnic.set_read_limits(ird, ord)?;
        if let Some(standby) = &mut self.standby {
            standby.tcp.stream_mut().set_read_limits(ird, ord);
        }
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.rnic.close();
        if let Some(standby) = &mut self.standby {
            standby.closing = true;
        }
    }

    /// All that a TCP link needs to take over, if the dial has failed before the peer had the Request.
    #[inline]
    pub(crate) fn take_unsent(&mut self, io: &Io<'_>) -> Option<(Box<Standby>, Unsent<Posted>)> {
        self.standby.as_ref()?;
        let unsent = self.rnic.take_unsent(io)?;
        Some((self.standby.take()?, unsent))
    }

    /// Hands over what has completed, and keeps `error` in step.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        error: &mut Option<Error>,
        reporter: &mut Reporter,
        cx: &mut Context<'_>,
    ) -> Status {
        let status = self.rnic.settle(&cx.io);
        if let (None, Some(cause)) = (&error, self.rnic.error()) {
            *error = Some(cause.clone().into());
        }
        if !matches!(status.state, State::Idle | State::AwaitingReply) {
            self.standby = None;
        }
        cx.complete(|out| {
            self.rnic.poll_completions(
                #[inline(always)]
                |done| reporter.report(out, done, error.as_ref()),
            );
            for (id, posted) in self.rnic.take_unused_receives() {
                let unused = Completion::unattached(
                    id,
                    Kind::Receive,
                    Ok(Outcome::Closed),
                    posted.into_memory(),
                );
                out.push(Queue::Receive, unused);
            }
        });
        status
    }
}

impl Standby {
    pub(crate) fn new(tcp: TcpLink<Posted>, addresses: Vec<SocketAddr>) -> Self {
        let (regions, private_data, after_reply) =
            (HashMap::new(), Vec::new(), AfterReply::Proceed);
        Self { tcp, addresses, regions, private_data, after_reply, closing: false }
    }
}
