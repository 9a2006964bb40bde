//! `gpuwarden slurm`, with the environment variables and files observed on Slurm 22.05.

use gpuwarden_backends::sim::{SimGpu, SimLoad};

use crate::{
    caps::get_power_limit_watts,
    support::{CommandOutput, NvmlFault, ServiceProcess, TestNode, nvml, wait_until_equal},
    workloads::create_mig_slice,
};

pub fn create_slurm_node(gpu_count: u32, slurm_conf: &str, gres_conf: &str) -> TestNode {
    let mut node = TestNode::with_gpus(gpu_count);
    node.write_file("slurm/slurm.conf", slurm_conf);
    node.write_file("slurm/gres.conf", gres_conf);
    node.set_env("SLURM_CONF", node.get_path("slurm/slurm.conf").to_str().unwrap())
        .set_env("SLURMD_NODENAME", "n07")
        .set_option("ENFORCE__JOBS_SET_CLOCKS", "true");
    node
}

pub fn create_default_slurm_node(gpu_count: u32) -> TestNode {
    create_slurm_node(gpu_count, "GresTypes=gpu", "Name=gpu File=/dev/nvidia[0-7]")
}

/// Runs the binary as the `prolog` or `epilog` hook. Slurm passes no arguments.
pub fn run_hook(node: &TestNode, hook: &str, job_id: u32, job_gpus: &str) -> CommandOutput {
    let mut command = node.build_command(&[]);
    command
        .env("SLURM_SCRIPT_CONTEXT", format!("{hook}_slurmd"))
        .env("SLURM_JOB_ID", job_id.to_string());
    command.envs([
        ("SLURM_JOB_GPUS", job_gpus),
        ("SLURM_JOB_USER", "u1"),
        ("SLURM_JOB_ACCOUNT", "a\"1"),
        ("SLURM_JOB_PARTITION", "p"),
        // This job name resembles the field that `--gpu-freq` sets.
        ("SLURM_JOB_NAME", "TresFreq=gpu"),
    ]);
    CommandOutput::from(command.output().unwrap()).assert_success()
}

fn list_job_allocations(service: &ServiceProcess) -> Vec<String> {
    let scrape = service.scrape_metrics();
    let get_labels = |name| scrape.get_label_values("gpu_allocation_info", name);
    get_labels("job_id")
        .iter()
        .zip(get_labels("gpu"))
        .map(|(job_id, gpu)| format!("{job_id} on {gpu}"))
        .collect()
}

fn get_application_clock(node: &TestNode) -> Option<u32> {
    node.with_model(0, |gpu| gpu.direct_values.sm)
}

