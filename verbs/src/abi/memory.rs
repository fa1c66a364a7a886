//! Protection domains, regions and windows.

use std::{
    ffi::{c_int, c_uint, c_void},
    sync::Arc,
};

use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    boundary::{Code, call},
    handle::{Arg, Handle},
    objects::{Context, Mr, Mw, Pd},
};
use crate::device::{
    attributes::{ensure, support},
    domain::Domain,
};

pub(super) fn alloc_pd(context: Arc<Handle<Context>>) -> Result<Arc<Handle<Pd>>> {
    let pd = ibv_pd { context: context.pointer(), handle: 0 };
    Ok(Handle::new(pd, Pd { domain: Arc::new(Domain::new()?), context }))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_alloc_pd(context: Arg<'_, Context>) -> *mut ibv_pd {
    call(|| alloc_pd(context.share()?).map(Handle::give))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_dealloc_pd(pd: Arg<'_, Pd>) -> Code {
    call(|| match pd.get().ok().and_then(|pd| pd.domain.forgotten_credits()) {
        Some(key) if pd.users() == 1 => pd.release(|pd| pd.domain.deregister(key)),
        _ => pd.destroy(|_| Ok(())),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_reg_mr(
    pd: Arg<'_, Pd>,
    addr: *mut c_void,
    length: usize,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the contract is the same.
    unsafe { iwarp_ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_reg_mr_iova(
    pd: Arg<'_, Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: the contract is the same.
    unsafe { iwarp_ibv_reg_mr_iova2(pd, addr, length, iova, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn iwarp_ibv_reg_mr_iova2(
    pd: Arg<'_, Pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    call(|| {
        let pd = pd.share()?;
        // SAFETY: the program keeps memory mapped for as long as it or a peer uses the key.
        let key = unsafe { pd.domain.register(addr.cast(), length, iova, access) }?;
        let context = pd.context.pointer();
        let mr =
            ibv_mr { context, pd: pd.pointer(), addr, length, handle: key, lkey: key, rkey: key };
        Ok(Handle::new(mr, Mr { key, pd }).give())
    })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_dereg_mr(mr: Arg<'_, Mr>) -> Code {
    call(|| mr.destroy(|mr| mr.pd.domain.deregister(mr.key)))
}

pub(super) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, mw_type: c_uint) -> *mut ibv_mw {
    call(|| {
        support(mw_type != IBV_MW_TYPE_1)?;
        ensure(mw_type == IBV_MW_TYPE_2)?;
        // SAFETY: the header passes the program's pointer on.
        let pd = unsafe { Arg::<Pd>::new(pd) }.share()?;
        let key = pd.domain.allocate_window()?;
        let mw = ibv_mw {
            context: pd.context.pointer(),
            pd: pd.pointer(),
            rkey: key,
            handle: key,
            mw_type,
        };
        Ok(Handle::new(mw, Mw { key, pd }).give())
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the header passes the program's pointer on.
    let mw = unsafe { Arg::<Mw>::new(mw) };
    call::<Code>(|| mw.destroy(|mw| mw.pd.domain.free_window(mw.key))).0
}
