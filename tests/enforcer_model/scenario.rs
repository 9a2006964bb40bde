//! A seeded scenario on one node: operator actions, jobs, competing writers and injected faults.

use std::{sync::Arc, time::Duration};

use gpuwarden_backends::sim::SimLoad;
use gpuwarden_device::{SettingKind, WorkloadOwner, WriteOperation};
use gpuwarden_enforcer::{
    CapValue, ClockMechanism, ClockValue, EnforcementState, EnforcerCommand, EnforcerTask,
    ExitAction, GpuSelector, GpuUsers, Hold, HoldScope, Mode, Policy, PowerCap, RestoreTrigger,
    Rule,
};

use crate::{
    choices::{Choices, StepSource},
    environment::{EnvironmentHandle, InjectedFaults, ReadFault, WriteFault},
    hardware::Hardware,
    oracle::{JOB_SM_CLOCK_MHZ, WritePermission, find_expected_cap},
    process::{SimulatedProcess, SimulatedService},
};

pub const CORRECTION_WINDOW: Duration = Duration::from_mins(1);
/// The time step that lets the correction window and retry back-offs expire.
pub const BACKOFF_EXPIRY_DELAY: Duration = CORRECTION_WINDOW.saturating_mul(7);
/// SM clocks from this value up are outside the range of every simulated GPU.
pub const MIN_INVALID_CLOCK_MHZ: u32 = 3000;
pub const TENANT_NAMESPACE: &str = "tenant";
const MAX_CORRECTIONS: u32 = 2;

/// The action of one step. `BeginHold` and `BeginRun` instead end an active run or job.
#[derive(Clone, Copy, Debug, strum::EnumString)]
enum Action {
    Poll,
    Interfere,
    InjectFault,
    Crash,
    EditPolicy,
    StopEnforcing,
    CorruptPolicy,
    Exit,
    PollSecondService,
    BeginHold,
    BeginRun,
    EndRun,
    Restore,
    ChangeUsers,
    ChangeLoad,
}

impl Action {
    /// Maps `number` to an action. The size of each range is the action's weight.
    fn from_number(number: u8) -> Self {
        match number {
            0..7 => Self::Poll,
            7..12 => Self::Interfere,
            12..18 => Self::InjectFault,
            18 => Self::Crash,
            19 | 20 => Self::EditPolicy,
            21 | 22 => Self::StopEnforcing,
            23 => Self::CorruptPolicy,
            24 => Self::Exit,
            25 => Self::PollSecondService,
            26 => Self::BeginHold,
            27 => Self::BeginRun,
            28 | 29 => Self::EndRun,
            30 => Self::Restore,
            31..34 => Self::ChangeUsers,
            _ => Self::ChangeLoad,
        }
    }
}

pub struct Scenario {
    pub choices: Choices,
    pub handle: EnvironmentHandle,
    /// The config file's policy, and the write permission of a service that starts with it.
    config_file: (Policy, WritePermission),
    /// Index 0 is the node's service, and index 1 a second service with the same `state_dir`.
    pub services: [Option<SimulatedService>; 2],
    run_process: Option<SimulatedProcess>,
    has_job: bool,
    /// The options that every policy of this scenario has.
    base_policy: Policy,
    /// Index of the first write after the latest reload, hold, run, fault or restart.
    epoch_start_index: usize,
}

impl Scenario {
    /// The first step chooses the hardware and the first policy, and starts the service.
    pub fn new(first_step: &StepSource) -> Self {
        let mut choices = Choices::default();
        choices.begin_step(first_step);
        let base_policy = Policy {
            keep_originals: choices.choose_flag(),
            jobs_set_clocks: choices.choose_flag(),
            ..Policy::default()
        };
        let handle = EnvironmentHandle::new(Hardware::generate_random_gpu(&mut choices));
        let mut scenario = Self {
            choices,
            handle,
            config_file: Default::default(),
            services: [None, None],
            run_process: None,
            has_job: false,
            base_policy,
            epoch_start_index: 0,
        };
        scenario.edit_config(Mode::On);
        if scenario.choices.choose_flag_with_odds(4) {
            scenario.start_job();
        }
        // Poll before any fault: a getter that fails from the first read appears unsupported.
        scenario.poll_service(0);
        scenario
    }

