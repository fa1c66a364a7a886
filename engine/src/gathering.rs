//! Which posts wait to share a system call.
//!
//! **The rule.** A lone post leaves at once. Posts gather only while earlier work is still in the
//! application's hands: it has made or been given more than a few since it last found its queue empty,
//! and it was active a moment ago. They leave when it next polls, with a later post once they have
//! waited a while, or else when [the worker takes over](crate::progress).
//!
//! What has gathered is then written in batches, and a steady stream of it shares TCP segments too.

use std::time::{Duration, Instant};

use iwarp_rdmap::{BatchLimits, Rest, Taken};

use crate::{activity::Activity, progress::PROMPT, tuning::Optimisation};

/// With more posts and completions than this on its hands, the application is streaming.
const LONE_POSTS: usize = 4;

/// The same for tasks, whose turn comes as soon as they have all run: one result, and the post that it leads to.
const LONE_POSTS_OF_TASKS: usize = 2;

/// A post takes along those that have waited this long.
const LONGEST_WAIT: Duration = Duration::from_micros(50);

/// Gathered posts look at the clock ever more rarely, but at least this often.
const POSTS_PER_CLOCK_READ: u32 = 64;

/// What one write may grow to. That bounds what is copied aside when TCP takes only a part, and what
/// is copied is still in cache when the kernel takes it.
const BATCH: usize = 256 * 1024;

/// Once TCP has kept up for longer than any usual send buffer lasts, the system calls are what costs,
/// and borrowed payloads may fill a write to this.
const LONG_BATCH: usize = 1 << 20;
const KEPT_UP: usize = 8 << 20;

/// A segment costs far more than a system call. So a stream of at least this many gathered posts at a
/// time shares segments, over at most [`MAX_CORKED`] writes.
const STREAM_POSTS: usize = 16;
const MAX_CORKED: u8 = 6;

/// What follows a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Post {
    /// A completion, which brings the application back.
    Signalled,
    /// Nothing, if it succeeds.
    Unsignalled,
    /// The other tasks that were woken with this one, and then a turn.
    Awaited,
    /// The rest of its list, and then a flush.
    Listed,
}

/// What becomes of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// It leaves now, with any that have gathered.
    Send,
    /// It is the first to wait.
    Gather,
    /// It waits with others.
    Join,
}

/// One queue pair's part of the rule.
#[derive(Debug, Default)]
pub(crate) struct Gathering {
    /// Since when posts have been waiting for the next turn, and how many.
    since: Option<Instant>,
    gathered: u32,
    /// The posts and completions since `turn`.
    in_hand: usize,
    turn: u32,
}

/// One byte stream's part of the rule.
#[derive(Debug, Default)]
pub(crate) struct Batching {
    /// The bytes that TCP has taken since it last had too little room.
    unhindered: usize,
    /// How many writes in a row have had the kernel keep their last short segment back.
    corked: u8,
}

impl Gathering {
    /// Whether a post joins others without further thought.
    #[inline(always)]
    pub(crate) fn absorbs(&mut self) -> bool {
        self.gathered = self.gathered.wrapping_add(1);
        self.since.is_some()
            && !self.gathered.is_power_of_two()
            && !self.gathered.is_multiple_of(POSTS_PER_CLOCK_READ)
    }

    /// Decides on a post that was not [absorbed](Self::absorbs). `caught_up` says that the application
    /// has looked at all its completions.
    #[inline]
    pub(crate) fn judge(
        &mut self,
        post: Post,
        caught_up: bool,
        activity: &Activity,
        now: Instant,
    ) -> Verdict {
        if let Some(since) = self.since {
            return if now < since + LONGEST_WAIT { Verdict::Join } else { Verdict::Send };
        }
        let lone = if post == Post::Awaited { LONE_POSTS_OF_TASKS } else { LONE_POSTS };
        let streaming = self.count(1, activity) > lone && Optimisation::Gathering.is_on();
        if !streaming || post == Post::Signalled && caught_up || !activity.is_recent(now) {
            return Verdict::Send;
        }
        (self.since, self.gathered) = (Some(now), 1);
        Verdict::Gather
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.since.is_some()
    }

