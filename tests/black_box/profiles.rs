//! Runs every card in `tests/data/profiles` on every driver branch that supports it.

use gpuwarden_backends::sim::{ApplicationClockSupport, SimLoad, SimMigDevice, SimProcess};
use gpuwarden_device::ClockEventReasons;

use crate::support::{
    NvmlFault, Scrape, TestNode,
    hardware::{FakeGpuState, LimitCounterMode},
    nvml,
    profiles::{GpuModelProfile, list_supported_cards},
    wait_until, wait_until_equal,
};

/// One combination of the driver behaviours that no source documents.
#[derive(Clone, Copy, Debug)]
struct DriverVariant {
    /// The error code of the application-clock getters, or `None` if they succeed.
    getter_error_code: Option<u32>,
    range_shows_lock: bool,
    limit_counter: LimitCounterMode,
}

/// Returns the variants to test on `branch`. The application-clock getters are known to work up to
/// branch 580.
fn list_driver_variants(branch: &str) -> Vec<DriverVariant> {
    use LimitCounterMode::*;
    const ERROR_NOT_SUPPORTED: u32 = 3;
    const ERROR_DEPRECATED: u32 = 26;
    let variants = [
        (None, false, Never),
        (None, true, BelowMax),
        (Some(ERROR_DEPRECATED), false, BelowMax),
        (Some(ERROR_DEPRECATED), true, AtTop),
        (Some(ERROR_NOT_SUPPORTED), false, AtTop),
        (Some(ERROR_NOT_SUPPORTED), true, Never),
    ];
    let variant_count = match branch {
        "590" | "615" => variants.len(),
        "570" | "580" => 2,
        _ => 1,
    };
    variants[..variant_count]
        .iter()
        .map(|&(getter_error_code, range_shows_lock, limit_counter)| DriverVariant {
            getter_error_code,
            range_shows_lock,
            limit_counter,
        })
        .collect()
}

impl DriverVariant {
    fn configure_gpu(self, gpu: &mut FakeGpuState) {
        if let Some(code) = self.getter_error_code {
            gpu.model.quirks.application_clocks = ApplicationClockSupport::Gone;
            gpu.application_clock_error_code = code;
        }
        gpu.model.quirks.range_shows_lock = self.range_shows_lock;
        gpu.limit_counter = self.limit_counter;
    }
}

struct ProfileFixture {
    node: TestNode,
    cards: Vec<GpuModelProfile>,
    description: String,
}

impl ProfileFixture {
    fn run_for_each_variant(branch: &str, check: impl Fn(&Self)) {
        for variant in list_driver_variants(branch) {
            let cards = list_supported_cards(branch);
            let mut node = TestNode::with_cards(branch, &cards);
            node.set_option("POLL__INTERVAL", "50ms")
                .set_option("POLL__SLOW_INTERVAL", "500ms")
                .set_option("ENFORCE__WINDOW", "1h");
            let fixture = Self { node, cards, description: format!("{branch}, {variant:?}") };
            fixture.get_gpu_indices().for_each(|gpu_number| {
                fixture.node.with_gpu(gpu_number, |gpu| variant.configure_gpu(gpu))
            });
            check(&fixture);
        }
    }

    fn get_gpu_indices(&self) -> std::ops::Range<u32> {
        0..self.cards.len() as u32
    }

    fn set_load(&self, load: SimLoad) {
        self.get_gpu_indices()
            .for_each(|gpu_number| self.node.with_model(gpu_number, |gpu| gpu.load = load));
    }

    /// Asserts that `scrape` meets no condition of the shipped alert rules.
    fn assert_no_alerts(&self, scrape: &Scrape) {
        for (gpu_index, card) in self.get_gpu_indices().zip(&self.cards) {
            let get_gpu_value =
                |selector: &str| scrape.get_value(&format!("{selector} gpu={gpu_index}"));
            let context = format!("{} on {}", card.id, self.description);
            assert_eq!(get_gpu_value("gpu_up"), Some(1.0), "{context}");
            assert_eq!(get_gpu_value("gpu_clock_last_drift_timestamp_seconds"), None, "{context}");
            assert_eq!(
                get_gpu_value("gpuwarden_enforcement_state state=failed"),
                Some(0.0),
                "{context}"
            );
            assert_eq!(
                scrape.get_label_values(&format!("gpu_fault_info gpu={gpu_index}"), "fault"),
                [""; 0],
                "{context}"
            );
            let [applied, original, default] = ["applied", "original", "default"]
                .map(|kind| get_gpu_value(&format!("gpu_clock_{kind}_hertz clock=sm")));
            assert!(
                applied == default && original == default,
                "{context}: {applied:?} {original:?} {default:?}"
            );
            let has_clocks = !["jetson", "vgpu"].contains(&card.id.as_str());
            assert!(
                !has_clocks
                    || default.and(get_gpu_value("gpu_clock_current_hertz clock=sm")).is_some(),
                "{context}"
            );
        }
        assert!(
            scrape.select_series("gpuwarden_poll_errors_total").all(|series| series.value == 0.0),
            "{}",
            self.description
        );
    }
}

