//! Keeps the highest of the driver's power samples over a trailing window, for `gpu_power_peak_watts`.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

#[derive(Default)]
pub(crate) struct PeakPowerWindow {
    /// The time and value of each read that is higher than all later ones, oldest first.
    peaks: VecDeque<(Instant, f64)>,
}

impl PeakPowerWindow {
    /// Adds the highest sample since the previous read, and returns the highest in `window`.
    pub(crate) fn add_read(
        &mut self,
        watts: Option<f64>,
        window: Duration,
        now: Instant,
    ) -> Option<f64> {
        self.peaks.retain(|(time, peak)| now - *time < window && Some(*peak) > watts);
        self.peaks.extend(watts.map(|watts| (now, watts)));
        self.peaks.front().map(|(_, peak)| *peak)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peak_lasts_for_exactly_one_window() {
        let start_time = Instant::now();
        let mut window = PeakPowerWindow::default();
        let reads = [Some(100.0), Some(700.0), None, Some(300.0), Some(100.0), None, None, None];
        let peaks = Vec::from_iter((0..).zip(reads).map(|(second, watts)| {
            window.add_read(watts, Duration::from_secs(3), start_time + Duration::from_secs(second))
        }));
        let expected = [100.0, 700.0, 700.0, 700.0, 300.0, 300.0, 100.0].map(Some);
        assert_eq!(peaks, [&expected[..], &[None]].concat());
    }
}
