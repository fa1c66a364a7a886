//! Which posts wait to share a system call.
//!
//! **The rule.** A lone post leaves at once. Posts gather only while earlier work is still in the
//! application's hands: it has made or been given more than a few since it last found its queue empty,
//! and it was active a moment ago. They leave when it next polls, or else when
//! [the worker takes over](crate::progress).
//!
//! What has gathered is then written in batches, and a steady stream of it shares TCP segments too.

use std::{
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use iwarp_rdmap::{BatchLimits, Rest, Taken};

use crate::{progress::PROMPT, tuning::Optimisation};

/// With more posts and completions than this on its hands, the application is streaming.
const LONE_POSTS: usize = 4;

/// An application that never finds its queue empty still has its input read this often.
const POSTS_PER_TURN: u32 = 64;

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
    /// The rest of its list, and then a flush.
    Listed,
}

/// What one shard's application has done lately. Any thread updates it without a lock, since a lost
/// update costs no more than a system call.
#[derive(Debug)]
pub(crate) struct Activity {
    turns: AtomicU32,
    posts_since_turn: AtomicU32,
    /// The end of its last turn or lone post, in nanoseconds since `origin`.
    last_active: AtomicU64,
    origin: Instant,
}

/// One queue pair's part of the rule.
#[derive(Debug, Default)]
pub(crate) struct Gathering {
    /// Posts are waiting for the next turn.
    pub(crate) pending: bool,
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

impl Activity {
    pub(crate) fn new(origin: Instant) -> Self {
        Self { turns: 0.into(), posts_since_turn: 0.into(), last_active: 0.into(), origin }
    }

    #[inline]
    pub(crate) fn note_turn(&self) {
        self.turns.store(self.turns.load(Relaxed).wrapping_add(1), Relaxed);
        self.posts_since_turn.store(0, Relaxed);
    }

    #[inline]
    pub(crate) fn note_lone_post(&self, now: Instant) {
        self.posts_since_turn.store(self.posts_since_turn.load(Relaxed).saturating_add(1), Relaxed);
        self.note_active(now);
    }

    #[inline]
    pub(crate) fn note_active(&self, now: Instant) {
        self.last_active.store(self.since_origin(now), Relaxed);
    }

    #[inline]
    pub(crate) fn absence(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.since_origin(now).saturating_sub(self.last_active.load(Relaxed)))
    }

    #[inline]
    pub(crate) fn is_turn_overdue(&self) -> bool {
        self.posts_since_turn.load(Relaxed) > POSTS_PER_TURN
    }

    #[inline]
    fn since_origin(&self, now: Instant) -> u64 {
        now.saturating_duration_since(self.origin).as_nanos() as u64
    }
}

impl Gathering {
    /// Whether `post` is the first of several to wait. `caught_up` says that the application has
    /// looked at all its completions.
    #[inline]
    pub(crate) fn begins_with(
        &mut self,
        post: Post,
        caught_up: bool,
        activity: &Activity,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        let streaming = self.count(1, activity) > LONE_POSTS && Optimisation::Gathering.is_on();
        streaming && !(post == Post::Signalled && caught_up) && activity.absence(now()) <= PROMPT
    }

    /// Adds posts or completions to those in the application's hands, and gives the sum.
    #[inline]
    pub(crate) fn count(&mut self, count: usize, activity: &Activity) -> usize {
        let turn = activity.turns.load(Relaxed);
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
