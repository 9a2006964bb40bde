//! The health status of each GPU, as reported by the metrics, the JSON API and the commands.

mod card_history;
mod command;
mod configurations;
mod events;
mod links;
mod log_order;
mod missing;
mod overrides;
mod persistence;
mod readings;
mod report;

use std::io::Write;

use crate::{
    assert_golden,
    support::{Scrape, ServiceProcess, TestNode, wait_until},
};

/// Waits until the GPU at `gpu_index` has `state` and exactly `expected_faults`.
#[track_caller]
fn wait_for_health(
    service: &ServiceProcess,
    gpu_index: u32,
    state: &str,
    expected_faults: &[&str],
) -> Scrape {
    wait_until(|| {
        let scrape = service.scrape_metrics();
        let has_state = scrape
            .get_value(&format!("gpu_health_state gpu={gpu_index} state={state}"))
            == Some(1.0);
        let actual_faults =
            scrape.get_label_values(&format!("gpu_fault_info gpu={gpu_index}"), "fault");
        if has_state && actual_faults == expected_faults {
            Ok(scrape)
        } else {
            Err(format!(
                "expected GPU {gpu_index} to be {state} with faults {expected_faults:?}, found {actual_faults:?}\n{}",
                service.read_log()
            ))
        }
    })
}

/// Appends a record with the current monotonic timestamp to the fake kernel log.
pub fn append_kernel_log(node: &TestNode, text: &str) {
    let sequence = std::fs::read_to_string(node.get_path("kmsg")).unwrap().lines().count() + 1;
    let now = std::time::Duration::from(nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap());
    let mut file = std::fs::File::options().append(true).open(node.get_path("kmsg")).unwrap();
    file.write_all(format!("4,{sequence},{},-;{text}\n", now.as_micros()).as_bytes()).unwrap();
}

fn log_xid(node: &TestNode, gpu_index: u32, code: u64) {
    append_kernel_log(
        node,
        &format!(
            "NVRM: Xid (PCI:0000:{:02x}:00): {code}, pid=7, name=python, Text",
            0x18 + gpu_index
        ),
    );
}

#[test]
fn faults_page_matches_fault_table() {
    assert_golden(
        "docs/faults.md",
        &gpuwarden::health::render_reference_page(gpuwarden::config::DEFAULT_SLOW_INTERVAL)
            .unwrap(),
    );
}
