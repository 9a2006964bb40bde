"""The fleet dashboard. Charts aggregate and tables have a row limit, so it scales to any fleet."""

from conditions import (
    BACKEND_DOWN_QUERY,
    BUSY_UTILIZATION_RATIO,
    DEGRADED_QUERY,
    DRIFTED_QUERY,
    FAILED_QUERY,
    JOB_STRAGGLER_QUERY,
    THROTTLED_QUERY,
    UNKNOWN_HEALTH_QUERY,
    UNREACHABLE_QUERY,
    build_health_selector,
    build_stalled_query,
    build_straggler_query,
)
from fleet_selectors import (
    GPU_LABELS,
    MAX_DATA_POINTS,
    MAX_TABLE_ROWS,
    ON_GPU,
    TEMPLATE_VARIABLES,
    WORKLOAD_LABELS,
    build_idle_allocation_query,
    build_selector,
)
from grafana import (
    EFFICIENCY_TITLE,
    GRID_WIDTH,
    MS_PER_SECOND,
    SEVERITY_COLORS,
    JsonObject,
    TableColumn,
    add_workload_label,
    build_dashboard,
    build_row,
    build_stat_panel,
    build_table_panel,
    build_time_series_panel,
    convert_to_count_chart,
    limit_data_points,
    resize_panel,
)
from problems import build_fleet_problem_table

XID_MAX_AGE_SECONDS = 3600
WIDE_STAT_SIZE = (4, 3)
ALLOCATED_SECONDS_SELECTOR = build_selector("gpu_workload_allocated_seconds_total")
TENSOR_SECONDS_SELECTOR = build_selector("gpu_tensor_peak_seconds_total")
UTILIZATION_SELECTOR = build_selector("gpu_utilization_ratio")
TOTAL_POWER_QUERY = f"sum({build_selector('gpu_power_watts')})"


def build_gpu_count_query(expr: str) -> str:
    """Counts the GPUs in `expr`. The result is 0 if none match, and empty if no GPUs exist."""
    return f"count(group by (instance, uuid) ({expr})) or 0 * count({build_selector('gpu_up')})"


def build_summary_panels() -> list[JsonObject]:
    down_node_count_query = (
        f"count(group by (instance) ({UNREACHABLE_QUERY} or {BACKEND_DOWN_QUERY}))"
    )
    health_definitions = [
        ("failed", "GPUs that are not fit to run work.", FAILED_QUERY),
        ("degraded", "GPUs that can run work, but more slowly or at risk.", DEGRADED_QUERY),
        ("unknown", "GPUs whose health cannot be read.", UNKNOWN_HEALTH_QUERY),
    ]
    return [
        build_stat_panel(
            "Nodes down",
            "Exporters seen in the last day that cannot be scraped or cannot open a driver.",
            f"{down_node_count_query} or 0 * count({build_selector('gpuwarden_build_info')})",
            severity="down",
        ),
        *(
            build_stat_panel(
                state.capitalize(), description, build_gpu_count_query(expr), severity=state
            )
            for state, description, expr in health_definitions
        ),
        build_stat_panel(
            "GPUs", "Every GPU that is listed, up or down.", f"count({build_selector('gpu_up')})"
        ),
        build_stat_panel(
            "Allocated",
            "GPUs that a pod or job has, in whole or in part.",
            build_gpu_count_query(build_selector("gpu_allocation_info")),
        ),
        build_stat_panel(
            "Utilisation",
            "The mean of the GPUs that report it.",
            f"round(avg({UTILIZATION_SELECTOR}), 0.01)",
            "percentunit",
        ),
        build_stat_panel(
            "Power", "Summed over the GPUs that report it.", TOTAL_POWER_QUERY, "watt"
        ),
    ]


def build_overview_charts() -> list[JsonObject]:
    states = ("failed", "degraded", "unknown")
    health_chart = build_time_series_panel(
        "GPUs that are not ok",
        "By health state, stacked. Sleeping and detached GPUs are unknown.",
        "none",
        {state: f"sum({build_health_selector(state)})" for state in states},
        colors_by_legend={state: SEVERITY_COLORS[state] for state in states},
    )
    usage_chart = build_time_series_panel(
        "GPUs in use",
        "A GPU that is allocated in part counts in part. Busy means over 5% utilisation; MIG"
        " parents report none.",
        "none",
        {
            "up": f"sum({build_selector('gpu_up')})",
            "allocated": f"sum(rate({ALLOCATED_SECONDS_SELECTOR}[$__rate_interval]))",
            "busy": f"sum({UTILIZATION_SELECTOR} > bool {BUSY_UTILIZATION_RATIO})",
        },
        dashed_pattern="^up$",
        colors_by_legend={"up": "text", "allocated": "blue", "busy": "green"},
    )
    power_chart = build_time_series_panel(
        "Power",
        "Summed over the GPUs that report it.",
        "watt",
        {"drawn": TOTAL_POWER_QUERY, "limit": f"sum({build_selector('gpu_power_limit_watts')})"},
        dashed_pattern="limit",
        colors_by_legend={"drawn": "green", "limit": "text"},
    )
    charts = [convert_to_count_chart(health_chart, "line"), usage_chart, power_chart]
    return limit_data_points([resize_panel(chart, 8, 7) for chart in charts], MAX_DATA_POINTS)


