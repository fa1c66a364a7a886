//! File formats and link layers, whole, cut off and corrupt.

use std::io::{self, Read};

use iwarp_conformance::decode::{Error, Event, Gap, Kind, decode};
use iwarp_conformance::peer::{self, Flaws, Segment};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::capture::*;

/// A pcapng section whose packets are on its second interface.
fn pcapng(capture: &Capture, endianness: Endianness) -> Vec<u8> {
    let mut writer = PcapNgWriter::with_endianness(Vec::new(), endianness).unwrap();
    for link in [DataLink::USB_LINUX, DataLink::RAW] {
        let interface = InterfaceDescriptionBlock::new(link, 0);
        writer.write_pcapng_block(interface).unwrap();
    }
    for (index, (bytes, _)) in capture.datagrams().enumerate() {
        let block = EnhancedPacketBlock {
            interface_id: 1,
            timestamp: time_of(index),
            original_len: bytes.len() as u32,
            data: bytes.into(),
            options: Vec::new(),
        };
        writer.write_pcapng_block(block).unwrap();
    }
    writer.into_inner()
}

fn failure(file: impl Read) -> String {
    decode(file, |_| Ok(())).unwrap_err().to_string()
}

#[test]
fn every_link_layer_with_both_ip_versions() {
    let mut capture = Capture::sample();
    let v6 = ["[2001:db8::1]:40000", "[2001:db8::2]:7174"].map(|it| it.parse().unwrap());
    for (ends, ether_type) in [(capture.ends, "0800"), (v6, "86dd")] {
        capture.ends = ends;
        let expected = capture.events();
        assert_eq!(expected.len(), 4);
        assert_eq!(expected[0].flow.unwrap().source, ends[0]);
        let macs = "020000000001020000000002";
        for (link, header) in [
            (DataLink::ETHERNET, format!("{macs}{ether_type}")),
            (DataLink::ETHERNET, format!("{macs}81000005{ether_type}")),
            (DataLink::ETHERNET, format!("{macs}88a8000481000005{ether_type}")),
            (DataLink::LINUX_SLL, format!("0000000100060200000000010000{ether_type}")),
            (DataLink::LINUX_SLL2, format!("{ether_type}000000000002000100060200000000010000")),
            (DataLink::NULL, "02000000".into()),
            (DataLink::from(12), String::new()),
            (DataLink::from(14), String::new()),
            (DataLink::IPV4, String::new()),
            (DataLink::IPV6, String::new()),
            // Ethernet, with the flag and the length of a frame check sequence.
            (DataLink::from(0x2400_0001), format!("{macs}{ether_type}")),
        ] {
            // The trailer stands for Ethernet's padding and checksum.
            let frame = |(ip, _)| ([hex::decode(&header).unwrap(), ip, vec![0xfc; 6]].concat(), 0);
            let file = pcap(link, capture.datagrams().map(frame));
            assert_eq!(events(&file), expected, "{link:?} {header}");
        }
    }
}

#[test]
fn an_ip_length_of_zero_is_segmentation_offload() {
    let capture = Capture::sample();
    let offload = |(mut ip, _): (Vec<u8>, _)| {
        ip[2..4].fill(0);
        (ip, 0)
    };
    let file = pcap(DataLink::RAW, capture.datagrams().map(offload));
    assert_eq!(events(&file), capture.events());
}

#[test]
fn pcapng_in_either_byte_order_and_with_several_sections() {
    let capture = Capture::sample();
    let mut other = Capture::sample();
    other.ends[0].set_ip([192, 0, 2, 77].into());
    let first = pcapng(&capture, Endianness::Little);
    assert_eq!(events(&first), capture.events());
    let both = [first, pcapng(&other, Endianness::Big)].concat();
    assert_eq!(events(&both).len(), 8);
}

