use std::io::Read;

use etherparse::PacketBuilder;
use iwarp_conformance::decode::{Crc, Event, Kind, decode};
use iwarp_rdmap::{mpa::Framing, wire::Address};
use iwarp_testkit::{Segment, hex, naive, op};

use crate::dice::Dice;

/// The capture decoder against any file, and against a conversation that is split, repeated,
/// reordered and perhaps damaged. If it is not damaged, each FPDU must be shown.
pub fn capture(input: &[u8]) {
    let dice = &mut Dice::new(input);
    let pcapng = dice.any();
    let mut file = hex(if pcapng { PCAPNG } else { PCAP });
    if dice.rarely() {
        file.truncate(dice.upto(file.len()));
        file.extend_from_slice(dice.bytes(usize::MAX));
        // What a decompressor gives before an error may depend on the size of its reads.
        if !matches!(file[..], [0x1f, 0x8b, ..] | [0x28, 0xb5, ..]) {
            events(&file, 1 + input.len() % 9);
        }
        return;
    }
    dice.lawful = dice.any();
    let (packets, sent) = converse(dice);
    let mut joined = file.clone();
    append(&mut file, pcapng, &packets);
    if !dice.lawful {
        // The same again, from mid-connection on and in a tunnel.
        let rest = packets.iter().skip(input.len() % 8).map(|it| tunnel(it, input));
        append(&mut joined, pcapng, &Vec::from_iter(rest));
        events(&joined, 97);
    }
    let events = events(&file, 97);
    for (side, sent) in sent.into_iter().enumerate().filter(|_| dice.lawful) {
        let events =
            events.iter().filter(|it| it.flow.is_none_or(|flow| flow.source.port() == PORTS[side]));
        let shown = events.filter_map(|event| match &event.kind {
            Kind::Fpdu(fpdu) if matches!(fpdu.crc, Crc::Good | Crc::Off) => {
                Some(fpdu.ulpdu_len.into())
            }
            Kind::Frame(_) | Kind::Violation(_) => None,
            _ => panic!("in a whole capture: {event}"),
        });
        assert_eq!(shown.collect::<Vec<usize>>(), sent);
    }
}

/// File headers, big-endian, for raw IP.
const PCAP: &str = "a1b2c3d4 00020004 00000000 00000000 00040000 00000065";
const PCAPNG: &str = "0a0d0d0a 0000001c 1a2b3c4d 00010000 ffffffffffffffff 0000001c
                      00000001 00000014 00650000 00040000 00000014";
const PORTS: [u16; 2] = [40000, 7174];

fn append(file: &mut Vec<u8>, pcapng: bool, packets: &[Packet]) {
    for (packet, len) in packets {
        let [kept, len] = [packet.len(), *len].map(|it| it as u32);
        let padded = kept.next_multiple_of(4);
        let header: &[u32] =
            if pcapng { &[6, 32 + padded, 0, 0, 0, kept, len] } else { &[0, 0, kept, len] };
        file.extend(header.iter().flat_map(|it| it.to_be_bytes()));
        file.extend_from_slice(packet);
        if pcapng {
            file.resize(file.len().next_multiple_of(4), 0);
            file.extend((32 + padded).to_be_bytes());
        }
    }
}

/// `packet` in ERSPAN III, under headers of which `input` may spoil a byte.
fn tunnel((packet, len): &Packet, input: &[u8]) -> Packet {
    let ether_type = if packet.first().is_some_and(|it| it >> 4 == 6) { "86dd" } else { "0800" };
    let mut headers = hex(&format!(
        "45000000 00000000 402f0000 01010101 02020202 000022eb 20010001 00000000 00000000
         020000000001 020000000002 {ether_type}"
    ));
    if let [.., at, byte] = *input
        && let Some(spoiled) = headers.get_mut(usize::from(at))
    {
        *spoiled = byte;
    }
    ([&headers[..], packet].concat(), headers.len() + len)
}

/// What `file` decodes to, which is the same if it is read `chunk` bytes at a time.
fn events(file: &[u8], chunk: usize) -> Vec<Event> {
    let [whole, split] = [usize::MAX, chunk].map(|chunk| {
        let (mut events, mut result) = (Vec::new(), None);
        let heap = allocation_counter::measure(|| {
            result = Some(decode(Trickle(file, chunk), |event| {
                allocation_counter::opt_out(|| events.push(event.clone()));
                Ok(())
            }));
        });
        assert!(heap.bytes_max as usize <= (8 << 20) + 64 * file.len(), "{heap:?}");
        if let Some(Ok(summary)) = result {
            let count =
                |is: fn(&Kind) -> bool| events.iter().filter(|it| is(&it.kind)).count() as u64;
            assert_eq!(summary.fpdus, count(|it| matches!(it, Kind::Fpdu(_))));
            assert_eq!(summary.violations, count(|it| matches!(it, Kind::Violation(_))));
        }
        events
    });
    assert_eq!(whole, split);
    for event in &whole {
        assert!(!event.to_string().contains(char::is_control), "unescaped: {event:?}");
        serde_json::to_string(event).expect("JSON");
    }
    whole
}

struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = buffer.len().min(self.1);
        self.0.read(&mut buffer[..len])
    }
}

/// A captured packet, and its length on the wire.
type Packet = (Vec<u8>, usize);

