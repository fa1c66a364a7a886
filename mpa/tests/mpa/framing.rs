use iwarp_mpa::{Batch, Deframer, Error, Framer, Framing, MAX_ULPDU};
use iwarp_testkit::{hex, naive, pattern};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

const PLAIN: Framing = Framing { markers: false, crc: true };
const MARKED: Framing = Framing { markers: true, crc: true };
const MARKED_ONLY: Framing = Framing { markers: true, crc: false };

/// Frames `ulpdus` in one batch, each as a header and two pieces.
fn frame(framing: Framing, ulpdus: &[Vec<u8>]) -> Vec<u8> {
    let (mut framer, mut copied, mut wire) = (Framer::new(framing), Vec::new(), Vec::new());
    let mut batch = Batch::new(&mut copied);
    for ulpdu in ulpdus {
        let (header, payload) = ulpdu.split_at(ulpdu.len().min(14));
        let (left, right) = payload.split_at(payload.len() / 3);
        framer.frame(&mut batch, header, [left, right]);
    }
    batch.with_slices(|slices| slices.iter().for_each(|it| wire.extend_from_slice(it)));
    assert_eq!(wire.len(), batch.len());
    wire
}

/// Deframes `wire`, which arrives in reads of the lengths in `reads`, over and over.
fn deframe(framing: Framing, wire: &[u8], reads: &[usize]) -> Result<Vec<Vec<u8>>, Error> {
    let (mut deframer, mut scratch, mut ulpdus) = (Deframer::new(framing), Vec::new(), Vec::new());
    let (mut start, mut end, mut reads) = (0, 0, reads.iter().cycle());
    while end < wire.len() {
        end = wire.len().min(end + reads.next().unwrap());
        while let Some(fpdu) = deframer.peek(&wire[start..end], &mut scratch)? {
            ulpdus.push(fpdu.ulpdu.to_vec());
            deframer.advance(fpdu.wire_len);
            start += fpdu.wire_len;
        }
    }
    Ok(ulpdus)
}

/// The FPDUs of `ulpdus`, which the naive model and the deframer agree with.
#[track_caller]
fn agreed(framing: Framing, ulpdus: &[Vec<u8>], reads: &[usize]) -> Vec<u8> {
    let (wire, mut model) = (frame(framing, ulpdus), naive::Stream::new(framing));
    let expected: Vec<_> = ulpdus.iter().map(|ulpdu| model.frame(ulpdu)).collect();
    assert!(wire == expected.concat(), "framed wrongly");
    assert!(deframe(framing, &wire, reads).unwrap() == ulpdus, "deframed wrongly");
    wire
}

fn send(msn: u32, zeros: usize) -> Vec<u8> {
    [hex(&format!("4143 00000000 00000000 {msn:08x} 00000000")), vec![0; zeros]].concat()
}

#[test]
fn rfc_5044_figure_5() {
    let head = hex("00000000 002a 4143 00000000 00000000 00000001 00000000");
    assert_eq!(agreed(MARKED, &[send(1, 24)], &[1]), [head, vec![0; 24], hex("52239983")].concat());
}

#[test]
fn rfc_5044_figure_6() {
    let wire = agreed(MARKED, &[send(1, 464), send(2, 24)], &[1]);
    let head = hex("002a 4143 00000000 00000000 00000002 00000000 00000014");
    assert_eq!(wire[0x1ec..], [head, vec![0; 24], hex("84925898")].concat());
}

#[test]
fn rfc_5044_figure_4() {
    let wire = agreed(MARKED_ONLY, &[vec![0; 490], vec![0xaa; 16]], &[1]);
    assert_eq!(
        wire[500..],
        hex("0010 aaaa aaaaaaaa aaaaaaaa 0000000c aaaaaaaa aaaa 0000 00000000")
    );
}

