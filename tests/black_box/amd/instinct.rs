//! Instinct GPUs with the `gpu_metrics` versions and sysfs files of each kernel. Offsets were
//! computed from the kernel's header.

use std::io::Write;

use super::{
    CARD_DIRECTORY, UUID_SELECTOR, add_amd_selector, create_mixed_vendor_node, encode_gpu_metrics,
};
use crate::support::wait_until_equal;

fn encode_integers<const N: usize>(width: usize, values: [u64; N]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()[..width].to_vec()).collect()
}

/// Builds `gpu_metrics` 1.`version` for an MI300X with an x8 Gen4 link and one XGMI link down,
/// which is power-throttled in every tick.
fn build_metrics_table(version: u8, ticks: u64) -> Vec<u8> {
    const NOT_AVAILABLE: u64 = u64::MAX;
    // Per field: offset in 1.6, offset in 1.7, ID in 1.9, element size in bytes, encoded values.
    let fields = [
        (16, 24, 7, 8, encode_integers(8, [9 << 16])),
        (32, 40, 9, 4, encode_integers(4, [ticks])),
        (36, 44, 10, 4, encode_integers(4, [0])),
        (40, 48, 11, 4, encode_integers(4, [ticks - 500])),
        (44, 52, 12, 4, encode_integers(4, [3])),
        (60, 68, 16, 2, encode_integers(2, [8])),
        (62, 70, 17, 2, encode_integers(2, [160])),
        (128, 136, 29, 8, encode_integers(8, [NOT_AVAILABLE, 1, 1, 1, 1, 1, 1, 4])),
        (0, 264, 31, 2, encode_integers(2, [NOT_AVAILABLE, 1, 1, 0, 1, 1, 1, 1])),
        (
            264,
            296,
            33,
            2,
            encode_integers(
                2,
                [
                    2100,
                    1900,
                    2000,
                    2000,
                    NOT_AVAILABLE,
                    NOT_AVAILABLE,
                    NOT_AVAILABLE,
                    NOT_AVAILABLE,
                ],
            ),
        ),
    ];
    if version == 9 {
        let mut entries = encode_integers(4, [fields.len() as u64]);
        for (_, _, id, width, values) in &fields {
            let count = (values.len() / width) as u64;
            let type_code = u64::from(width.ilog2() * 2);
            entries.extend(
                encode_integers(8, [count | id << 10 | type_code << 20]).iter().chain(values),
            );
        }
        return encode_gpu_metrics([1, 9], entries.len() as u16 + 4, &[(4, &entries)]);
    }
    let fields_by_offset = fields.iter().map(|(offset_v6, offset_v7, _, _, values)| {
        (if version == 6 { *offset_v6 } else { *offset_v7 }, &values[..])
    });
    let fields_by_offset: Vec<_> = fields_by_offset.filter(|(offset, _)| *offset > 0).collect();
    encode_gpu_metrics(
        [1, version],
        [1664, 2208, 3872][usize::from(version) - 6],
        &fields_by_offset,
    )
}

#[test]
fn gpu_metrics_versions_6_to_9_are_parsed() {
    for version in 6..=9 {
        let node = create_mixed_vendor_node();
        let path = format!("{CARD_DIRECTORY}/gpu_metrics");
        node.write_file(&path, build_metrics_table(version, 1000));
        let service = node.start_service(&[]);
        service.scrape_metrics().assert_values(&add_amd_selector(
            "gpu_energy_joules_total -> 9
             gpu_pcie_link_width -> 8
             gpu_pcie_link_generation -> 4
             gpu_clock_current_hertz clock=sm -> 2000e6
             gpu_die_clock_hertz die=1 -> 1900e6
             gpu_die_clock_hertz die=4 -> absent
             gpu_xgmi_data_bytes_total direction=rx -> 10240
             gpu_xgmi_link_up link=0 -> absent
             gpu_clock_event_active -> absent",
        ));
        node.write_file("gpu_metrics.tmp", build_metrics_table(version, 2000));
        std::fs::rename(node.get_path("gpu_metrics.tmp"), node.get_path(&path)).unwrap();
        let scrape = service.wait_for_metric(
            &format!("gpu_clock_event_active reason=sw_power_cap {UUID_SELECTOR}"),
            1.0,
        );
        scrape.assert_values(&add_amd_selector(
            "gpu_clock_event_seconds_total reason=sw_thermal -> 0",
        ));
        assert!(
            scrape.get_value(&format!(
                "gpu_clock_event_seconds_total reason=sw_power_cap {UUID_SELECTOR}"
            )) > Some(0.0)
        );
        assert_eq!(scrape.get_value("gpu_xgmi_link_up link=3"), (version > 6).then_some(0.0));
    }
}

