//! Timestamps for hold expiry and correction budgets.

use std::time::Duration;

/// One instant, on both the monotonic clock and the wall clock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timestamp {
    /// Monotonic time since boot. It is shared by all processes, and NTP never steps it.
    pub since_boot: Duration,
    /// Wall-clock time, in seconds since the Unix epoch.
    pub unix_seconds: u64,
}
