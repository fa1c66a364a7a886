//! The environment variables that set the device up. Each process reads them once, on first use.
//!
//! A flag is set if its variable is `1`.

/// The device's IP address, where the program names none. Default: `127.0.0.1`.
pub const ADDRESS: &str = "IWARP_ADDRESS";
/// What the device says it is: `iwarp` (default) or `roce`.
pub const DEVICE_TYPE: &str = "IWARP_DEVICE_TYPE";
/// A pcap file to record the traffic in.
pub const PCAP: &str = "IWARP_PCAP";
/// A file to append a line of JSON to at exit.
pub const STATS: &str = "IWARP_STATS";
/// A flag: explain no errors.
pub const QUIET: &str = "IWARP_QUIET";
/// A flag: ask for MPA markers.
pub const MARKERS: &str = "IWARP_MARKERS";
/// A flag: do not ask for CRCs.
pub const NO_CRC: &str = "IWARP_NO_CRC";
/// The MPA revision: `1` or `2` (default).
pub const MPA_REV: &str = "IWARP_MPA_REV";
/// The startup policy: `strict`, `tolerant` (default) or `early`.
pub const POLICY: &str = "IWARP_POLICY";
/// The RTR that an initiator offers: `none`, `send`, `write` or `read` (default).
pub const RTR: &str = "IWARP_RTR";
