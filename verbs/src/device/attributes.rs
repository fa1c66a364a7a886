//! What the device says of itself, and the limits that it keeps to.

use std::{
    ffi::{c_char, c_int, c_uint},
    net::IpAddr,
};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno, ifaddrs::getifaddrs, net::if_::if_nametoindex};

use crate::settings::{DeviceType, Settings};

pub(crate) const NAME: &str = "iwarp0";
pub(crate) const PORT: u8 = 1;
pub(crate) const PKEY: u16 = 0xffff;

pub(crate) const MAX_WR: u32 = 1 << 15;
pub(crate) const MAX_SRQ_WR: u32 = 1 << 20;
pub(crate) const MAX_CQE: u32 = 1 << 22;
pub(crate) const MAX_SGE: u32 = 32;
pub(crate) const MAX_INLINE: u32 = 512;
pub(crate) const MAX_MESSAGE: u32 = 1 << 31;
/// The highest IRD and ORD.
pub(crate) const MAX_READS: u8 = 128;

/// Of each kind. Descriptors or memory run out first.
const MAX_OBJECTS: c_int = 1 << 20;

/// The type of node, and its transport.
pub(crate) fn node(device_type: DeviceType) -> (c_uint, c_uint) {
    match device_type {
        DeviceType::Iwarp => (IBV_NODE_RNIC, IBV_TRANSPORT_IWARP),
        DeviceType::Roce => (IBV_NODE_CA, IBV_TRANSPORT_IB),
    }
}

pub(crate) fn device(&Settings { address, device_type, .. }: &Settings) -> ibv_device_attr {
    ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION")),
        node_guid: guid(address),
        sys_image_guid: guid(address),
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        // The start of the GUID, which is no vendor's.
        vendor_id: 0x02_6977,
        max_qp: MAX_OBJECTS,
        max_qp_wr: MAX_WR as c_int,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B
            | if_roce(device_type, IBV_DEVICE_RC_RNR_NAK_GEN),
        max_sge: MAX_SGE as c_int,
        max_sge_rd: MAX_SGE as c_int,
        max_cq: MAX_OBJECTS,
        max_cqe: MAX_CQE as c_int,
        max_mr: MAX_OBJECTS,
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: MAX_READS.into(),
        max_res_rd_atom: c_int::from(MAX_READS) * MAX_OBJECTS,
        max_qp_init_rd_atom: MAX_READS.into(),
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: MAX_OBJECTS,
        max_ah: if_roce(device_type, MAX_OBJECTS),
        max_srq: MAX_OBJECTS,
        max_srq_wr: MAX_SRQ_WR as c_int,
        max_srq_sge: MAX_SGE as c_int,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub(crate) fn port(number: u32) -> Result<ibv_port_attr> {
    check_entry(number, 0)?;
    Ok(ibv_port_attr {
        state: IBV_PORT_ACTIVE,
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_4096,
        gid_tbl_len: 1,
        port_cap_flags: IBV_PORT_CM_SUP
            | if_roce(Settings::get()?.device_type, IBV_PORT_IP_BASED_GIDS),
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: 1,
        max_vl_num: 1,
        // There is no link. These say one lane of 25 Gb/s that is up.
        active_width: 1,
        active_speed: 32,
        phys_state: 5,
        link_layer: IBV_LINK_LAYER_ETHERNET as u8,
        ..Default::default()
    })
}

/// The port has one GID and one P_Key.
pub(crate) fn check_entry(port: u32, index: u32) -> Result<()> {
    ensure(port == u32::from(PORT) && index == 0)
}

pub(crate) fn gid_entry(&Settings { address, device_type, .. }: &Settings) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: gid(address),
        gid_index: 0,
        port_num: PORT.into(),
        gid_type: match device_type {
            DeviceType::Iwarp => IBV_GID_TYPE_IB,
            DeviceType::Roce => IBV_GID_TYPE_ROCE_V2,
        },
        ndev_ifindex: interface(address).and_then(|it| if_nametoindex(&*it).ok()).unwrap_or(0),
    }
}

/// The name of the interface that has `address`.
pub(crate) fn interface(address: IpAddr) -> Option<String> {
    let has_address = |it: &nix::sys::socket::SockaddrStorage| match address {
        IpAddr::V4(address) => it.as_sockaddr_in().is_some_and(|it| it.ip() == address),
        IpAddr::V6(address) => it.as_sockaddr_in6().is_some_and(|it| it.ip() == address),
    };
    let mut interfaces = getifaddrs().into_iter().flatten();
    let interface = interfaces.find(|it| it.address.as_ref().is_some_and(has_address));
    interface.map(|it| it.interface_name)
}

pub(crate) fn gid(address: IpAddr) -> ibv_gid {
    ibv_gid { raw: mapped(address) }
}

/// A locally administered EUI-64 that ends as the address does, in network order.
pub(crate) fn guid(address: IpAddr) -> u64 {
    let [.., a, b, c, d] = mapped(address);
    u64::from_ne_bytes([2, b'i', b'w', 0, a, b, c, d])
}

/// Fails with `EINVAL` unless `valid`.
#[inline]
pub(crate) fn ensure(valid: bool) -> Result<()> {
    if valid { Ok(()) } else { Err(Errno::EINVAL) }
}

/// Fails with `EOPNOTSUPP` unless `supported`.
pub(crate) fn support(supported: bool) -> Result<()> {
    if supported { Ok(()) } else { Err(Errno::EOPNOTSUPP) }
}

/// `text`, padded with zeros.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

fn if_roce<T: Default>(device_type: DeviceType, value: T) -> T {
    if device_type == DeviceType::Roce { value } else { T::default() }
}

fn mapped(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}
