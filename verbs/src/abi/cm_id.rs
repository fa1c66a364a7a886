//! rdma_cm's ids, and the context that they all share.

use std::{
    ffi::{c_int, c_uint, c_void},
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use iwarp_engine::PerProcess;
use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    addrinfo::{read_address, to_c},
    boundary::{Minus, Out, array, call, given},
    device,
    handle::{Arg, Handle},
    memory::alloc_pd,
    objects::{CmId, EventChannel, Pd},
};
use crate::{
    cm::{self, Id},
    device::attributes::{PKEY, PORT, gid, support},
    events::lock,
};

/// The domain of an id that is given none, in the context of every id.
pub(super) fn default_pd() -> Result<Arc<Handle<Pd>>> {
    static PD: PerProcess<Mutex<Option<Arc<Handle<Pd>>>>> = PerProcess::new();
    match &mut *lock(PD.get()) {
        Some(pd) => Ok(pd.clone()),
        none => {
            let context = device::open()?;
            // That is for a program which closes it, as it should not.
            context.clone().give();
            Ok(none.insert(alloc_pd(context)?).clone())
        }
    }
}

/// Makes an id on `channel`. One that has none is synchronous, and gets a channel of its own.
pub(super) fn create(
    channel: Arg<'_, EventChannel>,
    context: *mut c_void,
    make: impl FnOnce(Arc<cm::Channel>) -> Id,
) -> Result<Arc<Handle<CmId>>> {
    default_pd()?;
    let (channel, own_channel) = choose_channel(channel)?;
    let c = rdma_cm_id {
        channel: channel.pointer(),
        context,
        ps: RDMA_PS_TCP,
        qp_type: IBV_QPT_RC,
        ..Default::default()
    };
    let id = make(channel.queue()?);
    let id = Handle::new(
        c,
        CmId { id, own_channel: Mutex::new(own_channel), template: Mutex::default() },
    );
    id.id.subject().set_address(id.pointer());
    Ok(id)
}

/// Shows the program an id's addresses. One that has more than a wildcard is on the device.
pub(super) fn publish(
    id: &Handle<CmId>,
    local: SocketAddr,
    peer: Option<SocketAddr>,
) -> Result<()> {
    let pd = default_pd()?;
    id.with(|c| {
        let address = &mut c.route.addr;
        address.src_storage = to_c(local).0;
        if let Some(peer) = peer {
            (address.dst_storage, address.ibaddr.dgid) = (to_c(peer).0, gid(peer.ip()));
        }
        if !local.ip().is_unspecified() {
            (address.ibaddr.sgid, address.ibaddr.pkey) = (gid(local.ip()), PKEY.to_be());
            (c.verbs, c.port_num) = (pd.context.pointer(), PORT);
            if c.pd.is_null() {
                c.pd = pd.pointer();
            }
        }
    });
    Ok(())
}

pub(super) fn bind(id: &Handle<CmId>, address: SocketAddr) -> Result<()> {
    publish(id, id.id.bind(address)?, None)
}

type Channel = Arc<Handle<EventChannel>>;

/// `channel`, or else a new one, which is also given as the id's own.
fn choose_channel(channel: Arg<'_, EventChannel>) -> Result<(Channel, Option<Channel>)> {
    match channel.share_if_any()? {
        Some(channel) => Ok((channel, None)),
        None => new_channel().map(|channel| (channel.clone(), Some(channel))),
    }
}

fn new_channel() -> Result<Channel> {
    let channel = Arc::new(cm::Channel::new()?);
    Ok(Handle::new(
        rdma_event_channel { fd: channel.fd() },
        EventChannel(Mutex::new(Some(channel))),
    ))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_get_devices(count: Out<'_, c_int>) -> *mut *mut ibv_context {
    call(|| Ok(device::list_of(default_pd()?.context.pointer(), count)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_free_devices(list: *mut *mut ibv_context) {
    // SAFETY: it is one of ours.
    unsafe { device::free_list(list) }
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_create_event_channel() -> *mut rdma_event_channel {
    call(|| default_pd().and_then(|_| new_channel()).map(Handle::give))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_destroy_event_channel(channel: Arg<'_, EventChannel>) {
    call(|| channel.get().map(|channel| *lock(&channel.0) = None))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_create_id(
    channel: Arg<'_, EventChannel>,
    out: Out<'_, *mut rdma_cm_id>,
    context: *mut c_void,
    port_space: c_uint,
) -> Minus {
    call(|| {
        support(port_space == RDMA_PS_TCP)?;
        given(out)?.write(create(channel, context, Id::new)?.give());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_migrate_id(id: Arg<'_, CmId>, channel: Arg<'_, EventChannel>) -> Minus {
    call(|| {
        let (id, (channel, own_channel)) = (id.get()?, choose_channel(channel)?);
        id.id.migrate(channel.queue()?);
        id.with(|c| c.channel = channel.pointer());
        *lock(&id.own_channel) = own_channel;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_bind_addr(
    id: Arg<'_, CmId>,
    address: *const libc::sockaddr,
) -> Minus {
    // SAFETY: it is the program's address.
    call(|| bind(id.get()?, given(unsafe { read_address(address) }?)?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_listen(id: Arg<'_, CmId>, _backlog: c_int) -> Minus {
    call(|| {
        let id = id.get()?;
        if id.id.is_idle() {
            bind(id, ([0; 4], 0).into())?;
        }
        id.id.listen()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_set_option(
    id: Arg<'_, CmId>,
    level: c_uint,
    name: c_uint,
    value: *const u8,
    len: usize,
) -> Minus {
    call(|| {
        // SAFETY: the program passes so many bytes.
        let (id, value) = (&id.get()?.id, unsafe { array(value, len) }?);
        let flag =
            || value.try_into().map(|it| c_int::from_ne_bytes(it) != 0).map_err(|_| Errno::EINVAL);
        support(level == RDMA_OPTION_ID)?;
        match (name, value) {
            (RDMA_OPTION_ID_REUSEADDR, _) => id.options().reuse_address = flag()?,
            (RDMA_OPTION_ID_AFONLY, _) => id.options().only_v6 = flag()?,
            (RDMA_OPTION_ID_TOS, &[tos]) => id.options().type_of_service = tos,
            (RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout]) => id.options().ack_timeout = timeout,
            (RDMA_OPTION_ID_TOS | RDMA_OPTION_ID_ACK_TIMEOUT, _) => return Err(Errno::EINVAL),
            _ => return Err(Errno::EOPNOTSUPP),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_get_src_port(id: Option<&rdma_cm_id>) -> u16 {
    id.map_or(0, |id| port_of(&id.route.addr.src_storage))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_rdma_get_dst_port(id: Option<&rdma_cm_id>) -> u16 {
    id.map_or(0, |id| port_of(&id.route.addr.dst_storage))
}

/// In network order.
fn port_of(address: &libc::sockaddr_storage) -> u16 {
    // SAFETY: the storage holds any address.
    let address = unsafe { read_address(std::ptr::from_ref(address).cast()) };
    address.ok().flatten().map_or(0, |it| it.port().to_be())
}
