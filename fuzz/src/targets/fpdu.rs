use iwarp_rdmap::{
    ddp::Source,
    mpa::{Batch, Deframer, Framer},
};
use iwarp_testkit::naive;

use crate::dice::Dice;

/// The framer and the deframer against the naive ones, on a stream that may then be damaged.
pub fn fpdu(input: &[u8]) {
    let dice = &mut Dice::new(input);
    let framing = dice.framing();
    let (mut framer, mut model) = (Framer::new(framing), naive::Stream::new(framing));
    let mut stream = Vec::new();
    let chunk = dice.len();
    while !dice.is_empty() && stream.len() < 100_000 {
        let len = if dice.rarely() { dice.upto(65535) } else { dice.len().min(65535) };
        let (ulpdu, header) = (dice.buffer(len), dice.upto(18).min(len));
        let (mut copied, mut fpdu) = (Vec::new(), Vec::new());
        let mut batch = Batch::new(&mut copied);
        let (head, payload) = (&ulpdu.bytes[..header], ulpdu.pieces(header..len));
        match dice.any() {
            true => framer.frame_copied(&mut batch, head, payload),
            false => framer.frame(&mut batch, head, payload),
        }
        batch.with_slices(|slices| slices.iter().for_each(|it| fpdu.extend_from_slice(it)));
        assert!(fpdu == model.frame(&ulpdu.bytes) && fpdu.len() == batch.len(), "framed wrongly");
        if dice.fault() {
            // The first or last bytes, or the next marker.
            let near = dice.pick(&[0, fpdu.len() - 8, stream.len().wrapping_neg() % 512]);
            let at = (near + dice.upto(7)) % fpdu.len();
            fpdu[at] ^= dice.any::<u8>();
            if dice.any() {
                naive::seal(&mut fpdu);
            }
        }
        stream.append(&mut fpdu);
        if dice.fault() {
            let len = dice.len();
            stream.extend_from_slice(dice.bytes(len));
        }
    }

    let (mut deframer, mut model) = (Deframer::new(framing), naive::Stream::new(framing));
    let (mut rest, mut scratch) = (&stream[..], Vec::new());
    loop {
        let expected = model.parse(rest);
        // Nothing is decided before the FPDU is whole, however it arrives.
        let whole = deframer.needed(rest);
        assert!(whole <= 66_100, "waits for {whole} bytes");
        for len in
            [0, 1, 2, 5, 6, chunk, whole - 1].into_iter().filter(|&len| len < whole.min(rest.len()))
        {
            assert_eq!(deframer.peek(&rest[..len], &mut scratch), Ok(None));
            assert!((len + 1..=whole).contains(&deframer.needed(&rest[..len])));
        }
        let found = deframer.peek(rest, &mut scratch).transpose();
        let found =
            found.map(|it| it.map(|it| (it.ulpdu.to_vec(), it.wire_len)).map_err(|it| it.code()));
        assert!(found == expected, "deframed wrongly");
        let Some(Ok((_, len))) = found else {
            return;
        };
        deframer.advance(len);
        rest = &rest[len..];
    }
}
