use std::time::Duration;

use crate::wire::Terminate;

/// A ULP's say in how its stream takes messages, where the peer runs the same ULP.
///
/// A stream that [has one](crate::Stream::set_reception) sends only what any stream may, and differs
/// in what it does with its input:
///
/// - While a message waits for a receive, it is set aside with the Sends, Writes and requests behind it.
///   Responses to this end's own requests pass them. What is still aside at the peer's FIN is dropped.
/// - Immediate Data need not take a receive of its own.
/// - After a fault, the requests that came before it are answered ahead of the Terminate.
///
/// The methods are called from within the stream's own.
pub trait Reception: Send + Sync {
    /// How many bytes may be set aside. At that limit, all input waits.
    fn room(&self) -> usize;

    /// How long a message may wait for a receive, or `None` for ever.
    fn patience(&self) -> Option<Duration>;

    /// What to do with Immediate Data. It is asked again about any that has had to wait.
    fn classify(&self, data: u64) -> ImmediateUse;

    /// Tells of the Terminate that reports this end's failure.
    fn terminating(&self, terminate: &Terminate);
}

/// What Immediate Data is to its ULP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImmediateUse {
    /// A message, which completes a receive.
    Message,
    /// A part of the next Send. It waits for that one's receive, and shows in its completion.
    Prefix,
    /// Nothing more than the ULP has seen.
    Notice,
}
