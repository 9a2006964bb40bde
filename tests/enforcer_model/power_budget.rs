//! Model-based test of `total_at_most`: four enforcers run in a random order, on commands that may be
//! outdated, while GPUs are lost, writes fail, the policy changes and the service restarts.

use std::{sync::Arc, time::Duration};

use gpuwarden_backends::sim::SimGpu;
use gpuwarden_device::{DeviceSettings, Error, GpuIdentity, WriteOperation};
use gpuwarden_enforcer::{
    CapValue, ClockValue, Device, EnforcementCoordinator, Enforcer, EnforcerCommand, GpuSelector,
    LockError, MemoryStore, Mode, NodeLock, Policy, PowerCap, PowerState, Rule, Timestamp,
};

const GPU_COUNT: usize = 4;
const MIN_WATTS: u32 = 200;
const MAX_WATTS: u32 = 700;

struct FreeLock;

impl NodeLock for FreeLock {
    fn try_acquire(&mut self) -> Result<(), LockError> {
        Ok(())
    }

    fn release_lock(&mut self) {}
}

struct ModelGpu {
    identity: Arc<GpuIdentity>,
    hardware: SimGpu,
    is_lost: bool,
    /// Whether the GPU is lost in its next write, after that has taken effect.
    is_lost_in_write: bool,
}

impl ModelGpu {
    fn get_watts(&self) -> u32 {
        self.hardware.direct_values.power_limit.unwrap() / 1000
    }
}

impl Device for ModelGpu {
    fn get_identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn read_settings(&mut self, with_range: bool) -> gpuwarden_device::Result<DeviceSettings> {
        if self.is_lost { Err(Error::Lost) } else { Ok(self.hardware.get_settings(with_range)) }
    }

    fn list_processes(&mut self) -> gpuwarden_device::Result<Vec<u32>> {
        Ok(Vec::new())
    }

    fn write_setting(&mut self, write: &WriteOperation) -> gpuwarden_device::Result<()> {
        self.hardware.apply_write(write)?;
        self.is_lost = std::mem::take(&mut self.is_lost_in_write);
        if self.is_lost { Err(Error::Lost) } else { Ok(()) }
    }
}

/// One GPU's thread: its enforcer, the command that it has fetched, and its last result.
struct ModelActor {
    enforcer: Enforcer,
    fetched_command: Option<EnforcerCommand>,
    power_state: Option<PowerState>,
}

impl ModelActor {
    /// As in the service, the GPU is unresponsive until its next pass.
    fn record_outage(&mut self) {
        self.enforcer.invalidate_observations();
        if let Some(state) = &mut self.power_state {
            state.is_responsive = false;
        }
    }
}

struct ModelNode {
    gpus: Vec<ModelGpu>,
    actors: Vec<ModelActor>,
    coordinator: EnforcementCoordinator,
    command: EnforcerCommand,
    /// The current total or, while an actor has an older command, the highest of theirs.
    allowed_watts: u32,
    now: Timestamp,
}

fn build_policy(rng: &mut fastrand::Rng) -> Policy {
    let total_watts = rng.u32(MIN_WATTS * GPU_COUNT as u32..3000);
    let mut power_caps =
        vec![PowerCap::new(GpuSelector::default(), CapValue::Total(total_watts * 1000), None)];
    let selector =
        GpuSelector { index: Some(rng.u32(..GPU_COUNT as u32)), ..GpuSelector::default() };
    let milliwatts = rng.u32(MIN_WATTS..=MAX_WATTS) * 1000;
    let mut rules = vec![Rule { power_limit_watts: Some(ClockValue::Max), ..Rule::default() }];
    match rng.u8(..4) {
        0 => power_caps.push(PowerCap::new(selector, CapValue::Total(milliwatts), None)),
        1 => rules.insert(
            0,
            Rule {
                selector,
                power_limit_watts: Some(ClockValue::Exact(milliwatts)),
                ..Rule::default()
            },
        ),
        _ => {}
    }
    Policy { mode: Mode::On, power_caps, rules, ..Policy::default() }
}

fn get_total_watts(policy: &Policy) -> u32 {
    let CapValue::Total(milliwatts) = policy.power_caps[0].at_most else {
        panic!("expected a total")
    };
    milliwatts / 1000
}

impl ModelNode {
    /// Starts a service that has no journal, on `gpus`.
    fn start_service(gpus: Vec<ModelGpu>, policy: Policy, now: Timestamp) -> Self {
        let create_actor = |gpu: &ModelGpu| {
            let store = Box::new(MemoryStore::default());
            let mut enforcer =
                Enforcer::new(gpu.identity.clone(), store, Duration::from_secs(10), now);
            enforcer.attach_device(gpu.identity.clone(), gpu.hardware.get_limits());
            ModelActor { enforcer, fetched_command: None, power_state: None }
        };
        let mut coordinator = EnforcementCoordinator::new(policy, Box::new(FreeLock));
        let command = coordinator.compute_next_command(true);
        Self {
            actors: gpus.iter().map(create_actor).collect(),
            gpus,
            coordinator,
            allowed_watts: get_total_watts(&command.policy),
            command,
            now,
        }
    }

