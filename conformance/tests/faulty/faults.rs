//! The kinds of bug that the table is made of.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use iwarp_conformance::peer::{
    Enhanced, Frame,
    Opcode::{self, AtomicRequest, ReadResponse, Send, Terminate},
    Segment,
};

use crate::relay::{
    self, Fate,
    Hook::{self, Gets, Mends, Rejects, Sends, When},
    Impulse, REFUSAL, State, Unit,
};

pub(crate) struct Fault {
    pub(crate) hooks: Vec<Hook>,
    /// Part of what the failure must say was expected or came.
    pub(crate) reason: String,
    /// A plain connection must still work. Checked where the reason says only "refused".
    pub(crate) narrow: bool,
    /// The failure is that nothing comes, so it takes a whole timeout.
    pub(crate) silent: bool,
}

pub(crate) const CARRIED_ON: &str = "the target carried on";
pub(crate) const MEMORY: &str = "memory to hold";
pub(crate) const BUFFER: &str = "the buffer to hold";

type Test = fn(&Unit<'_>) -> bool;
type Act = fn(&mut Unit<'_>);

pub(crate) fn fault(hook: Hook, reason: &str) -> Fault {
    Fault { hooks: vec![hook], reason: reason.to_owned(), narrow: false, silent: false }
}

pub(crate) fn silent(fault: Fault) -> Fault {
    Fault { silent: true, ..fault }
}

pub(crate) fn sends(test: Test, act: Act, reason: &str) -> Fault {
    fault(relay::sends(test, act), reason)
}

pub(crate) fn gets(test: Test, act: Act, reason: &str) -> Fault {
    fault(relay::gets(test, act), reason)
}

/// Refuses a lawful FPDU.
pub(crate) fn chokes(test: Test) -> Fault {
    Fault { narrow: true, ..gets(test, refuse, &REFUSAL.to_string()) }
}

/// Refuses a lawful startup frame.
pub(crate) fn rejects(test: fn(&Frame) -> bool) -> Fault {
    Fault { narrow: true, ..fault(Rejects(test), "got: a TCP close") }
}

/// Overlooks what is wrong with a startup frame.
pub(crate) fn mends(mend: fn(&mut Vec<u8>, &[u8; 16])) -> Fault {
    fault(Mends(mend), CARRIED_ON)
}

/// Takes a startup frame for what `mend` makes of it, and then cannot work with the peer.
pub(crate) fn stumbles(mend: fn(&mut Frame)) -> Fault {
    let mut fault = gets(|u| u.is(Send), refuse, &REFUSAL.to_string());
    fault.hooks.push(Hook::Hears(mend));
    fault
}

/// Speaks too soon.
pub(crate) fn blurts(test: fn(&State) -> bool) -> Fault {
    fault(When(test, Impulse::Blurt), "silence until")
}

/// Lets held work go too soon.
pub(crate) fn releases(test: fn(&State) -> bool) -> Fault {
    fault(When(test, Impulse::Release), "silence until")
}

pub(crate) fn terminates(act: Act, reason: &str) -> Fault {
    sends(|u| u.is(Terminate), act, reason)
}

/// Has the wrong number for one error.
pub(crate) fn miscodes(code: &'static str) -> Fault {
    on_code(code, |u| u.segment.payload[1] = 0xfe, &format!("{}fe", &code[..4]))
}

/// Just closes on one error.
pub(crate) fn omits(code: &'static str) -> Fault {
    on_code(code, close, "a TCP close and no Terminate")
}

pub(crate) fn on_code(code: &'static str, act: Act, reason: &str) -> Fault {
    let has_code = move |it: &[u8]| format!("{}/{}/{:02x}", it[0] >> 4, it[0] & 0xf, it[1]) == code;
    let hook = move |u: &mut Unit<'_>| {
        if u.is(Terminate) && has_code(&u.segment.payload) {
            act(u);
        }
    };
    fault(Sends(Box::new(hook)), reason)
}

pub(crate) fn miscomputes(act: Act) -> Fault {
    gets(|u| u.is(AtomicRequest), act, MEMORY)
}

/// Shows the suite STags 0, 1, 2 and so on, in a server's Read or a client's advertisement.
pub(crate) fn counts_stags_up() -> Fault {
    let show = |u: &mut Unit<'_>| {
        let (at, stag) = (if u.is(Send) { 8 } else { 0 }, u.state.index as u32);
        u.segment.payload[at..at + 4].copy_from_slice(&stag.to_be_bytes());
    };
    let restore = |u: &mut Unit<'_>| {
        u.segment.stag = u.sent().and_then(Segment::as_read_request).unwrap().sink.stag;
    };
    let mut fault = sends(|u| u.is(Send) || u.reads(|it| it.len > 0), show, "00000003, 00000004");
    fault.hooks.extend(gets(|u| u.is(ReadResponse) && u.len() > 0, restore, "").hooks);
    fault
}

