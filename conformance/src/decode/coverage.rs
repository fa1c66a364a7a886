//! Accounts for the bytes of a stream that belong to no FPDU found, and reports them as gaps.

use std::mem;

use super::event::{Gap, Stamp};
use super::window::{ORIGIN, Window};

pub(super) struct Coverage {
    /// The end of the last FPDU found.
    pub(super) covered: u64,
    /// Where the bytes after the last hole begin.
    pub(super) resumed: u64,
    /// Bytes that are passed over and not yet reported.
    pub(super) skipped: u64,
}

impl Coverage {
    pub(super) fn new() -> Self {
        Self { covered: ORIGIN, resumed: ORIGIN, skipped: 0 }
    }

    /// Notes that these bytes belong to an FPDU, and reports if the stream ends among them.
    pub(super) fn cover(
        &mut self,
        window: &Window,
        start: u64,
        end: u64,
        mut report: impl FnMut(Stamp, Gap),
    ) {
        self.covered = end;
        if end > window.end() && window.has_ended() && window.resumption(start).is_none() {
            report(window.stamp(end), Gap::Unfinished(window.end() - start));
        }
    }

    /// Lets go of the stream before `to`, and reports its holes.
    pub(super) fn pass(
        &mut self,
        window: &mut Window,
        to: u64,
        mut report: impl FnMut(Stamp, Gap),
    ) {
        loop {
            let (bytes, hole) = window.release(to);
            self.skipped += bytes.end.saturating_sub(bytes.start.max(self.covered));
            let Some((gap, stamp)) = hole else { return };
            self.resumed = bytes.end + gap.bytes().unwrap_or(0);
            self.report_skipped(stamp, &mut report);
            report(stamp, gap);
        }
    }

    /// Lets go of the stream before `to`, and reports every gap in it.
    pub(super) fn settle(
        &mut self,
        window: &mut Window,
        to: u64,
        mut report: impl FnMut(Stamp, Gap),
    ) {
        self.pass(window, to, &mut report);
        self.report_skipped(window.stamp(to), report);
    }

    fn report_skipped(&mut self, stamp: Stamp, mut report: impl FnMut(Stamp, Gap)) {
        if let skipped @ 1.. = mem::take(&mut self.skipped) {
            report(stamp, Gap::Skipped(skipped));
        }
    }
}
