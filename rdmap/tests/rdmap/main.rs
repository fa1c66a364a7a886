//! The connection state machine, against a scripted peer and against itself.
//!
//! The model-based test of random mixes is the fuzz target `pair`, which `iwarp-fuzz` also runs as
//! a property test.

mod close;
mod faults;
mod memory;
mod operations;
mod peers;
mod startup;
mod wire;

use std::time::Duration;

use iwarp_rdmap::{Config, Operation, Outcome, Received, Refusal, Work, ddp::Stag, wire::Address};
use iwarp_testkit::{End, Script, Segment, hex, naive, op};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Some memory of a scripted peer's.
const REMOTE: Address = at(0xabcd, 0x100);

const fn at(stag: u32, offset: u64) -> Address {
    Address { stag: Stag(stag), offset }
}

fn plus(at: Address, by: u64) -> Address {
    Address { offset: at.offset.wrapping_add(by), ..at }
}

fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

/// A Request with `text` behind its key.
fn request(text: &str) -> Vec<u8> {
    [naive::REQUEST, &hex(text)].concat()
}

/// A Reply with `text` behind its key.
fn reply(text: &str) -> Vec<u8> {
    [naive::REPLY, &hex(text)].concat()
}

/// A released responder, with CRC on and an IRD and ORD of 2.
fn established(config: Config) -> Script {
    let mut end = Script::accepting(config, &request("50 02 0004 8002 8002"));
    end.send([&Segment::tagged(op::WRITE, at(1, 0), b"")]);
    end
}

fn send(msn: u32, payload: &[u8]) -> Segment {
    Segment::untagged(op::SEND, msn, payload)
}

/// The whole response to `read`.
fn answer(read: &Segment, payload: &[u8]) -> Segment {
    Segment::tagged(op::READ_RESPONSE, read.address(0), payload)
}

fn received(len: u32) -> Outcome {
    Outcome::Received(Received { len, ..Received::default() })
}

/// The payload of the Terminate that `end` sent last, before its FIN.
#[track_caller]
fn terminate(end: &End) -> &[u8] {
    let last = end.sent.last().expect("a Terminate");
    assert_eq!(*last, Segment::untagged(op::TERMINATE, 1, &last.payload));
    assert!(end.fin);
    &last.payload
}

#[track_caller]
fn cause(end: &End) -> String {
    end.conn.error().expect("a failure").to_string()
}

#[track_caller]
fn refusal(end: &mut End, operation: Operation, len: usize) -> Refusal {
    let refused = end.conn.post(Work::new(0, operation, vec![1; len].into())).unwrap_err();
    assert_eq!(refused.buffer.bytes.len(), len);
    refused.reason
}
