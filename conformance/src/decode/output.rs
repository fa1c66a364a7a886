//! The way from the decoder to its caller.

use std::io;
use std::time::Duration;

use super::error::Error;
use super::event::{Event, Flow, Kind, Stamp};
use super::summary::{Reason, Summary};

/// Counts events and hands them to the caller, until the caller fails.
pub(super) struct Output<'a> {
    report: Box<Callback<'a>>,
    failure: Option<io::Error>,
    failed: bool,
    start: Option<Duration>,
    summary: Summary,
}

type Callback<'a> = dyn FnMut(&Event) -> io::Result<()> + 'a;

impl<'a> Output<'a> {
    pub(super) fn new(report: Box<Callback<'a>>) -> Self {
        Self { report, failure: None, failed: false, start: None, summary: Summary::default() }
    }

    pub(super) fn count_packet(&mut self, stamp: Stamp, short: bool) {
        self.start.get_or_insert(stamp.time);
        self.summary.packets = stamp.packet;
        self.summary.short_packets += u64::from(short);
    }

    pub(super) fn count_undecoded(&mut self, reason: Reason, packets: u64) {
        self.summary.count_undecoded(reason, packets);
    }

    /// Gives a new connection its number.
    pub(super) fn count_connection(&mut self) -> u64 {
        self.summary.connections += 1;
        self.summary.connections
    }

    pub(super) fn report(&mut self, stamp: Stamp, flow: Option<Flow>, kind: Kind) {
        match kind {
            Kind::Frame(_) => {}
            Kind::Fpdu(_) => self.summary.fpdus += 1,
            Kind::Gap(gap) => self.summary.count_gap(gap),
            Kind::Violation(_) => self.summary.violations += 1,
        }
        if self.failed {
            return;
        }
        let event = Event {
            packet: stamp.packet,
            time: stamp.time.saturating_sub(self.start.unwrap_or_default()),
            flow,
            kind,
        };
        self.failure = (self.report)(&event).err();
        self.failed = self.failure.is_some();
    }

    /// Gives the caller's failure, once.
    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map(Error::Write).map_or(Ok(()), Err)
    }

    pub(super) fn summary(&self) -> Summary {
        self.summary
    }
}