    fn create_process_handle(&mut self) -> EnvironmentHandle {
        self.handle.process_id += 1;
        self.handle.clone()
    }

    fn start_epoch(&mut self) {
        self.epoch_start_index = self.handle.lock_environment().writes.len();
    }

    pub fn poll_service(&mut self, index: usize) -> Option<EnforcementState> {
        if self.services[index].is_none() {
            let (policy, permission) = self.config_file.clone();
            self.services[index] =
                Some(SimulatedService::new(self.create_process_handle(), policy, permission));
            self.start_epoch();
        }
        let overshoot_mhz = self.choices.choose_option([0, 0, 0, 0, 0, 0, 15, 30]);
        let service = self.services[index].as_mut().unwrap();
        // Retries of a failed write do not count against `max_corrections`.
        let has_fault = self.handle.lock_environment().faults.next_write_fault.is_some();
        // Nor does the first write through a new driver handle.
        let has_fault = has_fault || !service.process.is_attached;
        let start_time = self.handle.lock_environment().now;
        let state = service.poll_gpu(overshoot_mhz).map(|pass| pass.report.state);
        if service.process.has_crashed {
            self.services[index] = None;
        }
        // The first write after a hold is not a correction, and caps are written during a hold.
        let is_held = self
            .handle
            .lock_environment()
            .hold
            .as_ref()
            .is_some_and(|(_, expiry)| *expiry > start_time);
        if has_fault || is_held || state == Some(EnforcementState::Held) {
            self.start_epoch();
        }
        self.assert_correction_limit();
        state
    }

    /// Asserts that the last write was repeated at most `MAX_CORRECTIONS` times per window.
    fn assert_correction_limit(&self) {
        let environment = self.handle.lock_environment();
        let Some((now, last_write)) = environment.writes[self.epoch_start_index..].last() else {
            return;
        };
        let is_repeat = |(timestamp, write): &&(Duration, WriteOperation)| {
            write == last_write && *now - *timestamp < CORRECTION_WINDOW
        };
        let repeat_count =
            environment.writes[self.epoch_start_index..].iter().filter(is_repeat).count();
        // One write sets both application clocks, and each clock has its own initial write.
        let sets_both_clocks = matches!(
            last_write,
            WriteOperation::Application { .. } | WriteOperation::ResetApplication
        );
        let initial_write_count = if sets_both_clocks { 2 } else { 1 };
        let always_fails = sets_both_clocks && !environment.hardware.has_application_clocks();
        assert!(
            always_fails || repeat_count <= MAX_CORRECTIONS as usize + initial_write_count,
            "invariant 8: {repeat_count} repeats exceed max_corrections: {last_write}"
        );
    }

    fn generate_rule(&mut self) -> Rule {
        use ClockValue::*;
        let sm = self.choices.choose_option([
            None,
            Some(Exact(1410)),
            Some(Exact(1200)),
            Some(Max),
            Some(Default),
            Some(Original),
        ]);
        if self.handle.lock_environment().hardware.as_nvidia_mut().is_none() {
            return convert_to_ceiling(Rule { sm, ..Rule::default() });
        }
        let rule = Rule {
            sm,
            memory: self.choices.choose_option([None, None, Some(Exact(1593)), Some(Max)]),
            power_limit_watts: self.choices.choose_option([None, Some(Exact(560_000))]),
            mechanism: self.choices.choose_option([
                ClockMechanism::Auto,
                ClockMechanism::Auto,
                ClockMechanism::Application,
                ClockMechanism::Lock,
            ]),
            ..Rule::default()
        };
        if rule.mechanism == ClockMechanism::Lock { convert_to_ceiling(rule) } else { rule }
    }

