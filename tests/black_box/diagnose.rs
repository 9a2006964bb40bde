//! `gpuwarden diagnose`, on a fake `libcuda`.

use gpuwarden_backends::sim::{SimGpu, SimLoad};
use serde_json::Value;

use crate::{
    slurm::create_slurm_node,
    support::{NvmlFault, TestNode, nvml},
    workloads::{create_mig_slice, create_process},
};

fn create_node_with_fault(gpu_count: u32, fault: &str) -> TestNode {
    let mut node = TestNode::with_gpus(gpu_count);
    node.set_env("FAKE_CUDA_FAULT", fault);
    node
}

/// Returns the exit code, and the `gpus` of the JSON output.
fn run_diagnose(node: &TestNode, arguments: &[&str]) -> (i32, Vec<Value>) {
    let output = node.run_command(&[&["diagnose", "--json"], arguments].concat());
    let json: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    (output.exit_code.unwrap(), json["gpus"].as_array().unwrap().clone())
}

/// Returns each step that has not passed, as `name result: measured`.
fn list_other_steps(gpu: &Value) -> Vec<String> {
    let steps = gpu["steps"].as_array().unwrap().iter().filter(|step| step["result"] != "passed");
    let format_step = |step: &Value| {
        let [name, result, measured] =
            ["name", "result", "measured"].map(|key| step[key].as_str().unwrap());
        format!("{name} {result}: {measured}")
    };
    steps.map(format_step).collect()
}

#[test]
fn healthy_gpus_pass_with_no_write() {
    let node = TestNode::with_gpus(2);
    let output = node.run_command(&["diagnose"]).assert_success();
    crate::assert_golden("tests/data/diagnose.txt", &output.stdout);
    run_diagnose(&node, &["--duration", "1s"]);
    assert_eq!(node.get_writes(), [""; 0]);
    let is_setter = |call: &&String| call.contains("DeviceSet") || call.contains("Reset");
    assert_eq!(node.get_calls().iter().find(is_setter), None);
}

#[test]
fn each_fault_is_named_with_its_exit_code() {
    for (fault, expected_code, expected_step) in [
        ("flipped_bit", 1, "memory failed: 1 wrong reads, from offset 0x1000"),
        ("check_fp32", 1, "fp32 failed: wrong on SM 17"),
        ("check_tensor_fp16", 1, "tensor_fp16 failed: wrong on SM 17"),
        ("half_bandwidth", 1, "memory_bandwidth failed: 1550 GB/s, 46.2% of the peak"),
        ("host_copy", 1, "copy_to_gpu failed: the data changed"),
        ("not_ready", 1, "cuda failed: cuInit: CUDA_ERROR_SYSTEM_NOT_READY (802)"),
        ("crash", 1, "cuda failed: the process ended early, with signal: 6"),
        (
            "out_of_memory",
            2,
            "cuda not_run: cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY (2)",
        ),
        ("driver_mismatch", 2, "cuda not_run: cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"),
        ("low_clock,half_bandwidth", 0, "sm_clock warning: 900 MHz"),
        ("used_memory,half_bandwidth", 2, "memory not_run: no error in 74.9%"),
        ("locked_clock", 0, "sm_clock warning: 1500 MHz"),
        ("slow_sm", 0, "work_per_cycle warning: 128 FLOP on SM 17"),
        ("old_driver", 0, "tensor_e4m3 skipped: the driver is too old"),
    ] {
        let (exit_code, gpus) = run_diagnose(&create_node_with_fault(1, fault), &[]);
        let steps = list_other_steps(&gpus[0]);
        assert!(
            steps.first().is_some_and(|step| step.starts_with(expected_step)),
            "{fault}: {steps:?}"
        );
        assert_eq!(exit_code, expected_code, "{fault}");
    }
    assert_eq!(run_diagnose(&create_node_with_fault(1, "locked_clock"), &["--strict"]).0, 1);
}

#[test]
fn hung_gpu_fails_and_its_peers_pass() {
    let mut node = create_node_with_fault(3, "hang");
    node.set_env("FAKE_CUDA_UUID_SUFFIX", &SimGpu::new(1).uuid)
        .set_option("POLL__HANG_TIMEOUT", "4s");
    let (exit_code, gpus) = run_diagnose(&node, &[]);
    assert_eq!(exit_code, 1);
    let steps: Vec<_> = gpus.iter().map(list_other_steps).collect();
    assert_eq!(steps, [&[][..], &["cuda failed: no progress in 12s"], &[]]);
}

