//! Converts metric families to an OTLP request, with the same names and labels.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_device::MetricKind;
use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value},
    metrics::v1::{
        AggregationTemporality, DataPointFlags, Gauge, Metric, NumberDataPoint, ResourceMetrics,
        ScopeMetrics, Sum, metric::Data, number_data_point::Value,
    },
    resource::v1::Resource,
};

use crate::metrics::families::MetricFamilyData;

type LabelSet = Vec<(String, String)>;

/// The label sets of each family, by its name and whether it is a counter.
pub(super) type SeriesIndex = BTreeMap<(String, bool), BTreeSet<LabelSet>>;

pub(super) struct RequestBuilder {
    start_unix_nanoseconds: u64,
    unix_nanoseconds: u64,
    /// The series of the previous request that this one does not have so far.
    ended_series: SeriesIndex,
    current_series: SeriesIndex,
    metrics: Vec<Metric>,
}

fn convert_attributes(pairs: &[(String, String)]) -> Vec<KeyValue> {
    let convert_pair = |(key, value): &(String, String)| KeyValue {
        key: key.clone(),
        value: Some(AnyValue { value: Some(any_value::Value::StringValue(value.clone())) }),
        ..KeyValue::default()
    };
    pairs.iter().map(convert_pair).collect()
}

impl RequestBuilder {
    pub(super) fn new(
        start_unix_nanoseconds: u64,
        unix_nanoseconds: u64,
        previous_series: SeriesIndex,
    ) -> Self {
        Self {
            start_unix_nanoseconds,
            unix_nanoseconds,
            ended_series: previous_series,
            current_series: SeriesIndex::new(),
            metrics: Vec::new(),
        }
    }

    pub(super) fn add_family(&mut self, family: &MetricFamilyData) {
        let key = (family.name.to_owned(), family.kind == MetricKind::Counter);
        let mut points = Vec::new();
        let mut label_sets = BTreeSet::new();
        for series in &family.series {
            let pairs = series.get_label().iter();
            let labels: LabelSet =
                pairs.map(|pair| (pair.name().into(), pair.value().into())).collect();
            let value = match family.kind {
                MetricKind::Counter => series.get_counter().get_value(),
                MetricKind::Gauge => series.get_gauge().get_value(),
            };
            points.push(self.build_point(&labels, Some(value)));
            label_sets.insert(labels);
        }
        let previous_sets = self.ended_series.remove(&key).unwrap_or_default();
        points.extend(
            previous_sets.difference(&label_sets).map(|labels| self.build_point(labels, None)),
        );
        self.add_metric(&key, family.help, points);
        self.current_series.insert(key, label_sets);
    }

    /// A point with no `value` marks the end of its series, so that a fault that has ended is not
    /// shown for five more minutes.
    fn build_point(&self, labels: &LabelSet, value: Option<f64>) -> NumberDataPoint {
        NumberDataPoint {
            attributes: convert_attributes(labels),
            start_time_unix_nano: self.start_unix_nanoseconds,
            time_unix_nano: self.unix_nanoseconds,
            flags: value.map_or(DataPointFlags::NoRecordedValueMask as u32, |_| 0),
            value: Some(Value::AsDouble(value.unwrap_or(0.0))),
            ..NumberDataPoint::default()
        }
    }

    fn add_metric(
        &mut self,
        (name, is_counter): &(String, bool),
        help: &str,
        data_points: Vec<NumberDataPoint>,
    ) {
        let data = if *is_counter {
            Data::Sum(Sum {
                data_points,
                aggregation_temporality: AggregationTemporality::Cumulative.into(),
                // Prometheus would append this suffix to a monotonic sum that lacks it.
                is_monotonic: name.ends_with("_total"),
            })
        } else {
            Data::Gauge(Gauge { data_points })
        };
        let metric = Metric {
            name: name.clone(),
            description: help.into(),
            data: Some(data),
            ..Metric::default()
        };
        self.metrics.push(metric);
    }

    /// Returns the request, and its series for the next builder.
    pub(super) fn build_request(
        mut self,
        resource_attributes: &[(String, String)],
    ) -> (ExportMetricsServiceRequest, SeriesIndex) {
        for (key, label_sets) in std::mem::take(&mut self.ended_series) {
            let points = label_sets.iter().map(|labels| self.build_point(labels, None)).collect();
            self.add_metric(&key, "", points);
        }
        let scope =
            InstrumentationScope { name: "gpuwarden".into(), ..InstrumentationScope::default() };
        let resource_metrics = ResourceMetrics {
            resource: Some(Resource {
                attributes: convert_attributes(resource_attributes),
                ..Resource::default()
            }),
            scope_metrics: vec![ScopeMetrics {
                scope: Some(scope),
                metrics: self.metrics,
                ..ScopeMetrics::default()
            }],
            ..ResourceMetrics::default()
        };
        (
            ExportMetricsServiceRequest { resource_metrics: vec![resource_metrics] },
            self.current_series,
        )
    }
}
