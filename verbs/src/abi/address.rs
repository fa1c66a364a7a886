//! Address handles.

use iwarp_verbs_sys::*;
use nix::Result;

use super::{
    boundary::{Code, Minus, Out, call, given, put},
    handle::{Arg, Handle},
    objects::{Ah, Context, Pd},
};
use crate::device::{
    attributes::{check_entry, ensure},
    queue_pair::Destination,
    route::{GRH_LEN, Route, way_back},
};

/// # Safety
///
/// `ah` must be the program's pointer.
pub(super) unsafe fn destination(ah: *mut ibv_ah, number: u32, qkey: u32) -> Result<Destination> {
    // SAFETY: the caller says so.
    Ok(Destination { route: unsafe { Arg::<Ah>::new(ah) }.get()?.route, number, qkey })
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_create_ah(pd: Arg<'_, Pd>, wanted: Option<&ibv_ah_attr>) -> *mut ibv_ah {
    call(|| create(pd, given(wanted)?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_create_ah_from_wc(
    pd: Arg<'_, Pd>,
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
    port: u8,
) -> *mut ibv_ah {
    call(|| create(pd, &attributes_for_reply(wc, grh, port)?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_init_ah_from_wc(
    _: Arg<'_, Context>,
    port: u8,
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
    out: Out<'_, ibv_ah_attr>,
) -> Minus {
    call(|| put(out, attributes_for_reply(wc, grh, port)?))
}

#[unsafe(no_mangle)]
extern "C" fn iwarp_ibv_destroy_ah(ah: Arg<'_, Ah>) -> Code {
    call(|| ah.destroy(|_| Ok(())))
}

fn create(pd: Arg<'_, Pd>, wanted: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let (pd, route) = (pd.share()?, Route::new(wanted)?);
    let ah = ibv_ah { context: pd.context.pointer(), pd: pd.pointer(), handle: 0 };
    Ok(Handle::new(ah, Ah { route, _pd: pd }).give())
}

fn attributes_for_reply(
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
    port_num: u8,
) -> Result<ibv_ah_attr> {
    check_entry(port_num.into(), 0)?;
    ensure(given(wc)?.wc_flags & IBV_WC_GRH != 0)?;
    Ok(ibv_ah_attr { grh: way_back(given(grh)?)?, is_global: 1, port_num, ..Default::default() })
}