/// RFC 5044 sections 4.3 and 4.4.
#[test]
fn markers_at_the_edges_of_an_fpdu() {
    // One that would follow the CRC waits for the next FPDU, and then reads zero.
    assert_eq!(agreed(MARKED, &[vec![1; 502]], &[1]).len(), 512);
    let wire = agreed(MARKED, &[vec![1; 502], vec![2; 600]], &[1]);
    assert_eq!(wire[512..520], hex("00000000 0258 0202"));
    // Pointers measure to the length field, not to the marker before it.
    assert_eq!(wire[1024..1028], 508u32.to_be_bytes());
    // One between pad and CRC is covered.
    let wire = agreed(MARKED, &[vec![1; 505]], &[1]);
    assert_eq!(wire[510..516], hex("01 00 000001fc"));
    assert_eq!(wire[516..], crc32c::crc32c(&wire[..516]).to_le_bytes());
}

#[test]
fn every_length_meets_a_marker_at_every_offset() {
    for first in (2..512).step_by(4) {
        for len in (0..8).chain(500..512) {
            agreed(MARKED, &[vec![1; first], pattern(1, len), vec![2]], &[509]);
        }
    }
}

#[test]
fn a_batch_with_more_payloads_than_it_can_borrow() {
    agreed(PLAIN, &vec![pattern(1, 7000); 70], &[100_000]);
}

#[test]
fn every_flipped_bit_is_caught() {
    for framing in [PLAIN, MARKED] {
        let wire = frame(framing, &[pattern(1, 521)]);
        for bit in 0..wire.len() * 8 {
            let mut wire = wire.clone();
            wire[bit / 8] ^= 1 << (bit % 8);
            // A length that has grown leaves the FPDU unfinished.
            let result = deframe(framing, &wire, &[600]);
            assert!(result == Err(Error::Crc) || bit < 48 && result == Ok(vec![]), "bit {bit}");
        }
    }
}

/// RFC 5044 sections 4.1 and 4.2.
#[test]
fn only_the_pointer_of_a_marker_is_checked() {
    let ulpdus = [pattern(1, 521)];
    for (what, at, bits, accepted) in [
        ("leading pointer", 3, 4, false),
        ("pointer", 515, 4, false),
        ("pointer's high byte", 514, 0x80, false),
        ("pointer's low bits", 515, 3, true),
        ("reserved half", 512, 0xff, true),
        ("pad", 531, 0xff, true),
        ("unused CRC field", 535, 0xff, true),
    ] {
        for framing in [MARKED, MARKED_ONLY] {
            let mut wire = frame(framing, &ulpdus);
            wire[at] ^= bits;
            if framing.crc {
                naive::seal(&mut wire);
            }
            let expected = accepted.then(|| ulpdus.to_vec()).ok_or(Error::Marker);
            assert_eq!(deframe(framing, &wire, &[7]), expected, "{what}");
        }
    }
}

/// RFC 5044 section 4.5.
#[test]
fn mulpdu() {
    for (emss, plain, marked) in [
        (1460, 1454, 1442),
        (1448, 1442, 1430),
        (515, 506, 498),
        (0, 128, 128),
        (1 << 20, MAX_ULPDU, MAX_ULPDU),
    ] {
        assert_eq!((PLAIN.mulpdu(emss), MARKED.mulpdu(emss)), (plain, marked));
    }
}

fn framing() -> impl Strategy<Value = Framing> {
    any::<(bool, bool)>().prop_map(|(markers, crc)| Framing { markers, crc })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5044), ..Default::default() })]

    #[test]
    fn any_sizes_and_splits_match_the_model(
        framing in framing(),
        lens in vec(prop_oneof![8 => 0..40usize, 8 => 0..5000usize, 1 => 0..=65535usize, 1 => Just(65535)], 1..8),
        reads in vec(prop_oneof![1..8usize, 1..3000usize], 1..8),
    ) {
        let ulpdus: Vec<_> = lens.iter().map(|&len| pattern(len as u64, len)).collect();
        agreed(framing, &ulpdus, &reads);
    }

    #[test]
    fn an_fpdu_of_mulpdu_fits_the_segment(framing in framing(), emss in 140..9000usize, word in 0..128usize) {
        let mut model = naive::Stream { framing, offset: word * 4 };
        prop_assert!(model.frame(&vec![0; framing.mulpdu(emss)]).len() <= emss);
    }
}