    fn generate_cap(&mut self) -> PowerCap {
        let milliwatts = self.choices.choose_option([400_000, 500_000, 650_000]);
        let seconds = self.choices.choose_value(|rng| rng.u64(1..30));
        let mut environment = self.handle.lock_environment();
        environment.oracle.known_caps_milliwatts.insert(milliwatts);
        let until = self.choices.choose_flag().then_some(environment.now.as_secs() + seconds);
        PowerCap::new(GpuSelector::default(), CapValue::Milliwatts(milliwatts), until)
    }

    /// Replaces the GPU's pods and Slurm jobs. Once the kubelet has responded, `pods` is never
    /// `None` again.
    fn change_users(&mut self) {
        let create_pod = |namespace: &&str| WorkloadOwner {
            namespace: (*namespace).into(),
            pod: "pod".into(),
            ..WorkloadOwner::default()
        };
        let pods = self
            .choices
            .choose_option([
                &[][..],
                &[TENANT_NAMESPACE],
                &[TENANT_NAMESPACE],
                &[TENANT_NAMESPACE, "other"],
            ])
            .iter()
            .map(create_pod)
            .collect();
        let job_ids = self
            .choices
            .choose_option([None, None, Some("1"), Some("2")])
            .into_iter()
            .map(String::from)
            .collect();
        self.handle.lock_environment().users =
            GpuUsers { pods: Some(pods), job_ids, ..GpuUsers::default() };
        self.start_epoch();
    }

    pub fn edit_config(&mut self, mode: Mode) {
        let rule = (!self.choices.choose_flag_with_odds(6)).then(|| self.generate_rule());
        let on_exit = if self.choices.choose_flag_with_odds(8) {
            ExitAction::Keep
        } else if self.base_policy.jobs_set_clocks {
            ExitAction::Restore
        } else {
            ExitAction::KeepCaps
        };
        let mut rules: Vec<_> = rule.iter().cloned().collect();
        if self.choices.choose_flag_with_odds(4) {
            let selector =
                GpuSelector { namespace: Some(TENANT_NAMESPACE.into()), ..GpuSelector::default() };
            rules.insert(0, Rule { selector, ..self.generate_rule() });
        }
        let power_caps =
            (0..self.choices.choose_option([0, 0, 1, 2])).map(|_| self.generate_cap()).collect();
        let policy = Policy {
            power_caps,
            mode,
            on_exit,
            rules,
            window: CORRECTION_WINDOW,
            max_corrections: MAX_CORRECTIONS,
            ..self.base_policy.clone()
        };
        self.config_file = (policy.clone(), WritePermission::Policy(policy));
        self.reload_config(true);
    }

    /// Empties the config file, or gives it an out-of-range clock. The mode comes from a flag, so
    /// it stays `on`.
    fn corrupt_config(&mut self) {
        let policy =
            Policy { mode: Mode::On, is_from_empty_file: false, ..self.config_file.0.clone() };
        self.config_file = if self.choices.choose_flag() {
            (
                Policy {
                    rules: Vec::new(),
                    power_caps: Vec::new(),
                    is_from_empty_file: true,
                    ..policy
                },
                WritePermission::EmptyFile,
            )
        } else {
            let invalid_rule = Rule {
                sm: Some(ClockValue::Exact(
                    self.choices.choose_value(|rng| rng.u32(MIN_INVALID_CLOCK_MHZ..u32::MAX)),
                )),
                mechanism: ClockMechanism::Auto,
                ..self.generate_rule()
            };
            (Policy { rules: vec![invalid_rule], ..policy }, WritePermission::RejectedRule)
        };
        self.reload_config(false);
    }

    fn reload_config(&mut self, is_intended: bool) {
        let (policy, permission) = &self.config_file;
        for service in self.services.iter_mut().flatten() {
            // A service that cannot validate the file behaves like one that starts with it.
            let can_validate = if policy.is_from_empty_file {
                !service.intended_policy.is_from_empty_file
            } else {
                service.has_read_gpu()
            };
            service.reload_policy(
                policy.clone(),
                (is_intended || !can_validate).then(|| permission.clone()),
            );
        }
        self.start_epoch();
    }

