//! Follows the FPDUs of one direction, and keeps track of how sure their place is.

use super::blame::{Nesting, is_flanked};
use super::chain::{Goal, Link, PLAUSIBLE, PROOF};
use super::coverage::Coverage;
use super::event::{Crc, Gap, Stamp};
use super::extent::{Extent, Layout, MAX_FPDU, Raw, WORD};
use super::search::Search;
use super::trial::{Finding, Trial, Verdict};
use super::window::{Absent, ORIGIN, Window};

pub(super) struct Scanner {
    pub(super) window: Window,
    known: Known,
    /// The layouts that the FPDUs so far allow. Empty if they have told nothing.
    layouts: Vec<Layout>,
    /// Whether CRC is on, by the startup or by a CRC that matched.
    crc: Option<bool>,
    /// The start of the next FPDU, or in a search the next offset to try as a length field.
    at: u64,
    place: Place,
    /// The FPDU before `at` was not sound, so its length may be wrong.
    is_doubtful: bool,
    nesting: Nesting,
    /// The last layout under which a whole FPDU held the markers that it should.
    confirmed: Option<Layout>,
    /// The search has come upon FPDUs that were only data.
    carries_fpdus: bool,
    search: Search,
    trial: Option<Trial>,
    /// The last FPDU that a trial found.
    previous: Option<Link>,
    coverage: Coverage,
}

/// What the startup frames in the capture say about a stream.
#[derive(Clone, Copy, Default)]
pub(super) struct Known {
    pub(super) markers: Option<bool>,
    pub(super) crc: Option<bool>,
    /// The window starts right after the sender's frame.
    pub(super) origin: bool,
}

pub(super) enum Found<'a> {
    Fpdu {
        raw: &'a Raw<'a>,
        /// The capture proves that this is an FPDU, so its faults are its sender's.
        is_proven: bool,
    },
    Gap(Gap),
}

pub(super) type Sink<'a> = dyn FnMut(Stamp, Found<'_>) + 'a;

/// Why an FPDU should start at `at`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// The lengths lead here from a whole startup.
    Anchored,
    /// They lead here from FPDUs that have earned so many points.
    Inferred(u32),
    Searching,
}

enum Outcome {
    Taken,
    /// It is faulty, and nothing proves that it is an FPDU.
    Dismissed,
}

/// Nothing more can be done until more of the stream comes.
struct Stalled;

impl Scanner {
    pub(super) fn new(window: Window, known: Known) -> Self {
        let place = match known {
            Known { origin: true, markers: Some(_), crc: Some(_) } => Place::Anchored,
            Known { origin: true, .. } => Place::Inferred(PLAUSIBLE),
            Known { origin: false, .. } => Place::Searching,
        };
        let mut scanner = Self {
            window,
            known,
            layouts: Vec::new(),
            crc: known.crc,
            at: ORIGIN,
            place,
            is_doubtful: false,
            nesting: Nesting::RuledOut,
            confirmed: None,
            carries_fpdus: false,
            search: Search::new(),
            trial: None,
            previous: None,
            coverage: Coverage::new(),
        };
        if place == Place::Anchored {
            scanner.layouts = scanner.possible_layouts();
        }
        scanner
    }

    /// Reports all that the bytes in the window decide. `is_iwarp` if the connection is known to be.
    pub(super) fn run(&mut self, is_iwarp: bool, sink: &mut Sink<'_>) {
        let mut scratch = Vec::new();
        loop {
            let is_proven = matches!(self.place, Place::Anchored | Place::Inferred(PROOF..));
            let step = match self.layouts[..] {
                [layout] if is_proven => self.follow(layout, &mut scratch, sink),
                _ if is_iwarp || self.coverage.covered > ORIGIN => {
                    self.try_next(Goal::Locate, &mut scratch, sink)
                }
                _ if self.carries_fpdus => self.try_next(Goal::Distinguish, &mut scratch, sink),
                _ => self.try_next(Goal::Recognise, &mut scratch, sink),
            };
            if step.is_err() {
                break;
            }
        }
        if self.window.has_ended() {
            return self.coverage.settle(&mut self.window, u64::MAX, gaps(sink));
        }
        // A marker may lie before the next candidate.
        let kept = if self.place == Place::Searching { WORD } else { 0 };
        self.coverage.pass(&mut self.window, self.at - kept, gaps(sink));
    }