fn assert_healthy_cards_unmodified(branch: &str) {
    ProfileFixture::run_for_each_variant(branch, |fixture| {
        fixture.node.write_config("[[enforce.rules]]\nsm = \"default\"");
        let service = fixture.node.start_service(&["--enforce"]);
        let bursts =
            [SimLoad::Busy, SimLoad::Context, SimLoad::Busy, SimLoad::Idle].map(|load| (load, 2));
        for (load, poll_count) in [(SimLoad::Idle, 2), (SimLoad::Busy, 8)].into_iter().chain(bursts)
        {
            fixture.set_load(load);
            service.wait_for_polls(poll_count * fixture.get_gpu_indices().end);
        }
        fixture.assert_no_alerts(&service.scrape_metrics());
        assert_eq!(fixture.node.get_writes(), [""; 0], "{}", fixture.description);
    });
}

fn assert_rule_enforced_or_unsupported(branch: &str) {
    ProfileFixture::run_for_each_variant(branch, |fixture| {
        fixture.node.enforce_rule("sm = 1200\nmig = true");
        fixture.set_load(SimLoad::Busy);
        let service = fixture.node.start_service(&[]);
        let scrape = service.wait_for_polls(6 * fixture.get_gpu_indices().end);
        for (gpu_index, card) in fixture.get_gpu_indices().zip(&fixture.cards) {
            let context = format!("{} on {}", card.id, fixture.description);
            let get_state_value = |state| {
                scrape.get_value(&format!(
                    "gpuwarden_enforcement_state gpu={gpu_index} state={state}"
                ))
            };
            if card.card.can_lock_sm {
                assert_eq!(get_state_value("in_policy"), Some(1.0), "{context}");
                assert_eq!(
                    fixture.node.with_model(gpu_index, |gpu| gpu.sample_activity().current.sm),
                    Some(1200),
                    "{context}"
                );
            } else {
                assert_eq!(get_state_value("unsupported"), Some(1.0), "{context}");
                assert_eq!(
                    scrape
                        .select_series(&format!(
                            "gpuwarden_enforcement_reason_info gpu={gpu_index}"
                        ))
                        .count(),
                    1
                );
            }
        }
        service.assert_clean_shutdown();
        for gpu_index in fixture.get_gpu_indices() {
            assert!(
                fixture.node.with_model(gpu_index, |gpu| gpu.direct_values
                    == gpu.card.get_default_settings()
                    && gpu.locks == Default::default())
            );
        }
    });
}

/// Defines one module of tests for each driver branch.
macro_rules! define_driver_tests {
    ($($name:ident $branch:literal)*) => {$(
        mod $name {
            #[test]
            fn healthy_cards_are_not_modified() {
                super::assert_healthy_cards_unmodified($branch);
            }

            #[test]
            fn rule_is_enforced_where_supported() {
                super::assert_rule_enforced_or_unsupported($branch);
            }
        }
    )*};
}

define_driver_tests! {
    driver_470 "470" driver_535 "535" driver_550 "550" driver_570 "570"
    driver_580 "580" driver_590 "590" driver_615 "615"
}

fn create_busy_node(branch: &str, id: &str, variant: DriverVariant) -> TestNode {
    let node = TestNode::with_card(branch, id);
    node.with_gpu(0, |gpu| variant.configure_gpu(gpu));
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    node
}

