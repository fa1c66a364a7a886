//! The link layers and tunnels that can lie around an IP packet.

use etherparse::{EtherType, IpNumber};
use pcap_parser::Linktype;

use super::summary::Reason;

/// What some bytes hold, from their first header on.
#[derive(Clone, Copy)]
pub(super) enum Inner<'a> {
    Ethernet(&'a [u8]),
    Typed(EtherType, &'a [u8]),
    Ip(&'a [u8]),
}

type Peeled<'a> = Result<Inner<'a>, Reason>;

const BRIDGED: EtherType = EtherType(0x6558);
const MPLS: EtherType = EtherType(0x8847);
const MPLS_MULTICAST: EtherType = EtherType(0x8848);
const ERSPAN_2: EtherType = EtherType(0x88be);
const ERSPAN_3: EtherType = EtherType(0x22eb);

/// The content of a captured packet.
pub(super) fn in_link(link: Linktype, bytes: &[u8]) -> Peeled<'_> {
    Ok(match link {
        Linktype::ETHERNET => Inner::Ethernet(bytes),
        Linktype::LINUX_SLL => Inner::Typed(ether_type(bytes, 14)?, after(bytes, 16)?),
        Linktype::LINUX_SLL2 => Inner::Typed(ether_type(bytes, 0)?, after(bytes, 20)?),
        // Most systems number raw IP 12 and OpenBSD 14, and some writers put that in the file.
        Linktype::RAW | Linktype(12 | 14) | Linktype::IPV4 | Linktype::IPV6 => Inner::Ip(bytes),
        Linktype::NULL | Linktype::LOOP => Inner::Ip(after(bytes, 4)?),
        Linktype(219) => Inner::Typed(MPLS, bytes),
        _ => return Err(Reason::Link),
    })
}

/// The content of a payload whose Ethernet type is not IP.
pub(super) fn in_ether_type(ether_type: EtherType, bytes: &[u8]) -> Peeled<'_> {
    match ether_type {
        BRIDGED => Ok(Inner::Ethernet(bytes)),
        MPLS | MPLS_MULTICAST => mpls(bytes),
        ERSPAN_2 | ERSPAN_3 => erspan(bytes),
        _ => Err(Reason::NotTcp),
    }
}

/// The content of an IP payload that is not TCP or UDP.
pub(super) fn in_ip(protocol: IpNumber, bytes: &[u8]) -> Peeled<'_> {
    match protocol {
        IpNumber::IPV4 | IpNumber::IPV6 => Ok(Inner::Ip(bytes)),
        IpNumber::GRE => gre(bytes),
        IpNumber::MPLS_IN_IP => mpls(bytes),
        _ => Err(Reason::NotTcp),
    }
}

/// The content of a UDP payload, going by its destination port.
pub(super) fn in_udp(port: u16, bytes: &[u8]) -> Peeled<'_> {
    match port {
        // VXLAN (RFC 7348). Linux still defaults to the port that it used before that.
        4789 | 8472 => Ok(Inner::Ethernet(after(bytes, 8)?)),
        // VXLAN-GPE names the next protocol.
        4790 => match (byte(bytes, 3)?, after(bytes, 8)?) {
            (1 | 2, rest) => Ok(Inner::Ip(rest)),
            (0 | 3, rest) => Ok(Inner::Ethernet(rest)),
            (5, rest) => mpls(rest),
            _ => Err(Reason::NotTcp),
        },
        // Geneve (RFC 8926), whose options are counted in words.
        6081 => {
            let len = 8 + 4 * usize::from(byte(bytes, 0)? & 0x3f);
            Ok(Inner::Typed(ether_type(bytes, 2)?, after(bytes, len)?))
        }
        4754 => gre(bytes),
        6635 => mpls(bytes),
        _ => Err(Reason::NotTcp),
    }
}

/// RFC 2784 and RFC 2890.
fn gre(bytes: &[u8]) -> Peeled<'_> {
    const CHECKSUM: u8 = 0x80;
    const ROUTING: u8 = 0x40;
    const KEY: u8 = 0x20;
    const SEQUENCE: u8 = 0x10;
    let (flags, version, protocol) = (byte(bytes, 0)?, byte(bytes, 1)? & 7, ether_type(bytes, 2)?);
    if version != 0 || flags & ROUTING != 0 {
        return Err(Reason::NotTcp);
    }
    let rest = after(bytes, 4 + 4 * (flags & (CHECKSUM | KEY | SEQUENCE)).count_ones() as usize)?;
    // ERSPAN I has no header. The lack of a sequence number tells it from ERSPAN II.
    let is_erspan_1 = protocol == ERSPAN_2 && flags & SEQUENCE == 0;
    Ok(if is_erspan_1 { Inner::Ethernet(rest) } else { Inner::Typed(protocol, rest) })
}

fn erspan(bytes: &[u8]) -> Peeled<'_> {
    match byte(bytes, 0)? >> 4 {
        1 => Ok(Inner::Ethernet(after(bytes, 8)?)),
        2 => {
            let has_subheader = byte(bytes, 11)? & 1 != 0;
            let rest = after(bytes, if has_subheader { 20 } else { 12 })?;
            match byte(bytes, 10)? >> 2 & 0x1f {
                0 => Ok(Inner::Ethernet(rest)),
                2 => Ok(Inner::Ip(rest)),
                _ => Err(Reason::NotTcp),
            }
        }
        _ => Err(Reason::NotTcp),
    }
}

/// A label stack (RFC 3032) does not name its payload, so the first four bits must tell.
fn mpls(bytes: &[u8]) -> Peeled<'_> {
    let (labels, _) = bytes.as_chunks::<4>();
    let bottom = labels.iter().position(|label| label[2] & 1 != 0).ok_or(Reason::Malformed)?;
    let rest = after(bytes, 4 * (bottom + 1))?;
    Ok(match byte(rest, 0)? >> 4 {
        4 | 6 => Inner::Ip(rest),
        // The control word of a pseudowire.
        0 => Inner::Ethernet(after(rest, 4)?),
        _ => Inner::Ethernet(rest),
    })
}

fn byte(bytes: &[u8], at: usize) -> Result<u8, Reason> {
    bytes.get(at).copied().ok_or(Reason::Malformed)
}

fn ether_type(bytes: &[u8], at: usize) -> Result<EtherType, Reason> {
    Ok(EtherType(u16::from_be_bytes([byte(bytes, at)?, byte(bytes, at + 1)?])))
}

fn after(bytes: &[u8], len: usize) -> Result<&[u8], Reason> {
    bytes.get(len..).ok_or(Reason::Malformed)
}
