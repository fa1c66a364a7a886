use iwarp_engine::port_mapper::{Kind, Message};

const LISTENER: u16 = 7174;

/// Any datagram for a listener that answers as the port mapper, as it is and with a lawful first byte
/// and length.
pub fn port_mapper(input: &[u8]) {
    check(input);
    let (choice, mut lawful) = (input.first().copied().unwrap_or(0), input.to_vec());
    lawful.resize(if choice & 0x80 == 0 { 48 } else { 64 }, 0);
    lawful[0] = choice & 0x30 | if choice & 1 == 0 { 4 } else { 6 };
    if choice & 0x40 != 0 {
        lawful[4..6].copy_from_slice(&LISTENER.to_be_bytes());
    }
    check(&lawful);
}

fn check(datagram: &[u8]) {
    let lawful = matches!(datagram.len(), 48 | 64) && matches!(datagram[0] & 0xcf, 4 | 6);
    let parsed = Message::parse(datagram);
    assert_eq!(parsed.is_some(), lawful);
    let Some(message) = parsed else { return };
    assert_eq!(Message::parse(&message.to_bytes()), parsed);

    let answer = message.answer(LISTENER);
    assert_eq!(answer.is_some(), datagram[0] & 0x30 == 0);
    let Some(answer) = answer else { return };
    assert!(answer.kind != Kind::Request && answer.answer(LISTENER).is_none());
    let mut expected = datagram[..48].to_vec();
    expected[0] |= if datagram[4..6] == LISTENER.to_be_bytes() { 0x10 } else { 0x30 };
    expected[1..4].fill(0);
    if datagram[0] == 4 {
        expected[20..32].fill(0);
        expected[36..].fill(0);
    }
    assert_eq!(answer.to_bytes(), expected);
}
