"""The node dashboard: health, activity, power, links, errors and workloads of one node's GPUs."""

from grafana import (
    CHART_HEIGHT,
    EFFICIENCY_DESCRIPTION,
    EFFICIENCY_TITLE,
    MS_PER_SECOND,
    SEVERITY_COLORS,
    TABLE_HEIGHT,
    JsonObject,
    TableColumn,
    build_dashboard,
    build_row,
    build_table_panel,
    build_time_series_panel,
    build_timeline_panel,
    resize_panel,
)
from node_selectors import (
    GPU_LABELS,
    GPU_LEGEND,
    NODE_MATCHER,
    TEMPLATE_VARIABLES,
    build_rate_query,
    build_selector,
    build_state_query,
)
from problems import build_node_problem_table

WORKLOAD_LABELS = ["namespace", "pod", "container", "job_id"]
WORKLOAD_LEGEND = GPU_LEGEND + " {{pod}}{{job_id}} {{container}}"
AVAILABILITY_MAPPINGS = {0: ("down", "red"), 1: ("up", "green"), 2: ("asleep", "blue")}
HEALTH_MAPPINGS = {
    0: ("ok", "green"),
    1: ("degraded", SEVERITY_COLORS["degraded"]),
    2: ("unknown", SEVERITY_COLORS["unknown"]),
    3: ("failed", SEVERITY_COLORS["failed"]),
}
HEALTH_STATE_QUERY = build_state_query("gpu_health_state", "state", HEALTH_MAPPINGS)
DRIFTED_MAPPINGS = {0: ("no", "green"), 1: ("yes", SEVERITY_COLORS["warning"])}
PENDING_REPAIR_MAPPINGS = {0: ("no", "green"), 1: ("yes", SEVERITY_COLORS["degraded"])}
FAULT_SOURCE_MAPPINGS = {0: ("no", SEVERITY_COLORS["warning"]), 1: ("yes", "green")}
FAILED_REPAIR_MAPPINGS = {0: ("no", "green"), 1: ("yes", SEVERITY_COLORS["failed"])}
DIAGNOSTIC_MAPPINGS = {0: ("failed", SEVERITY_COLORS["failed"]), 1: ("passed", "green")}
HOPPER_ONLY_DESCRIPTION = "Hopper and later."
# Falls back to the `hotspot` sensor, because an MI300 has no `gpu` sensor.
TEMPERATURE_QUERY = " or on (uuid) ".join(
    build_selector("gpu_temperature_celsius", sensor=sensor) for sensor in ("gpu", "hotspot")
)


def build_overview_panels() -> list[JsonObject]:
    up_selector = build_selector("gpu_up")
    return [
        build_node_problem_table(),
        build_table_panel(
            "GPUs",
            "A GPU that is down or asleep has no readings, and a MIG parent no utilisation.",
            GPU_LABELS,
            [
                TableColumn("Health", HEALTH_STATE_QUERY, state_mappings=HEALTH_MAPPINGS),
                TableColumn(
                    "State",
                    f"{up_selector} + {build_selector('gpu_asleep')} or {up_selector}",
                    state_mappings=AVAILABILITY_MAPPINGS,
                ),
                TableColumn("Utilisation", build_selector("gpu_utilization_ratio"), "percentunit"),
                TableColumn("Memory used", build_selector("gpu_memory_used_bytes"), "bytes"),
                TableColumn("Memory", build_selector("gpu_memory_total_bytes"), "bytes"),
                TableColumn("Power", build_selector("gpu_power_watts"), "watt"),
                TableColumn("Temperature", TEMPERATURE_QUERY, "celsius"),
                TableColumn(
                    "Drifted",
                    build_selector("gpu_clock_drifted"),
                    state_mappings=DRIFTED_MAPPINGS,
                ),
                TableColumn("Processes", build_selector("gpu_processes")),
            ],
            size=(24, TABLE_HEIGHT),
        ),
    ]


def build_health_panels() -> list[JsonObject]:
    down_since_ms_query = f"{MS_PER_SECOND} * {build_selector('gpu_down_timestamp_seconds')}"
    diagnosed_ms_query = f"{MS_PER_SECOND} * {build_selector('gpu_diagnostic_timestamp_seconds')}"
    source_columns = [
        TableColumn(
            title,
            build_selector("gpu_fault_source_up", source=source),
            state_mappings=FAULT_SOURCE_MAPPINGS,
        )
        for title, source in {"Driver events": "events", "Kernel log": "kernel_log"}.items()
    ]
    health_timeline = build_timeline_panel(
        "Health",
        "Whether each GPU was fit to run work. One that is not read is unknown.",
        {GPU_LEGEND: f"max by (gpu, uuid) ({HEALTH_STATE_QUERY})"},
        HEALTH_MAPPINGS,
    )
    return [
        resize_panel(health_timeline, 24, CHART_HEIGHT),
        build_table_panel(
            "Diagnostics",
            "The result of each GPU's last gpuwarden diagnose in this boot.",
            GPU_LABELS,
            [
                TableColumn(
                    "Result",
                    build_selector("gpu_diagnostic_passed"),
                    state_mappings=DIAGNOSTIC_MAPPINGS,
                ),
                TableColumn("Ended", diagnosed_ms_query, "dateTimeFromNow"),
            ],
            no_data_text="gpuwarden diagnose has not run in this boot",
        ),
        build_table_panel(
            "Fault monitoring",
            "Whether the driver's events (NVIDIA) and the kernel's log are monitored. A GPU is down"
            " while it is lost, hung or without a driver.",
            GPU_LABELS,
            [*source_columns, TableColumn("Down since", down_since_ms_query, "dateTimeFromNow")],
        ),
    ]


