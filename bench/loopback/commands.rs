//! Command latency and the enforcer's correction latency, at the default poll intervals.

use std::{thread::sleep, time::Duration};

use gpuwarden_backends::sim::{SimGpu, SimLoad};

use crate::{
    measure::{SAMPLE_COUNT, compute_median, create_benchmark_node, measure_milliseconds},
    support::wait_until_equal,
};

pub fn benchmark_commands() {
    for gpu_count in [1, 8, 80] {
        let mut node = create_benchmark_node(gpu_count);
        node.enforce_rule("sm = 1410");
        node.write_file("slurm/slurm.conf", "");
        node.write_file("slurm/gres.conf", "AutoDetect=nvml");
        node.set_env("SLURM_CONF", "slurm/slurm.conf")
            .set_env("SLURM_JOB_ID", "1")
            .set_env("SLURM_JOB_GPUS", "0");
        let measure_command = |command_line: &str| {
            measure_milliseconds(|| {
                drop(
                    node.run_command(&command_line.split(' ').collect::<Vec<_>>()).assert_success(),
                )
            })
        };
        let command_lines = [
            "status",
            "status --json",
            "health",
            "check-config",
            "targets",
            "hold --for 1h",
            "unhold",
            "run --sm 1200 -- true",
            "run -- true",
            "report",
            "restore",
        ];
        let mut results = command_lines
            .map(|command_line| {
                format!(
                    "{command_line} {:.0}",
                    compute_median(
                        (0..SAMPLE_COUNT).map(|_| measure_command(command_line)).collect()
                    )
                )
            })
            .to_vec();
        let mut service = None;
        results.push(format!(
            "start {:.0}",
            measure_milliseconds(|| service = Some(node.start_service(&[])))
        ));
        for command_line in ["status", "health", "hold --for 1ms"] {
            results.push(format!(
                "{command_line} with a service {:.0}",
                compute_median(
                    (0..SAMPLE_COUNT)
                        .map(|_| {
                            // Stay above the service's minimum interval between requested polls.
                            sleep(Duration::from_millis(100));
                            measure_command(command_line)
                        })
                        .collect()
                )
            ));
        }
        let measure_hook = |name| {
            measure_milliseconds(|| {
                drop(node.build_command(&[]).env("SLURM_SCRIPT_CONTEXT", name).output().unwrap())
            })
        };
        let (prolog_times_ms, epilog_times_ms) = (0..SAMPLE_COUNT)
            .map(|_| (measure_hook("prolog_slurmd"), measure_hook("epilog_slurmd")))
            .unzip();
        results.push(format!(
            "prolog {:.0}, epilog {:.0}",
            compute_median(prolog_times_ms),
            compute_median(epilog_times_ms)
        ));
        let detach_attach_times_ms: Vec<_> = (0..SAMPLE_COUNT)
            .map(|_| (measure_command("detach"), measure_command("attach")))
            .collect();
        let compute_max = |select_time: fn(&(f64, f64)) -> f64| {
            detach_attach_times_ms.iter().map(select_time).fold(0.0, f64::max)
        };
        results.push(format!(
            "slowest detach {:.0}, slowest attach {:.0}",
            compute_max(|pair| pair.0),
            compute_max(|pair| pair.1)
        ));
        results.push(format!(
            "stop {:.0}",
            measure_milliseconds(|| drop(service.unwrap().assert_clean_shutdown()))
        ));
        println!("{gpu_count} GPUs, ms: {}", results.join(", "));
    }
}

pub fn benchmark_enforcement() {
    type DriftInjector = fn(&mut SimGpu);
    let cases: [(&str, SimLoad, &str, DriftInjector); 5] = [
        ("application clock, idle GPU", SimLoad::Idle, "auto", |gpu| {
            gpu.direct_values.sm = Some(900)
        }),
        ("application clock, busy GPU", SimLoad::Busy, "auto", |gpu| {
            gpu.direct_values.sm = Some(900)
        }),
        ("power limit", SimLoad::Idle, "auto", |gpu| gpu.direct_values.power_limit = Some(300_000)),
        ("lost lock", SimLoad::Busy, "lock", |gpu| gpu.locks.sm = None),
        ("foreign lock", SimLoad::Busy, "auto", |gpu| gpu.locks.sm = Some(900)),
    ];
    std::thread::scope(|scope| {
        for (name, load, mechanism, inject_drift) in cases {
            scope.spawn(move || {
                let node = create_benchmark_node(1);
                node.with_model(0, |gpu| gpu.load = load);
                node.enforce_rule(&format!(
                    "sm = 1410\npower_limit_watts = 600\nmechanism = \"{mechanism}\""
                ));
                let _service = node.start_service(&[]);
                sleep(Duration::from_secs(5));
                // Inject the drift just after a poll reads the settings, which is the worst case.
                node.with_driver(|driver| driver.logs_calls = true);
                wait_until_equal(|| node.count_calls("nvmlDeviceGetApplicationsClock") > 0, true);
                sleep(Duration::from_millis(50));
                let write_count = node.get_writes().len();
                node.with_model(0, inject_drift);
                println!(
                    "{name}: corrected after {:.1} s",
                    measure_milliseconds(|| wait_until_equal(
                        || node.get_writes().len(),
                        write_count + 1
                    )) / 1e3
                );
            });
        }
    });
    for (mode, mechanism, range_shows_lock) in
        [("off", "auto", false), ("on", "auto", false), ("on", "lock", false), ("on", "lock", true)]
    {
        let node = create_benchmark_node(1);
        node.with_model(0, |gpu| gpu.quirks.range_shows_lock = range_shows_lock);
        node.enforce_rule(&format!("sm = 1410\nmechanism = \"{mechanism}\""));
        let _service = node.start_service(&[&format!("--enforce={mode}")]);
        sleep(Duration::from_millis(1500));
        node.with_driver(|driver| driver.logs_calls = true);
        sleep(Duration::from_secs(10));
        let slow_call_counts = ["nvmlDeviceGetApplicationsClock", "nvmlDeviceGetCurrentClockFreqs"]
            .map(|call| format!("{} {call}", node.count_calls(call)));
        println!(
            "in 10 s, mode={mode}, mechanism={mechanism}, range_shows_lock={range_shows_lock}: {} calls, {}",
            node.get_calls().len(),
            slow_call_counts.join(", ")
        );
    }
}