#[test]
fn a_file_cut_at_any_byte_gives_all_before_the_cut() {
    let capture = Capture::sample();
    let whole = capture.events();
    for file in [capture.pcap(), pcapng(&capture, Endianness::Little)] {
        let mut quiet_cuts = 0;
        for len in 5..file.len() {
            let mut found = events(&file[..len]);
            let cut = found.pop_if(|it| it.kind == Kind::Gap(Gap::CutOff));
            quiet_cuts += usize::from(cut.is_none());
            assert_eq!(found, whole[..found.len()]);
        }
        // Only a cut between two records goes unnoticed.
        assert!(quiet_cuts <= capture.packets.len() + 2, "{quiet_cuts}");
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    for (start, words) in [
        (&b""[..], "not a pcap or pcapng capture"),
        (b"# iwarp\n", "not a pcap or pcapng capture"),
        (b"snoop\0\0\0\0\0\0\x02", "snoop format is not supported: convert it with `editcap -F"),
        (b"GMBU\0\x02\x01\0", "Network Monitor 2"),
        (b"\xfd7zXZ\0", "xzcat"),
        (b"\x1f\x8b\x07\0\0\0\0\0\0\0", "invalid gzip header"),
    ] {
        assert!(failure(start).contains(words), "{}", failure(start));
    }
    let usb = pcap(DataLink::USB_LINUX, Capture::sample().datagrams());
    assert_eq!(failure(&usb[..]), "unsupported link type 189");
    let endless = [Capture::sample().pcap(), vec![0x7f; 16]].concat();
    assert!(failure(endless.chain(io::repeat(0))).contains("damaged after packet 9"));
}

#[test]
fn a_failed_report_stops_the_decoder() {
    let mut calls = 0;
    let result = decode(&Capture::sample().pcap()[..], |_| {
        calls += 1;
        Err(io::ErrorKind::BrokenPipe.into())
    });
    assert!(matches!((result, calls), (Err(Error::Write(_)), 1)));
}

#[test]
fn bytes_from_the_capture_are_escaped() {
    let lines = |data: &'static str| {
        let mut request = peer::request();
        request.private_data = data.into();
        Capture::startup(&request, &peer::reply_to(&request)).events()[0].to_string()
    };
    assert!(lines("\x1b[2J").ends_with("private data 1b5b324a"));
    assert!(lines("a\"b").ends_with(r#"private data "a\"b""#));
}

#[test]
fn too_many_connections_are_forgotten_and_not_hoarded() {
    // Each connection stops just short of the end of a large FPDU.
    let mut capture = Capture::plain();
    let wire = capture.encode(INITIATOR, Segment::send(vec![0; 64_000]), Flaws::default());
    capture.packet(INITIATOR, &wire[..64_000]);
    let packets = Vec::from_iter(capture.datagrams());
    let from_host = |host: u16| {
        packets.iter().zip(&capture.packets).map(move |((ip, _), packet)| {
            let mut ip = ip.clone();
            ip[12 + 4 * packet.side..][..2].copy_from_slice(&host.to_be_bytes());
            (ip, 0)
        })
    };
    let found = gaps(&events(&pcap(DataLink::RAW, (0..1200).flat_map(from_host))));
    let count = |gap| found.iter().filter(|&&it| it == gap).count();
    assert_eq!(count(Gap::Unfinished(64_000)), 1200);
    assert!((100..1000).contains(&count(Gap::Forgotten)));
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn a_corrupt_file_never_panics_or_prints_a_control_character(
        framing in any_framing(),
        next_generation in any::<bool>(),
        flips in vec(any::<(Index, u8)>(), 1..12),
    ) {
        let mut capture = Capture::open(framing);
        capture.stream(&[0, 30, 490, 5, 1], 97);
        capture.send(RESPONDER, Segment::send(b"pong"));
        capture.close();
        let mut file = if next_generation { pcapng(&capture, Endianness::Big) } else { capture.pcap() };
        for (at, bits) in flips {
            *at.get_mut(&mut file) ^= bits;
        }
        let mut text = String::new();
        let _ = decode(&file[..], |event: &Event| {
            text += &(event.to_string() + &serde_json::to_string(event)?);
            Ok(())
        });
        prop_assert!(text.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    }
}