    /// Notes that all posts are being sent. If some had gathered, gives whether they leave in good time.
    #[inline]
    pub(crate) fn end(&mut self, now: impl FnOnce() -> Instant) -> Option<bool> {
        self.gathered = 0;
        self.since.take().map(|since| now() < since + PROMPT)
    }

    /// Adds posts or completions to those in the application's hands, and gives the sum.
    #[inline]
    pub(crate) fn count(&mut self, count: usize, activity: &Activity) -> usize {
        let turn = activity.turns();
        self.in_hand = count.saturating_add(if self.turn == turn { self.in_hand } else { 0 });
        self.turn = turn;
        self.in_hand
    }
}

impl Batching {
    #[inline]
    pub(crate) fn limits(&self) -> BatchLimits {
        BatchLimits {
            total: if self.unhindered < KEPT_UP || !Optimisation::LongBatches.is_on() {
                BATCH
            } else {
                LONG_BATCH
            },
            copied: BATCH,
        }
    }

    /// Whether so many gathered `posts` are a stream whose end may wait for the next.
    #[inline]
    pub(crate) fn may_cork(&self, posts: usize) -> bool {
        posts >= STREAM_POSTS && self.corked < MAX_CORKED && Optimisation::Corking.is_on()
    }

    /// Whether the kernel is to keep back the end of a write.
    #[inline]
    pub(crate) fn corks(&mut self, rest: Rest, streaming: bool) -> bool {
        self.corked = match rest {
            Rest::Ready => 1,
            Rest::Nothing if streaming => self.corked + 1,
            Rest::Nothing => 0,
        };
        self.is_corked()
    }

    #[inline]
    pub(crate) fn is_corked(&self) -> bool {
        self.corked > 0
    }

    /// Gives whether the kernel must be told to send what it has kept back.
    #[inline]
    pub(crate) fn uncork(&mut self) -> bool {
        std::mem::take(&mut self.corked) > 0
    }

    #[inline]
    pub(crate) fn note_write(&mut self, len: usize, taken: Taken) {
        self.unhindered = if taken == Taken::All { self.unhindered.saturating_add(len) } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_grow_once_tcp_has_kept_up_and_shrink_when_it_has_not() {
        let mut batching = Batching::default();
        batching.note_write(KEPT_UP - 1, Taken::All);
        assert_eq!(batching.limits().total, BATCH);
        batching.note_write(1, Taken::All);
        assert_eq!((batching.limits().total, batching.limits().copied), (LONG_BATCH, BATCH));
        batching.note_write(KEPT_UP, Taken::Part);
        assert_eq!(batching.limits().total, BATCH);
    }

    #[test]
    fn a_write_is_corked_only_if_more_is_coming() {
        let mut batching = Batching::default();
        assert!(!batching.corks(Rest::Nothing, false));
        assert!(batching.corks(Rest::Ready, false));
        // The last write takes the kept bytes with it, and so no push is due.
        assert!(!batching.corks(Rest::Nothing, false) && !batching.uncork());
    }

    #[test]
    fn a_stream_is_held_back_for_a_bounded_number_of_writes() {
        let mut batching = Batching::default();
        assert!(!batching.may_cork(STREAM_POSTS - 1));
        let mut write = || batching.corks(Rest::Nothing, batching.may_cork(STREAM_POSTS));
        for _ in 0..2 {
            assert_eq!((0..100).take_while(|_| write()).count(), MAX_CORKED.into());
        }
    }

    #[test]
    fn what_was_kept_back_is_pushed_once() {
        let mut batching = Batching::default();
        assert!(batching.corks(Rest::Nothing, true));
        assert!(batching.uncork() && !batching.is_corked() && !batching.uncork());
    }
}
