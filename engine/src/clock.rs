//! Time for a simulation.

use std::time::Instant;

/// Time and chance for a simulated queue.
pub trait Clock: Send + Sync {
    /// The present.
    fn now(&self) -> Instant;

    /// Called in place of sleeping, with nothing locked. It should let something happen, or else move
    /// the time on, but not beyond `until`.
    fn idle(&self, until: Option<Instant>);

    /// Called before a task waits. The simulation must then drive the queue by itself, and should panic
    /// here if it cannot.
    fn suspend(&self) {}

    /// The key for a new connection's STags.
    fn key(&self) -> [u8; 16];
}