#[test]
fn ras_metrics_are_read_from_aca_layout() {
    let node = create_mixed_vendor_node();
    std::fs::remove_dir_all(node.get_path(&format!("{CARD_DIRECTORY}/ras"))).unwrap();
    for (file, text) in [
        ("aca_umc", "ue: 0\nce: 5\nde: 3\n"),
        ("aca_gfx", "ue: 1\nce: 0\nde: 0\n"),
        (
            "gpu_vram_bad_pages",
            "0x00000001 : 0x00001000 : R\n0x00000002 : 0x00001000 : R\n0x00000009 : 0x00001000 : P\n",
        ),
        (
            "event_state",
            "current seqno: 4\nFatal Error: count:0, last_seqno:0\nPoison Creation: count:3, last_seqno:2\nPoison Consumption: count:1, last_seqno:3\n",
        ),
    ] {
        node.write_file(&format!("{CARD_DIRECTORY}/ras/{file}"), text);
    }
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values(&add_amd_selector(
        "gpu_ecc_errors_total severity=uncorrectable -> 4
         gpu_ecc_location_errors_total severity=correctable location=umc -> 5
         gpu_bad_pages state=retired -> 2
         gpu_bad_pages state=pending -> 1
         gpu_bad_pages state=failed -> 0
         gpu_ras_events_total kind=poison_creation -> 3",
    ));
    node.write_file(&format!("{CARD_DIRECTORY}/ras/aca_umc"), "Query currently inaccessible\n");
    service.wait_for_metric(
        &format!("gpu_ecc_errors_total severity=uncorrectable {UUID_SELECTOR}"),
        None,
    );
    assert!(
        service.scrape_metrics().get_value("gpuwarden_poll_errors_total group=memory") > Some(0.0)
    );
}

#[test]
fn instinct_is_detected_before_kernel_6_10() {
    let node = create_mixed_vendor_node();
    node.write_file(
        &format!("{CARD_DIRECTORY}/pp_od_clk_voltage"),
        "GFXCLK:\n0: 500Mhz \n1: 800Mhz *\n2: 1700Mhz \n",
    );
    node.write_file(
        &format!("{CARD_DIRECTORY}/gpu_metrics"),
        encode_gpu_metrics([1, 3], 120, &[(24, &encode_integers(8, [4 << 16]))]),
    );
    node.write_config("[[enforce.rules]]\nmatch = { vendor = \"amd\" }\nsm = 1000");
    let scrape = node.start_service(&["--enforce=dry-run"]).scrape_metrics();
    scrape.assert_values(&add_amd_selector(
        "gpu_energy_joules_total -> 4\ngpu_clock_applied_hertz clock=sm -> 1700e6",
    ));
    assert_eq!(
        scrape.get_label_values("gpuwarden_clock_planned_write_info", "write"),
        ["lock sm clock at 1000 MHz"]
    );
}

#[test]
fn instinct_faults_come_from_sysfs_and_kernel_log() {
    let node = create_mixed_vendor_node();
    node.write_file(&format!("{CARD_DIRECTORY}/gpu_metrics"), build_metrics_table(8, 1000));
    let service = node.start_service(&[]);
    let get_faults = || {
        service
            .scrape_metrics()
            .get_label_values(&format!("gpu_fault_info {UUID_SELECTOR}"), "fault")
    };
    assert_eq!(get_faults(), ["link_down", "uncorrectable_memory"]);
    node.write_file(&format!("{CARD_DIRECTORY}/gpu_metrics"), build_metrics_table(6, 1000));
    service.wait_for_metric("gpu_xgmi_link_up link=3", None);
    let mut kernel_log = std::fs::File::options().append(true).open(node.get_path("kmsg")).unwrap();
    writeln!(kernel_log, "6,9,1,-;amdgpu 0000:05:00.0: amdgpu: GPU reset(1) succeeded!").unwrap();
    wait_until_equal(get_faults, ["was_reset"]);
}
