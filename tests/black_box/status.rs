//! The output of `gpuwarden status`.

use std::{
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use gpuwarden_backends::sim::{SimLoad, SimProcess};

use crate::{
    support::{
        TestNode,
        kubelet::{FakeKubelet, encode_devices, encode_pod},
    },
    workloads::{create_mig_slice, create_process},
};

/// Creates three GPUs: one with a Slurm job, one with a MIG instance, and one allocated to a pod.
fn create_node_with_workloads() -> (TestNode, FakeKubelet) {
    let node = TestNode::with_gpus(3);
    node.write_file("proc/7/status", "Name:\ttrain\x1b[2J\nUid:\t0\t0\t0\t0\n");
    node.write_file("proc/7/cgroup", "0::/slurm/uid_0/job_42\n");
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::PowerCapped;
        gpu.processes = vec![create_process(7, 30, 90)];
    });
    node.with_model(1, |gpu| {
        gpu.mig_devices = Some(vec![create_mig_slice(5, "1g.10gb")]);
        gpu.processes = vec![SimProcess {
            memory_bytes: 300 << 20,
            instance_id: Some(5),
            ..create_process(8, 0, 0)
        }];
    });
    let long_pod_name = "p".repeat(100);
    let kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[encode_pod("team", &long_pod_name, encode_devices("nvidia.com/gpu", &["2"]))],
    );
    (node, kubelet)
}

#[test]
fn status_lists_gpus_and_their_workloads() {
    let (node, _kubelet) = create_node_with_workloads();
    let standalone_output = node.run_command(&["status"]).assert_success();
    for row in [
        "0 H100 80GB HBM3 ok 100% 30/80 69 C 694/700 1320 power",
        "1/5 1g.10gb 300 MiB of 10.0 GiB",
        "0 7 root train\\u{1b}[2J 30.0 GiB job 42",
        "1/5 8 - - 300 MiB -",
        "2 - - - - team/ppp",
    ] {
        assert!(
            standalone_output.get_normalized_stdout().contains(row),
            "expected {row:?} in stdout:\n{}",
            standalone_output.stdout
        );
    }
}

#[test]
fn status_output_is_same_with_service() {
    let (node, _kubelet) = create_node_with_workloads();
    let standalone_output = node.run_command(&["status"]).assert_success();
    let service = node.start_service(&[]);
    service.wait_for_metric("gpuwarden_kubelet_up", 1.0);
    assert_eq!(node.run_command(&["status"]).stdout, standalone_output.stdout);
}

#[test]
fn status_filters_by_gpu_flag() {
    let (node, _kubelet) = create_node_with_workloads();
    let filtered_output =
        node.run_command(&["status", "--gpu", "1"]).assert_success().get_normalized_stdout();
    assert!(
        filtered_output.contains("1g.10gb") && !filtered_output.contains("job 42"),
        "{filtered_output}"
    );
    node.run_command(&["status", "--gpu", "7"]).assert_failure("no GPU matches ID 7");
}

#[test]
fn status_table_fits_terminal_width() {
    let mut node = TestNode::with_gpus(1);
    for (columns, width, has_pci) in [("", 80, false), ("60", 60, false), ("200", 200, true)] {
        let text = node.set_env("COLUMNS", columns).run_command(&["--demo", "status"]).stdout;
        assert!(text.lines().all(|line| line.chars().count() <= width), "{text}");
        assert_eq!(
            (text.contains("0000:18:00.0"), text.contains('\x1b')),
            (has_pci, false),
            "{text}"
        );
    }
}

#[test]
fn terminal_output_respects_no_color() {
    let node = TestNode::with_gpus(1);
    for (no_color, has_color) in [("", true), ("1", false)] {
        let terminal = nix::pty::openpty(None, None).unwrap();
        assert!(
            node.build_command(&["status"])
                .envs([("NO_COLOR", no_color), ("TERM", "xterm")])
                .stdout(terminal.slave)
                .status()
                .unwrap()
                .success()
        );
        // Reading a pty master returns `EIO` after the slave is closed.
        let mut text = Vec::new();
        let _ = std::fs::File::from(terminal.master).read_to_end(&mut text);
        assert_eq!(String::from_utf8(text).unwrap().contains("\x1b[32mok\x1b[0m"), has_color);
    }
}

#[test]
fn watch_prints_state_changes() {
    let node = TestNode::with_gpus(1);
    let mut child =
        node.build_command(&["status", "--watch"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines =
        BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap).take(200);
    assert!(lines.any(|line| line.ends_with("idle")));
    node.with_model(0, |gpu| gpu.load = SimLoad::Hot);
    assert!(lines.any(|line| line.ends_with("heat")));
    drop(lines);
    assert!(child.wait().unwrap().success());
}

#[test]
fn watch_fits_terminal_and_quits_on_key() {
    let size = nix::pty::Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let node = TestNode::with_gpus(1);
    let mut command = node.build_command(&["--demo", "status", "--watch"]);
    let mut child =
        command.stdin(terminal.slave.try_clone().unwrap()).stdout(terminal.slave).spawn().unwrap();
    drop(command);
    let mut master = std::fs::File::from(terminal.master);
    let mut bytes = Vec::new();
    while !bytes.ends_with(b"q quits") {
        let mut byte = [0];
        master.read_exact(&mut byte).unwrap();
        bytes.extend(byte);
    }
    let screen = String::from_utf8(bytes).unwrap();
    assert_eq!(screen.lines().count(), 24, "{screen}");
    assert!(
        screen.contains("GPU 5: thermal_slowdown") && screen.contains("lines 1-23 of "),
        "{screen}"
    );
    std::io::Write::write_all(&mut master, b"q").unwrap();
    assert!(child.wait().unwrap().success());
    let settings = nix::sys::termios::tcgetattr(&master).unwrap();
    assert!(settings.local_flags.contains(nix::sys::termios::LocalFlags::ECHO));
}

#[test]
fn hold_hides_drift_only_within_its_scope() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__KEEP_ORIGINALS", "false");
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    node.run_command(&["hold", "--for", "1h", "--only", "clocks"]).assert_success();
    node.with_model(0, |gpu| {
        gpu.direct_values.sm = Some(900);
        gpu.direct_values.power_limit = Some(300_000);
    });
    service.wait_for_metric("gpu_clock_drift_info setting=power_limit", 1.0);
    let text = node.run_command(&["status"]).stdout;
    assert!(
        text.contains("power limit has drifted") && text.matches("drifted").count() == 1,
        "{text}"
    );
}

#[test]
fn invalid_section_does_not_hide_valid_one() {
    let node = TestNode::with_gpus(1);
    for invalid_section in ["[[enforce.rules]]\nsmm = 1", "[web]\nmax_conections = 1"] {
        node.write_config(format!("[health]\nexpect_gpus = 2\n{invalid_section}"));
        let output = node.run_command(&["status"]);
        assert!(
            output.exit_code == Some(1) && output.stdout.contains("missing"),
            "{}",
            output.stdout
        );
    }
}
