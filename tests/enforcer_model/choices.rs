//! The choices that define a scenario. They are generated at random and recorded, or replayed.
//!
//! A recorded step is one line: the values chosen in it, separated by ` | `. It stores values
//! rather than seeds, so it stays valid when the generator's probabilities change.

use std::{collections::VecDeque, fmt::Debug, str::FromStr};

use fastrand::Rng;

const SEPARATOR: &str = " | ";

/// The source of one step's choices.
pub enum StepSource {
    Seed(u64),
    /// A line of a recorded scenario.
    Recorded(String),
}

#[derive(Default)]
pub struct Choices {
    rng: Rng,
    /// The remaining values of a recorded step.
    replayed_values: Option<VecDeque<String>>,
    steps: Vec<Vec<String>>,
}

impl Choices {
    pub fn begin_step(&mut self, source: &StepSource) {
        let unused_values = self.replayed_values.take().unwrap_or_default();
        assert!(unused_values.is_empty(), "the recorded step has unused values: {unused_values:?}");
        self.steps.push(Vec::new());
        match source {
            StepSource::Seed(seed) => self.rng.seed(*seed),
            StepSource::Recorded(line) => {
                self.replayed_values = Some(line.split(SEPARATOR).map(String::from).collect());
            }
        }
    }

    /// The scenario so far, in the format of the files in `tests/data/scenarios`.
    pub fn format_steps(&self) -> String {
        self.steps.iter().map(|values| values.join(SEPARATOR) + "\n").collect()
    }

    /// Returns a random element of `options` or, in a replay, the one whose `Debug` text was
    /// recorded.
    pub fn choose_option<T: Debug, const N: usize>(&mut self, options: [T; N]) -> T {
        let option = match self.take_replayed_value() {
            Some(text) => {
                options.into_iter().find(|option| format!("{option:?}") == text).expect(&text)
            }
            None => self.rng.choice(options).unwrap(),
        };
        self.record_value(option)
    }

    /// Returns the result of `generate` or, in a replay, the recorded value.
    pub fn choose_value<T: Debug + FromStr<Err: Debug>>(
        &mut self,
        generate: impl FnOnce(&mut Rng) -> T,
    ) -> T {
        let value = match self.take_replayed_value() {
            Some(text) => text.parse().expect(&text),
            None => generate(&mut self.rng),
        };
        self.record_value(value)
    }

    pub fn choose_flag(&mut self) -> bool {
        self.choose_value(Rng::bool)
    }

    /// Returns true with probability `1 / count`.
    pub fn choose_flag_with_odds(&mut self, count: u8) -> bool {
        self.choose_value(|rng| rng.u8(..count) == 0)
    }

    fn take_replayed_value(&mut self) -> Option<String> {
        Some(
            self.replayed_values
                .as_mut()?
                .pop_front()
                .expect("the recorded step has too few values"),
        )
    }

    fn record_value<T: Debug>(&mut self, value: T) -> T {
        self.steps.last_mut().unwrap().push(format!("{value:?}"));
        value
    }
}