def build_speed_panels() -> list[JsonObject]:
    stat_definitions = [
        ("Drifted", "GPUs with a setting off its target, unless held.", DRIFTED_QUERY, "warning"),
        (
            "Throttled",
            "GPUs slowed by heat or hardware protection for over 10% of the last 5 minutes. The"
            " power cap is normal and left out, and so is sw_thermal on an idle GPU.",
            THROTTLED_QUERY,
            "warning",
        ),
        (
            "Straggling",
            "Mean busy clock over 10 minutes under 80% of the median of the same model with the"
            " same applied clock and power limit. With the alert rules loaded, also a GPU 10% below"
            " the others of its job or pod. A MIG parent is never counted.",
            f"({build_straggler_query()}) or {JOB_STRAGGLER_QUERY}",
            "warning",
        ),
        (
            "Stalled",
            "GPUs that are busy and do no work, in a job or pod that has no working GPU.",
            build_stalled_query(),
            "warning",
        ),
        (
            "Failed diagnosis",
            "GPUs that failed their last gpuwarden diagnose in this boot.",
            build_selector("gpu_diagnostic_passed") + " == 0",
            "failed",
        ),
        (
            "Allocated, idle",
            "GPUs with an owner that has been idle for 30 minutes.",
            build_idle_allocation_query(),
            "info",
        ),
    ]
    stat_panels = [
        build_stat_panel(title, description, build_gpu_count_query(expr), severity=severity)
        for title, description, expr, severity in stat_definitions
    ]
    temperature_query = f" or {ON_GPU} ".join(
        build_selector("gpu_temperature_celsius", f'sensor="{sensor}"')
        for sensor in ("gpu", "hotspot")
    )
    reason_colors = {"sw_power_cap": "blue", "sw_thermal": "yellow", "hw_slowdown": "orange"}
    event_selector = build_selector(
        "gpu_clock_event_active", f'reason=~"{"|".join(reason_colors)}"'
    )
    cap_selector = build_selector("gpu_power_cap_watts")
    above_target_query = (
        f"{build_selector('gpu_power_limit_applied_watts')}"
        f" > {build_selector('gpu_power_limit_target_watts')}"
    )
    count_charts = [
        build_time_series_panel(
            "GPUs drifted",
            "Held GPUs included.",
            "none",
            {"drifted": f"sum({build_selector('gpu_clock_drifted')})"},
            colors_by_legend={"drifted": SEVERITY_COLORS["warning"]},
        ),
        build_time_series_panel(
            "GPUs held down, by reason",
            "sw_power_cap is normal under load. hw_slowdown covers heat and the power brake.",
            "none",
            {"{{reason}}": f"sum by (reason) ({event_selector})"},
            colors_by_legend=reason_colors,
        ),
        build_time_series_panel(
            "GPUs under a power cap",
            "Those that a cap of the policy applies to, and those of them whose limit is still"
            " above its target.",
            "none",
            {
                "capped": f"count({cap_selector})",
                "not yet lowered": f"count({above_target_query} and {cap_selector})",
            },
            no_data_text="None",
            colors_by_legend={"capped": "blue", "not yet lowered": SEVERITY_COLORS["warning"]},
        ),
    ]
    charts = [
        *map(convert_to_count_chart, count_charts),
        build_time_series_panel(
            "Mean utilisation",
            "Share of time in which a kernel ran, and share of memory that is allocated. FLOP"
            " efficiency is estimated from tensor activity, on Hopper and later.",
            "percentunit",
            {
                "compute": f"avg({UTILIZATION_SELECTOR})",
                "memory": f"sum({build_selector('gpu_memory_used_bytes')})"
                f" / sum({build_selector('gpu_memory_total_bytes')})",
                EFFICIENCY_TITLE: f"avg(rate({TENSOR_SECONDS_SELECTOR}[$__rate_interval]))",
            },
            width=12,
            colors_by_legend={"compute": "green", "memory": "blue", EFFICIENCY_TITLE: "purple"},
        ),
        build_time_series_panel(
            "Temperature",
            "At the GPU sensor, or the hotspot on a GPU that has none.",
            "celsius",
            {"hottest": f"max({temperature_query})", "mean": f"avg({temperature_query})"},
            width=12,
            colors_by_legend={"hottest": "orange", "mean": "blue"},
        ),
    ]
    return [
        *(resize_panel(panel, *WIDE_STAT_SIZE) for panel in stat_panels),
        *limit_data_points(charts, MAX_DATA_POINTS),
    ]


