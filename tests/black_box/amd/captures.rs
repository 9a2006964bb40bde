//! Tests on real sysfs captures, in the directories that `AMD_SYSFS_CAPTURES` lists. The captures
//! belong to other projects and are not in this repository. Expected values are read directly from
//! their files.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::write_card;
use crate::support::TestNode;

fn list_captures() -> Vec<PathBuf> {
    let root = std::env::var_os("AMD_SYSFS_CAPTURES").expect("AMD_SYSFS_CAPTURES is not set");
    let captures: Vec<_> = std::env::split_paths(&root)
        .flat_map(|root| list_directory(&root))
        .filter(|path| path.join("class").is_dir())
        .collect();
    assert!(!captures.is_empty());
    captures
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

fn read_trimmed_text(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.replace('\0', "").trim().into())
}

/// Parses the frequency in a line such as `1: 2499Mhz`, and returns it in Hz.
fn parse_hertz(line: &str) -> f64 {
    line.split(':').nth(1).unwrap().trim().split('M').next().unwrap().parse::<f64>().unwrap() * 1e6
}

#[test]
#[ignore = "needs AMD_SYSFS_CAPTURES"]
fn captured_card_metrics_match_sysfs_files() {
    for capture in list_captures().into_iter().filter(|capture| capture.join("class/drm").is_dir())
    {
        let mut node = TestNode::with_gpus(0);
        node.set_option("SYSFS", capture.to_str().unwrap())
            .write_config("[[enforce.rules]]\nsm = 1000");
        let scrape = node.start_service(&["--enforce=dry-run"]).scrape_metrics();
        let device = list_directory(&capture.join("class/drm"))[0].join("device");
        let hwmon = list_directory(&device.join("hwmon"))[0].clone();
        for (selector, file, divisor) in [
            ("gpu_clock_current_hertz clock=sm", hwmon.join("freq1_input"), 1.0),
            ("gpu_clock_current_hertz clock=memory", hwmon.join("freq2_input"), 1.0),
            ("gpu_power_watts", hwmon.join("power1_average"), 1e6),
            ("gpu_power_limit_applied_watts", hwmon.join("power1_cap"), 1e6),
            ("gpu_power_limit_max_watts", hwmon.join("power1_cap_max"), 1e6),
            ("gpu_temperature_celsius sensor=gpu", hwmon.join("temp1_input"), 1e3),
            ("gpu_temperature_celsius sensor=hotspot", hwmon.join("temp2_input"), 1e3),
            (
                "gpu_temperature_threshold_celsius sensor=memory threshold=slowdown",
                hwmon.join("temp3_crit"),
                1e3,
            ),
            ("gpu_fan_speed_rpm", hwmon.join("fan1_input"), 1.0),
            ("gpu_utilization_ratio", device.join("gpu_busy_percent"), 100.0),
            ("gpu_memory_used_bytes", device.join("mem_info_vram_used"), 1.0),
            ("gpu_gtt_used_bytes", device.join("mem_info_gtt_used"), 1.0),
        ] {
            let expected = read_trimmed_text(file)
                .and_then(|text| text.parse::<f64>().ok())
                .map(|raw| raw / divisor);
            assert_eq!(scrape.get_value(selector), expected, "{selector} of {capture:?}");
        }
        assert_eq!(
            scrape.get_label_values("gpu_info", "vbios_version"),
            [read_trimmed_text(device.join("vbios_version")).unwrap()]
        );

        assert!(scrape.select_series("gpu_temperature_celsius").all(|celsius| celsius.value > 0.0));
        let links = read_trimmed_text(device.join("pp_dpm_pcie")).unwrap_or_default();
        if let Some(active_level) = links.lines().find(|line| line.contains('*')) {
            let lane_count = scrape.get_value("gpu_pcie_link_width").unwrap();
            assert!(
                active_level.contains(&format!("x{lane_count} ")),
                "{lane_count} lanes in {capture:?}"
            );
        }

        let overdrive = read_trimmed_text(device.join("pp_od_clk_voltage")).unwrap_or_default();
        let rows: Vec<_> =
            overdrive.lines().skip(1).take_while(|line| !line.starts_with("OD_")).collect();
        let levels = read_trimmed_text(device.join("pp_dpm_sclk")).unwrap();
        let ceiling =
            parse_hertz(if rows.len() == 2 { rows[1] } else { levels.lines().last().unwrap() });
        let is_known = ceiling > 0.0 && !overdrive.contains("OD_SCLK_OFFSET");
        assert_eq!(
            scrape.get_value("gpu_clock_applied_hertz clock=sm"),
            is_known.then_some(ceiling),
            "{capture:?}"
        );
        for clock in ["sm", "memory"] {
            let [applied, max] = ["applied", "max"]
                .map(|kind| scrape.get_value(&format!("gpu_clock_{kind}_hertz clock={clock}")));
            assert!(max.is_none() || applied <= max, "{clock} of {capture:?}");
        }
        let supports_bounds = rows.len() == 2 && overdrive.contains("OD_MCLK");
        assert_eq!(
            scrape.get_label_values("gpuwarden_clock_planned_write_info", "write")
                == ["lock sm clock at 1000 MHz"],
            supports_bounds,
            "{capture:?}"
        );
    }
}

#[test]
#[ignore = "needs AMD_SYSFS_CAPTURES"]
fn captured_topology_has_one_target_per_gpu() {
    for capture in list_captures().into_iter().filter(|capture| capture.join("class/kfd").is_dir())
    {
        let properties = list_directory(&capture.join("class/kfd/kfd/topology/nodes"))
            .into_iter()
            .filter_map(|node| read_trimmed_text(node.join("properties")));
        let parse_property = |text: &str, key: &str| {
            text.lines()
                .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse::<u64>().ok())
                .unwrap()
        };
        let nodes: Vec<_> =
            properties.filter(|text| parse_property(text, "simd_count") > 0).collect();

        // Some captures have no DRM tree, so each GPU gets a synthetic card at its address.
        let node = TestNode::with_gpus(0);
        let buses: BTreeSet<_> =
            nodes.iter().map(|text| parse_property(text, "location_id") >> 8).collect();
        buses
            .iter()
            .for_each(|bus| write_card(&node, *bus as u32, &format!("0000:{bus:02x}:00.0"), &[]));
        symlink(capture.join("class/kfd"), node.get_path("sys/class/kfd")).unwrap();
        let scrape = node.start_service(&[]).scrape_metrics();

        let expected = match parse_property(&nodes[0], "gfx_target_version") {
            90010 => "arch=gfx90a xnack=false sramecc= sramecc_reported=true",
            90402 => "arch=gfx942 xnack=false sramecc= sramecc_reported=true",
            110500 => "arch=gfx1150 xnack= sramecc= sramecc_reported=",
            other => panic!("no expectation for {other}"),
        };
        assert_eq!(
            scrape.select_series(&format!("gpu_target_info {expected}")).count(),
            buses.len(),
            "{capture:?}"
        );
        let compute_unit_count: u64 = nodes
            .iter()
            .map(|text| parse_property(text, "simd_count") / parse_property(text, "simd_per_cu"))
            .sum();
        assert_eq!(
            scrape.select_series("gpu_cores").map(|cores| cores.value).sum::<f64>(),
            compute_unit_count as f64 * 64.0
        );
    }
}