    /// Whether a search has passed more bytes in a row than can lie between two FPDUs.
    pub(super) fn is_fruitless(&self) -> bool {
        self.at.saturating_sub(self.coverage.resumed.max(self.coverage.covered)) > 2 * MAX_FPDU
    }

    /// The bytes of a fruitless search that no [`Gap::Skipped`] has counted yet.
    pub(super) fn unreported(&self) -> u64 {
        self.coverage.skipped + self.window.run(self.at - WORD).len() as u64
    }

    /// The heap memory in use, with the scanner's own.
    pub(super) fn memory(&self) -> usize {
        size_of::<Self>()
            + self.window.memory()
            + self.layouts.capacity() * size_of::<Layout>()
            + self.trial.as_ref().map_or(0, Trial::memory)
    }

    /// Takes the next FPDU of a stream whose place and layout are proven.
    fn follow(
        &mut self,
        layout: Layout,
        scratch: &mut Vec<u8>,
        sink: &mut Sink<'_>,
    ) -> Result<(), Stalled> {
        let Some(extent) = arrived(Extent::read(&self.window, layout, self.at))? else {
            let left = self.window.end().saturating_sub(self.at);
            if left > 0 && self.window.resumption(self.at).is_none() {
                self.coverage.cover(&self.window, self.at, u64::MAX, gaps(sink));
            }
            self.place = Place::Searching;
            return Ok(());
        };
        if self.is_doubtful {
            if arrived(extent.header(&self.window))?.flatten().is_none() {
                self.lose_place();
                return Ok(());
            }
            self.is_doubtful = false;
        }
        if self.crc.is_none()
            && !extent.has_zero_crc(&self.window)
            && extent.has_good_crc(&self.window)
        {
            self.crc = Some(true);
        }
        self.take(&extent, true, scratch, sink).map(drop)
    }

    /// Puts the next offset on trial, and takes the FPDU there if it passes.
    fn try_next(
        &mut self,
        goal: Goal,
        scratch: &mut Vec<u8>,
        sink: &mut Sink<'_>,
    ) -> Result<(), Stalled> {
        let Some(trial) = &mut self.trial else {
            return self.open_trial();
        };
        match trial.poll(&self.window, self.crc, goal) {
            Verdict::Pending => return Err(Stalled),
            Verdict::Found(finding) => self.accept(finding, scratch, sink)?,
            Verdict::Refuted { work, is_data } if self.place == Place::Searching => {
                self.carries_fpdus |= is_data;
                self.search.charge(work);
                self.at += 1;
            }
            // A hole says nothing against what is inferred.
            Verdict::Refuted { .. } if self.window.get(self.at, 32) == Err(Absent::Lost) => {
                self.place = Place::Searching;
            }
            Verdict::Refuted { .. } => self.lose_place(),
        }
        self.trial = None;
        Ok(())
    }

    fn open_trial(&mut self) -> Result<(), Stalled> {
        if self.place != Place::Searching {
            let previous = self.previous.filter(|it| it.extent.end == self.at);
            self.trial = Some(Trial::expected(self.at, previous, self.possible_layouts()));
            return Ok(());
        }
        let found = self.search.next(&self.window, self.at);
        let (Ok(at) | Err(at)) = found;
        self.at = at;
        if at.saturating_sub(self.coverage.covered) > 2 * MAX_FPDU {
            self.forget_inference();
        }
        match found {
            Ok(_) if self.known.origin && at % WORD != 0 => self.at += 1,
            Ok(_) => self.trial = Some(Trial::candidate(&self.window, at, self.possible_layouts())),
            Err(_) => self.at = self.window.resumption(at).ok_or(Stalled)?,
        }
        Ok(())
    }