def build_workload_panels() -> list[JsonObject]:
    last_xid_query = (
        f"max_over_time({build_selector('gpu_xid_last_timestamp_seconds')}[1h])"
        f" > time() - {XID_MAX_AGE_SECONDS}"
    )
    last_xid_ms_query = f"{MS_PER_SECOND} * topk({MAX_TABLE_ROWS}, {last_xid_query})"
    stalled_gpu_count_query = (
        f"count by ({', '.join(WORKLOAD_LABELS)}) ({add_workload_label(build_stalled_query())})"
    )
    return [
        build_table_panel(
            "Stalled jobs",
            "For 3 minutes, these GPUs have run a kernel that does no work, as in a hung"
            " collective, and no GPU of the job has worked. Hopper and later."
            f" At most {MAX_TABLE_ROWS} rows.",
            WORKLOAD_LABELS,
            [TableColumn("Stalled GPUs", f"topk({MAX_TABLE_ROWS}, {stalled_gpu_count_query})")],
            size=(GRID_WIDTH, 6),
            sort_by=("Stalled GPUs", True),
        ),
        build_table_panel(
            "Allocated and idle",
            "The owner has had the GPU for 30 minutes, and has used under 1% of its share. The"
            f" Usage dashboard ranks them. At most {MAX_TABLE_ROWS} rows.",
            [*GPU_LABELS, *WORKLOAD_LABELS],
            [TableColumn("", f"topk({MAX_TABLE_ROWS}, {build_idle_allocation_query()})")],
            size=(GRID_WIDTH, 6),
            linked_dashboard="node",
        ),
        build_table_panel(
            "XIDs in the last hour",
            "The driver's error reports, newest first. An application's are listed only here, and"
            f" the GPU's own are also problems. At most {MAX_TABLE_ROWS} rows.",
            [*GPU_LABELS, "xid"],
            [TableColumn("Last seen", last_xid_ms_query, "dateTimeFromNow")],
            size=(GRID_WIDTH, 6),
            linked_dashboard="node",
            sort_by=("Last seen", True),
        ),
    ]


def build_inventory_panels() -> list[JsonObject]:
    def build_gpu_count_table(
        title: str, description: str, labels: list[str], expr: str
    ) -> JsonObject:
        group_labels = ", ".join(labels)
        gpu_count_query = (
            f"topk({MAX_TABLE_ROWS}, count by ({group_labels})"
            f" (group by (instance, uuid, {group_labels}) ({expr})))"
        )
        return build_table_panel(
            title,
            description,
            labels,
            [TableColumn("GPUs", gpu_count_query)],
            size=(12, 6),
            sort_by=("GPUs", True),
        )

    info_selector = build_selector("gpu_info")
    allocated_gpus_query = (
        f"topk({MAX_TABLE_ROWS}, sum by (namespace) (rate({ALLOCATED_SECONDS_SELECTOR}[5m])) > 0)"
    )
    return [
        build_gpu_count_table("Models", "By firmware.", ["name", "vbios_version"], info_selector),
        build_gpu_count_table(
            "Drivers", "By version.", ["vendor", "driver_version", "cuda_version"], info_selector
        ),
        build_gpu_count_table(
            "Enforcement states",
            "off means that gpuwarden only watches.",
            ["state"],
            build_selector("gpuwarden_enforcement_state") + " == 1",
        ),
        build_table_panel(
            "Allocations by namespace",
            "The mean of the last 5 minutes. A shared GPU is divided among its owners. Slurm jobs"
            " have no namespace.",
            ["namespace"],
            [TableColumn("GPUs", allocated_gpus_query, decimals=1)],
            size=(12, 6),
            sort_by=("GPUs", True),
        ),
    ]


def generate_dashboard() -> JsonObject:
    return build_dashboard(
        "fleet",
        "What needs attention across all GPUs.",
        TEMPLATE_VARIABLES,
        [
            *build_summary_panels(),
            build_fleet_problem_table(),
            *build_overview_charts(),
            build_row("Speed and settings"),
            *build_speed_panels(),
            build_row("Workloads"),
            *build_workload_panels(),
            build_row("Inventory"),
            *build_inventory_panels(),
        ],
    )