    /// Simulates an external write or a GPU reset.
    fn inject_external_change(&mut self) {
        let change_index = self.choices.choose_value(|rng| rng.u8(..7));
        let sm = self.choices.choose_option([705, 900, 1755, 1980]);
        let mut environment = self.handle.lock_environment();
        environment.apply_external_change(|hardware| {
            let has_application_clocks = hardware.has_application_clocks();
            match (change_index, hardware.as_nvidia_mut()) {
                (2, Some(gpu)) if has_application_clocks => gpu.direct_values.memory = Some(1593),
                (3, Some(gpu)) => {
                    gpu.direct_values.power_limit = Some(match sm {
                        900 => 600_000,
                        1980 => 690_000,
                        _ => 300_000,
                    })
                }
                (4, Some(gpu)) => gpu.locks.sm = Some(sm),
                (5, Some(gpu)) => gpu.locks.sm = None,
                (6, _) => hardware.reset_gpu(),
                _ => hardware.set_sm_clock(sm),
            }
        });
    }

    /// Simulates a job that sets its own clock before gpuwarden first reads the GPU.
    fn start_job(&mut self) {
        let is_held = self.choices.choose_flag();
        let mut environment = self.handle.lock_environment();
        if is_held {
            environment.hold = Some((build_timed_hold(HoldScope::All), Duration::MAX));
        } else {
            environment.processes = vec![77];
        }
        environment.apply_external_change(|hardware| hardware.set_sm_clock(JOB_SM_CLOCK_MHZ));
        self.has_job = true;
    }

    fn end_job(&mut self) {
        if self.has_job {
            self.end_run(false);
            let mut environment = self.handle.lock_environment();
            environment.apply_external_change(Hardware::reset_gpu);
            environment.hold = None;
            environment.processes = Vec::new();
            environment.oracle.has_job_ended = true;
            self.has_job = false;
        }
    }

    pub fn stop_service(&mut self, index: usize) {
        let Some(mut service) = self.services[index].take() else { return };
        service.poll_gpu(0);
        let must_restore = service.has_lock()
            && service.has_enforced
            && service.intended_policy.on_exit != ExitAction::Keep;
        let environment = self.handle.lock_environment();
        let InjectedFaults {
            steps_until_crash,
            is_driver_down,
            next_write_fault,
            read_fault,
            is_disk_full: _,
            has_partial_limits,
        } = &environment.faults;
        let can_restore = steps_until_crash.is_none()
            && !is_driver_down
            && next_write_fault.is_none()
            && read_fault.is_none();
        let can_restore = can_restore && environment.hold.is_none() && !service.process.has_crashed;
        // An original that a job may have set is not restored without the device limits.
        let had_job = self.has_job || environment.oracle.has_job_ended;
        let can_restore = can_restore && !(*has_partial_limits && had_job);
        let may_keep_cap = service.intended_policy.mode == Mode::On
            && service.intended_policy.on_exit == ExitAction::KeepCaps
            && !environment.oracle.known_caps_milliwatts.is_empty();
        let old_power_limit = environment.hardware.get_effective_limit(SettingKind::PowerLimit);
        drop(environment);

        let reports_restored = service.shut_down();
        if may_keep_cap {
            let environment = self.handle.lock_environment();
            let cap = find_expected_cap(&service.intended_policy, environment.now.as_secs());
            let power_limit = environment.hardware.get_effective_limit(SettingKind::PowerLimit);
            assert!(
                old_power_limit != cap || power_limit <= cap,
                "the exit raised the power limit above the cap"
            );
        }
        assert!(
            reports_restored || !can_restore,
            "invariant 4: restore failed with no fault or hold active"
        );
        if reports_restored && must_restore && self.run_process.is_none() {
            let environment = self.handle.lock_environment();
            let mut slots =
                environment.oracle.list_changed_slots(&environment.hardware.get_state());
            slots
                .retain(|slot| !may_keep_cap || slot.get_setting_kind() != SettingKind::PowerLimit);
            assert_eq!(slots, [], "invariants 2, 3 and 7: not restored after a clean exit");
        }
        self.start_epoch();
    }