def build_activity_panels() -> list[JsonObject]:
    def build_ratio_panel(title: str, description: str, expr: str, width: int = 8) -> JsonObject:
        return build_time_series_panel(title, description, "percentunit", {GPU_LEGEND: expr}, width)

    return [
        build_ratio_panel(
            "Utilisation",
            "Share of time in which a kernel ran, from every poll and not only at scrapes.",
            build_rate_query("gpu_busy_seconds_total"),
        ),
        build_ratio_panel(
            "SM activity", HOPPER_ONLY_DESCRIPTION, build_selector("gpu_activity_ratio", unit="sm")
        ),
        build_ratio_panel(
            "Tensor activity",
            HOPPER_ONLY_DESCRIPTION,
            build_selector("gpu_activity_ratio", unit="tensor"),
        ),
        build_ratio_panel(
            EFFICIENCY_TITLE,
            EFFICIENCY_DESCRIPTION,
            build_rate_query("gpu_tensor_peak_seconds_total"),
            width=12,
        ),
        build_ratio_panel(
            "Stalled time",
            "Share of time in which a kernel ran and did no work, as in a hung collective."
            f" {HOPPER_ONLY_DESCRIPTION}",
            build_rate_query("gpu_stalled_seconds_total"),
            width=12,
        ),
        build_time_series_panel(
            "Memory used",
            "Allocated device memory.",
            "bytes",
            {GPU_LEGEND: build_selector("gpu_memory_used_bytes")},
        ),
        build_ratio_panel(
            "Memory activity",
            "Share of time in which memory was read or written.",
            build_selector("gpu_memory_utilization_ratio"),
        ),
        build_ratio_panel(
            "Video and image engines",
            "The busiest of the encoder, decoder and other fixed-function engines.",
            f"max by (gpu, uuid) ({build_selector('gpu_engine_utilization_ratio')})",
        ),
    ]


def build_power_panels() -> list[JsonObject]:
    threshold_selector = build_selector("gpu_temperature_threshold_celsius", threshold="slowdown")
    slowdown_threshold_query = f"{threshold_selector} and on (uuid, sensor) ({TEMPERATURE_QUERY})"
    return [
        build_time_series_panel(
            "Power",
            "Running at the limit is normal under load.",
            "watt",
            {
                GPU_LEGEND: build_selector("gpu_power_watts"),
                "highest limit": f"max({build_selector('gpu_power_limit_watts')})",
            },
            width=12,
            dashed_pattern="limit",
        ),
        build_time_series_panel(
            "Temperature",
            "At the GPU sensor, or the hotspot on a GPU that has none, with the lowest slowdown"
            " threshold of those sensors.",
            "celsius",
            {GPU_LEGEND: TEMPERATURE_QUERY, "slowdown": f"min({slowdown_threshold_query})"},
            width=12,
            dashed_pattern="slowdown",
        ),
        build_time_series_panel(
            "Memory and hotspot temperature",
            "Where the GPU has these sensors.",
            "celsius",
            {
                GPU_LEGEND + " {{sensor}}": build_selector(
                    "gpu_temperature_celsius", sensor="memory|hotspot"
                )
            },
            width=12,
        ),
        build_time_series_panel(
            "Fans",
            "Passively cooled cards have none.",
            "percentunit",
            {GPU_LEGEND + " fan {{fan}}": build_selector("gpu_fan_speed_ratio")},
            width=12,
        ),
    ]


