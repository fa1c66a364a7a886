//! Tunnels, and packets that hold no TCP.

use etherparse::{IpNumber, PacketBuilder};
use iwarp_conformance::decode::Reason;
use pcap_file::DataLink;

use crate::capture::*;

/// The outermost header of a tunnel, inside Ethernet.
#[derive(Clone, Copy, Debug)]
enum Outer {
    EtherType(&'static str),
    Ipv4(u8),
    Ipv6(u8),
    Udp(u16),
}

const MACS: &str = "020000000001 020000000002";

/// Each tunnel with its headers in hex, in which `E` stands for an Ethernet header.
const TUNNELS: [(&str, Outer, &str); 22] = [
    ("IP in IP", Outer::Ipv4(4), ""),
    ("IP in IPv6", Outer::Ipv6(4), ""),
    ("GRE", Outer::Ipv4(47), "00000800"),
    ("GRE with every field", Outer::Ipv6(47), "b0000800 00000000 00000007 00000001"),
    ("NVGRE", Outer::Ipv4(47), "20006558 00000700 E"),
    ("GRE in UDP", Outer::Udp(4754), "00000800"),
    ("ERSPAN I", Outer::Ipv4(47), "000088be E"),
    ("ERSPAN II", Outer::Ipv4(47), "100088be 00000001 10010001 00000000 E"),
    ("ERSPAN III", Outer::Ipv4(47), "100022eb 00000001 20010001 00000000 00000000 E"),
    (
        "ERSPAN III with a subheader",
        Outer::Ipv4(47),
        "000022eb 20010001 00000000 00000001 0c000000 00000000 E",
    ),
    ("ERSPAN III of IP", Outer::Ipv4(47), "000022eb 20010001 00000000 00000800"),
    ("VXLAN", Outer::Udp(4789), "08000000 00000700 E"),
    ("VXLAN on Linux's port", Outer::Udp(8472), "08000000 00000700 E"),
    ("VXLAN-GPE", Outer::Udp(4790), "0c000001 00000700"),
    ("Geneve", Outer::Udp(6081), "00006558 00000700 E"),
    ("Geneve with options", Outer::Udp(6081), "02000800 00000700 ffff0101 00000000"),
    ("MPLS", Outer::EtherType("8847"), "00010040 00020140"),
    ("MPLS in a VLAN", Outer::EtherType("8100"), "00058847 00020140"),
    ("an MPLS pseudowire", Outer::EtherType("8847"), "00020140 00000000 E"),
    ("MPLS in IP", Outer::Ipv4(137), "00020140"),
    ("MPLS in UDP", Outer::Udp(6635), "00020140"),
    ("MPLS in GRE", Outer::Ipv4(47), "00008847 00020140"),
];

/// An Ethernet frame that carries the IPv4 packet `inner`.
fn wrap(outer: Outer, headers: &str, inner: &[u8]) -> Vec<u8> {
    let bytes = |text: &str| hex::decode(text.replace(' ', "")).unwrap();
    let payload = [&bytes(&headers.replace('E', &format!("{MACS} 0800"))), inner].concat();
    let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let mut frame = Vec::new();
    match outer {
        Outer::EtherType(kind) => frame = [bytes(&format!("{MACS} {kind}")), payload].concat(),
        Outer::Ipv4(number) => {
            ethernet.ipv4([1; 4], [2; 4], 9).write(&mut frame, IpNumber(number), &payload).unwrap();
        }
        Outer::Ipv6(number) => {
            let ip = ethernet.ipv6([1; 16], [2; 16], 9);
            ip.write(&mut frame, IpNumber(number), &payload).unwrap();
        }
        Outer::Udp(port) => {
            ethernet.ipv4([1; 4], [2; 4], 9).udp(50_000, port).write(&mut frame, &payload).unwrap();
        }
    }
    frame
}

#[test]
fn every_tunnel_whole_or_under_a_snap_length() {
    let mut capture = Capture::sample();
    for snap in [usize::MAX, 100] {
        capture.packets.iter_mut().for_each(|it| it.snap = snap);
        for (name, outer, headers) in TUNNELS {
            let frames = capture.datagrams().map(|(ip, cut)| (wrap(outer, headers, &ip), cut));
            let file = pcap(DataLink::ETHERNET, frames);
            assert_eq!(events(&file), capture.events(), "{name}");
        }
    }
}

#[test]
fn a_tunnel_in_a_tunnel() {
    let capture = Capture::sample();
    let nest = |ip: Vec<u8>| {
        TUNNELS[7..13].iter().fold(ip, |ip, &(_, outer, it)| wrap(outer, it, &ip).split_off(14))
    };
    let file = pcap(DataLink::RAW, capture.datagrams().map(|(ip, _)| (nest(ip), 0)));
    assert_eq!(events(&file), capture.events());
}

#[test]
fn a_tunnel_cut_inside_its_headers_is_counted() {
    let (syn, _) = Capture::sample().datagrams().next().unwrap();
    for (name, outer, headers) in TUNNELS {
        let frame = wrap(outer, headers, &syn);
        let file = pcap(DataLink::ETHERNET, (1..=frame.len()).map(|cut| (frame.clone(), cut)));
        assert_eq!(undecoded(&file), [(Reason::Malformed, frame.len() as u64)], "{name}");
    }
}

#[test]
fn what_is_not_decoded_is_counted_by_reason() {
    let mut capture = Capture::sample();
    capture.packets.insert(5, capture.packets[4].clone());
    capture.packets[6].snap = 100;
    let mut foreign = Capture::tcp();
    foreign.ends[0].set_ip([192, 0, 2, 77].into());
    let dns = wrap(Outer::Udp(53), "", b"query").split_off(14);
    let mut fragment = dns.clone();
    fragment[6] = 0x20;
    let others = [dns.clone(), dns, fragment, vec![0x45; 9]].map(|it| (it, 0));
    let file = pcap(DataLink::RAW, capture.datagrams().chain(foreign.datagrams()).chain(others));
    let lines = [
        "16 packets (1 cut short by the snap length), 1 iWARP connection, 2 FPDUs, 2 gaps, 0 violations",
        "1 packet with malformed or incomplete headers",
        "1 packet of fragmented IP",
        "2 packets with no TCP",
        "2 packets of TCP with no iWARP found",
        "1 packet with repeated or late payload",
        "624 bytes beyond the snap length",
        "the end of 1 file, cut off",
    ];
    let (_, summary) = decode_files(&[[&file[..], &[0; 5]].concat()]);
    assert_eq!(summary.to_string(), lines.join("\nnot decoded: "));
}