#[test]
fn gres_index_resolves_to_gpu_in_every_config() {
    const TYPED_GRES_CONF: &str = "Name=gpu Type=a File=/dev/nvidia[0-1]\nname = GPU type=\"b\" \\\n file=/dev/nvidia[2-3] # two";
    let large_slurm_conf = format!("NodeName=m1 Features={}\n", "f".repeat(120)).repeat(9000);
    // The GPUs at indices 0 to 3 are /dev/nvidia2, 3, 0 and 1.
    for (slurm_conf, gres_conf, gres_index, expected_index) in [
        ("", "Name=gpu File=/dev/nvidia[0-3]", "0", 2),
        ("", "Name=gpu File=/dev/nvidia[0,2-3]", "1", 0),
        (
            "",
            "NodeName=n[01-09] Name=gpu File=/dev/nvidia0\nNodeName=m1 Name=gpu File=/dev/nvidia2\nName=gpu File=/dev/nvidia3",
            "1",
            2,
        ),
        ("NodeName=n07 Gres=gpu:4", TYPED_GRES_CONF, "0", 2),
        (
            "NodeName=DEFAULT Gres=gpu:b:2,gpu:a:2\nNodeName=n[07-08] CPUs=2",
            TYPED_GRES_CONF,
            "0",
            0,
        ),
        ("NodeName=n07 Gres=gpu:b:no_consume:2(S:0,1),gpu:a:2(S:1)", TYPED_GRES_CONF, "0", 0),
        ("", "Include /etc/slurm/g.d/*.conf\nName=gpu File=/dev/nvidia[0-3]", "0", 2),
        (&large_slurm_conf, "Name=gpu File=/dev/nvidia[0-3]", "0", 2),
        ("NodeName=n07 Gres=gpu:3", "AutoDetect=nvml", "1", 2),
        ("", "AutoDetect=nvml", "0", 0),
        ("", "\u{feff}Include more.conf\r\n", "1", 1),
        ("", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", "0", 2),
        ("", "AutoDetect=nvidia", "0", 2),
        ("", "NodeName=n07 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]\nAutoDetect=nvml", "0", 2),
    ] {
        let node = create_slurm_node(4, slurm_conf, gres_conf);
        node.write_file("slurm/more.conf", "autodetect=NVML");
        node.with_driver(|driver| driver.gpu_numbers = vec![2, 3, 0, 1]);
        run_hook(&node, "prolog", 1, gres_index);
        assert_eq!(
            list_job_allocations(&node.start_service(&[])),
            [format!("1 on {expected_index}")],
            "{gres_conf}"
        );
    }
}

#[test]
fn undeclared_display_card_is_not_numbered() {
    const FILES: &str =
        "Name=gpu Type=t400 File=/dev/nvidia0\nName=gpu Type=h100 File=/dev/nvidia[1-3]";
    for (slurm_conf, slurmd_arguments, gres_conf) in [
        ("NodeName=n07 Gres=gpu:H100:3", "", "AutoDetect=nvml"),
        ("NodeName=n07 Gres=gpu:h100:3,gpu:1g.10gb:7", "", "AutoDetect=nvml"),
        ("", "-Z\0--conf\0CPUs=2 Gres=gpu:h100:3\0", "AutoDetect=nvidia"),
        ("", "-Z\0-N\0n07\0--conf=Gres=gpu:h100:3,gpu:t400:1\0", FILES),
    ] {
        let node = create_slurm_node(4, slurm_conf, gres_conf);
        node.with_gpu(0, |gpu| gpu.name = "NVIDIA T400".into());
        node.write_file("proc/90/comm", "slurmd\n");
        node.write_file("proc/90/cmdline", format!("/usr/sbin/slurmd\0{slurmd_arguments}"));
        run_hook(&node, "prolog", 1, "0");
        assert_eq!(list_job_allocations(&node.start_service(&[])), ["1 on 1"], "{gres_conf}");
    }
}

#[test]
fn task_environment_does_not_select_hook() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_env("SLURM_SCRIPT_CONTEXT", "prolog_task").start_service(&[]);
    service.scrape_metrics().assert_values("gpu_up -> 1");
}

#[test]
fn job_devices_resolve_on_node_with_mig() {
    let mut node = create_slurm_node(2, "", "AutoDetect=nvml");
    node.with_model(0, |gpu| gpu.mig_devices = Some(vec![create_mig_slice(5, "1g.10gb")]));
    node.set_env("CUDA_VISIBLE_DEVICES", &format!("0,{}", create_mig_slice(5, "").uuid));
    run_hook(&node, "prolog", 1, "0,1");
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values("gpu_allocation_info gpu=0 mig_instance=5 -> 1\ngpu_allocation_info gpu=1 mig_instance= -> 1");
    run_hook(node.set_env("CUDA_VISIBLE_DEVICES", &SimGpu::new(1).uuid), "prolog", 1, "7");
    wait_until_equal(|| list_job_allocations(&service), ["1 on 1"]);
}

/// Starts job 42 on GPU 0, which is busy, and GPU 1, which is idle.
fn start_job_on_busy_and_idle_gpus() -> (TestNode, ServiceProcess) {
    let node = create_default_slurm_node(3);
    node.with_model(0, |gpu| gpu.load = SimLoad::PowerCapped);
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 42, "0,1");
    service.wait_for_metric(
        "gpu_workload_busy_seconds_total gpu=1 job_id=42 user=u1 account=a\"1 partition=p",
        0.0,
    );
    (node, service)
}

#[test]
fn idle_gpu_is_attributed_to_its_job() {
    let (_node, service) = start_job_on_busy_and_idle_gpus();
    service.wait_for_polls(150).assert_values(
        "gpu_allocation_info gpu=1 user=u1 -> 1\ngpu_allocation_info gpu=2 -> absent",
    );
}

