//! Compressed, rotated and joined files, and the corners of pcapng.

use std::io::{self, Write};

use iwarp_conformance::decode::{Gap, Reason, decode};
use niffler::{Format, Level};
use proptest::prelude::*;

use crate::capture::*;

fn compress(format: Format, bytes: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    niffler::get_writer(Box::new(&mut file), format, Level::One).unwrap().write_all(bytes).unwrap();
    file
}

/// The header of a pcap file, and each of its records.
fn records(capture: &Capture) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut header = capture.pcap();
    let mut rest = &header.split_off(24)[..];
    let next = |(ip, _): (Vec<u8>, _)| rest.split_off(..16 + ip.len()).unwrap().to_vec();
    (header, capture.datagrams().map(next).collect())
}

/// The two files that a rotation before packet `at` makes.
fn rotate(capture: &Capture, at: usize) -> [Vec<u8>; 2] {
    let (header, records) = records(capture);
    [&records[..at], &records[at..]].map(|it| [header.clone(), it.concat()].concat())
}

/// A little-endian pcapng block: some words, then data with its pad, then options.
fn block(kind: u32, words: &[u32], data: &[u8], options: &[(u16, &[u8])]) -> Vec<u8> {
    let mut body = Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    body.extend(data);
    for (code, value) in options {
        body.resize(body.len().next_multiple_of(4), 0);
        body.extend([&code.to_le_bytes(), &(value.len() as u16).to_le_bytes(), *value].concat());
    }
    body.resize(body.len().next_multiple_of(4), 0);
    let len = (body.len() as u32 + 12).to_le_bytes();
    [&kind.to_le_bytes()[..], &len, &body, &len].concat()
}

const LATIN_1: &[u8] = b"caf\xe9";

/// A pcapng file of raw IP in which no text is UTF-8. `packet` makes the block of each packet from
/// its bytes and its time in milliseconds.
fn pcapng(resolution: u8, packet: impl Fn(&[u8], u32) -> Vec<u8>) -> Vec<u8> {
    let texts = [1, 2, 3, 4].map(|code| (code, LATIN_1));
    let mut file = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0], &[], &texts);
    file.extend(block(1, &[101, 0], &[], &[texts[0], texts[1], (12, LATIN_1), (9, &[resolution])]));
    // A block of names that is malformed, and of no use anyway.
    file.extend(block(4, &[0xffff_0001], &[], &[]));
    for ((ip, _), millis) in Capture::sample().datagrams().zip(0..) {
        file.extend(packet(&ip, millis));
    }
    file
}

fn enhanced(ip: &[u8], ticks: u32) -> Vec<u8> {
    block(6, &[0, 0, ticks, ip.len() as u32, ip.len() as u32], ip, &[(1, LATIN_1)])
}

#[test]
fn pcapng_text_need_not_be_utf_8() {
    assert_eq!(events(&pcapng(3, enhanced)), Capture::sample().events());
}

#[test]
fn pcapng_with_binary_time_and_with_other_packet_blocks() {
    let expected = Capture::sample().events();
    assert_eq!(events(&pcapng(0x82, enhanced))[0].time.as_millis(), 500);
    let drops = 7 << 16;
    let obsolete = |ip: &[u8], ticks| {
        block(2, &[drops, 0, ticks, ip.len() as u32, ip.len() as u32], ip, &[(1, LATIN_1)])
    };
    assert_eq!(events(&pcapng(3, obsolete)), expected);
    let simple = pcapng(3, |ip, _| block(3, &[ip.len() as u32], ip, &[]));
    assert_eq!(fpdus(&events(&simple)), fpdus(&expected));
}

#[test]
fn a_malformed_packet_block_is_counted_and_passed() {
    let file = pcapng(3, |ip, ticks| match ticks {
        0 => block(6, &[0, 0, 0, 9999, 9999], ip, &[]),
        _ => enhanced(ip, ticks),
    });
    assert_eq!(undecoded(&file), [(Reason::Malformed, 1)]);
    assert_eq!(events(&file), Capture::sample().events());
}

#[test]
fn gzip_and_zstd_whole_or_cut_off() {
    let capture = Capture::sample();
    for format in [Format::Gzip, Format::Zstd] {
        let file = compress(format, &capture.pcap());
        assert_eq!(events(&file), capture.events());
        let second = &file[..file.len() - 1];
        assert_eq!(decode_files(&[[&file, second].concat()]).1.cut_off, 1);
    }
    let file = compress(Format::Gzip, &capture.pcap());
    assert_eq!(gaps(&events(&file[..file.len() - 1])), [Gap::CutOff]);
}

#[test]
fn files_out_of_order_or_repeated_are_all_decoded() {
    let capture = Capture::sample();
    let [first, second] = rotate(&capture, 5);
    assert_eq!(decode_files(&[&second, &first]).1.fpdus, 2);
    let (_, summary) = decode_files(&[capture.pcap().repeat(2)]);
    assert_eq!((summary.connections, summary.fpdus, summary.undecoded().count()), (2, 4, 0));
}

#[test]
fn files_of_different_formats_are_joined_or_refused() {
    let (pcap, pcapng) = (Capture::sample().pcap(), pcapng(3, enhanced));
    assert_eq!(decode_files(&[[&pcap[..], &pcapng, &pcap].concat()]).1.fpdus, 6);
    let gzip = compress(Format::Gzip, &pcap);
    for file in [[&pcap[..], &gzip].concat(), [&gzip[..], &pcap].concat()] {
        let result = decode(&file[..], |_| io::Result::Ok(()));
        assert!(result.is_err(), "{result:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn rotated_files_read_as_one_whether_named_or_joined(
        at in 0..=16usize,
        format in prop::sample::select(&[Format::No, Format::Gzip, Format::Zstd]),
    ) {
        let mut capture = Capture::plain();
        capture.stream(&[700, 30, 400], 100);
        let files = rotate(&capture, at).map(|it| compress(format, &it));
        prop_assert_eq!(decode_files(&files).0, capture.events());
        prop_assert_eq!(events(&files.concat()), capture.events());
    }
}
