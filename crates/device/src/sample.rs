//! Prometheus samples: a metric, its label values and a number. They are output only.

use std::borrow::Cow;

use serde::{Serialize, Serializer, ser::SerializeMap};
use smallvec::SmallVec;

use crate::Metric;

/// A label's value. An empty one is omitted from the series.
pub(crate) type Label = Cow<'static, str>;

/// The current value of one series.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The metric that the series belongs to.
    pub metric: Metric,
    /// In the order in which the metric declares its labels. Most metrics have at most one.
    pub labels: SmallVec<Label, 1>,
    /// The value, in the metric's unit.
    pub value: f64,
}

impl Sample {
    /// The name and value of each label that is not empty.
    pub fn iter_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = self.metric.get_declaration().labels.iter().copied();
        names.zip(self.labels.iter().map(AsRef::as_ref)).filter(|(_, value)| !value.is_empty())
    }
}

impl Serialize for Sample {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("metric", self.metric.get_declaration().name)?;
        for (name, value) in self.iter_labels() {
            map.serialize_entry(name, value)?;
        }
        map.serialize_entry("value", &self.value)?;
        map.end()
    }
}

/// A list of samples. A value that is absent or outside its metric's range is omitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Samples(Vec<Sample>);

impl Samples {
    /// Adds a sample of a metric that declares no labels.
    pub fn add_value(&mut self, metric: Metric, value: impl Into<Option<f64>>) {
        self.push_sample(metric, SmallVec::new(), value.into());
    }

    /// Adds a sample. `labels` has one value for each label that `metric` declares, in order.
    pub fn add_labeled_value<L: Into<Label>, const N: usize>(
        &mut self,
        metric: Metric,
        labels: [L; N],
        value: impl Into<Option<f64>>,
    ) {
        self.push_sample(metric, labels.into_iter().map(Into::into).collect(), value.into());
    }

    pub(super) fn push_sample(
        &mut self,
        metric: Metric,
        labels: SmallVec<Label, 1>,
        value: Option<f64>,
    ) {
        let declaration = metric.get_declaration();
        debug_assert_eq!(
            labels.len(),
            declaration.labels.len(),
            "label count mismatch for metric {}",
            declaration.name
        );
        if let Some(value) = value.filter(|value| declaration.valid_range.contains(value)) {
            self.0.push(Sample { metric, labels, value });
        }
    }

    /// Adds a boolean sample as 1 or 0.
    pub fn add_flag(&mut self, metric: Metric, value: impl Into<Option<bool>>) {
        self.add_value(metric, value.into().map(f64::from));
    }

    /// Adds an `_info` series, unless all of its labels are empty.
    pub fn add_info<L: Into<Label>, const N: usize>(&mut self, metric: Metric, labels: [L; N]) {
        let labels = labels.map(Into::<Label>::into);
        if labels.iter().any(|label| !label.is_empty()) {
            self.add_labeled_value(metric, labels, 1.0);
        }
    }
}

impl std::ops::Deref for Samples {
    type Target = [Sample];

    fn deref(&self) -> &[Sample] {
        &self.0
    }
}
