//! One shadowed endpoint whose peer is the fuzzer.

use iwarp_rdmap::{
    Error, Outcome,
    ddp::{Access, Stag},
    mpa::{Framing, Revision},
};
use iwarp_testkit::{Segment, naive};

use crate::{dice::Dice, grants::Grants, oracle::Oracle};

pub(crate) struct Solo {
    pub(crate) oracle: Oracle,
    /// What the endpoint believes its peer has exposed.
    pub(crate) remote: Grants,
    /// The MSN of the peer's next message on each queue.
    pub(crate) msns: [u32; 4],
    stream: naive::Stream,
    /// What the peer has sent that has not reached the socket.
    wire: Vec<u8>,
    /// Whether the peer's FIN is behind that.
    pub(crate) fin: bool,
}

/// Plays `input` through `script` in whole reads and in small ones, and compares the two.
pub(crate) fn play(input: &[u8], script: fn(&mut Solo, &mut Dice<'_>)) {
    let run = |split: bool| -> (Vec<u8>, Vec<(u64, Outcome)>, Option<Error>) {
        let dice = &mut Dice::new(input);
        let chunk = dice.pick(&[1, 2, 3, 5, 19, 64, 511]);
        let mut solo = Solo::new(dice, if split { chunk } else { usize::MAX });
        script(&mut solo, dice);
        solo.read();
        let mut oracle = solo.oracle;
        oracle.flush();
        oracle.finish();
        (oracle.end.wire, oracle.log, oracle.end.conn.error().copied())
    };
    assert!(run(false) == run(true), "the split changed the result");
}

impl Solo {
    /// An endpoint in either role. Now and then its startup is left unfinished.
    fn new(dice: &mut Dice<'_>, chunk: usize) -> Self {
        let config = dice.config();
        let (ours, theirs) = (config.mpa, dice.framing());
        let flags = u8::from(theirs.markers) << 7 | u8::from(theirs.crc) << 6;
        let initiator = dice.any::<bool>();
        let rtr =
            if initiator { ours.rtr.bits() } else { dice.pick(&[0x4000, 0, 0x8000, 0x4000_0000]) };
        let word = u32::from(rtr != 0) << 31 | rtr | 3 << 16 | 3;
        let key = if initiator { naive::REPLY } else { naive::REQUEST };
        let frame = match ours.revision {
            Revision::One => naive::startup(key, flags, 1, b"hello"),
            Revision::Two => naive::startup(key, flags | 0x10, 2, &word.to_be_bytes()),
        };
        let msns = [config.first_msn; 4];
        let emss = dice.pick(&[1448, 128, 9000]);
        let mut oracle = Oracle::new(config, (!initiator).then_some(&frame), dice.rarely(), emss);
        oracle.chunk = chunk;
        oracle.flush();
        let wire = if initiator { frame } else { Vec::new() };
        let mut remote = Grants::default();
        remote.expose(Some(Stag(0xabcd_ef00)), vec![0; 3000], 0x8000, Access::all());
        let stream =
            naive::Stream::new(Framing { markers: ours.markers, crc: ours.crc || theirs.crc });
        let mut solo = Self { oracle, remote, msns, stream, wire, fin: false };
        if !dice.rarely() {
            solo.read();
            solo.oracle.go_ahead();
            solo.oracle.flush();
        }
        solo
    }

    /// Sends `ulpdu`, with the right markers and CRC.
    pub(crate) fn frame(&mut self, ulpdu: &[u8]) {
        let fpdu = self.stream.frame(ulpdu);
        self.put(&fpdu);
    }

    /// Sends `bytes` as they are.
    pub(crate) fn put(&mut self, bytes: &[u8]) {
        if !self.fin {
            self.wire.extend_from_slice(bytes);
        }
    }

    /// Gives `segment` the MSN that is due.
    pub(crate) fn number(&mut self, segment: &mut Segment) {
        if let Some(msn) = segment.queue.and_then(|queue| self.msns.get_mut(queue as usize)) {
            segment.msn = *msn;
            *msn = msn.wrapping_add(segment.last.into());
        }
    }

    /// Delivers what the peer has sent.
    pub(crate) fn read(&mut self) {
        self.oracle.socket.append(&mut self.wire);
        self.oracle.socket_fin = self.fin;
        self.oracle.read();
    }
}
