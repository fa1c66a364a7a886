//! The device list, contexts, their queries and their asynchronous events.

use std::{
    ffi::{c_char, c_int, c_uint},
    mem::offset_of,
    ptr,
    sync::{Arc, LazyLock},
};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::{
    boundary::{Code, Convention, Minus, Out, block, call, given, guard, put, put_sized},
    completion, completion_ex,
    handle::{Arg, Handle},
    memory,
    objects::{Context, Cq, Qp, Srq},
    post, queue_pair, receive_queue,
};
use crate::{
    device::{
        async_events::AsyncQueue,
        attributes::{self, NAME, PKEY, c_text, check_entry, ensure},
        queue_pair::destroy_all_in,
    },
    exit,
    settings::{DeviceType, Settings},
};

/// Providers look behind a device for their own table of operations, and must find none.
#[repr(C)]
struct Device(ibv_device, [usize; 16]);

/// The exported `ibv_query_port` dates from when the structure ended here.
const FIRST_PORT_ATTR_LEN: usize = offset_of!(ibv_port_attr, port_cap_flags2);

pub(super) fn open() -> Result<Arc<Handle<Context>>> {
    Settings::get()?;
    exit::arrange();
    let events = Arc::new(AsyncQueue::new()?);
    let context = ibv_context {
        device: device(),
        ops: ibv_context_ops {
            alloc_mw: Some(memory::alloc_mw),
            dealloc_mw: Some(memory::dealloc_mw),
            poll_cq: Some(completion::poll_cq),
            req_notify_cq: Some(completion::req_notify_cq),
            post_srq_recv: Some(receive_queue::post_srq_recv),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            ..Default::default()
        },
        cmd_fd: -1,
        async_fd: events.fd(),
        num_comp_vectors: 1,
        // This value says that a `verbs_context` lies around it.
        abi_compat: ptr::without_provenance_mut(usize::MAX),
        ..Default::default()
    };
    let whole = verbs_context {
        query_port: Some(query_port),
        query_device_ex: Some(query_device_ex),
        create_cq_ex: Some(completion_ex::create_cq_ex),
        create_qp_ex: Some(queue_pair::create_qp_ex),
        sz: size_of::<verbs_context>(),
        context,
        ..Default::default()
    };
    Ok(Handle::new(whole, Context { events }))
}

/// A list of `item` and a null, for [`free_list`].
pub(super) fn list_of<T>(item: *mut T, count: Out<'_, c_int>) -> *mut *mut T {
    _ = put(count, 1);
    Box::into_raw(Box::new([item, ptr::null_mut()])).cast()
}

/// # Safety
///
/// `list` must be null, or from [`list_of`].
pub(super) unsafe fn free_list<T>(list: *mut *mut T) {
    // SAFETY: the caller says so.
    drop((!list.is_null()).then(|| unsafe { Box::from_raw(list.cast::<[*mut T; 2]>()) }));
}