/// The packets of one connection, and the length of each ULPDU in each direction.
fn converse(dice: &mut Dice<'_>) -> (Vec<Packet>, [Vec<usize>; 2]) {
    let mut tcp =
        Tcp { packets: Vec::new(), next: [dice.pick(&[0, u32::MAX - 30]), 5000], v6: dice.any() };
    let asks = [dice.framing(), dice.framing()];
    let crc = asks[0].crc || asks[1].crc;
    let mut streams = [1, 0].map(|peer| naive::Stream::new(Framing { crc, ..asks[peer] }));
    for side in 0..2 {
        tcp.packet(dice, side, Flag::Syn, &[]);
    }
    let revision = dice.pick(&[2, 1]);
    for (side, key) in [naive::REQUEST, naive::REPLY].into_iter().enumerate() {
        let flags =
            u8::from(asks[side].markers) << 7 | u8::from(asks[side].crc) << 6 | (revision - 1) << 4;
        let len = dice.upto(4);
        let private_data = [&dice.any::<[u8; 4]>(), dice.bytes(len)].concat();
        tcp.send(dice, side, naive::startup(key, flags, revision, &private_data));
    }
    let (mut sent, mut unsent, mut msns) = ([vec![], vec![]], [vec![], vec![]], [[1; 4]; 2]);
    while !dice.is_empty() {
        let side = dice.upto(1);
        // With no CRC, the decoder takes a bad header as a sign that it has lost its place.
        let ulpdu = ulpdu(dice, &mut msns[side], crc || !dice.lawful);
        sent[side].push(ulpdu.len());
        unsent[side].extend(streams[side].frame(&ulpdu));
        if dice.upto(3) < 3 {
            tcp.send(dice, side, std::mem::take(&mut unsent[side]));
        }
    }
    for (side, bytes) in unsent.into_iter().enumerate() {
        tcp.send(dice, side, bytes);
        tcp.packet(dice, side, Flag::Fin, &[]);
    }
    (tcp.packets, sent)
}

fn ulpdu(dice: &mut Dice<'_>, msns: &mut [u32; 4], any_header: bool) -> Vec<u8> {
    let (opcode, len) = (dice.upto(11 + usize::from(any_header)) as u8, dice.len().min(60_000));
    // Few values, so that responses match their requests.
    let at = Address {
        stag: iwarp_rdmap::ddp::Stag(dice.upto(2) as u32),
        offset: dice.pick(&[0, 8, u64::MAX - 3]),
    };
    let mut segment = match opcode {
        op::WRITE | op::READ_RESPONSE => Segment::tagged(opcode, at, &dice.buffer(len).bytes),
        op::READ => Segment::read(0, at, len as u32, at),
        op::ATOMIC => Segment::atomic(0, at.stag.0, at, dice.atomic()),
        op::ATOMIC_RESPONSE => Segment::atomic_response(0, at.stag.0, 0),
        12 => return dice.bytes(len).to_vec(),
        _ => Segment::untagged(opcode, 0, dice.bytes(len)),
    };
    segment.last = !dice.rarely();
    if let Some(queue) = segment.queue {
        segment.msn = msns[queue as usize];
        msns[queue as usize] += u32::from(segment.last);
    }
    let mut ulpdu = segment.emit();
    if any_header && dice.rarely() {
        let at = dice.upto(ulpdu.len().min(70) - 1);
        ulpdu[at] = dice.any();
    }
    ulpdu
}

struct Tcp {
    packets: Vec<Packet>,
    /// Each side's next sequence number.
    next: [u32; 2],
    v6: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Flag {
    Data,
    Syn,
    Fin,
    Reset,
}

impl Tcp {
    fn send(&mut self, dice: &mut Dice<'_>, side: usize, bytes: Vec<u8>) {
        let first = self.packets.len();
        let (head, tail) = bytes.split_at(dice.pick(&[0, 0, 1, 5, 19, 30]).min(bytes.len()));
        for payload in head.chunks(1448).chain(tail.chunks(1448)) {
            self.packet(dice, side, Flag::Data, payload);
        }
        match (dice.upto(7), &mut self.packets[first..]) {
            (6, [one, two, ..]) => std::mem::swap(one, two),
            (7, [_, ..]) => self.packets.extend_from_within(first..=first),
            _ => {}
        }
    }

    fn packet(&mut self, dice: &mut Dice<'_>, side: usize, mut flag: Flag, payload: &[u8]) {
        let fault = dice.fault().then(|| dice.upto(5));
        match fault {
            Some(0) => flag = dice.pick(&[Flag::Syn, Flag::Fin, Flag::Reset]),
            Some(1) => {
                self.next[side] =
                    self.next[side].wrapping_add(dice.pick(&[1, !0, 512, 1 << 30, 1 << 31]))
            }
            _ => {}
        }
        let [from, to] = [side, 1 - side].map(|it| it as u8 + 1);
        let ip = match self.v6 {
            true => PacketBuilder::ipv6([from; 16], [to; 16], 64),
            false => PacketBuilder::ipv4([from; 4], [to; 4], 64),
        };
        let tcp = ip.tcp(PORTS[side], PORTS[1 - side], self.next[side], 1000);
        let tcp = match flag {
            Flag::Syn if side == 0 => tcp.syn(),
            Flag::Syn => tcp.syn().ack(self.next[0]),
            Flag::Data => tcp.ack(self.next[1 - side]),
            Flag::Fin => tcp.fin().ack(self.next[1 - side]),
            Flag::Reset => tcp.rst(),
        };
        self.next[side] =
            self.next[side].wrapping_add(payload.len() as u32 + u32::from(flag != Flag::Data));
        let mut packet = Vec::new();
        tcp.write(&mut packet, payload).expect("a short packet");
        let len = packet.len();
        match fault {
            Some(2 | 3) => return,
            Some(4) => packet.truncate(dice.upto(len.min(255))),
            Some(5) => packet[dice.upto(len - 1)] = dice.any(),
            _ => {}
        }
        self.packets.push((packet, len));
    }
}
