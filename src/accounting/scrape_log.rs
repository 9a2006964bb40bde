//! Records each client's latest scrape, to determine when a new workload's counters may be exported
//! with nonzero values.
//!
//! `increase()` ignores the first value of a series, so each scraper must first see a zero.

use std::{collections::HashMap, net::IpAddr, ops::Range, time::Duration};

/// The time after its last scrape at which a client counts as inactive, in slow intervals.
const CLIENT_TIMEOUT_INTERVALS: f64 = 6.5;
/// The same time for a client that has scraped for longer than that. It is probably a Prometheus
/// server, which would lose the usage that is exported before it returns.
const REGULAR_CLIENT_TIMEOUT_INTERVALS: f64 = 30.0;
/// The minimum time that a new series is exported as zero, in slow intervals. Covers scrapers that
/// share an IP address.
const MIN_INTERVALS_AT_ZERO: f64 = 1.5;
/// Maximum tracked client addresses, which bounds memory usage.
const MAX_CLIENT_COUNT: usize = 64;

/// The start of each client's scrapes, as time since boot.
#[derive(Default)]
pub(crate) struct ScrapeLog {
    slow_interval: Duration,
    /// From the first scrape since the client was last inactive, to its latest.
    scrape_periods: HashMap<IpAddr, Range<Duration>>,
}

impl ScrapeLog {
    pub(crate) fn new(slow_interval: Duration) -> Self {
        Self { slow_interval, ..Self::default() }
    }

    /// Call after the response has been built, with the time at which the request arrived.
    pub(crate) fn record_scrape(&mut self, client: IpAddr, start_time: Duration) {
        let period = self.scrape_periods.get(&client);
        let first_time = period
            .filter(|period| self.is_active(period, start_time))
            .map_or(start_time, |period| period.start);
        self.scrape_periods.insert(client, first_time..start_time);
        if self.scrape_periods.len() > MAX_CLIENT_COUNT {
            let oldest = self.scrape_periods.values().map(|period| period.end).min();
            self.scrape_periods.retain(|_, period| Some(period.end) != oldest);
        }
    }

    fn is_active(&self, period: &Range<Duration>, now: Duration) -> bool {
        let timeout = self.slow_interval.mul_f64(CLIENT_TIMEOUT_INTERVALS);
        let regular_timeout = self.slow_interval.mul_f64(REGULAR_CLIENT_TIMEOUT_INTERVALS);
        let is_regular = period.end > period.start + timeout;
        now < period.end + if is_regular { regular_timeout } else { timeout }
    }

    /// Whether a series that appeared at `creation_time` has been scraped, and no recent client
    /// has yet to scrape it.
    pub(crate) fn is_scraped_by_all_clients(&self, creation_time: Duration, now: Duration) -> bool {
        let is_pending =
            |period: &Range<Duration>| period.end < creation_time && self.is_active(period, now);
        now >= creation_time + self.slow_interval.mul_f64(MIN_INTERVALS_AT_ZERO)
            && self.scrape_periods.values().any(|period| period.end >= creation_time)
            && !self.scrape_periods.values().any(is_pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a series that appears at 100 s. Each scrape is a client number and a time in seconds.
    fn is_scraped_by_all_clients(scrapes: &[(u8, u64)], now_seconds: u64) -> bool {
        let mut log = ScrapeLog::new(Duration::from_secs(10));
        for (client, seconds) in scrapes {
            log.record_scrape([127, 0, 0, *client].into(), Duration::from_secs(*seconds));
        }
        log.is_scraped_by_all_clients(Duration::from_secs(100), Duration::from_secs(now_seconds))
    }

    #[test]
    fn series_waits_for_first_scrape() {
        assert!(!is_scraped_by_all_clients(&[], 500));
        assert!(!is_scraped_by_all_clients(&[(1, 90)], 500));
        assert!(is_scraped_by_all_clients(&[(1, 90), (1, 105)], 120));
    }

    #[test]
    fn series_waits_for_every_recent_client() {
        assert!(!is_scraped_by_all_clients(&[(2, 95), (1, 105)], 150));
        assert!(is_scraped_by_all_clients(&[(2, 95), (1, 105), (2, 155)], 156));
    }

    #[test]
    fn absent_client_times_out() {
        assert!(is_scraped_by_all_clients(&[(2, 95), (1, 105)], 161));
    }

    #[test]
    fn series_waits_longer_for_regular_client() {
        let scrapes = [(2, 5), (2, 50), (2, 95), (1, 105)];
        assert!(!is_scraped_by_all_clients(&scrapes, 390));
        assert!(is_scraped_by_all_clients(&scrapes, 395));
    }

    #[test]
    fn series_waits_for_clients_on_shared_address() {
        assert!(!is_scraped_by_all_clients(&[(1, 101)], 114));
    }
}