/// Fails every connection once one has had an error.
pub(crate) fn shares_errors() -> Fault {
    let broken = Arc::new(AtomicBool::new(false));
    let seen = broken.clone();
    let note = move |u: &mut Unit<'_>| _ = seen.fetch_or(u.is(Terminate), Ordering::SeqCst);
    let mut fault = fault(Sends(Box::new(note)), &REFUSAL.to_string());
    fault.hooks.push(Gets(Box::new(move |u| {
        if broken.load(Ordering::SeqCst) {
            refuse(u)
        }
    })));
    fault
}

pub(crate) fn lose(u: &mut Unit<'_>) {
    u.fate = Fate::Drop;
}

pub(crate) fn delay(u: &mut Unit<'_>) {
    u.fate = Fate::Delay;
}

pub(crate) fn refuse(u: &mut Unit<'_>) {
    u.fate = Fate::Refuse;
}

pub(crate) fn close(u: &mut Unit<'_>) {
    u.fate = Fate::Close;
}

pub(crate) fn spoil_crc(u: &mut Unit<'_>) {
    u.flaws.crc = 1;
}

pub(crate) fn spoil_marker(u: &mut Unit<'_>) {
    u.flaws.marker = 4;
}

/// Packs a Terminate's bit fields as Linux siw does on a little-endian host.
pub(crate) fn mirror(payload: &mut [u8]) {
    (payload[0], payload[2]) = (payload[0].rotate_left(4), payload[2].reverse_bits());
}

pub(crate) fn heard(state: &State) -> &Frame {
    state.suite.frame.as_ref().unwrap()
}

pub(crate) fn word(frame: &Frame) -> Enhanced {
    frame.enhanced.unwrap()
}

pub(crate) fn edit(frame: &mut Frame) -> &mut Enhanced {
    frame.enhanced.as_mut().unwrap()
}

/// Whether the last thing that the suite sent is `len` bytes of a message that goes on.
pub(crate) fn unfinished(state: &State, opcode: Opcode, len: usize) -> bool {
    let last = state.suite.segments.last();
    last.is_some_and(|it| it.is(opcode) && !it.last && it.payload.len() == len)
}

type Read = iwarp_conformance::peer::ReadRequest;

impl Unit<'_> {
    pub(crate) fn is(&self, opcode: Opcode) -> bool {
        self.segment.is(opcode)
    }

    pub(crate) fn len(&self) -> usize {
        self.segment.payload.len()
    }

    /// The last segment that the target got before this one.
    pub(crate) fn got(&self) -> Option<&Segment> {
        self.state.suite.segments.last()
    }

    /// The last segment that it sent before this one.
    pub(crate) fn sent(&self) -> Option<&Segment> {
        self.state.stack.segments.last()
    }

    /// Whether more came in the same write.
    pub(crate) fn is_followed(&self) -> bool {
        !self.state.suite.pending.is_empty()
    }

    pub(crate) fn goes_back(&self) -> bool {
        self.got().is_some_and(|it| !it.last && it.offset > self.segment.offset)
    }

    pub(crate) fn has_marker(&self, place: impl Fn(usize) -> bool) -> bool {
        self.fpdu.markers.iter().any(|it| place(it.at))
    }

    pub(crate) fn reads(&self, test: fn(Read) -> bool) -> bool {
        self.segment.as_read_request().is_some_and(test)
    }

    pub(crate) fn last_read(&self, len: u32) -> bool {
        self.got().and_then(Segment::as_read_request).is_some_and(|it| it.len == len)
    }

    pub(crate) fn change_read(&mut self, change: fn(&mut Read)) {
        let mut request = self.segment.as_read_request().unwrap();
        change(&mut request);
        self.segment.payload = request.emit().into();
    }
}
