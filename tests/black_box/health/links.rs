//! PCIe and NVLink health, compared with the GPU's earlier link state and with its peers.

use gpuwarden_backends::sim::SimLoad;

use super::wait_for_health;
use crate::support::{NvmlFault, TestNode, hardware::FakeGpuState, nvml};

fn create_busy_node(gpu_count: u32, configure_gpu: impl Fn(u32, &mut FakeGpuState)) -> TestNode {
    let node = TestNode::with_gpus(gpu_count);
    for gpu_number in 0..gpu_count {
        node.with_gpu(gpu_number, |gpu| {
            gpu.model.load = SimLoad::Busy;
            configure_gpu(gpu_number, gpu);
        });
    }
    node
}

fn disable_nvlinks(gpu: &mut FakeGpuState, links: std::ops::Range<u32>) {
    gpu.nvlink_states = links.map(|link| (link, 0)).collect();
}

#[test]
fn link_limited_by_design_is_healthy() {
    let configurations: [fn(u32, &mut FakeGpuState); 5] = [
        |_, gpu| gpu.pcie.width = 8,
        |_, gpu| {
            gpu.pcie.generation = 4;
            gpu.virtualization = 1;
        },
        |_, gpu| {
            gpu.model.load = SimLoad::Idle;
            gpu.pcie.generation = 1;
        },
        |_, gpu| {
            gpu.nvlink_count = 18;
            disable_nvlinks(gpu, 12..18);
        },
        |gpu_number, gpu| {
            gpu.nvlink_count = 12;
            disable_nvlinks(gpu, if gpu_number == 2 { 0..12 } else { 0..0 });
        },
    ];
    for configure_gpu in configurations {
        let scrape = create_busy_node(3, configure_gpu).start_service(&[]).wait_for_polls(40);
        assert_eq!(scrape.get_label_values("gpu_fault_info", "fault"), [""; 0]);
    }
}

/// Creates six busy GPUs. Each of GPUs 0 to 4 has a different link or fabric fault.
fn create_node_with_link_faults() -> TestNode {
    create_busy_node(6, |gpu_number, gpu| {
        gpu.nvlink_count = 18;
        gpu.fabric = (3, 0, 0);
        match gpu_number {
            0 => gpu.pcie.width = 8,
            1 => gpu.pcie.generation = 3,
            2 => disable_nvlinks(gpu, 0..18),
            3 => gpu.fabric = (3, 999, 0),
            4 => gpu.fabric = (3, 0, 0x1a9),
            _ => {}
        }
    })
}

#[test]
fn link_worse_than_peers_sets_fault() {
    let node = create_node_with_link_faults();
    let service = node.start_service(&[]);
    wait_for_health(&service, 0, "degraded", &["pcie_link_degraded"]);
    wait_for_health(&service, 1, "degraded", &["pcie_link_degraded"]);
    wait_for_health(&service, 2, "failed", &["link_down", "fabric_failed"]);
    wait_for_health(&service, 3, "failed", &["fabric_failed"]);
    wait_for_health(&service, 4, "degraded", &["fabric_degraded"]);
    wait_for_health(&service, 5, "ok", &[]);
}

#[test]
fn link_fault_is_cleared_only_by_accept_links() {
    let node = create_node_with_link_faults();
    let service = node.start_service(&[]);
    wait_for_health(&service, 0, "degraded", &["pcie_link_degraded"]);
    node.run_command(&["health", "--clear"]);
    wait_for_health(&service, 0, "degraded", &["pcie_link_degraded"]);
    node.run_command(&["health", "--clear", "--accept-links", "--gpu", "0"]);
    wait_for_health(&service, 0, "ok", &[]);
    wait_for_health(&service, 1, "degraded", &["pcie_link_degraded"]);
}

#[test]
fn link_downgrade_across_restart_sets_fault() {
    let node = create_busy_node(1, |_, gpu| gpu.nvlink_count = 4);
    node.start_service(&[]).assert_clean_shutdown();
    node.with_gpu(0, |gpu| {
        gpu.pcie.width = 4;
        disable_nvlinks(gpu, 0..4);
    });
    let service = node.start_service(&[]);
    wait_for_health(&service, 0, "failed", &["link_down", "pcie_link_degraded"]);
    service.wait_for_log("lanes: 4, not 16");
    node.with_gpu(0, |gpu| {
        gpu.pcie.width = 16;
        gpu.nvlink_states = Default::default();
    });
    wait_for_health(&service, 0, "ok", &[]);
    let count_ended_faults =
        || service.fetch_path("/api/v1/events").1.matches("fault_ended").count();
    crate::support::wait_until_equal(count_ended_faults, 2);
}

#[test]
fn link_fault_severity_follows_error_increase() {
    let node = create_busy_node(1, |_, gpu| gpu.nvlink_count = 4);
    node.inject_fault(0, nvml::FIELD_NVLINK_CRC_FLIT_ERRORS, NvmlFault::Value(50_000));
    let service = node.start_service(&[]);
    service.wait_for_polls(25).assert_values("gpu_health_state state=ok -> 1");
    node.inject_fault(0, nvml::FIELD_NVLINK_CRC_FLIT_ERRORS, NvmlFault::Value(50_002));
    wait_for_health(&service, 0, "degraded", &["link_errors"]);
    node.inject_fault(0, nvml::FIELD_NVLINK_CRC_FLIT_ERRORS, NvmlFault::Value(9_000_000));
    service.wait_for_metric("gpu_fault_info fault=link_failure", 1.0);
}
