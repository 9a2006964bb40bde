//! A rate limiter that admits one request in each interval, after an initial burst.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Implements the generic cell rate algorithm.
pub(crate) struct RateLimit {
    interval: Duration,
    burst_size: u32,
    /// Advances by `interval` for each admitted request, from the current time if that is later.
    theoretical_arrival_time: Mutex<Instant>,
}

impl RateLimit {
    pub(crate) fn new(interval: Duration, burst_size: u32) -> Self {
        Self { interval, burst_size, theoretical_arrival_time: Mutex::new(Instant::now()) }
    }

    /// Takes one request from the budget, and returns false if the budget is empty.
    pub(crate) fn try_acquire(&self) -> bool {
        self.try_acquire_with_reserve(0)
    }

    /// As `try_acquire`, but leaves `reserve` requests of the burst to other callers.
    pub(crate) fn try_acquire_with_reserve(&self, reserve: u32) -> bool {
        let mut arrival_time = self.theoretical_arrival_time.lock();
        let now = Instant::now();
        let backlog = arrival_time.saturating_duration_since(now) + self.interval;
        let is_admitted = backlog <= self.interval.saturating_mul(self.burst_size - reserve);
        if is_admitted {
            *arrival_time = now + backlog;
        }
        is_admitted
    }
}