    fn sum_watts(&self) -> u32 {
        self.gpus.iter().map(ModelGpu::get_watts).sum()
    }

    fn run_control_loop(&mut self) {
        let pairs = || self.gpus.iter().zip(&self.actors);
        let is_ready = pairs().all(|(gpu, actor)| gpu.is_lost || actor.power_state.is_some());
        let states = pairs().filter(|_| is_ready).map(|(gpu, actor)| {
            actor
                .power_state
                .clone()
                .unwrap_or(PowerState::from_last_known_limit(gpu.identity.clone(), None))
        });
        self.coordinator.update_caps(&[], &states.collect::<Vec<_>>(), self.now);
        self.command = self.coordinator.compute_next_command(true);
        let total_watts = get_total_watts(&self.command.policy);
        let is_current = |actor: &ModelActor| {
            actor.fetched_command.as_ref().is_none_or(|command| *command == self.command)
        };
        if total_watts > self.allowed_watts || self.actors.iter().all(is_current) {
            self.allowed_watts = total_watts;
        }
    }

    /// Fetches the command, or runs a pass with the one fetched earlier. Checks each raise.
    fn step_actor(&mut self, index: usize) {
        self.now.since_boot += Duration::from_millis(250);
        let old_watts = self.gpus[index].get_watts();
        let (gpu, actor) = (&mut self.gpus[index], &mut self.actors[index]);
        if gpu.is_lost {
            actor.fetched_command = None;
            return actor.record_outage();
        }
        let Some(command) = actor.fetched_command.take() else {
            return actor.fetched_command = Some(self.command.clone());
        };
        let activity = gpu.hardware.sample_activity();
        match actor.enforcer.run_pass(gpu, &activity, &command, self.now) {
            Ok(pass) => actor.power_state = Some(pass.power_state),
            Err(_) => actor.record_outage(),
        }
        let limits: Vec<_> = self.gpus.iter().map(ModelGpu::get_watts).collect();
        assert!(
            limits[index] <= old_watts || self.sum_watts() <= self.allowed_watts,
            "GPU {index} rose from {old_watts} W, giving {limits:?} under {command:?}"
        );
    }
}

#[test]
fn limits_never_rise_above_total_and_converge() {
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let create_gpu = |index| {
            let mut hardware = SimGpu::new(index);
            hardware.direct_values.power_limit = Some(rng.u32(MIN_WATTS..=MAX_WATTS) * 1000);
            let identity = GpuIdentity {
                index,
                uuid: hardware.uuid.clone(),
                name: "H100".into(),
                ..GpuIdentity::default()
            };
            ModelGpu {
                identity: identity.into(),
                hardware,
                is_lost: false,
                is_lost_in_write: false,
            }
        };
        let gpus = (0..GPU_COUNT as u32).map(create_gpu).collect();
        let mut node = ModelNode::start_service(
            gpus,
            build_policy(&mut rng),
            Timestamp { since_boot: Duration::from_secs(1), unix_seconds: 0 },
        );
        for _ in 0..300 {
            let index = rng.usize(..GPU_COUNT);
            match rng.u8(..100) {
                0 => node = ModelNode::start_service(node.gpus, build_policy(&mut rng), node.now),
                1..3 => {
                    node.coordinator.reload_policy(build_policy(&mut rng), &[], node.now).unwrap();
                    node.run_control_loop();
                }
                3 => node.gpus[index].is_lost = true,
                4 => node.gpus[index].is_lost_in_write = true,
                5 => node.gpus[index].hardware.quirks.denies_writes = true,
                6..10 => clear_faults(&mut node.gpus[index]),
                10..30 => node.run_control_loop(),
                _ => node.step_actor(index),
            }
        }

        node.gpus.iter_mut().for_each(clear_faults);
        for _ in 0..8 {
            node.now.since_boot += Duration::from_hours(1);
            node.run_control_loop();
            (0..GPU_COUNT * 3).for_each(|step| node.step_actor(step % GPU_COUNT));
        }
        let policy = &node.command.policy;
        let share_watts = (get_total_watts(policy) / GPU_COUNT as u32).min(MAX_WATTS);
        let mut limits: Vec<_> = node.gpus.iter().map(ModelGpu::get_watts).collect();
        limits.sort();
        // At most one GPU has a lower rule or cap.
        assert!(
            limits[1..] == [share_watts; GPU_COUNT - 1],
            "seed {seed}: {limits:?} under {policy:?}"
        );
    }
}

fn clear_faults(gpu: &mut ModelGpu) {
    gpu.is_lost = false;
    gpu.is_lost_in_write = false;
    gpu.hardware.quirks.denies_writes = false;
}