fn device() -> *mut ibv_device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        let device_type = Settings::get().map_or(DeviceType::Iwarp, |it| it.device_type);
        let (node_type, transport_type) = attributes::node(device_type);
        let device = ibv_device {
            node_type,
            transport_type,
            name: c_text(NAME),
            dev_name: c_text(NAME),
            ibdev_path: c_text(&format!("/sys/class/infiniband/{NAME}")),
            ..Default::default()
        };
        Device(device, [0; _])
    });
    (&raw const *DEVICE).cast_mut().cast()
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_get_device_list(count: Out<'_, c_int>) -> *mut *mut ibv_device {
    call(|| Settings::get().map(|_| list_of(device(), count)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: it is one of ours.
    unsafe { free_list(list) }
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_get_device_name(device: Option<&ibv_device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_get_device_guid(_: *mut ibv_device) -> u64 {
    guard(Settings::get).map_or(0, |settings| attributes::guid(settings.address))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Nothing is pinned, so a child's copy of registered memory harms nobody.
#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_is_fork_initialized() -> c_uint {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_open_device(wanted: *mut ibv_device) -> *mut ibv_context {
    call(|| ensure(wanted == device()).and_then(|()| open()).map(Handle::give))
}

/// What the program has left in the context stops working, as it would on a card.
#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_close_device(context: Arg<'_, Context>) -> Minus {
    call(|| {
        context.release(|context| {
            destroy_all_in(&context.events);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_query_device(_: Arg<'_, Context>, out: Out<'_, ibv_device_attr>) -> Code {
    call(|| put(out, attributes::device(Settings::get()?)))
}

unsafe extern "C" fn query_device_ex(
    _: *mut ibv_context,
    _: *const u32,
    out: *mut ibv_device_attr_ex,
    len: usize,
) -> c_int {
    let Code(code) = call(|| {
        let orig_attr = attributes::device(Settings::get()?);
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        let found = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex,
            phys_port_cnt_ex: 1,
            ..Default::default()
        };
        // SAFETY: the header passes the size of its own structure.
        unsafe { put_sized(out, len, found) }
    });
    code
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: no version of the structure is shorter.
    unsafe { query_port(context, port, out, FIRST_PORT_ATTR_LEN) }
}

unsafe extern "C" fn query_port(
    _: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    len: usize,
) -> c_int {
    // SAFETY: the header passes the size of its own structure.
    call::<Code>(|| unsafe { put_sized(out, len, attributes::port(port.into())?) }).0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_query_gid(
    _: Arg<'_, Context>,
    port: u8,
    index: c_uint,
    out: *mut ibv_gid,
) -> Minus {
    call(|| {
        check_entry(port.into(), index)?;
        // SAFETY: it points to a GID, which programs often keep in a packed message.
        unsafe { put_sized(out, size_of::<ibv_gid>(), attributes::gid(Settings::get()?.address)) }
    })
}

/// Its values are those of sysfs, where 0 is any type but RoCE v2.
#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_query_gid_type(
    _: Arg<'_, Context>,
    port: u8,
    index: c_uint,
    out: Out<'_, c_uint>,
) -> Minus {
    call(|| {
        check_entry(port.into(), index)?;
        put(out, (Settings::get()?.device_type == DeviceType::Roce).into())
    })
}

#[unsafe(export_name = "iwarp__ibv_query_gid_ex")]
unsafe extern "C" fn query_gid_ex(
    _: Arg<'_, Context>,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    len: usize,
) -> Code {
    // SAFETY: the header passes the size of its own structure.
    call(|| check_entry(port, index).and_then(|()| unsafe { put_gid_entry(out, flags, len) }))
}

#[unsafe(export_name = "iwarp__ibv_query_gid_table")]
unsafe extern "C" fn query_gid_table(
    _: Arg<'_, Context>,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    len: usize,
) -> isize {
    // SAFETY: there is room for an entry, and the header passes its size.
    match call(|| ensure(room > 0).and_then(|()| unsafe { put_gid_entry(out, flags, len) })) {
        Code(0) => 1,
        Code(code) => -code as isize,
    }
}

/// # Safety
///
/// As for [`put_sized`].
unsafe fn put_gid_entry(out: *mut ibv_gid_entry, flags: u32, len: usize) -> Result<()> {
    ensure(flags == 0)?;
    // SAFETY: the caller says so.
    unsafe { put_sized(out, len, attributes::gid_entry(Settings::get()?)) }
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_query_pkey(
    _: Arg<'_, Context>,
    port: u8,
    index: c_uint,
    out: Out<'_, u16>,
) -> Minus {
    call(|| check_entry(port.into(), index).and_then(|()| put(out, PKEY.to_be())))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_get_pkey_index(_: Arg<'_, Context>, port: u8, pkey: u16) -> c_int {
    call(|| {
        check_entry(port.into(), 0).and((pkey == PKEY.to_be()).then_some(0).ok_or(Errno::ENOENT))
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn iwarp_ibv_get_async_event(
    context: Arg<'_, Context>,
    out: Out<'_, ibv_async_event>,
) -> Minus {
    let next = || {
        let (events, out) = (&context.get()?.events, given(out)?);
        let (address, event_type) =
            block(events.fd(), || Ok(events.pop().map(|it| (it.0.address(), it.1))))?;
        out.write(ibv_async_event { element: ibv_async_event_element { qp: address }, event_type });
        Ok(())
    };
    Minus::from_result(next())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_ack_async_event(event: Option<&ibv_async_event>) {
    call(|| {
        let ibv_async_event { element, event_type } = *given(event)?;
        // SAFETY: the type of an event says what it is about, and that waits for this call.
        let events = unsafe {
            match event_type {
                IBV_EVENT_CQ_ERR => &Arg::<Cq>::new(element.cq).get()?.queue.async_events,
                IBV_EVENT_SRQ_LIMIT_REACHED => {
                    &Arg::<Srq>::new(element.srq).get()?.queue.async_events
                }
                _ => &Arg::<Qp>::new(element.qp).get()?.pair.setup().async_events,
            }
        };
        // The object may be gone before this returns.
        events.subject.clone().acknowledge(1);
        Ok(())
    })
}