def build_link_panels() -> list[JsonObject]:
    direction_legend = GPU_LEGEND + " {{direction}}"
    nvlink_selector = build_selector("gpu_nvlink_up")
    xgmi_selector = build_selector("gpu_xgmi_link_up")
    xgmi_traffic_chart = build_time_series_panel(
        "XGMI traffic",
        "Over all links.",
        "Bps",
        {direction_legend: build_rate_query("gpu_xgmi_data_bytes_total")},
    )
    return [
        build_time_series_panel(
            "PCIe traffic",
            HOPPER_ONLY_DESCRIPTION,
            "Bps",
            {direction_legend: build_selector("gpu_pcie_throughput_bytes_per_second")},
        ),
        build_time_series_panel(
            "NVLink traffic",
            "Over all links.",
            "Bps",
            {direction_legend: build_selector("gpu_nvlink_throughput_bytes_per_second")},
        ),
        build_time_series_panel(
            "Link errors",
            "Errors of every kind, per second.",
            "cps",
            {
                GPU_LEGEND
                + " PCIe": f"sum by (gpu, uuid) ({build_rate_query('gpu_pcie_errors_total')})",
                GPU_LEGEND
                + " NVLink": f"sum by (gpu, uuid) ({build_rate_query('gpu_nvlink_errors_total')})",
            },
        ),
        build_table_panel(
            "Link state",
            "An idle GPU may lower its PCIe generation, and some cards their width. NVLinks are"
            " down by design on a card with no bridge, and in MIG mode.",
            GPU_LABELS,
            [
                TableColumn("PCIe generation", build_selector("gpu_pcie_link_generation")),
                TableColumn("Highest generation", build_selector("gpu_pcie_link_max_generation")),
                TableColumn("Lanes", build_selector("gpu_pcie_link_width")),
                TableColumn("Most lanes", build_selector("gpu_pcie_link_max_width")),
                TableColumn("NVLinks up", f"sum by (gpu, uuid) ({nvlink_selector})"),
                TableColumn("NVLinks", f"count by (gpu, uuid) ({nvlink_selector})"),
            ],
            size=(24, TABLE_HEIGHT),
            no_data_text="Not reported",
        ),
        build_table_panel(
            "XGMI links",
            "The links between AMD GPUs.",
            GPU_LABELS,
            [
                TableColumn("Links up", f"sum by (gpu, uuid) ({xgmi_selector})"),
                TableColumn("Links", f"count by (gpu, uuid) ({xgmi_selector})"),
            ],
            no_data_text="Not reported",
        ),
        resize_panel(xgmi_traffic_chart, 12, TABLE_HEIGHT),
        build_table_panel(
            "Fabric",
            "Each GPU's registration with the NVLink fabric.",
            [*GPU_LABELS, "state", "status", "cluster_uuid", "clique_id"],
            [TableColumn("", build_selector("gpu_fabric_info"))],
            size=(16, TABLE_HEIGHT),
            no_data_text="Not reported",
        ),
        build_table_panel(
            "Fabric problems",
            "What the fabric reports for each GPU.",
            [*GPU_LABELS, "problem"],
            [TableColumn("", f"{build_selector('gpu_fabric_problem')} == 1")],
            size=(8, TABLE_HEIGHT),
        ),
    ]


def build_error_panels() -> list[JsonObject]:
    pending_repair_metrics = (
        "gpu_row_remap_pending",
        "gpu_page_retirement_pending",
        "gpu_repair_pending",
    )
    pending_repair_query = " or ".join(
        [
            *map(build_selector, pending_repair_metrics),
            f"{build_selector('gpu_bad_pages', state='pending')} > bool 0",
        ]
    )
    completed_repair_query = (
        f"{build_selector('gpu_remapped_rows_total')}"
        f" or {build_selector('gpu_retired_pages_total')}"
        f" or {build_selector('gpu_bad_pages', state='retired')}"
    )
    failed_repair_query = (
        f"{build_selector('gpu_row_remap_failed')}"
        f" or {build_selector('gpu_bad_pages', state='failed')} > bool 0"
    )
    return [
        build_table_panel(
            "Memory errors",
            "ECC counts start at driver load. Repairs are remapped rows or retired pages.",
            GPU_LABELS,
            [
                TableColumn(
                    "Correctable", build_selector("gpu_ecc_errors_total", severity="correctable")
                ),
                TableColumn(
                    "Uncorrectable",
                    build_selector("gpu_ecc_errors_total", severity="uncorrectable"),
                ),
                TableColumn("Repairs", f"sum by (gpu, uuid) ({completed_repair_query})"),
                TableColumn(
                    "Repair pending", pending_repair_query, state_mappings=PENDING_REPAIR_MAPPINGS
                ),
                TableColumn(
                    "Repair failed", failed_repair_query, state_mappings=FAILED_REPAIR_MAPPINGS
                ),
            ],
            size=(24, TABLE_HEIGHT),
            no_data_text="Not reported",
        ),
        build_table_panel(
            "XIDs",
            "The driver's error reports, an application's included.",
            [*GPU_LABELS, "xid"],
            [
                TableColumn("Count", build_selector("gpu_xid_errors_total")),
                TableColumn(
                    "Last seen",
                    f"{MS_PER_SECOND} * {build_selector('gpu_xid_last_timestamp_seconds')}",
                    "dateTimeFromNow",
                ),
            ],
            sort_by=("Last seen", True),
        ),
        build_table_panel(
            "Recovery action",
            "What the driver says each GPU needs.",
            [*GPU_LABELS, "action"],
            [TableColumn("", build_selector("gpu_recovery_action_info"))],
            no_data_text="Not reported",
        ),
    ]


