//! Posting work requests.

use std::ffi::c_uint;

use iwarp_engine::{Locked, Post, Receive};
use iwarp_rdmap::{
    Operation, Refusal, Work,
    ddp::{Source, Stag},
    wire::Address,
};
use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    link::{Held, Link, Local},
    request::{Action, Payload, Request, pack_immediate},
    state::State,
};
use crate::{
    device::{
        attributes::{ensure, support},
        buffer::Buffer,
    },
    infiniband::sender::Sender,
};

/// The lock on a queue pair, for one list of work requests. They are sent as it is dropped.
pub(crate) struct Poster<'a> {
    link: Locked<'a, Link>,
    sends: Sends,
    /// Something that was posted is to be acted on at once.
    due: bool,
}

#[derive(Clone, Copy)]
enum Sends {
    None,
    One(Post),
    Many,
}

impl<'a> Poster<'a> {
    #[inline(always)]
    pub(super) fn new(link: Locked<'a, Link>) -> Self {
        Self { link, sends: Sends::None, due: false }
    }

    /// Makes the checks that a card's library makes at once. Keys are checked later, and a fault in
    /// one shows in the completion.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        action: &Action,
        elements: usize,
        inline: Option<&[u8]>,
    ) -> Result<()> {
        ensure(!matches!(self.link.state, State::Reset | State::Init))?;
        // iWARP has no such message.
        support(self.link.promises.is_some() || !matches!(action, Action::SendWithImmediate(_)))?;
        let cap = &self.link.setup.cap;
        ensure(match inline {
            None => elements <= cap.max_send_sge as usize,
            Some(bytes) => action.sends() && bytes.len() <= cap.max_inline_data as usize,
        })
    }

    #[inline(always)]
    pub(crate) fn check_room(&self, count: usize) -> Result<()> {
        self.link.sends.check_room(count)
    }

    /// Posts a request that has passed both checks.
    #[inline(always)]
    pub(crate) fn send(&mut self, Request { id, flags, action, payload }: Request<'_>) {
        let link = &mut *self.link;
        let signalled = link.setup.signal_all || flags & IBV_SEND_SIGNALED != 0;
        link.sends.take_slot();
        self.sends = match (self.sends, signalled) {
            (Sends::None, true) => Sends::One(Post::Signalled),
            (Sends::None, false) => Sends::One(Post::Unsignalled),
            _ => Sends::Many,
        };
        if link.state == State::Error {
            return link.held.push_back(Held::Flush(id));
        }
        let hold = |link: &mut Link, step| {
            link.ask(Sender::confirm_all);
            link.held.push_back(Held::Local { id, signalled, step });
        };
        let solicited = flags & IBV_SEND_SOLICITED != 0;
        let operation = match action {
            Action::Send | Action::SendWithImmediate(_) => {
                Operation::Send { solicited, invalidate: None }
            }
            Action::SendWithInvalidate(rkey) => {
                Operation::Send { solicited, invalidate: Some(Stag(rkey)) }
            }
            Action::Write(at) | Action::WriteWithImmediate(at, _) => Operation::Write(at),
            Action::Read(at) => Operation::Read(at),
            Action::Atomic(at, atomic) => Operation::Atomic(at, atomic),
            Action::Bind(bind) => return hold(link, Local::Bind(bind)),
            Action::Invalidate(rkey) => return hold(link, Local::Invalidate(rkey)),
        };
        let needs = if action.sends() { 0 } else { IBV_ACCESS_LOCAL_WRITE };
        let buffer = match payload {
            Payload::List(list) => link.setup.domain.resolve(list, needs, &mut link.keys),
            Payload::Inline(bytes) => Buffer::inline(bytes),
        };
        if let Some((status, cause)) = find_fault(&action, &buffer) {
            return hold(link, Local::Fail(status, cause));
        }
        let buffer = match action {
            Action::Read(at) if is_flush(at, &buffer) && link.promises.is_some() => {
                Buffer::default()
            }
            _ => buffer,
        };
        let fence = flags & IBV_SEND_FENCE != 0;
        let Action::WriteWithImmediate(_, value) = action else {
            let buffer = buffer.completing_as(action.opcode());
            let value = match action {
                Action::SendWithImmediate(value) => Some(u32::from_be(value)),
                _ => None,
            };
            return link.submit(Work { id, operation, buffer, fence, signalled }, value);
        };
        let len = buffer.size() as u32;
        // An empty Write would only have its STag refused by some cards.
        if len > 0 {
            link.submit(Work { id, operation, buffer, fence, signalled: false }, None);
        }
        let operation = Operation::Immediate { data: pack_immediate(len, value), solicited };
        let buffer = Buffer::default().completing_as(action.opcode());
        link.submit(Work { id, operation, buffer, fence, signalled }, None);
    }

    #[inline]
    pub(crate) fn receive(&mut self, id: u64, list: &[ibv_sge]) -> Result<()> {
        let link = &mut *self.link;
        ensure(link.state != State::Reset && link.setup.shared.is_none())?;
        ensure(list.len() <= link.setup.cap.max_recv_sge as usize)?;
        link.receives.check_room(1)?;
        link.receives.take_slot();
        let buffer = link.setup.domain.resolve(list, IBV_ACCESS_LOCAL_WRITE, &mut link.keys);
        match link.tcp.post_receive(id, buffer) {
            Ok(receive) => self.due |= receive == Receive::Due,
            Err(_) => self.link.change(|link, cx| match &mut link.promises {
                Some(promises) => promises.stranded.push(id),
                None => cx.complete(|out| link.receives.flush(id, out)),
            }),
        }
        Ok(())
    }
}

impl Drop for Poster<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.sends {
            Sends::None if self.due => self.link.change(|_, _| {}),
            Sends::None => {}
            _ if !self.link.held.is_empty() => self.link.flush(),
            Sends::One(post) => self.link.posted(post),
            Sends::Many if self.link.is_gathering() => {}
            Sends::Many => self.link.flush(),
        }
    }
}

/// UCX 1.22 flushes its Writes with this Read, and throws the result away. The key is its mark for "none",
/// which it sends all the same to a device that is not Mellanox's. An empty Read does what it means.
#[inline(always)]
fn is_flush(at: Address, buffer: &Buffer) -> bool {
    (at.stag, at.offset, buffer.size()) == (Stag(0xff), 0, 8)
}

/// The status and the cause, if `action` cannot be carried out with `buffer`.
#[inline(always)]
fn find_fault(action: &Action, buffer: &Buffer) -> Option<(c_uint, String)> {
    let len = buffer.size();
    let (status, why) = match (buffer.fault(), action) {
        (Some(why), _) => (IBV_WC_LOC_PROT_ERR, why.into()),
        (None, Action::Atomic(..)) if len != size_of::<u64>() => {
            (IBV_WC_LOC_LEN_ERR, format!("{len} bytes: its result takes 8"))
        }
        (None, Action::Write(at) | Action::WriteWithImmediate(at, _) | Action::Read(at))
            if at.offset.checked_add(len as u64).is_none() =>
        {
            (IBV_WC_REM_ACCESS_ERR, format!("{len} bytes to {:#x}: {}", at.offset, Refusal::Wrap))
        }
        _ => return None,
    };
    let name = match action.opcode() {
        IBV_WC_SEND => "Send",
        IBV_WC_RDMA_WRITE => "Write",
        IBV_WC_RDMA_READ => "Read",
        _ => "atomic",
    };
    Some((status, format!("{name} of {why}")))
}