#[test]
fn peer_copy_fails_or_is_skipped() {
    for (fault, expected_code, expected_step) in [
        ("peer_copy", 1, "copy_to_peer failed: the data changed"),
        ("no_peers", 0, "copy_to_peer skipped: no direct path"),
    ] {
        let (exit_code, gpus) = run_diagnose(&create_node_with_fault(2, fault), &[]);
        assert_eq!(
            (exit_code, list_other_steps(&gpus[1])),
            (expected_code, vec![expected_step.into()])
        );
    }
}

#[test]
fn failure_is_fault_until_later_pass() {
    let mut node = create_node_with_fault(1, "flipped_bit");
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values("gpu_diagnostic_passed -> absent");
    run_diagnose(&node, &[]);
    let failed_values =
        "gpu_diagnostic_passed -> 0\ngpu_fault_info fault=diagnostic_failed severity=failed -> 1";
    service.scrape_metrics().assert_values(failed_values);
    assert!(node.run_command(&["report"]).stdout.contains("from offset 0x1000"));

    // Neither a run that could not check the GPU nor a restart ends the fault.
    run_diagnose(node.set_env("FAKE_CUDA_FAULT", "out_of_memory"), &[]);
    service.assert_clean_shutdown();
    assert_eq!(node.run_command(&["health"]).exit_code, Some(1));
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values(failed_values);

    run_diagnose(node.set_env("FAKE_CUDA_FAULT", "locked_clock"), &[]);
    assert_eq!(
        service.scrape_metrics().get_label_values("gpu_fault_info", "fault"),
        ["diagnostic_warning"]
    );
    run_diagnose(node.set_env("FAKE_CUDA_FAULT", ""), &[]);
    service.scrape_metrics().assert_values("gpu_diagnostic_passed -> 1\ngpu_fault_info -> absent");
}

#[test]
fn cleared_failure_does_not_return() {
    let node = create_node_with_fault(1, "flipped_bit");
    run_diagnose(&node, &[]);
    assert_eq!(node.run_command(&["health"]).exit_code, Some(1));
    node.run_command(&["health", "--clear"]).assert_success();
    node.start_service(&[])
        .scrape_metrics()
        .assert_values("gpu_diagnostic_passed -> 0\ngpu_fault_info -> absent");
    run_diagnose(&node, &[]);
    assert_eq!(node.run_command(&["health"]).exit_code, Some(1));
}

#[test]
fn busy_or_lost_gpu_is_not_checked() {
    let node = TestNode::with_gpus(3);
    node.with_model(0, |gpu| {
        (gpu.load, gpu.processes) = (SimLoad::Busy, vec![create_process(4321, 1, 1)])
    });
    node.inject_fault(1, "*", nvml::GPU_IS_LOST);
    let (exit_code, gpus) = run_diagnose(&node, &[]);
    assert_eq!(exit_code, 2);
    let results: Vec<_> = gpus.iter().map(|gpu| &gpu["result"]).collect();
    assert_eq!(results, ["not_run", "not_run", "passed"]);
    assert!(list_other_steps(&gpus[0])[0].ends_with("is in use by process 4321"));
}

#[test]
fn setting_that_differs_from_peers_is_shown_and_is_no_fault() {
    let mut node = TestNode::with_gpus(3);
    node.inject_fault(2, "nvmlDeviceGetComputeMode", NvmlFault::Value(3));
    node.inject_fault(2, "nvmlDeviceGetEccMode", NvmlFault::Value(0));
    node.with_gpu(2, |gpu| gpu.pcie.width = 8);
    let (exit_code, gpus) =
        run_diagnose(node.set_env("CUDA_VISIBLE_DEVICES", "1,2"), &["--strict"]);
    assert_eq!((exit_code, gpus.len()), (0, 2));
    assert_eq!(list_other_steps(&gpus[0]), [""; 0]);
    assert_eq!(
        list_other_steps(&gpus[1]),
        ["pcie_link differs: generation 5, x8", "compute_mode differs: exclusive_process"]
    );
}