#[test]
fn epilog_logs_job_usage_summary() {
    let (node, service) = start_job_on_busy_and_idle_gpus();
    service.wait_for_polls(150);
    run_hook(&node, "epilog", 42, "0,1");
    service.wait_for_log("job 42: 2 GPUs for ");
    let log = service.read_log();
    let busy_percent: f64 =
        log.split_once("% busy, ").unwrap().0.rsplit(' ').next().unwrap().parse().unwrap();
    assert!((30.0..=70.0).contains(&busy_percent) && log.contains(" kJ"), "{log}");
    assert!(
        log.contains(r#"job_id="42" user="u1""#) && log.contains(r#"unused_gpus="1""#),
        "{log}"
    );
    assert_eq!(list_job_allocations(&service), [""; 0]);
}

#[test]
fn process_that_outlives_epilog_is_in_same_record() {
    let node = create_default_slurm_node(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_1\n");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    node.with_model(0, |gpu| gpu.processes = vec![crate::workloads::create_process(10, 1, 50)]);
    service.wait_for_metric("gpu_processes gpu=0", 1.0);
    run_hook(&node, "epilog", 1, "0");
    service.wait_for_polls(50);
    node.with_model(0, |gpu| gpu.processes.clear());
    service.wait_for_log("job 1: 1 GPU for ");
    assert_eq!(service.assert_clean_shutdown().matches("job 1: ").count(), 1);
}

#[test]
fn job_on_lost_gpu_is_summarized() {
    let (node, service) = start_job_on_busy_and_idle_gpus();
    node.inject_fault(0, "*", nvml::GPU_IS_LOST);
    service.wait_for_metric("gpu_up gpu=0", 0.0);
    run_hook(&node, "epilog", 42, "0,1");
    service.wait_for_log("job 42: 2 GPUs for ");
}

#[test]
fn requeued_job_is_summarized_once_for_each_run() {
    let (node, service) = start_job_on_busy_and_idle_gpus();
    service.wait_for_polls(50);
    run_hook(&node, "epilog", 42, "0,1");
    service.wait_for_log("job 42: 2 GPUs for ");
    service.assert_clean_shutdown();

    node.with_model(0, |gpu| gpu.load = SimLoad::Idle);
    let service = node.start_service(&[]);
    service.wait_for_polls(50);
    run_hook(&node, "prolog", 42, "0");
    service.wait_for_polls(50);
    run_hook(&node, "epilog", 42, "0");
    service.wait_for_log("job 42: 1 GPU for ");
    let log = service.read_log();
    assert!(log.matches("job 42: ").count() == 1 && log.contains(", 0% busy"), "{log}");
}

#[test]
fn job_hold_covers_clocks_but_not_power_limit() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = 1410\npower_limit_watts = 500");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service
        .wait_for_metric("gpu_hold_info scope=clocks", 1.0)
        .assert_values("gpuwarden_enforcement_state state=in_policy -> 1");
    for mhz in [900, 1980] {
        node.with_model(0, |gpu| {
            gpu.direct_values.sm = Some(mhz);
            gpu.direct_values.power_limit = Some(700_000);
        });
        wait_until_equal(|| get_power_limit_watts(&node, 0), 500);
        service.wait_for_metric("gpu_clock_applied_hertz clock=sm", f64::from(mhz) * 1e6);
        service.wait_for_state(0, "held");
        service.wait_for_polls(20);
        assert_eq!(get_application_clock(&node), Some(mhz));
    }
    run_hook(&node, "epilog", 1, "0");
    wait_until_equal(|| get_application_clock(&node), Some(1410));
}

/// Runs a locking service until job 1 sets a 900 MHz application clock, then stops the service.
fn create_node_with_job_clock() -> TestNode {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service.wait_for_metric("gpu_hold_info", 1.0);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
    wait_until_equal(|| node.with_model(0, |gpu| gpu.locks.sm), None);
    service.assert_clean_shutdown();
    node
}

#[test]
fn lock_is_released_for_job_application_clock() {
    let node = create_node_with_job_clock();
    assert_eq!(get_application_clock(&node), Some(900));
}

#[test]
fn job_does_not_override_policy_by_default() {
    let mut node = create_node_with_job_clock();
    node.set_option("ENFORCE__JOBS_SET_CLOCKS", "")
        .start_service(&[])
        .wait_for_state(0, "in_policy");
    assert_eq!(node.with_model(0, |gpu| gpu.locks.sm), Some(1410));
}

#[test]
fn next_prolog_cleans_up_missed_epilog() {
    let node = create_default_slurm_node(2);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0,1");
    service.wait_for_metric("gpu_hold_info gpu=0", 1.0);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
    service.wait_for_state(0, "held");
    run_hook(&node, "prolog", 2, "0");
    wait_until_equal(
        || (list_job_allocations(&service), get_application_clock(&node)),
        (vec!["2 on 0".into()], Some(1410)),
    );
}

#[test]
fn job_with_missed_epilog_ends_with_batch_step() {
    let node = create_default_slurm_node(2);
    node.write_file("proc/net/unix", "1 /spool/n07_1.4294967291\n2 /spool/n07_2.0\n");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    run_hook(&node, "prolog", 2, "1");
    wait_until_equal(|| list_job_allocations(&service), ["1 on 0", "2 on 1"]);
    service.wait_for_polls(100);
    node.write_file("proc/net/unix", "");
    // Job 2 may be an allocation between two steps.
    wait_until_equal(|| list_job_allocations(&service), ["2 on 1"]);
}

#[test]
fn detected_position_yields_to_job_processes() {
    let node = create_slurm_node(2, "", "AutoDetect=nvml");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    wait_until_equal(|| list_job_allocations(&service), ["1 on 0"]);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_1\n");
    node.with_model(1, |gpu| gpu.processes = vec![crate::workloads::create_process(10, 1, 50)]);
    service.wait_for_log("its usage is attributed by its processes");
    node.with_model(1, |gpu| gpu.processes.clear());
    service.wait_for_metric("gpu_processes gpu=1", 0.0);
    wait_until_equal(|| list_job_allocations(&service), ["1 on 1"]);
}

#[test]
fn job_that_ends_just_before_shutdown_is_logged_once() {
    let (node, service) = start_job_on_busy_and_idle_gpus();
    run_hook(&node, "epilog", 42, "0,1");
    let first_log = service.assert_clean_shutdown();
    let service = node.start_service(&[]);
    service.wait_for_polls(50);
    let logs = [first_log, service.assert_clean_shutdown()];
    assert_eq!(logs.each_ref().map(|log| log.matches("job 42: ").count()), [1, 0], "{logs:?}");
}

#[test]
fn status_shows_running_job() {
    let (node, service) = start_job_on_busy_and_idle_gpus();
    service.wait_for_polls(50);
    let output = node.run_command(&["status", "--job", "42"]).assert_success();
    assert!(output.stdout.contains("job 42: 2 GPUs for "), "{}", output.stdout);
    node.run_command(&["status", "--job", "43"])
        .assert_failure("job \"43\" has no GPU on this node");
}

#[test]
fn sharded_job_with_active_step_keeps_gpu() {
    let node = create_slurm_node(
        1,
        "GresTypes=gpu,shard",
        "Name=gpu File=/dev/nvidia0\nName=shard Count=4",
    );
    node.write_file("proc/net/unix", "0: 2 0 10000 1 1 77 /var/spool/slurmd/n07_1.4294967291\n");
    for job_id in [1, 11, 3] {
        run_hook(&node, "prolog", job_id, "0");
    }
    let service = node.start_service(&[]);
    wait_until_equal(|| list_job_allocations(&service), ["1 on 0", "3 on 0"]);
}

#[test]
fn epilog_preserves_operator_hold() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = 1410");
    node.run_command(&["hold", "--for", "30d"]).assert_success();
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    run_hook(&node, "epilog", 1, "0");
    service.wait_for_polls(20).assert_values("gpuwarden_enforcement_state state=held -> 1");
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn config_typo_does_not_lose_job() {
    let node = create_default_slurm_node(1);
    let service = node.start_service(&[]);
    node.write_config("[health]\nexpect_gpu = 3");
    run_hook(&node, "prolog", 1, "0");
    wait_until_equal(|| list_job_allocations(&service), ["1 on 0"]);
}

#[test]
fn hook_makes_no_driver_calls() {
    let node = create_default_slurm_node(1);
    node.inject_fault(0, "*", NvmlFault::Hang);
    assert_eq!(run_hook(&node, "prolog", 1, "0").stderr, "");
    assert_eq!(run_hook(&node, "prolog", 2, "").stderr, "");
    run_hook(&node, "epilog", 1, "0");
    assert_eq!(node.get_calls(), [""; 0]);
}

#[test]
fn hook_errors_do_not_fail_job() {
    let node = create_default_slurm_node(1);
    assert!(
        run_hook(&node, "prolog", 3, "9").stderr.contains("gres.conf defines no GPU with index 9")
    );
    node.write_config("state_dir = [");
    assert!(run_hook(&node, "epilog", 1, "0").stderr.contains("invalid configuration"));
    assert_eq!(node.get_calls(), [""; 0]);
}

#[test]
fn slurm_command_fails_outside_hook() {
    let node = create_default_slurm_node(1);
    node.run_command(&["slurm"]).assert_failure("SLURM_SCRIPT_CONTEXT must be");
}

#[test]
fn next_job_does_not_inherit_application_clock() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service.wait_for_metric("gpu_hold_info", 1.0);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1200));
    wait_until_equal(|| node.with_model(0, |gpu| gpu.locks.sm), None);
    run_hook(&node, "prolog", 2, "0");
    service.wait_for_metric("gpu_allocation_info job_id=2", 1.0);
    service.wait_for_polls(30);
    assert_eq!(node.with_model(0, |gpu| gpu.locks.sm), Some(1410));
}

