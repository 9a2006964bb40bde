//! Model-based test: runs the real service logic and commands through seeded random scenarios, and
//! checks only the simulated hardware's state. `oracle` checks each write, and `scenario` each
//! exit. This file checks that each scenario then converges and can be restored.

#[allow(dead_code, reason = "the black-box tests use the rest")]
#[path = "../support/amdgpu.rs"]
mod amdgpu;
mod choices;
mod environment;
mod hardware;
mod oracle;
mod power_budget;
mod process;
mod scenario;

use std::{cell::Cell, fs, path::Path};

use choices::StepSource;
use gpuwarden_device::SettingKind;
use gpuwarden_enforcer::{ClockMechanism, ClockValue, EnforcementState, ExitAction, Mode};
use hardware::SettingSlot;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use scenario::{BACKOFF_EXPIRY_DELAY, MIN_INVALID_CLOCK_MHZ, Scenario};

const DEFAULT_SCENARIO_COUNT: u32 = 10_000;
/// Guards against a generator whose scenarios pass because they rarely write.
const MIN_MEAN_WRITES_PER_SCENARIO: usize = 3;

fn check_convergence(scenario: &mut Scenario) {
    scenario.handle.lock_environment().now += BACKOFF_EXPIRY_DELAY;
    let write_count = scenario.handle.lock_environment().writes.len();
    let state = scenario.poll_service(0).unwrap();
    let service = scenario.services[0].as_ref().unwrap();
    if service.intended_policy.mode != Mode::On {
        assert!(!service.has_lock(), "invariant 9: node lock held with no pending restore");
        if service.has_enforced
            && service.intended_policy.on_exit != ExitAction::Keep
            && service.is_last_writer()
        {
            scenario
                .assert_restored("invariant 3: not restored after enforce.mode changed from on");
        }
        return;
    }
    let environment = scenario.handle.lock_environment();
    let has_application_clocks = environment.hardware.has_application_clocks();
    let rule = &oracle::find_expected_rule(&service.intended_policy, &environment.users)
        .cloned()
        .unwrap_or_default();
    let cap = oracle::find_expected_cap(&service.intended_policy, environment.now.as_secs());
    let is_out_of_range = matches!(rule.sm, Some(ClockValue::Exact(MIN_INVALID_CLOCK_MHZ..)));
    if is_out_of_range || (rule.mechanism == ClockMechanism::Application && !has_application_clocks)
    {
        return;
    }
    assert_eq!(environment.writes.len(), write_count, "service still writes after convergence");
    assert!(
        ![EnforcementState::Contested, EnforcementState::Failed, EnforcementState::Held]
            .contains(&state),
        "unexpected final state {state}"
    );
    let limits = environment.hardware.get_limits();
    let power_limit = environment.hardware.get_effective_limit(SettingKind::PowerLimit);
    assert!(
        cap.is_none() || power_limit <= cap,
        "power limit {power_limit:?} mW exceeds cap {cap:?} mW"
    );
    let is_capped = power_limit
        .is_some_and(|power_limit| environment.oracle.known_caps_milliwatts.contains(&power_limit));
    assert!(
        !is_capped || power_limit == cap || service.intended_policy.is_from_empty_file,
        "expired cap {power_limit:?} mW is still applied"
    );
    // A job's setting makes the original provisional.
    let keeps_originals = service.intended_policy.keep_originals
        && !service.intended_policy.is_from_empty_file
        && !environment.oracle.has_job_ended;
    for kind in [SettingKind::Sm, SettingKind::PowerLimit] {
        let expected = match rule.get_value(kind) {
            Some(ClockValue::Exact(value)) => Some(value),
            Some(ClockValue::Max) => limits.max[kind],
            Some(ClockValue::Default) if limits.default[kind].is_some() => limits.default[kind],
            None | Some(ClockValue::Original) if keeps_originals => {
                let slot = SettingSlot::Value(kind);
                let state = environment.hardware.get_state();
                let Some(original) = environment.initial_state.get(&slot) else { continue };
                let cap = cap.filter(|_| kind == SettingKind::PowerLimit);
                let expected = cap.map_or(original.ceiling, |cap| original.ceiling.min(Some(cap)));
                assert_eq!(state[&slot].ceiling, expected, "{kind} is not at its original");
                continue;
            }
            _ => continue,
        };
        let expected = if kind == SettingKind::PowerLimit && cap.is_some() {
            expected.min(cap)
        } else {
            expected
        };
        // An external lock above the default application clock is indistinguishable from boost.
        let is_set = environment
            .hardware
            .get_state()
            .get(&SettingSlot::Value(kind))
            .is_some_and(|slot_value| slot_value.ceiling == expected)
            && expected == limits.default[kind];
        let effective_limit = environment.hardware.get_effective_limit(kind);
        assert!(
            effective_limit == expected || (is_set && effective_limit > expected),
            "{kind}: expected {expected:?}, found {effective_limit:?}"
        );
    }
}