    fn accept(
        &mut self,
        finding: Finding,
        scratch: &mut Vec<u8>,
        sink: &mut Sink<'_>,
    ) -> Result<(), Stalled> {
        let Finding { link: link @ Link { extent, points, .. }, is_unanimous, .. } = finding;
        // The points of later FPDUs do not count: data that looks like a header can lead to true ones.
        let earned = match self.place {
            _ if !is_unanimous => 0,
            Place::Inferred(earned) => (earned + points.max(1)).min(PROOF),
            _ => points.min(PROOF),
        };
        let is_placed = earned == PROOF;
        if finding.has_good_crc {
            self.crc = Some(true);
        }
        let Outcome::Taken = self.take(&extent, is_placed, scratch, sink)? else { return Ok(()) };
        self.previous = Some(link);
        if is_placed {
            self.layouts = finding.layouts;
        }
        if is_placed || finding.is_followed || extent.wire(&self.window).is_ok() {
            self.place = Place::Inferred(earned);
        } else {
            // Nothing vouches for its length, which must not hide what follows.
            (self.at, self.place) = (extent.field() + WORD, Place::Searching);
        }
        Ok(())
    }

    /// Reports the FPDU in `extent` and moves past it. `is_placed` if its start is proven.
    fn take(
        &mut self,
        extent: &Extent,
        is_placed: bool,
        scratch: &mut Vec<u8>,
        sink: &mut Sink<'_>,
    ) -> Result<Outcome, Stalled> {
        if self.place != Place::Anchored && self.window.awaits(extent.end) {
            return Err(Stalled);
        }
        if self.place == Place::Searching {
            self.nesting = Nesting::Possible { since: extent.start, filled: None };
        }
        // Gaps before it come first.
        if self.place == Place::Searching || self.window.has_hole() {
            self.coverage.settle(&mut self.window, extent.start, gaps(sink));
        }
        let window = &self.window;
        if let Some(raw) = arrived(extent.open(window, self.crc == Some(true), scratch))? {
            let is_sound = raw.is_sound();
            // If a CRC in a payload gave the idea that CRC is on, only a whole FPDU shows that up.
            if is_sound && (raw.crc != Crc::Unchecked || self.crc == self.known.crc) {
                self.nesting.note(extent, window);
            }
            // A leading marker is only a zero word, which confirms nothing.
            let has_marker = raw.markers > usize::from(extent.field() != extent.start);
            if is_sound && has_marker && raw.crc != Crc::Unchecked {
                self.confirmed = Some(extent.layout);
            }
            let is_proven = self.place == Place::Anchored
                || is_sound && raw.crc == Crc::Good
                || is_placed
                    && self.nesting == Nesting::RuledOut
                    && (is_sound || raw.markers == 0 || self.confirmed == Some(extent.layout))
                    && is_flanked(extent, is_sound, window).ok_or(Stalled)?;
            if !is_sound && !is_proven {
                self.at += u64::from(self.place == Place::Searching);
                self.lose_place();
                return Ok(Outcome::Dismissed);
            }
            let stamp = window.stamp(extent.field() + extent.captured(window).len() as u64);
            sink(stamp, Found::Fpdu { raw: &raw, is_proven });
            self.is_doubtful = !is_sound;
        }
        self.coverage.cover(window, extent.start, extent.end, gaps(sink));
        self.at = extent.end;
        Ok(Outcome::Taken)
    }

    /// Starts a search, because no FPDU is where one should be.
    fn lose_place(&mut self) {
        (self.place, self.is_doubtful) = (Place::Searching, false);
        self.forget_inference();
    }

    fn forget_inference(&mut self) {
        self.layouts.clear();
        self.crc = self.known.crc;
    }

    fn possible_layouts(&self) -> Vec<Layout> {
        if !self.layouts.is_empty() {
            return self.layouts.clone();
        }
        let Known { markers, origin, .. } = self.known;
        let mut layouts = Vec::from_iter((markers != Some(true)).then_some(Layout::Unmarked));
        match markers {
            Some(false) => {}
            _ if origin => layouts.push(Layout::Marked(ORIGIN)),
            _ => layouts.extend(Layout::all_marked(self.at)),
        }
        layouts
    }
}

fn gaps(sink: &mut Sink<'_>) -> impl FnMut(Stamp, Gap) {
    |stamp, gap| sink(stamp, Found::Gap(gap))
}

/// What was read, or `None` if it is lost.
fn arrived<T>(read: Result<T, Absent>) -> Result<Option<T>, Stalled> {
    match read {
        Ok(value) => Ok(Some(value)),
        Err(Absent::Lost) => Ok(None),
        Err(Absent::Pending) => Err(Stalled),
    }
}
