//! The real enforcer, settings reader and writer against a model of amdgpu. Regular files cannot
//! reject a write, so these tests do not run the binary.

#[path = "../../support/amdgpu.rs"]
mod amdgpu;

use std::{sync::Arc, time::Duration};

use amdgpu::{AmdGpu, ChipFamily, FACTORY_BOUNDS_MHZ};
use gpuwarden_device::ActivitySample;
use gpuwarden_enforcer::{
    ClockValue, EnforcementReport, EnforcementState, Enforcer, EnforcerCommand, EnforcerTask,
    MemoryStore, Mode, PassResult, Policy, RestoreTrigger, Rule, TaskProgress, Timestamp,
};

struct EnforcerFixture {
    gpu: AmdGpu,
    enforcer: Enforcer,
    now: Timestamp,
}

impl EnforcerFixture {
    fn new(chip: ChipFamily, level: &str, bounds: [u32; 2]) -> Self {
        let gpu = AmdGpu::new(chip, level, bounds);
        let identity = Arc::new(gpu.identity.clone());
        let mut enforcer = Enforcer::new(
            identity.clone(),
            Box::new(MemoryStore::default()),
            Duration::from_secs(10),
            Timestamp::default(),
        );
        enforcer.attach_device(identity, gpu.read_limits());
        Self { gpu, enforcer, now: Timestamp::default() }
    }

    fn run_pass(&mut self, rules: &[Rule], task: EnforcerTask) -> PassResult {
        let policy = Arc::new(Policy { mode: Mode::On, rules: rules.into(), ..Policy::default() });
        self.now.since_boot += Duration::from_secs(10);
        self.enforcer
            .run_pass(
                &mut self.gpu,
                &ActivitySample::default(),
                &EnforcerCommand { policy, task },
                self.now,
            )
            .unwrap()
    }

    /// Runs two passes under `rules`, and returns the first one's report and commands. Asserts that
    /// the second writes nothing.
    fn enforce_rules(&mut self, rules: &[Rule]) -> (Arc<EnforcementReport>, String) {
        let [first, second] = [0, 1]
            .map(|_| (self.run_pass(rules, EnforcerTask::Enforce).report, self.take_commands()));
        assert_eq!(second.1, "");
        first
    }

    fn restore_on_exit(&mut self) -> String {
        assert_eq!(
            self.run_pass(&[], EnforcerTask::Restore(RestoreTrigger::Exit)).progress,
            TaskProgress::Done
        );
        self.take_commands()
    }

    fn take_commands(&self) -> String {
        std::mem::take(&mut self.gpu.card.0.lock().commands).join(", ")
    }
}

fn create_sm_rules(mhz: u32) -> [Rule; 1] {
    [Rule { sm: Some(ClockValue::Exact(mhz)), ..Rule::default() }]
}

#[test]
fn original_level_and_bounds_are_restored() {
    for (chip, level, bounds, mhz, expected_set_commands, expected_restore_commands) in [
        (
            ChipFamily::Instinct,
            "auto",
            FACTORY_BOUNDS_MHZ,
            1700,
            "manual, s 0 1699, s 1 1700, c",
            "auto",
        ),
        (
            ChipFamily::Instinct,
            "manual",
            [800, 1500],
            1700,
            "s 1 1700, s 0 1699, c",
            "s 0 800, s 1 1500, c",
        ),
        (ChipFamily::Instinct, "perf_determinism", [500, 1900], 1700, "s 1 1700, c", "s 1 1900, c"),
        (
            ChipFamily::Instinct,
            "auto",
            FACTORY_BOUNDS_MHZ,
            500,
            "manual, s 0 499 (refused), perf_determinism, s 1 500, c",
            "auto",
        ),
        (
            ChipFamily::Rdna,
            "auto",
            FACTORY_BOUNDS_MHZ,
            1700,
            "s 0 1700, s 1 1700, c",
            "s 0 500, s 1 2100, c",
        ),
        (ChipFamily::Rdna1, "auto", FACTORY_BOUNDS_MHZ, 1400, "s 1 1400, c", "s 1 2100, c"),
        (
            ChipFamily::Rdna,
            "manual",
            [600, 1200],
            1700,
            "s 1 1700, s 0 1700, c",
            "s 0 600, s 1 1200, c",
        ),
        (
            ChipFamily::Rdna,
            "low",
            FACTORY_BOUNDS_MHZ,
            1700,
            "s 0 1700, s 1 1700, c, auto",
            "s 0 500, s 1 2100, c, low",
        ),
    ] {
        let mut fixture = EnforcerFixture::new(chip, level, bounds);
        let (report, commands) = fixture.enforce_rules(&create_sm_rules(mhz));
        assert_eq!(
            (commands.as_str(), report.state, report.settings.sm.applied),
            (expected_set_commands, EnforcementState::InPolicy, Some(f64::from(mhz) * 1e6))
        );
        assert_eq!(fixture.restore_on_exit(), expected_restore_commands);
        let driver = fixture.gpu.card.0.lock();
        assert_eq!((driver.performance_level.as_str(), driver.bounds_mhz), (level, bounds));
    }
}

