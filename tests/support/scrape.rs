//! A strict parser of the Prometheus exposition format, so that every scrape in every test is also
//! validated.

use std::collections::{BTreeMap, BTreeSet};

pub struct Series {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

pub struct Scrape {
    pub text: String,
    pub series: Vec<Series>,
}

impl Scrape {
    pub fn parse(text: String) -> Self {
        let series: Vec<_> = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| parse_line(line).expect(line))
            .collect();
        let mut series_keys = BTreeSet::new();
        for entry in &series {
            assert!(
                series_keys.insert((&entry.name, &entry.labels)),
                "duplicate series {} {:?}",
                entry.name,
                entry.labels
            );
        }
        Self { text, series }
    }

    /// Returns the series that match `selector`, such as `gpu_up gpu=0`. `label=` matches a series
    /// without that label.
    pub fn select_series<'a>(&'a self, selector: &'a str) -> impl Iterator<Item = &'a Series> {
        self.series.iter().filter(move |series| {
            let mut tokens = selector.split(' ');
            tokens.next() == Some(&series.name)
                && tokens.map(|matcher| matcher.split_once('=').unwrap()).all(|(name, value)| {
                    series.labels.get(name).map_or("", String::as_str) == value
                })
        })
    }

    #[track_caller]
    pub fn get_value(&self, selector: &str) -> Option<f64> {
        let values: Vec<_> = self.select_series(selector).map(|series| series.value).collect();
        assert!(
            values.len() <= 1,
            "{selector} matches {} series, expected at most 1",
            values.len()
        );
        values.first().copied()
    }

    pub fn get_label_values(&self, selector: &str, name: &str) -> Vec<String> {
        self.select_series(selector)
            .map(|series| series.labels.get(name).cloned().unwrap_or_default())
            .collect()
    }

    /// Asserts lines such as `gpu_up gpu=0 -> 1` and `gpu_asleep -> absent`.
    #[track_caller]
    pub fn assert_values(&self, expectations: &str) {
        for line in expectations.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (selector, expected) = line.split_once(" -> ").unwrap();
            let expected = (expected != "absent").then(|| expected.parse::<f64>().unwrap());
            assert_eq!(self.get_value(selector), expected, "{selector}");
        }
    }
}

fn parse_line(line: &str) -> Option<Series> {
    let (series, value) = line.rsplit_once(' ')?;
    let (name, mut remainder) = series.split_once('{').unwrap_or((series, "}"));
    let mut labels = BTreeMap::new();
    while remainder != "}" {
        let (label, quoted) = remainder.trim_start_matches(',').split_once("=\"")?;
        let mut text = String::new();
        let mut chars = quoted.chars();
        loop {
            text.push(match chars.next()? {
                '"' => break,
                '\\' => [('n', '\n'), ('\\', '\\'), ('"', '"')]
                    .into_iter()
                    .collect::<BTreeMap<_, _>>()
                    .remove(&chars.next()?)?,
                character => character,
            });
        }
        labels.insert(label.to_owned(), text).is_none().then_some(())?;
        remainder = chars.as_str();
    }
    Some(Series {
        name: name.into(),
        labels,
        value: value.parse::<f64>().ok().filter(|value| value.is_finite())?,
    })
}