#[test]
fn job_usage_is_stored_at_shutdown() {
    let mut node = create_default_slurm_node(1);
    node.set_option("POLL__SLOW_INTERVAL", "1h");
    run_hook(&node, "prolog", 1, "0");
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_workload_allocated_seconds_total", 0.0);
    service.wait_for_polls(10);
    service.assert_clean_shutdown();
    let usage = std::fs::read(node.get_journal_path(0).with_file_name("usage.json")).unwrap();
    let usage: serde_json::Value = serde_json::from_slice(&usage).unwrap();
    assert!(usage["ledger"]["accounts"][0]["used"]["seconds"].as_f64() > Some(0.1), "{usage}");
}

#[test]
fn job_lock_is_released_after_service_restart() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = \"default\"");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service.wait_for_metric("gpu_hold_info", 1.0);
    node.with_model(0, |gpu| gpu.locks.sm = Some(900));
    service.kill_process();
    run_hook(&node, "prolog", 2, "0");
    node.start_service(&[]).wait_for_polls(10);
    assert_eq!(node.get_writes(), ["gpu0 unlock sm"]);
}

#[test]
fn job_lock_is_released_after_operator_unhold() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = \"default\"");
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service.wait_for_metric("gpu_hold_info", 1.0);
    node.with_model(0, |gpu| gpu.locks.sm = Some(900));
    node.run_command(&["hold", "--for", "1h", "--owner", "operator"]).assert_success();
    run_hook(&node, "epilog", 1, "0");
    service.wait_for_polls(10);
    assert_eq!(node.get_writes(), [""; 0]);
    node.run_command(&["unhold", "--owner", "operator"]).assert_success();
    service.wait_for_state(0, "in_policy");
    service.wait_for_polls(10);
    assert_eq!(node.get_writes(), ["gpu0 unlock sm"]);
}