#[test]
fn each_visible_mig_instance_is_checked() {
    let mut node = create_node_with_fault(1, "flipped_bit");
    let instances = [5, 6].map(|id| create_mig_slice(id, "1g.10gb"));
    node.with_model(0, |gpu| gpu.mig_devices = Some(instances.to_vec()));
    let output =
        node.set_env("FAKE_CUDA_UUID_SUFFIX", &instances[1].uuid).run_command(&["diagnose"]);
    let expected_summary = "GPU 0: failed: memory (MIG 6): 1 wrong reads, from offset 0x1000; skipped: memory_bandwidth (MIG 5), memory_bandwidth (MIG 6)";
    assert_eq!(output.stdout.lines().last(), Some(expected_summary));
    let output =
        node.set_env("CUDA_VISIBLE_DEVICES", &instances[0].uuid).run_command(&["diagnose"]);
    assert!(!output.assert_success().stdout.contains("MIG 6"));
}

#[test]
fn vgpu_is_not_judged_by_peak_of_whole_card() {
    let node = create_node_with_fault(1, "used_memory,half_bandwidth");
    node.with_gpu(0, |gpu| gpu.virtualization = 2);
    let (exit_code, gpus) = run_diagnose(&node, &[]);
    assert_eq!(exit_code, 0);
    assert_eq!(
        list_other_steps(&gpus[0])[..2],
        ["memory skipped: no error in 74.9%", "memory_bandwidth skipped: 1550 GB/s"]
    );
}

#[test]
fn long_run_adds_steps_and_ends_at_first_wrong_result() {
    let (exit_code, gpus) =
        run_diagnose(&create_node_with_fault(1, "generate_load"), &["--duration", "1h"]);
    assert_eq!(exit_code, 1);
    assert_eq!(list_other_steps(&gpus[0])[0], "load failed: wrong on SM 17");
    let names: Vec<_> =
        gpus[0]["steps"].as_array().unwrap().iter().map(|step| &step["name"]).collect();
    assert_eq!(names[names.len() - 4..], ["power", "temperature", "throttling", "new_errors"]);
}

#[test]
fn missing_library_and_bad_arguments_exit_with_2() {
    let mut node = TestNode::with_gpus(1);
    for (arguments, expected_error) in [
        (&["--gpu", "7"][..], "no GPU matches"),
        (&["--duration", "25h"], "at most 24h"),
        (&["--demo"], "simulated GPUs cannot run kernels"),
    ] {
        let output = node.run_command(&[&["diagnose"], arguments].concat());
        assert_eq!(output.exit_code, Some(2));
        assert!(output.stderr.contains(expected_error), "{}", output.stderr);
    }
    node.write_file("empty/libcuda.so", "");
    let (exit_code, gpus) = run_diagnose(node.set_env("LD_LIBRARY_PATH", "empty"), &[]);
    assert_eq!(
        (exit_code, &*list_other_steps(&gpus[0])[0]),
        (2, "cuda not_run: cannot load libcuda.so.1")
    );
}

#[test]
fn prolog_example_drains_only_for_failure_of_job_gpu() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/slurm/diagnose.sh");
    let binary_directory = std::path::Path::new(env!("CARGO_BIN_EXE_gpuwarden")).parent().unwrap();
    // Slurm's first GPU is /dev/nvidia0, at index 2. Index 0 is /dev/nvidia2.
    for (fault, faulty_minor, job_gpus, expected_code) in [
        ("flipped_bit", 0, "0", 1),
        ("flipped_bit", 2, "0", 0),
        ("flipped_bit", 0, "", 0),
        ("out_of_memory", 0, "0", 0),
    ] {
        let mut node = create_slurm_node(4, "", "Name=gpu File=/dev/nvidia[0-3]");
        node.with_driver(|driver| driver.gpu_numbers = vec![2, 3, 0, 1]);
        let mut command = node
            .set_env("FAKE_CUDA_FAULT", fault)
            .set_env("FAKE_CUDA_UUID_SUFFIX", &SimGpu::new(faulty_minor).uuid)
            .build_command_with_launcher(&["/bin/sh", script], &[]);
        command.env("PATH", binary_directory).envs([
            ("SLURM_SCRIPT_CONTEXT", "prolog_slurmd"),
            ("SLURM_JOB_ID", "7"),
            ("SLURM_JOB_GPUS", job_gpus),
            ("CUDA_VISIBLE_DEVICES", job_gpus),
        ]);
        let output = command.output().unwrap();
        assert_eq!(output.status.code(), Some(expected_code), "{fault} {faulty_minor}: {output:?}");
    }
}