def build_workload_panels() -> list[JsonObject]:
    def build_allocated_rate_query(counter: str) -> str:
        """Limits the rate of `counter` to current allocations, as counters outlive workloads."""
        return (
            f"{build_rate_query(counter)}"
            f" and on (uuid, {', '.join(WORKLOAD_LABELS)}) {build_selector('gpu_allocation_info')}"
        )

    memory_selector = build_selector("gpu_workload_memory_used_bytes")
    busy_metric = "gpu_workload_busy_seconds_total"
    energy_metric = "gpu_workload_energy_joules_total"
    allocated_share_query = build_allocated_rate_query("gpu_workload_allocated_seconds_total")
    mig_instance_legend = GPU_LEGEND + " instance {{mig_instance}}"
    return [
        build_table_panel(
            "Allocations",
            "The containers and Slurm jobs that have each GPU, with their own part of it.",
            [*GPU_LABELS, "namespace", "workload", "pod", "container", "job_id"],
            [
                TableColumn("", build_selector("gpu_allocation_info")),
                TableColumn("Share", allocated_share_query, "percentunit"),
                TableColumn("Memory used", memory_selector, "bytes"),
                TableColumn("Utilisation", build_allocated_rate_query(busy_metric), "percentunit"),
                TableColumn("Power", build_allocated_rate_query(energy_metric), "watt"),
            ],
            size=(24, TABLE_HEIGHT),
        ),
        build_time_series_panel(
            "Utilisation by workload",
            "Share of the GPU's time in which the workload's kernels ran.",
            "percentunit",
            {WORKLOAD_LEGEND: build_rate_query(busy_metric)},
        ),
        build_time_series_panel(
            "Power by workload",
            "With what is unallocated, these add up to what the GPUs draw.",
            "watt",
            {
                WORKLOAD_LEGEND: build_rate_query(energy_metric),
                "unallocated": f"sum({build_rate_query('gpu_unallocated_energy_joules_total')})",
            },
        ),
        build_time_series_panel(
            "Memory by workload",
            "Summed over its processes.",
            "bytes",
            {WORKLOAD_LEGEND: memory_selector},
        ),
        build_table_panel(
            "MIG devices",
            "The slices of partitioned GPUs.",
            [*GPU_LABELS, "mig_instance", "profile"],
            [TableColumn("", build_selector("gpu_mig_info"))],
            size=(8, 8),
        ),
        build_time_series_panel(
            "MIG SM activity",
            HOPPER_ONLY_DESCRIPTION,
            "percentunit",
            {mig_instance_legend: build_selector("gpu_mig_activity_ratio", unit="sm")},
        ),
        build_time_series_panel(
            "MIG memory used",
            "For each GPU instance.",
            "bytes",
            {mig_instance_legend: build_selector("gpu_mig_memory_used_bytes")},
        ),
    ]


def build_identity_panels() -> list[JsonObject]:
    poll_error_chart = build_time_series_panel(
        "Failed driver calls",
        "Per second, by reading group. An unsupported call is not a failure.",
        "cps",
        {"{{group}}": f"rate(gpuwarden_poll_errors_total{{{NODE_MATCHER}}}[$__rate_interval])"},
    )
    info_columns = [TableColumn("", build_selector("gpu_info"))]
    return [
        build_table_panel(
            "Identity",
            "What each GPU is.",
            [*GPU_LABELS, "name", "serial", "pci_bus_id", "numa_node"],
            info_columns,
            size=(24, TABLE_HEIGHT),
            hidden_labels=set(),
        ),
        build_table_panel(
            "Versions",
            "The driver and firmware of each GPU.",
            [*GPU_LABELS, "driver_version", "vbios_version"],
            info_columns,
        ),
        resize_panel(poll_error_chart, 12, TABLE_HEIGHT),
    ]


def generate_dashboard() -> JsonObject:
    return build_dashboard(
        "node",
        "Health, activity, memory, power, links, errors and workloads of one node's GPUs.",
        TEMPLATE_VARIABLES,
        [
            *build_overview_panels(),
            build_row("Health"),
            *build_health_panels(),
            build_row("Activity and memory"),
            *build_activity_panels(),
            build_row("Power and cooling"),
            *build_power_panels(),
            build_row("Links"),
            *build_link_panels(),
            build_row("Errors"),
            *build_error_panels(),
            build_row("Workloads"),
            *build_workload_panels(),
            build_row("Identity and exporter"),
            *build_identity_panels(),
        ],
    )
