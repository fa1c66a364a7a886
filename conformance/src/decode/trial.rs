//! Decides whether an FPDU starts at some offset, and under which layout of markers.

use super::chain::{Chain, Goal, Link, PLAUSIBLE, PROOF, State};
use super::extent::Layout;
use super::window::Window;

/// One chain for each layout that the stream may have.
pub(super) struct Trial {
    chains: Vec<Chain>,
    /// The length of an earlier FPDU led here, and not a search.
    is_expected: bool,
}

pub(super) enum Verdict {
    Pending,
    /// No FPDU of this stream starts here.
    Refuted {
        /// What it cost to learn that, in bytes read.
        work: u64,
        /// FPDUs do start here, but they break off, so they are data.
        is_data: bool,
    },
    Found(Finding),
}

pub(super) struct Finding {
    pub(super) link: Link,
    /// A lawful header follows it.
    pub(super) is_followed: bool,
    pub(super) has_good_crc: bool,
    /// The layouts that remain possible if this is an FPDU.
    pub(super) layouts: Vec<Layout>,
    /// It reads the same in each of them.
    pub(super) is_unanimous: bool,
}

impl Trial {
    /// A trial of the offset at which the FPDU before ends.
    pub(super) fn expected(start: u64, previous: Option<Link>, layouts: Vec<Layout>) -> Self {
        let chains = layouts.into_iter().map(|layout| Chain::new(layout, start, previous));
        Self { chains: chains.collect(), is_expected: true }
    }

    /// A trial of what looks like a length field.
    pub(super) fn candidate(window: &Window, field: u64, mut layouts: Vec<Layout>) -> Self {
        let bytes = window.run(field);
        layouts.retain(|layout| !layout.is_refuted_by(field, bytes));
        let chain = |layout: Layout| Some(Chain::new(layout, layout.start_of(field)?, None));
        Self { chains: layouts.into_iter().filter_map(chain).collect(), is_expected: false }
    }

    pub(super) fn poll(&mut self, window: &Window, crc: Option<bool>, goal: Goal) -> Verdict {
        for chain in &mut self.chains {
            chain.advance(window, crc, goal);
        }
        // Of equals, the first wins: no markers, unless they show.
        let passed = self.chains.iter().rev().filter_map(|chain| Some((chain, chain.first?)));
        let best = passed
            .filter(|(chain, first)| self.suffices(chain, first, window, crc, goal))
            .max_by_key(|(chain, first)| {
                let points = chain.points.min(PROOF);
                // A marker settles a tie, unless it makes the FPDU run past the end of the stream.
                let has_marker = first.marker.is_some() && first.extent.end <= window.end();
                let is_whole = first.crc.is_some();
                (chain.state != State::Broken, points, first.points, has_marker, is_whole)
            });
        let Some((best, first)) = best else {
            return match self.chains.iter().any(|chain| chain.state == State::Open) {
                true => Verdict::Pending,
                false => Verdict::Refuted {
                    work: self.chains.iter().map(|chain| chain.work).sum(),
                    is_data: self
                        .chains
                        .iter()
                        .any(|chain| chain.first.is_some_and(|it| it.crc == Some(true))),
                },
            };
        };

        let (mut layouts, mut is_unanimous) = (Vec::new(), true);
        for chain in &self.chains {
            if chain
                .first
                .is_none_or(|it| (it.extent.end, it.marker) != (first.extent.end, first.marker))
            {
                let is_outweighed =
                    chain.first.is_some() && chain.points < PROOF && best.points >= PROOF;
                match chain.state {
                    _ if first.crc == Some(true) => continue,
                    State::Open => return Verdict::Pending,
                    State::Closed if !is_outweighed => is_unanimous = false,
                    State::Closed | State::Broken => continue,
                }
            }
            layouts.push(chain.layout);
        }
        Verdict::Found(Finding {
            link: first,
            is_followed: best.is_followed,
            has_good_crc: best.has_good_crc,
            layouts,
            is_unanimous,
        })
    }

    /// The heap memory in use.
    pub(super) fn memory(&self) -> usize {
        self.chains.capacity() * size_of::<Chain>()
    }

    fn suffices(
        &self,
        chain: &Chain,
        first: &Link,
        window: &Window,
        crc: Option<bool>,
        goal: Goal,
    ) -> bool {
        if self.is_expected {
            return true;
        }
        // Data can look like a header whose length happens to lead to a true one.
        if first.crc == Some(false) && (crc == Some(true) || chain.has_good_crc) {
            return false;
        }
        match (goal, chain.state) {
            (Goal::Recognise, state) => state == State::Closed && chain.points >= PROOF,
            (Goal::Distinguish, _) => chain.is_long() && chain.points >= PROOF,
            (Goal::Locate, State::Broken) => chain.points >= PROOF,
            // With a short snap length no FPDU is whole, but many open a packet.
            (Goal::Locate, _) if first.crc.is_none() && window.is_boundary(first.extent.start) => {
                chain.points > 0
            }
            (Goal::Locate, _) => chain.points >= PLAUSIBLE,
        }
    }
}
