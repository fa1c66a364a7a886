//! From a captured packet to its TCP segment.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, LenSource, TcpSlice, TransportSlice};

use super::encapsulation::{self, Inner};
use super::event::Stamp;
use super::file::Record;
use super::summary::Reason;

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

/// The TCP segment in `record`, inside any number of tunnels.
///
/// Checksums are not looked at: with offload, a capture holds wrong ones.
pub(super) fn parse<'a>(record: &Record<'a>, stamp: Stamp) -> Result<Packet<'a>, Reason> {
    let mut inner = encapsulation::in_link(record.link, record.data)?;
    // Each round takes a header off, so the bytes run out.
    loop {
        let layers = match inner {
            Inner::Ethernet(bytes) => LaxSlicedPacket::from_ethernet(bytes).ok(),
            Inner::Typed(kind, bytes) => Some(LaxSlicedPacket::from_ether_type(kind, bytes)),
            Inner::Ip(bytes) => LaxSlicedPacket::from_ip(bytes).ok(),
        };
        let layers = layers.filter(|it| it.stop_err.is_none()).ok_or(Reason::Malformed)?;
        inner = match (&layers.net, &layers.transport) {
            (Some(net), Some(TransportSlice::Tcp(tcp))) => {
                return segment(net, tcp, stamp, record.missing).ok_or(Reason::NotTcp);
            }
            (_, Some(TransportSlice::Udp(udp))) => {
                encapsulation::in_udp(udp.destination_port(), udp.payload())?
            }
            (Some(net), _) => match net.ip_payload_ref().ok_or(Reason::NotTcp)? {
                ip if ip.fragmented => return Err(Reason::Fragment),
                ip => encapsulation::in_ip(ip.ip_number, ip.payload)?,
            },
            (None, _) => {
                let ether = layers.ether_payload().ok_or(Reason::NotTcp)?;
                encapsulation::in_ether_type(ether.ether_type, ether.payload)?
            }
        };
    }
}

/// `snapped` is what the snap length cut from the whole packet.
fn segment<'a>(
    net: &LaxNetSlice<'a>,
    tcp: &TcpSlice<'a>,
    stamp: Stamp,
    snapped: usize,
) -> Option<Packet<'a>> {
    let (source, destination, declared): (IpAddr, IpAddr, _) = match net {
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
        (false, LenSource::Slice) => snapped,
        (false, _) => 0,
    };
    Some(Packet {
        stamp,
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
