//! From a captured packet to its TCP segment.

use std::net::{IpAddr, SocketAddr};

use etherparse::{EtherType, LaxNetSlice, LaxSlicedPacket, LenSource, TransportSlice};
use pcap_file::DataLink;

use super::Stamp;
use super::file::Record;

/// A TCP segment.
pub(super) struct Packet<'a> {
    pub(super) stamp: Stamp,
    pub(super) source: SocketAddr,
    pub(super) destination: SocketAddr,
    pub(super) sequence: u32,
    pub(super) ack: Option<u32>,
    pub(super) syn: bool,
    pub(super) fin: bool,
    pub(super) rst: bool,
    pub(super) payload: &'a [u8],
    /// The payload beyond the snap length.
    pub(super) missing: usize,
}

/// The TCP segment in `record`, if it holds one. The error is a link type that is not known.
///
/// Checksums are not looked at: with offload, a capture holds wrong ones.
pub(super) fn parse<'a>(record: &Record<'a>) -> Result<Option<Packet<'a>>, DataLink> {
    let data = record.data;
    let cooked = |type_at: usize, len: usize| {
        let (header, rest) = data.split_at_checked(len)?;
        let ether_type = u16::from_be_bytes([header[type_at], header[type_at + 1]]);
        Some(LaxSlicedPacket::from_ether_type(EtherType(ether_type), rest))
    };
    let ip = |at: usize| LaxSlicedPacket::from_ip(data.get(at..)?).ok();
    let layers = match record.link {
        DataLink::ETHERNET => LaxSlicedPacket::from_ethernet(data).ok(),
        DataLink::LINUX_SLL => cooked(14, 16),
        DataLink::LINUX_SLL2 => cooked(0, 20),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => ip(0),
        DataLink::NULL | DataLink::LOOP => ip(4),
        link => return Err(link),
    };
    Ok(layers.and_then(|layers| tcp(record, layers)))
}

fn tcp<'a>(record: &Record<'a>, layers: LaxSlicedPacket<'a>) -> Option<Packet<'a>> {
    let TransportSlice::Tcp(tcp) = layers.transport? else {
        return None;
    };
    let net = layers.net?;
    let (source, destination, declared): (IpAddr, IpAddr, _) = match &net {
        LaxNetSlice::Ipv4(ip) => {
            let header = ip.header();
            let len = usize::from(header.total_len()).saturating_sub(header.slice().len());
            let (source, destination) = (header.source_addr(), header.destination_addr());
            (source.into(), destination.into(), len)
        }
        LaxNetSlice::Ipv6(ip) => {
            let header = ip.header();
            let extensions = ip.extensions().slice().len();
            let len = usize::from(header.payload_length()).saturating_sub(extensions);
            let (source, destination) = (header.source_addr(), header.destination_addr());
            (source.into(), destination.into(), len)
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let ip = net.ip_payload_ref()?;
    let missing = match (ip.incomplete, ip.len_source) {
        (true, _) => declared.saturating_sub(ip.payload.len()),
        // Segmentation offload can leave the IP length zero.
        (false, LenSource::Slice) => record.missing,
        (false, _) => 0,
    };
    Some(Packet {
        stamp: record.stamp,
        source: SocketAddr::new(source, tcp.source_port()),
        destination: SocketAddr::new(destination, tcp.destination_port()),
        sequence: tcp.sequence_number(),
        ack: tcp.ack().then(|| tcp.acknowledgment_number()),
        syn: tcp.syn(),
        fin: tcp.fin(),
        rst: tcp.rst(),
        payload: tcp.payload(),
        missing,
    })
}
