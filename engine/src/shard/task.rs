//! What a shard drives.

/// Something with descriptors or deadlines, such as a queue pair or a listener.
pub trait Task: Send + Sync {
    /// Does a bounded amount of work, without blocking. The shard is not locked meanwhile, and does not
    /// run one task on two threads at once.
    fn run(&self, events: Events, turn: Turn) -> Ran;

    /// Whether its events are rare, and can wait a millisecond while the other tasks are
    /// [polled](Next::Poll).
    fn is_auxiliary(&self) -> bool {
        false
    }
}

/// What has happened since a task last ran. An event may be spurious.
#[derive(Clone, Debug, Default)]
pub struct Events {
    /// That of the task's descriptor number 0, and its deadline.
    pub readiness: Readiness,
    /// The numbers of its other descriptors that are ready for something.
    pub others: Vec<u32>,
}

bitflags::bitflags! {
    /// The edges of one descriptor.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Readiness: u8 {
        /// There may be input.
        const READABLE = 1;
        /// There may be room for output.
        const WRITABLE = 2;
        /// A FIN or an error may lie behind the input.
        const CLOSED = 4;
        /// The task's deadline has passed.
        const DEADLINE = 8;
    }
}

/// Who runs a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The application, in a call on the task itself.
    Call,
    /// The worker thread, or a thread that may sleep or leave afterwards.
    Occasional,
    /// An application that is expected straight back.
    Leased,
    /// The same, in a loop that only polls, on a shard with so many tasks. A task may now
    /// [ask to be polled](Next::Poll) in place of having events.
    Spinning(usize),
}

/// What came of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ran {
    /// When to run the task again.
    pub next: Next,
    /// Whether it did work that a card would have done without being asked.
    pub found_work: bool,
}

/// When a task needs to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// At its next event or deadline.
    Event,
    /// In the next turn, since it has more to do.
    Turn,
    /// In every turn, until one is not [`Turn::Spinning`]. It needs no event meanwhile.
    Poll,
}
