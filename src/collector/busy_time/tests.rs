use gpuwarden_device::SettingValues;

use super::*;

fn build_sample(mhz: u32, utilization: f64) -> ActivitySample {
    let current = SettingValues { sm: Some(mhz), ..SettingValues::default() };
    ActivitySample { current, utilization: Some(utilization), ..ActivitySample::default() }
}

fn close_window_with_integral(counter: &mut BusyCounter, integral: Option<(f64, f64)>) -> f64 {
    let integral =
        integral.map(|(covered_seconds, busy_seconds)| BusyTime { covered_seconds, busy_seconds });
    counter.close_window(integral, &build_sample(1410, 0.0));
    counter.get_totals().unwrap().seconds
}

/// Adds one second for each utilization.
fn add_samples(counter: &mut BusyCounter, utilizations: &[f64]) {
    for utilization in utilizations {
        counter.record_sample(&build_sample(1410, *utilization));
        counter.advance_time(1.0);
    }
}

#[test]
fn integral_overrides_samples() {
    let mut counter = BusyCounter::default();
    add_samples(&mut counter, &[1.0; 10]);
    assert_eq!(close_window_with_integral(&mut counter, Some((9.8, 2.0))), 2.0);
}

#[test]
fn samples_fill_uncovered_start() {
    let mut counter = BusyCounter::default();
    add_samples(&mut counter, &[1.0, 0.5, 0.0, 1.0, 1.0]);
    assert_eq!(close_window_with_integral(&mut counter, Some((2.0, 2.0))), 3.5);
}

#[test]
fn totals_change_only_when_window_closes() {
    let mut counter = BusyCounter::default();
    close_window_with_integral(&mut counter, None);
    add_samples(&mut counter, &[1.0; 10]);
    assert_eq!(counter.get_totals().unwrap().seconds, 0.0);
    assert_eq!(close_window_with_integral(&mut counter, None), 10.0);
}

#[test]
fn failed_integral_is_not_counted_twice() {
    let mut counter = BusyCounter::default();
    for (integral, expected_seconds) in
        [(Some((5.0, 5.0)), 5.0), (None, 10.0), (Some((10.0, 10.0)), 15.0)]
    {
        add_samples(&mut counter, &[1.0; 5]);
        assert_eq!(close_window_with_integral(&mut counter, integral), expected_seconds);
    }
}

#[test]
fn short_window_without_integral_stays_open() {
    let mut counter = BusyCounter::default();
    add_samples(&mut counter, &[1.0]);
    close_window_with_integral(&mut counter, Some((1.0, 1.0)));
    counter.advance_time(0.05);
    assert_eq!(close_window_with_integral(&mut counter, None), 1.0);
    counter.advance_time(0.95);
    assert_eq!(close_window_with_integral(&mut counter, Some((1.0, 1.0))), 2.0);
}

#[test]
fn integral_counts_only_time_since_restart() {
    let mut counter = BusyCounter::default();
    add_samples(&mut counter, &[0.0; 8]);
    counter.restart_totals();
    add_samples(&mut counter, &[0.0; 2]);
    assert_eq!(close_window_with_integral(&mut counter, Some((10.0, 5.0))), 1.0);
}

#[test]
fn power_filter_detects_burst_edges() {
    let mut filter = PowerFilter::default();
    // The recent utilization, the instant power, the utilization, and the expected weight.
    for (recent_utilization, watts, utilization, expected) in [
        (0.1, 130.0, 1.0, 1.0),
        (0.1, 125.0, 0.0, 0.0),
        (0.1, 700.0, 0.0, 1.0),
        (0.1, 130.0, 1.0, PowerFilter::ENDED_WEIGHT),
        (0.1, 180.0, 1.0, 1.0),
        (0.9, 130.0, 1.0, 1.0),
    ] {
        filter.recent_utilization = recent_utilization;
        let sample = ActivitySample {
            power_watts: Some(450.0),
            instant_power_watts: Some(watts),
            ..build_sample(1410, utilization)
        };
        assert_eq!(filter.compute_weight(&sample), expected, "{watts} W at {utilization}");
    }
}

/// Replays five minutes of an H200's recorded bursts, and returns the mean clock's error in percent.
fn replay_bursts(rows: &[Vec<f64>], scrape_seconds: f64) -> f64 {
    // From the header of the recording.
    const BUSY_RATIO: f64 = 0.292;
    const MEAN_HERTZ: f64 = 1642e6;
    let get_sample = |time: f64| {
        let row = &rows[(time * 10.0) as usize % rows.len()];
        let sample = build_sample(row[0] as u32, row[1] / 100.0);
        ActivitySample { power_watts: Some(row[2]), instant_power_watts: Some(row[3]), ..sample }
    };
    let mut counter = BusyCounter::default();
    let mut time = fastrand::f64() * 30.0;
    let mut sample_time = time;
    for _ in 0..(300.0 / scrape_seconds) as u32 {
        let scrape_time = time + scrape_seconds;
        while sample_time < scrape_time {
            counter.advance_time(sample_time - time);
            time = sample_time;
            counter.record_sample(&get_sample(time));
            sample_time += 0.5 + fastrand::f64();
        }
        counter.advance_time(scrape_time - time);
        time = scrape_time;
        let integral =
            BusyTime { covered_seconds: scrape_seconds, busy_seconds: scrape_seconds * BUSY_RATIO };
        counter.close_window(Some(integral), &get_sample(time));
    }
    let totals = counter.get_totals().unwrap();
    (totals.cycles / totals.seconds / MEAN_HERTZ - 1.0).abs() * 100.0
}

#[test]
fn mean_clock_error_is_below_three_percent() {
    let rows: Vec<Vec<f64>> = include_str!("../../../tests/data/h200-bursts.csv")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split(',').map(|cell| cell.parse().unwrap()).collect())
        .collect();
    fastrand::seed(18);
    for scrape_seconds in [1.0, 5.0, 15.0, 60.0] {
        let mut errors: Vec<_> = (0..200).map(|_| replay_bursts(&rows, scrape_seconds)).collect();
        errors.sort_by(f64::total_cmp);
        let error_percent = errors[errors.len() * 95 / 100];
        println!(
            "scraped every {scrape_seconds} s: within {error_percent:.1}% in 95 of 100 replays"
        );
        assert!(
            error_percent < 3.0,
            "mean clock error is {error_percent}% with a scrape interval of {scrape_seconds} s"
        );
    }
}