#[test]
fn foreign_lock_is_reported_until_rule_clears_it() {
    for (id, mhz) in [("h100", 1005), ("h100", 1695), ("t4", 495), ("geforce", 1500)] {
        for (variant_index, variant) in list_driver_variants("590").into_iter().enumerate() {
            let node = create_busy_node("590", id, variant);
            let apply_foreign_lock = || node.with_model(0, |gpu| gpu.locks.sm = Some(mhz));
            if variant_index % 2 == 0 {
                apply_foreign_lock();
            }
            node.write_config("[[enforce.rules]]\nsm = \"default\"");
            let service = node.start_service(&[]);
            apply_foreign_lock();
            let scrape = service.wait_for_metric("gpu_clock_drift_info cause=foreign_lock", 1.0);
            scrape.assert_values(&format!("gpu_clock_applied_hertz clock=sm -> {mhz}e6"));
            if !variant.range_shows_lock {
                scrape.assert_values("gpu_clock_applied_info clock=sm source=inferred -> 1");
            }
            node.enforce_rule("sm = \"default\"");
            service.wait_for_state(0, "in_policy");
            assert_eq!(node.get_writes(), ["gpu0 unlock sm"], "{id}, {variant:?}");
        }
    }
}

#[test]
fn card_sustaining_below_max_is_locked_once() {
    for (id, max_mhz) in [("geforce", 3165), ("laptop", 3105), ("gb10", 3003)] {
        for variant in list_driver_variants("590").into_iter().take(4) {
            let node = create_busy_node("590", id, variant);
            node.enforce_rule("sm = \"max\"");
            node.start_service(&[]).wait_for_polls(20).assert_values(
                "gpuwarden_enforcement_state state=in_policy -> 1\ngpu_clock_drifted -> 0",
            );
            assert_eq!(
                node.get_writes(),
                [format!("gpu0 lock sm {max_mhz} {max_mhz}")],
                "{variant:?}"
            );
        }
    }
}

#[test]
fn consumer_card_drift_uses_observed_max_clock() {
    let node = create_busy_node("590", "geforce", list_driver_variants("590")[2]);
    node.start_service(&[]).wait_for_polls(5);
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.load = SimLoad::Stuck(2700));
    service.wait_for_polls(20).assert_values("gpu_clock_drifted -> 0");
    node.with_model(0, |gpu| gpu.locks.sm = Some(2400));
    service.wait_for_metric("gpu_clock_applied_hertz clock=sm", 2400e6);
}

#[test]
fn sustained_clock_is_learned_after_one_reset() {
    let node = create_busy_node("590", "h100", list_driver_variants("590")[4]);
    node.with_model(0, |gpu| gpu.load = SimLoad::Stuck(1830));
    node.enforce_rule("sm = \"default\"");
    let service = node.start_service(&[]);
    service.wait_for_log("as the maximum sustained clock");
    service.wait_for_polls(20).assert_values("gpuwarden_enforcement_state state=in_policy -> 1");
    service.assert_clean_shutdown();
    node.start_service(&[]).wait_for_polls(20).assert_values("gpu_clock_drifted -> 0");
    assert_eq!(node.get_writes(), ["gpu0 unlock sm"]);
}

#[test]
fn lost_lock_is_detected_under_bursty_load() {
    let mut node = create_busy_node("590", "h100", list_driver_variants("590")[2]);
    node.set_option("POLL__INTERVAL", "50ms").enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    service.wait_for_polls(2);
    node.with_model(0, |gpu| gpu.locks.sm = None);
    wait_until(|| {
        for load in [SimLoad::Idle, SimLoad::Busy] {
            node.with_model(0, |gpu| gpu.load = load);
            service.wait_for_polls(1);
        }
        if node.get_writes().len() == 2 {
            Ok(())
        } else {
            Err(format!("expected a second lock write, found {:?}", node.get_writes()))
        }
    });
}

#[test]
fn idle_reason_prevents_false_drift() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Replay {
            sm_mhz: 345,
            reasons: ClockEventReasons::IDLE,
            utilization_percent: 60,
        }
    });
    node.start_service(&[])
        .wait_for_polls(25)
        .assert_values("gpu_clock_last_drift_timestamp_seconds -> absent");
}

#[test]
fn pin_at_default_clock_uses_lock() {
    let node = create_busy_node("580", "t4", list_driver_variants("580")[0]);
    node.enforce_rule("sm = 585");
    node.start_service(&[]).wait_for_metric("gpu_clock_current_hertz clock=sm", 585e6);
}

