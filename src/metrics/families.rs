//! Builds the prometheus crate's data model.

use gpuwarden_device::MetricKind;
use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

pub(crate) struct MetricFamilyData<'a> {
    pub(crate) name: &'a str,
    pub(crate) help: &'a str,
    pub(crate) kind: MetricKind,
    /// Never empty when the family is encoded.
    pub(crate) series: Vec<Metric>,
}

impl MetricFamilyData<'_> {
    pub(crate) fn encode_text(self, text: &mut String) {
        let mut family = MetricFamily::default();
        family.set_name(self.name.into());
        family.set_help(self.help.into());
        family.set_field_type(if self.kind == MetricKind::Counter {
            MetricType::COUNTER
        } else {
            MetricType::GAUGE
        });
        family.set_metric(self.series);
        TextEncoder.encode_utf8(&[family], text).expect("the family has a name and a series");
    }
}

pub(crate) fn build_series<'a>(
    kind: MetricKind,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
    value: f64,
) -> Metric {
    let build_pair = |(name, value): (&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    };
    let mut pairs = Vec::with_capacity(labels.size_hint().1.unwrap_or(0));
    pairs.extend(labels.map(build_pair));
    let mut series = Metric::from_label(pairs);
    match kind {
        MetricKind::Gauge => {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            series.set_gauge(gauge);
        }
        MetricKind::Counter => {
            let mut counter = Counter::default();
            counter.set_value(value);
            series.set_counter(counter);
        }
    }
    series
}
