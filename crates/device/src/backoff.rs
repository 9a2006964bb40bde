//! Exponential back-off, for every retry loop.

/// Counts consecutive failures. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExponentialBackoff {
    failure_count: u32,
}

impl ExponentialBackoff {
    /// Records a failure, and returns the multiple of the base delay to wait: 1 for the first
    /// failure, and `growth_factor` times more for each further one. It saturates.
    pub fn record_failure(&mut self, growth_factor: u32) -> u32 {
        let multiplier = growth_factor.saturating_pow(self.failure_count);
        self.failure_count = self.failure_count.saturating_add(1);
        multiplier
    }

    /// Skips the shortest delays, as if there had been at least `failure_count` failures.
    pub fn skip_to(&mut self, failure_count: u32) {
        self.failure_count = self.failure_count.max(failure_count);
    }
}