#[test]
fn gpu_without_locks_is_corrected_after_job() {
    let node = create_default_slurm_node(1);
    node.enforce_rule("sm = 1410");
    node.inject_fault(0, "nvmlDeviceResetGpuLockedClocks", nvml::NOT_SUPPORTED);
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    service.wait_for_metric("gpu_hold_info", 1.0);
    run_hook(&node, "epilog", 1, "0");
    service.wait_for_metric("gpu_hold_info", None);
    service.wait_for_polls(10).assert_values("gpuwarden_enforcement_state state=in_policy -> 1");
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1200));
    wait_until_equal(|| get_application_clock(&node), Some(1410));
}

#[test]
fn service_start_during_job_writes_nothing() {
    let node = create_default_slurm_node(2);
    node.enforce_rule("sm = \"default\"");
    run_hook(&node, "prolog", 1, "0");
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
    node.start_service(&[]).wait_for_polls(30);
    assert_eq!(node.get_writes(), [""; 0]);
}

/// Starts job 1 under a running service, then makes its job file unreadable.
fn start_service_with_unreadable_job() -> (TestNode, ServiceProcess) {
    let node = create_default_slurm_node(1);
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 1, "0");
    wait_until_equal(|| list_job_allocations(&service), ["1 on 0"]);
    let jobs_directory = node.get_boot_directory().join("jobs");
    let temporary_link = node.get_path("symlink.tmp");
    // A symlink loop is unreadable even for root.
    std::os::unix::fs::symlink(jobs_directory.join("1.json"), &temporary_link).unwrap();
    std::fs::rename(&temporary_link, jobs_directory.join("1.json")).unwrap();
    node.run_command(&["status"]).assert_success();
    service.wait_for_log("cannot read Slurm's jobs");
    (node, service)
}

#[test]
fn unreadable_job_file_keeps_allocation() {
    let (_node, service) = start_service_with_unreadable_job();
    assert_eq!(list_job_allocations(&service), ["1 on 0"]);
}

#[test]
fn unreadable_job_file_blocks_run() {
    let (node, _service) = start_service_with_unreadable_job();
    node.run_command(&["run", "--sm", "1200", "--", "true"])
        .assert_failure("cannot read the job records");
}

#[test]
fn unreadable_job_file_blocks_writes() {
    let (node, service) = start_service_with_unreadable_job();
    service.assert_clean_shutdown();
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    service.wait_for_polls(20).assert_values("gpuwarden_enforcement_state gpu=0 state=failed -> 1");
    assert_eq!(node.get_writes(), [""; 0]);
    run_hook(&node, "epilog", 1, "0");
    wait_until_equal(|| get_application_clock(&node), Some(1410));
}