/// Runs one scenario, and returns its write count. The first step sets up the node, and the last
/// runs it to convergence and restores it.
fn check_scenario(steps: &[StepSource], has_competing_writer: bool) -> usize {
    let [first_step, middle_steps @ .., last_step] = steps else {
        panic!("expected at least 2 steps")
    };
    let mut scenario = Scenario::new(first_step);
    for step in middle_steps {
        scenario.choices.begin_step(step);
        scenario.run_step(has_competing_writer);
    }
    scenario.choices.begin_step(last_step);
    scenario.run_until_quiescent();
    check_convergence(&mut scenario);
    scenario.stop_service(0);
    assert!(
        scenario.run_restore_command(Mode::Off),
        "invariant 4: restore failed on a healthy node"
    );
    scenario.handle.lock_environment().writes.len()
}

/// Runs half of the random scenarios. One that fails is shrunk, and its steps are printed last.
/// `MODEL_SCENARIOS=1000000 cargo test --test enforcer_model` runs more.
fn check_random_scenarios(seed: u64) {
    let cases = std::env::var("MODEL_SCENARIOS")
        .map_or(DEFAULT_SCENARIO_COUNT, |count| count.parse().unwrap())
        / 2;
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let strategy = (vec(any::<u64>().no_shrink(), 2..52), proptest::bool::weighted(1.0 / 3.0));
    let run_seeds = |(seeds, has_competing_writer): (Vec<u64>, bool)| {
        check_scenario(
            &Vec::from_iter(seeds.into_iter().map(StepSource::Seed)),
            has_competing_writer,
        )
    };
    let write_count = Cell::new(0);
    let result = TestRunner::new(config).run(&strategy, |input| {
        write_count.update(|count| count + run_seeds(input));
        Ok(())
    });
    if let Err(proptest::test_runner::TestError::Fail(_, smallest_input)) = &result {
        run_seeds(smallest_input.clone());
    }
    result.unwrap();
    assert!(
        write_count.get() > cases as usize * MIN_MEAN_WRITES_PER_SCENARIO,
        "too few writes: {}",
        write_count.get()
    );
}

#[test]
fn random_scenarios_keep_invariants_with_seed_1() {
    check_random_scenarios(1);
}

#[test]
fn random_scenarios_keep_invariants_with_seed_2() {
    check_random_scenarios(2);
}

/// Regression tests: each file has the steps of a scenario that exposed a bug.
#[test]
fn recorded_scenarios_keep_invariants() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/scenarios");
    let mut scenario_count = 0;
    for entry in fs::read_dir(directory).unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap();
        let steps: Vec<_> = text.lines().map(|line| StepSource::Recorded(line.into())).collect();
        check_scenario(&steps, false);
        scenario_count += 1;
    }
    assert!(scenario_count > 0);
}
