//! Where a UD message goes, and the 40-byte global route header that tells its receiver the way back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use iwarp_verbs_sys::*;
use nix::{Result, errno::Errno};

use super::attributes::{check_entry, ensure, gid, support};
use crate::{
    datagram::{Class, Header},
    settings::{DeviceType, Settings},
};

/// What an address handle holds.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(super) address: IpAddr,
    pub(super) class: Class,
}

pub(crate) const GRH_LEN: usize = 40;

/// RoCE v2 leaves the first half undefined over IPv4, and puts the IP header in the second.
const IPV4_AT: usize = 20;
const IPV4_VERSION_AND_LEN: u8 = 0x45;
const DONT_FRAGMENT: u8 = 0x40;
const UDP: u8 = libc::IPPROTO_UDP as u8;
/// What a RoCE v2 packet has beside its payload: the UDP header, BTH, DETH and ICRC.
const OVERHEAD: usize = 8 + 12 + 8 + 4;

impl Route {
    pub(crate) fn new(wanted: &ibv_ah_attr) -> Result<Self> {
        let Settings { address: own, device_type, .. } = *Settings::get()?;
        support(device_type == DeviceType::Roce)?;
        check_entry(wanted.port_num.into(), 0)?;
        // Programs that were written for a subnet of LIDs give no GID.
        if wanted.is_global == 0 {
            return Ok(Self { address: own, class: Class::default() });
        }
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } =
            wanted.grh;
        check_entry(wanted.port_num.into(), sgid_index.into())?;
        let address = Ipv6Addr::from(dgid.octets()).to_canonical();
        ensure(address.is_ipv4() == own.is_ipv4() || own == Ipv6Addr::UNSPECIFIED)?;
        support(!address.is_multicast())?;
        Ok(Self { address, class: Class { traffic_class, flow_label, hop_limit } })
    }
}

/// The header that a RoCE v2 adapter at `to` would have placed before a payload of `len` bytes.
pub(super) fn grh(from: IpAddr, to: IpAddr, header: &Header, len: usize) -> [u8; GRH_LEN] {
    let Class { traffic_class, flow_label, hop_limit } = header.class;
    let len = OVERHEAD + header.immediate.map_or(0, |_| 4) + len.next_multiple_of(4);
    let mut grh = [0; GRH_LEN];
    if let (IpAddr::V4(from), IpAddr::V4(to)) = (from, to) {
        let ip = &mut grh[IPV4_AT..];
        let [high, low] = ((ip.len() + len) as u16).to_be_bytes();
        ip[..4].copy_from_slice(&[IPV4_VERSION_AND_LEN, traffic_class, high, low]);
        ip[6..10].copy_from_slice(&[DONT_FRAGMENT, 0, hop_limit, UDP]);
        ip[12..16].copy_from_slice(&from.octets());
        ip[16..].copy_from_slice(&to.octets());
        let checksum = checksum(ip);
        ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    } else {
        let first = 6 << 28 | u32::from(traffic_class) << 20 | flow_label;
        let [high, low] = (len as u16).to_be_bytes();
        grh[..4].copy_from_slice(&first.to_be_bytes());
        grh[4..8].copy_from_slice(&[high, low, UDP, hop_limit]);
        grh[8..24].copy_from_slice(&gid(from).octets());
        grh[24..].copy_from_slice(&gid(to).octets());
    }
    grh
}

/// The route back to the sender of a message that came with `grh`.
pub(crate) fn way_back(grh: &[u8; GRH_LEN]) -> Result<ibv_global_route> {
    fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
        std::array::from_fn(|index| bytes[at + index])
    }
    let (first, ip) = (u32::from_be_bytes(field(grh, 0)), &grh[IPV4_AT..]);
    let (sender, traffic_class, flow_label) = match (first >> 28, ip[0]) {
        (6, _) => {
            let sender = Ipv6Addr::from(field::<16>(grh, 8));
            (sender.into(), (first >> 20) as u8, first & Class::FLOW_LABEL_MASK)
        }
        (_, IPV4_VERSION_AND_LEN) => (Ipv4Addr::from(field::<4>(ip, 12)).into(), ip[1], 0),
        _ => return Err(Errno::EINVAL),
    };
    let dgid = gid(sender);
    Ok(ibv_global_route { dgid, flow_label, sgid_index: 0, hop_limit: u8::MAX, traffic_class })
}

/// RFC 1071. libibverbs tells the two kinds of header apart by it.
fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&pair| u16::from_be_bytes(pair));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
