bitflags::bitflags! {
    /// What a program needs of its connections, beyond Sends, Writes and Reads. See
    /// [`Config::needs`](crate::Config::needs).
    ///
    /// TCP has all of these. Each but two is a field of [`Capabilities`](crate::Capabilities).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Needs: u32 {
        /// Atomics without masks.
        const ATOMICS = 1;
        /// Atomics with masks, which no device takes.
        const MASKED_ATOMICS = 1 << 1;
        /// Immediate Data of up to 32 bits.
        const IMMEDIATE_DATA = 1 << 2;
        /// Immediate Data of 64 bits, which no device carries.
        const LONG_IMMEDIATE_DATA = 1 << 3;
        /// [`Exposed::watch`](crate::Exposed::watch).
        const MEMORY_WATCHES = 1 << 4;
        /// [`Connection::expose_at`](crate::Connection::expose_at).
        const CHOSEN_OFFSETS = 1 << 5;
        /// One direction goes on after the other has closed.
        const HALF_CLOSE = 1 << 6;
        /// A Send that finds no receive waits for one.
        const WAITS_FOR_RECEIVES = 1 << 7;
        /// An initiator takes an FPDU that comes with the Reply.
        const EARLY_FPDUS = 1 << 8;
        /// A receive tells which STag its message invalidated.
        const REPORTS_INVALIDATION = 1 << 9;
        /// A receive tells whether its message was solicited.
        const REPORTS_SOLICITED = 1 << 10;
        /// Every Terminate fails the connection with its code.
        const REPORTS_TERMINATE = 1 << 11;
        /// The startup frames are seen as they were sent.
        const REPORTS_FRAMING = 1 << 12;
    }
}
