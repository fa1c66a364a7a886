//! The kinds of object that a program holds, each with the others that it keeps in use.

use std::{
    mem::offset_of,
    ops::Range,
    sync::{Arc, Mutex},
};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::handle::{Handle, Object};
use crate::{
    cm,
    device::{
        async_events::AsyncQueue,
        completion_queue::{Channel, CompletionQueue},
        domain::Domain,
        queue_pair::{Action, Destination, Service},
        receive_queue::SharedReceiveQueue,
        route::Route,
    },
    events::lock,
};

pub(super) struct Context {
    pub(super) events: Arc<AsyncQueue>,
}

pub(super) struct Pd {
    pub(super) domain: Arc<Domain>,
    pub(super) context: Arc<Handle<Context>>,
}

/// A region. Programs are known to overwrite the keys in the structure.
pub(super) struct Mr {
    pub(super) key: u32,
    pub(super) pd: Arc<Handle<Pd>>,
}

pub(super) struct Mw {
    pub(super) key: u32,
    pub(super) pd: Arc<Handle<Pd>>,
}

pub(super) struct Ah {
    pub(super) route: Route,
    pub(super) _pd: Arc<Handle<Pd>>,
}

pub(super) struct CompChannel {
    pub(super) channel: Arc<Channel>,
}

pub(super) struct Cq {
    pub(super) queue: Arc<CompletionQueue>,
    pub(super) _channel: Option<Arc<Handle<CompChannel>>>,
}

/// An extended queue, and the completion that its poll has reached.
#[repr(C)]
pub(super) struct CqWhole {
    pub(super) ex: ibv_cq_ex,
    pub(super) current: ibv_wc,
}

pub(super) struct Srq {
    pub(super) queue: Arc<SharedReceiveQueue>,
    pub(super) _pd: Arc<Handle<Pd>>,
}

pub(super) struct Qp {
    pub(super) pair: Service,
    pub(super) _pd: Arc<Handle<Pd>>,
    pub(super) _cqs: [Arc<Handle<Cq>>; 2],
    pub(super) _srq: Option<Arc<Handle<Srq>>>,
}

/// An extended queue pair, and what has been built since `ibv_wr_start`. Its C mutex guards that.
#[repr(C)]
pub(super) struct QpWhole {
    pub(super) ex: ibv_qp_ex,
    pub(super) batch: Batch,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) requests: Vec<Built>,
    pub(super) elements: Vec<ibv_sge>,
    pub(super) error: Option<Errno>,
}

/// A work request whose list is a range of its batch's `elements`, unless it is `inline`.
pub(super) struct Built {
    pub(super) id: u64,
    pub(super) flags: u32,
    pub(super) action: Action,
    pub(super) elements: Range<usize>,
    pub(super) inline: Option<Box<[u8]>>,
    pub(super) destination: Option<Destination>,
}

/// Programs destroy one while another thread still waits on it, so only its queue is ever freed.
pub(super) struct EventChannel(pub(super) Mutex<Option<Arc<cm::Channel>>>);

impl EventChannel {
    pub(super) fn queue(&self) -> Result<Arc<cm::Channel>> {
        lock(&self.0).clone().ok_or(Errno::EBADF)
    }
}

pub(super) struct CmId {
    pub(super) id: cm::Id,
    /// Present while it is synchronous.
    pub(super) own_channel: Mutex<Option<Arc<Handle<EventChannel>>>>,
    /// What `rdma_create_ep` was given to make the queue pair of each request with.
    pub(super) template: Mutex<Option<Template>>,
}

#[derive(Clone, Copy)]
pub(super) struct Template(pub(super) ibv_qp_init_attr);

// SAFETY: its pointers are to objects that any thread may use.
unsafe impl Send for Template {}

impl Object for Context {
    type Whole = verbs_context;
    type C = ibv_context;
    const OFFSET: usize = offset_of!(verbs_context, context);
    const INHERITABLE: bool = true;
}

macro_rules! objects {
    ($($name:ident: $whole:ident as $c:ident,)*) => {$(
        impl Object for $name {
            type Whole = $whole;
            type C = $c;
        }
    )*};
}

objects! {
    Pd: ibv_pd as ibv_pd,
    Mr: ibv_mr as ibv_mr,
    Mw: ibv_mw as ibv_mw,
    Ah: ibv_ah as ibv_ah,
    CompChannel: ibv_comp_channel as ibv_comp_channel,
    Cq: CqWhole as ibv_cq,
    Srq: ibv_srq as ibv_srq,
    Qp: QpWhole as ibv_qp,
    EventChannel: rdma_event_channel as rdma_event_channel,
    CmId: rdma_cm_id as rdma_cm_id,
}