#[test]
fn changed_bounds_are_reverted_without_rules() {
    let mut instinct = EnforcerFixture::new(ChipFamily::Instinct, "auto", FACTORY_BOUNDS_MHZ);
    assert_eq!(instinct.enforce_rules(&[]).1, "");
    let mut driver = instinct.gpu.card.0.lock();
    driver.performance_level = "manual".into();
    driver.bounds_mhz = [500, 900];
    drop(driver);
    assert_eq!(instinct.enforce_rules(&[]).1, "auto");
    assert_eq!(instinct.restore_on_exit(), "");
}

#[test]
fn forced_level_is_reverted_without_rules() {
    let mut radeon = EnforcerFixture::new(ChipFamily::Rdna, "auto", FACTORY_BOUNDS_MHZ);
    radeon.enforce_rules(&[]);
    radeon.gpu.card.0.lock().performance_level = "low".into();
    assert_eq!(radeon.enforce_rules(&[]).1, "s 0 500, s 1 2100, c, auto");
    assert_eq!(radeon.restore_on_exit(), "");
}

#[test]
fn external_bounds_are_kept_on_exit() {
    let mut fixture = EnforcerFixture::new(ChipFamily::Instinct, "auto", FACTORY_BOUNDS_MHZ);
    fixture.enforce_rules(&create_sm_rules(1700));
    fixture.gpu.card.0.lock().bounds_mhz = [500, 900];
    assert_eq!(fixture.restore_on_exit(), "");
}

#[test]
fn radeon_memory_bound_is_written_independently() {
    let mut fixture = EnforcerFixture::new(ChipFamily::Rdna, "auto", FACTORY_BOUNDS_MHZ);
    assert_eq!(
        fixture
            .enforce_rules(&[Rule { memory: Some(ClockValue::Exact(875)), ..Rule::default() }])
            .1,
        "m 1 875, c"
    );
    assert_eq!(fixture.restore_on_exit(), "m 1 1000, c");
}

#[test]
fn unenforceable_rule_reports_reason() {
    for (chip, mhz, state, reason) in [
        (ChipFamily::Rdna4, 1700, EnforcementState::Unsupported, "only a clock offset"),
        (
            ChipFamily::Rdna,
            3000,
            EnforcementState::Unsupported,
            "outside this GPU's range of 500 MHz to 2100 MHz",
        ),
        (ChipFamily::Instinct, 1700, EnforcementState::Failed, "permission denied"),
    ] {
        let mut fixture = EnforcerFixture::new(chip, "auto", FACTORY_BOUNDS_MHZ);
        fixture.gpu.card.0.lock().is_read_only = state == EnforcementState::Failed;
        let (report, commands) = fixture.enforce_rules(&create_sm_rules(mhz));
        assert_eq!(
            (report.state, commands.as_str(), report.settings.sm.applied),
            (state, "", (chip != ChipFamily::Rdna4).then_some(2100e6))
        );
        assert!(report.reason.as_ref().unwrap().contains(reason));
    }
}

#[test]
fn out_of_range_clock_is_rejected_in_manual_level() {
    let mut fixture = EnforcerFixture::new(ChipFamily::Instinct, "manual", [800, 1500]);
    assert_eq!(
        fixture.run_pass(&create_sm_rules(100), EnforcerTask::Enforce).report.state,
        EnforcementState::Unsupported
    );
    let driver = fixture.gpu.card.0.lock();
    assert_eq!((driver.performance_level.as_str(), driver.bounds_mhz), ("manual", [800, 1500]));
}

#[test]
fn level_forced_over_enforced_bounds_is_reverted() {
    let mut fixture = EnforcerFixture::new(ChipFamily::Rdna, "auto", FACTORY_BOUNDS_MHZ);
    fixture.enforce_rules(&create_sm_rules(1700));
    fixture.gpu.card.0.lock().performance_level = "profile_standard".into();
    assert_eq!(fixture.enforce_rules(&create_sm_rules(1700)).1, "s 0 1700, s 1 1700, c, auto");
}

#[test]
fn externally_forced_level_is_kept_on_exit() {
    let mut fixture = EnforcerFixture::new(ChipFamily::Rdna, "auto", FACTORY_BOUNDS_MHZ);
    fixture.enforce_rules(&create_sm_rules(1700));
    fixture.gpu.card.0.lock().performance_level = "high".into();
    assert_eq!(fixture.restore_on_exit(), "s 0 500, s 1 2100, c");
}