#[test]
fn process_list_is_correct_on_every_driver() {
    for branch in ["470", "535", "550"] {
        let mut node = TestNode::with_card(branch, "a100");
        let create_process = |pid| SimProcess {
            pid,
            memory_bytes: u64::from(pid) << 20,
            utilization_percent: 0,
            instance_id: None,
        };
        node.set_option("WORKLOADS__MAX_PROCESSES", "200")
            .with_model(0, |gpu| gpu.processes = (1..=120).map(create_process).collect());
        let scrape = node.start_service(&[]).scrape_metrics();
        scrape.assert_values("gpu_processes -> 120");
        for pid in 1..=120 {
            assert_eq!(
                scrape.get_value(&format!("gpu_process_memory_used_bytes pid={pid}")),
                Some(f64::from(pid << 20))
            );
        }
    }
}

#[test]
fn mig_processes_are_listed_without_privileges() {
    let node = TestNode::with_card("580", "a100-mig");
    node.with_gpu(0, |gpu| {
        let create_slice = |id| SimMigDevice {
            id,
            uuid: format!("MIG-{id}"),
            profile: "1g.10gb".into(),
            memory_bytes: 1 << 33,
        };
        gpu.hides_processes = true;
        gpu.model.mig_devices = Some(vec![create_slice(1), create_slice(2)]);
        gpu.model.processes = [1, 2]
            .map(|id| SimProcess {
                pid: id,
                memory_bytes: 1,
                utilization_percent: 0,
                instance_id: Some(id),
            })
            .into();
    });
    node.start_service(&[]).scrape_metrics().assert_values("gpu_processes -> 2");
}

#[test]
fn throttle_time_uses_field_ids_of_each_driver() {
    for (branch, expected_seconds) in [
        ("550", None),
        ("570", None),
        ("575", Some(270.0)),
        ("580", Some(270.0)),
        ("615", Some(270.0)),
    ] {
        let scrape = TestNode::with_card(branch, "h100").start_service(&[]).scrape_metrics();
        assert_eq!(
            scrape.get_value("gpu_clock_event_seconds_total reason=hw_thermal"),
            expected_seconds,
            "{branch}"
        );
        assert_eq!(
            scrape.get_value("gpu_clock_event_active reason=reliability"),
            (branch == "615").then_some(0.0)
        );
    }
}

#[test]
fn old_driver_readings_use_legacy_calls() {
    let node = TestNode::with_card("470", "a100");
    node.with_gpu(0, |gpu| {
        gpu.fan_count = 1;
        gpu.has_errors = true;
    });
    node.start_service(&[]).scrape_metrics().assert_values("gpu_nvlink_up link=11 -> 1\ngpu_fan_speed_ratio -> 0.4\ngpu_nvlink_errors_total kind=crc -> 83");
}

#[test]
fn nvlink_errors_are_summed_without_total_field() {
    let node = TestNode::with_card("580", "h100");
    node.with_gpu(0, |gpu| gpu.has_errors = true);
    node.inject_fault(0, nvml::FIELD_NVLINK_REPLAY_ERRORS, nvml::NOT_SUPPORTED);
    node.start_service(&[])
        .scrape_metrics()
        .assert_values(&format!("gpu_nvlink_errors_total kind=replay -> {}", 161 * 18));
}

#[test]
fn new_driver_readings_use_current_calls() {
    let node = TestNode::with_card("615", "gb200");
    node.with_gpu(0, |gpu| {
        gpu.has_errors = true;
        gpu.nvlink_states = [(1, 2), (2, 3)].into();
        gpu.fabric = (3, 0, 0x2a9);
    });
    node.inject_fault(0, "nvmlDeviceGetTemperature", nvml::DEPRECATED);
    node.inject_fault(0, nvml::FIELD_RECOVERY_ACTION, NvmlFault::Value(5));
    node.inject_fault(0, nvml::FIELD_POWER_AVERAGE, NvmlFault::Value(900_000));
    node.inject_fault(0, nvml::FIELD_POWER_CURRENT_LIMIT, NvmlFault::Value(2_500_000));
    let service = node.start_service(&[]);
    wait_until_equal(
        || service.scrape_metrics().get_value("gpu_module_power_limit_watts"),
        Some(2500.0),
    );
    service.scrape_metrics().assert_values(
        "gpu_temperature_celsius sensor=gpu -> 34
         gpu_nvlink_up link=1 -> 1
         gpu_nvlink_up link=2 -> 0
         gpu_nvlink_errors_total kind=failed_recovery -> 214
         gpu_fabric_problem problem=degraded_bandwidth -> 1
         gpu_fabric_problem problem=route_unhealthy -> 0
         gpu_fabric_problem problem=misconfigured -> 1
         gpu_recovery_action_info action=recover_imex_domain -> 1",
    );
}