    #[track_caller]
    pub fn assert_restored(&self, message: &str) {
        let environment = self.handle.lock_environment();
        assert_eq!(
            environment.oracle.list_changed_slots(&environment.hardware.get_state()),
            [],
            "{message}"
        );
    }

    pub fn run_restore_command(&mut self, mode: Mode) -> bool {
        let permission =
            if mode == Mode::DryRun { WritePermission::Denied } else { WritePermission::Undo };
        let is_done = SimulatedProcess::new(self.create_process_handle()).run_to_completion(
            &build_command(mode, EnforcerTask::Restore(RestoreTrigger::Command)),
            &permission,
        );
        if is_done && mode != Mode::DryRun {
            self.assert_restored(
                "invariants 2 and 7: not restored after a successful restore command",
            );
        }
        self.start_epoch();
        is_done
    }

    fn start_run(&mut self) {
        let is_nvidia = self.handle.lock_environment().hardware.as_nvidia_mut().is_some();
        let memory =
            self.choices.choose_option([None, is_nvidia.then_some(ClockValue::Exact(1593))]);
        let power_limit_watts =
            self.choices.choose_option([None, is_nvidia.then_some(ClockValue::Exact(610_000))]);
        let rule = Rule {
            sm: Some(ClockValue::Exact(1305)),
            memory,
            power_limit_watts,
            ..Rule::default()
        };
        let mut run = SimulatedProcess::new(self.create_process_handle());
        if self.choices.choose_flag_with_odds(5) {
            run.run_to_completion(
                &build_command(Mode::DryRun, EnforcerTask::Pin(Arc::new(rule))),
                &WritePermission::Denied,
            );
            return;
        }
        run.poll_gpu(&EnforcerCommand::default(), WritePermission::Denied, 0);
        self.handle.lock_environment().hold = Some((Hold::Run, Duration::MAX));
        let permission = WritePermission::Run(rule.clone());
        let is_pinned = run.run_to_completion(
            &build_command(Mode::Off, EnforcerTask::Restore(RestoreTrigger::Run)),
            &permission,
        ) && run.run_to_completion(
            &build_command(Mode::Off, EnforcerTask::Pin(Arc::new(rule))),
            &permission,
        );
        self.run_process = Some(run);
        if !is_pinned {
            self.end_run(true);
        }
        self.start_epoch();
    }

    fn end_run(&mut self, is_clean_exit: bool) {
        let Some(mut run) = self.run_process.take() else { return };
        if is_clean_exit {
            run.run_to_completion(
                &build_command(Mode::Off, EnforcerTask::Restore(RestoreTrigger::Run)),
                &WritePermission::Run(Rule::default()),
            );
        }
        self.handle.lock_environment().hold = None;
        self.start_epoch();
    }

    fn inject_fault(&mut self) {
        use WriteFault::*;
        let fault_index = self.choices.choose_value(|rng| rng.u8(..9));
        let steps = self.choices.choose_value(|rng| rng.u32(1..6));
        let resets_gpu = self.choices.choose_flag();
        let write_fault = self.choices.choose_option([
            Fails,
            Ignored,
            FailsMidway,
            FailsMidway,
            TimesOut,
            LosesDriver,
        ]);
        let read_fault = self.choices.choose_option([ReadFault::Fails, ReadFault::LacksClocks]);
        let mut environment = self.handle.lock_environment();
        match fault_index {
            0 => environment.faults.steps_until_crash = Some(steps),
            1 => environment.faults.is_disk_full = true,
            2 | 3 => environment.faults.next_write_fault = Some(write_fault),
            4 => environment.faults.read_fault = Some(read_fault),
            5 => {
                environment.faults.is_driver_down = true;
                if resets_gpu {
                    environment.apply_external_change(Hardware::reset_gpu);
                }
            }
            6 => environment.faults.has_partial_limits = true,
            _ => environment.faults = InjectedFaults::default(),
        }
    }

