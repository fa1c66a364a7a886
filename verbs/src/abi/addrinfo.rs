//! Socket addresses in C's form, and `rdma_getaddrinfo`.

use std::{
    ffi::{c_char, c_int},
    net::SocketAddr,
    ptr,
};

use iwarp_verbs_sys::*;
use libc::{addrinfo, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use nix::{
    Result,
    errno::Errno,
    sys::socket::{SockaddrIn, SockaddrIn6, SockaddrLike, SockaddrStorage},
};

use super::boundary::{Out, call, given};
use crate::{cm, device::attributes::support};

/// One result, with room for its addresses.
#[repr(C)]
struct Info {
    c: rdma_addrinfo,
    addresses: [sockaddr_storage; 2],
}

/// `None` if `address` is null or of no family.
///
/// # Safety
///
/// Unless it is null, it must be as long as its family demands.
pub(super) unsafe fn read_address(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: the caller says so.
    unsafe {
        match address.as_ref().map_or(libc::AF_UNSPEC, |it| it.sa_family.into()) {
            libc::AF_UNSPEC => Ok(None),
            libc::AF_INET => {
                Ok(Some(SockaddrIn::from(address.cast::<sockaddr_in>().read_unaligned()).into()))
            }
            libc::AF_INET6 => {
                Ok(Some(SockaddrIn6::from(address.cast::<sockaddr_in6>().read_unaligned()).into()))
            }
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }
}

/// The address, and its length.
pub(super) fn to_c(address: SocketAddr) -> (sockaddr_storage, socklen_t) {
    let address = SockaddrStorage::from(address);
    let mut storage = rdma_addr::default().src_storage;
    // SAFETY: any address fits.
    unsafe {
        (&raw mut storage).cast::<u8>().copy_from(address.as_ptr().cast(), address.len() as usize)
    };
    (storage, address.len())
}

/// Gives zero, an `EAI_` code, or -1 with `errno`.
#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: Out<'_, *mut rdma_addrinfo>,
) -> c_int {
    call(|| {
        let (out, named) = (given(out)?, !node.is_null() || !service.is_null());
        let hints = *given(hints.or(named.then_some(&rdma_addrinfo::default())))?;
        support([0, IBV_QPT_RC].contains(&(hints.ai_qp_type as u32)))?;
        support([0, RDMA_PS_TCP].contains(&(hints.ai_port_space as u32)))?;
        let passive = hints.ai_flags as u32 & RAI_PASSIVE != 0;
        let hinted = |address, len| match len {
            0 => Ok(None),
            // SAFETY: a hint that has a length has an address.
            _ => unsafe { read_address(address) },
        };
        let mut source = hinted(hints.ai_src_addr, hints.ai_src_len)?;
        let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len)?;
        if named {
            // SAFETY: they are null or strings.
            match unsafe { look_up(node, service, &hints) } {
                Ok(found) if passive => source = found,
                Ok(found) => destination = found,
                Err(code) => return Ok(code),
            }
        }
        if let (None, Some(peer), 0) = (source, destination, hints.ai_flags as u32 & RAI_NOROUTE) {
            source = cm::source_for(peer).ok();
        }
        out.write(allocate(hints.ai_flags, [source, destination]));
        Ok(0)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_rdma_freeaddrinfo(mut next: *mut rdma_addrinfo) {
    while !next.is_null() {
        // SAFETY: it is one of ours.
        next = unsafe { Box::from_raw(next.cast::<Info>()) }.c.ai_next;
    }
}

/// The first address that the resolver gives, or its code.
///
/// # Safety
///
/// `node` and `service` must be null or strings.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> std::result::Result<Option<SocketAddr>, c_int> {
    let flag = |ours: u32, theirs| if hints.ai_flags as u32 & ours != 0 { theirs } else { 0 };
    // SAFETY: zeros make empty hints, and the list is read only while it is ours.
    unsafe {
        let wanted = addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut list = ptr::null_mut();
        match libc::getaddrinfo(node, service, &wanted, &mut list) {
            0 => {
                let found = read_address((*list).ai_addr);
                libc::freeaddrinfo(list);
                found.map_err(|_| libc::EAI_FAMILY)
            }
            code => Err(code),
        }
    }
}

/// `addresses` are the source and the destination.
fn allocate(ai_flags: c_int, addresses: [Option<SocketAddr>; 2]) -> *mut rdma_addrinfo {
    let [source, destination] =
        addresses.map(|it| it.map_or((rdma_addr::default().src_storage, 0), to_c));
    let c = rdma_addrinfo {
        ai_flags,
        ai_family: source.0.ss_family.max(destination.0.ss_family).into(),
        ai_qp_type: IBV_QPT_RC as c_int,
        ai_port_space: RDMA_PS_TCP as c_int,
        ai_src_len: source.1,
        ai_dst_len: destination.1,
        ..Default::default()
    };
    let info = Box::into_raw(Box::new(Info { c, addresses: [source.0, destination.0] }));
    // SAFETY: it was just allocated.
    unsafe {
        let place = |index: usize| {
            addresses[index].map_or(ptr::null_mut(), |_| (&raw mut (*info).addresses[index]).cast())
        };
        ((*info).c.ai_src_addr, (*info).c.ai_dst_addr) = (place(0), place(1));
    }
    info.cast()
}