    pub fn run_step(&mut self, has_competing_writer: bool) {
        let action = self.choices.choose_value(|rng| {
            let choice_count = if has_competing_writer && rng.u8(..3) > 0 { 12 } else { 37 };
            Action::from_number(rng.u8(..choice_count))
        });
        let has_no_run_or_job = self.run_process.is_none() && !self.has_job;
        match action {
            Action::Poll => (0..self.choices.choose_value(|rng| rng.u8(1..6)))
                .for_each(|_| _ = self.poll_service(0)),
            Action::Interfere => self.inject_external_change(),
            Action::InjectFault => self.inject_fault(),
            Action::Crash => self.services[0] = None,
            Action::EditPolicy => self.edit_config(Mode::On),
            Action::StopEnforcing => {
                let mode = self.choices.choose_option([Mode::Off, Mode::DryRun]);
                self.edit_config(mode);
            }
            Action::CorruptPolicy => self.corrupt_config(),
            Action::Exit => self.stop_service(0),
            Action::PollSecondService => _ = self.poll_service(1),
            Action::BeginHold if has_no_run_or_job => {
                let scope = self.choices.choose_option([
                    HoldScope::All,
                    HoldScope::All,
                    HoldScope::Clocks,
                    HoldScope::Power,
                ]);
                let mut environment = self.handle.lock_environment();
                environment.hold = Some((
                    build_timed_hold(scope),
                    environment.now
                        + Duration::from_secs(self.choices.choose_value(|rng| rng.u64(1..8))),
                ));
            }
            Action::BeginRun if has_no_run_or_job => self.start_run(),
            Action::BeginHold | Action::BeginRun | Action::EndRun => {
                let is_clean_exit = self.choices.choose_flag();
                self.end_run(is_clean_exit);
                self.end_job();
            }
            Action::Restore if self.run_process.is_none() => {
                let mode = self.choices.choose_option([Mode::Off, Mode::DryRun]);
                self.run_restore_command(mode);
            }
            Action::ChangeUsers => self.change_users(),
            Action::Restore | Action::ChangeLoad => {
                use SimLoad::*;
                let load = self.choices.choose_option([
                    Idle,
                    Context,
                    Busy,
                    Busy,
                    PowerCapped,
                    Stuck(660),
                ]);
                self.handle.lock_environment().hardware.set_load(load);
            }
        }
    }

    /// Clears all faults, ends any job or run, and polls until the service converges.
    pub fn run_until_quiescent(&mut self) {
        self.handle.lock_environment().faults = InjectedFaults::default();
        self.end_run(false);
        self.end_job();
        self.stop_service(1);
        self.handle.lock_environment().users.job_ids.clear();
        self.handle.lock_environment().users.pods.get_or_insert_default();
        self.handle.lock_environment().hardware.set_load(SimLoad::Busy);
        for _ in 0..4 {
            self.handle.lock_environment().now += BACKOFF_EXPIRY_DELAY;
            (0..6).for_each(|_| _ = self.poll_service(0));
        }
    }
}

fn build_timed_hold(scope: HoldScope) -> Hold {
    Hold::Timed { owner: String::new(), scope }
}

fn build_command(mode: Mode, task: EnforcerTask) -> EnforcerCommand {
    EnforcerCommand { policy: Arc::new(Policy { mode, ..Policy::default() }), task }
}

/// Prints the steps of a failed scenario, so that it can be replayed.
impl Drop for Scenario {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let mut environment = self.handle.lock_environment();
            let quirks = environment.hardware.as_nvidia_mut().map(|gpu| gpu.quirks);
            eprintln!(
                "{}\n{quirks:?}\n{:?}\nwrites: {:?}",
                self.choices.format_steps(),
                environment.hardware.get_state(),
                environment.writes
            );
        }
    }
}

/// Makes one of the generated clocks a ceiling. That takes no choice, so recorded scenarios stay valid.
fn convert_to_ceiling(mut rule: Rule) -> Rule {
    rule.sm_at_most = rule.sm.take_if(|sm| *sm == ClockValue::Exact(1200));
    rule
}
