"""The usage dashboard. Its totals use counters that apportion a shared GPU among its workloads."""

import fleet_selectors
from fleet_selectors import (
    GPU_LABELS,
    MAX_DATA_POINTS,
    MAX_TABLE_ROWS,
    ON_ALLOCATION,
    ON_GPU,
    build_idle_allocation_query,
    build_selector,
)
from grafana import (
    CHART_HEIGHT,
    EFFICIENCY_DESCRIPTION,
    EFFICIENCY_TITLE,
    HERTZ_PER_MHZ,
    MEGAHERTZ_UNIT,
    TABLE_HEIGHT,
    JsonObject,
    TableColumn,
    add_override,
    add_workload_label,
    build_dashboard,
    build_hidden_variable,
    build_labeled_stat_panel,
    build_query_variable,
    build_ratio_stat_panel,
    build_row,
    build_stat_panel,
    build_table_panel,
    build_text_variable,
    build_time_series_panel,
    divide_table_column,
    limit_data_points,
    resize_panel,
)

ALLOCATED_METRIC = "gpu_workload_allocated_seconds_total"
BUSY_METRIC = "gpu_workload_busy_seconds_total"
ENERGY_METRIC = "gpu_workload_energy_joules_total"
STALLED_METRIC = "gpu_workload_stalled_seconds_total"
TENSOR_METRIC = "gpu_workload_tensor_peak_seconds_total"
OWNER_LABELS = ["namespace", "user", "account"]
OWNER_MATCHERS = [f'{label}=~"${label}"' for label in OWNER_LABELS]
WORKLOAD_LABELS = [*fleet_selectors.WORKLOAD_LABELS, "user", "account"]
SECONDS_TO_HOURS = "/ 3600"
JOULES_TO_KWH = "/ 3.6e6"
MAX_SERIES = 10
# Higher than `MAX_DATA_POINTS`, because the selected workload's panels query only its nodes.
MAX_WORKLOAD_DATA_POINTS = 240
TOTAL_STAT_SIZE = (4, 3)
EFFICIENCY_COLUMN_WIDTH_PX = 210


def build_increase_query(metric: str, *matchers: str) -> str:
    return f"increase({build_selector(metric, *OWNER_MATCHERS, *matchers)}[$__range])"


def build_rate_query(selector: str) -> str:
    return f"rate({selector}[$__rate_interval])"


def build_measured_time_query(aggregation: str, *matchers: str) -> str:
    """Sums the allocated time on GPUs that report busy time: the divisor of the busy share."""
    # One series per GPU is cheaper to read than the busy time of each workload.
    measured_gpus = (
        f"present_over_time({build_selector('gpu_unallocated_busy_seconds_total')}[$__range])"
    )
    allocated_query = build_increase_query(ALLOCATED_METRIC, *matchers)
    return f"{aggregation} ({allocated_query} and {ON_GPU} {measured_gpus}) > 0"


def build_total_panels() -> list[JsonObject]:
    def build_unallocated_query(counter: str) -> str:
        return f"sum(increase({build_selector(f'gpu_unallocated_{counter}_total')}[$__range]))"

    filter_description = "Only the Job and Nodes pickers narrow it."
    stat_panels = [
        build_stat_panel(
            "GPU-hours",
            "Allocated in the time range. Half a GPU for an hour is half a GPU-hour. Short jobs"
            " read high, so bill from the daily totals.",
            f"sum({build_increase_query(ALLOCATED_METRIC)}) {SECONDS_TO_HOURS}",
        ),
        build_ratio_stat_panel(
            "Busy share",
            "Busy time over allocated time.",
            f"sum({build_increase_query(BUSY_METRIC)})",
            build_measured_time_query("sum"),
        ),
        build_stat_panel(
            "Idle GPU-hours",
            "Allocated and not busy. Being busy for longer than one's share makes up for nothing.",
            f"sum(clamp_min({build_increase_query(ALLOCATED_METRIC)}"
            f" - {build_increase_query(BUSY_METRIC)}, 0)) {SECONDS_TO_HOURS}",
        ),
        build_stat_panel(
            "Energy",
            "Charged to workloads.",
            f"sum({build_increase_query(ENERGY_METRIC)}) {JOULES_TO_KWH}",
            "kwatth",
        ),
        build_stat_panel(
            "Unallocated hours",
            f"GPU-hours that no pod or job had. {filter_description}",
            f"{build_unallocated_query('seconds')} {SECONDS_TO_HOURS}",
        ),
        build_stat_panel(
            "Unallocated energy",
            f"What no pod or job is charged. {filter_description}",
            f"{build_unallocated_query('energy_joules')} {JOULES_TO_KWH}",
            "kwatth",
        ),
    ]
    return [resize_panel(panel, *TOTAL_STAT_SIZE) for panel in stat_panels]


def build_owner_panels() -> list[JsonObject]:
    scope_descriptions = {
        "namespace": "Pods only.",
        "user": "Slurm jobs only.",
        "account": "Slurm jobs only.",
    }
    panels: list[JsonObject] = []
    for label in OWNER_LABELS:
        aggregation = f"sum by ({label})"
        non_empty_matcher = f'{label}!=""'
        columns = [
            TableColumn(
                "GPU-hours",
                f"{aggregation} ({build_increase_query(ALLOCATED_METRIC, non_empty_matcher)})"
                f" {SECONDS_TO_HOURS}",
                decimals=1,
            ),
            TableColumn(
                "Busy share",
                f"{aggregation} ({build_increase_query(BUSY_METRIC, non_empty_matcher)})",
                "percentunit",
            ),
            TableColumn(
                "Energy",
                f"{aggregation} ({build_increase_query(ENERGY_METRIC, non_empty_matcher)})"
                f" {JOULES_TO_KWH}",
                "kwatth",
                decimals=1,
            ),
        ]
        description = f"{scope_descriptions[label]} The busy share can pass 100% on a shared GPU."
        table = build_table_panel(
            f"By {label}",
            description,
            [label],
            columns,
            size=(12, CHART_HEIGHT),
            sort_by=("GPU-hours", True),
        )
        divisor_query = build_measured_time_query(aggregation, non_empty_matcher)
        panels.append(divide_table_column(table, "B", divisor_query))
        selector = build_selector(ALLOCATED_METRIC, *OWNER_MATCHERS, non_empty_matcher)
        allocated_gpus_query = f"topk({MAX_SERIES}, {aggregation} ({build_rate_query(selector)}))"
        panels.append(
            build_time_series_panel(
                f"GPUs allocated, by {label}",
                f"{scope_descriptions[label]} The {MAX_SERIES} largest at each time.",
                "none",
                {"{{" + label + "}}": allocated_gpus_query},
                width=12,
                no_data_text="None",
            )
        )
    return panels


def build_label_table() -> JsonObject:
    # A pod whose label changes in the time range has two series, of which `topk` selects one.
    pod_query = (
        "topk by (namespace, pod) (1, group by (namespace, pod, label_$pod_label)"
        f" (last_over_time({build_selector('gpu_workload_labels_info')}[$__range])))"
    )

    def build_column(title: str, metric: str, conversion: str, unit: str = "none") -> TableColumn:
        increase_query = build_increase_query(metric, 'pod!=""')
        usage_query = f"sum by (namespace, pod) ({increase_query})"
        total_query = (
            "sum by (label_$pod_label)"
            f" ({pod_query} * on (namespace, pod) group_left () {usage_query})"
        )
        query = f'label_replace({total_query}, "label", "$1", "label_$pod_label", "(.+)")'
        query = f'label_replace({query}, "label", "(not set)", "label", "")'
        return TableColumn(title, f"{query} {conversion}", unit, decimals=1)

    return build_table_panel(
        "By pod label $pod_label",
        "By the value of the label that is named at the top, deleted pods included.",
        ["label"],
        [
            build_column("GPU-hours", ALLOCATED_METRIC, SECONDS_TO_HOURS),
            build_column("Busy hours", BUSY_METRIC, SECONDS_TO_HOURS),
            build_column("Energy", ENERGY_METRIC, JOULES_TO_KWH, "kwatth"),
        ],
        size=(24, CHART_HEIGHT),
        no_data_text="Set workloads.pod_labels to export pod labels",
        sort_by=("GPU-hours", True),
    )


def build_efficiency_table() -> JsonObject:
    def build_sum_query(metric: str) -> str:
        rate_query = add_workload_label(
            f"rate({build_selector(metric, *OWNER_MATCHERS)}[5m])"
            f" and {ON_ALLOCATION} {build_selector('gpu_allocation_info', *OWNER_MATCHERS)}"
        )
        return f"sum by ({', '.join(WORKLOAD_LABELS)}) ({rate_query})"

    gpu_count_query = f"topk({MAX_TABLE_ROWS}, {build_sum_query(ALLOCATED_METRIC)} > 0)"
    ratio_columns = [
        TableColumn(title, f"{build_sum_query(metric)} / {gpu_count_query}", "percentunit")
        for title, metric in {
            "Busy": BUSY_METRIC,
            "Stalled": STALLED_METRIC,
            EFFICIENCY_TITLE: TENSOR_METRIC,
        }.items()
    ]
    table = build_table_panel(
        "Running workloads",
        f"Shares of allocated time in the last 5 minutes, for the {MAX_TABLE_ROWS} largest. FLOP"
        f" efficiency: {EFFICIENCY_DESCRIPTION}",
        WORKLOAD_LABELS,
        [TableColumn("GPUs", gpu_count_query, decimals=1), *ratio_columns],
        size=(24, TABLE_HEIGHT),
        sort_by=("GPUs", True),
    )
    return add_override(table, EFFICIENCY_TITLE, {"custom.width": EFFICIENCY_COLUMN_WIDTH_PX})


def build_trend_panels() -> list[JsonObject]:
    def build_workload_sum_query(metric: str) -> str:
        return f"sum({build_rate_query(build_selector(metric, *OWNER_MATCHERS))})"

    def build_unallocated_query(counter: str) -> str:
        return f"sum({build_rate_query(build_selector(f'gpu_unallocated_{counter}_total'))})"

    return [
        build_time_series_panel(
            "GPUs",
            "With every owner picked, allocated and unallocated add up to the GPUs that are read.",
            "none",
            {
                "allocated": build_workload_sum_query(ALLOCATED_METRIC),
                "allocated and busy": build_workload_sum_query(BUSY_METRIC),
                "unallocated": build_unallocated_query("seconds"),
                "unallocated and busy": build_unallocated_query("busy_seconds"),
            },
            width=12,
        ),
        build_time_series_panel(
            "Power",
            "With every owner picked, the two add up to what the GPUs draw.",
            "watt",
            {
                "workloads": build_workload_sum_query(ENERGY_METRIC),
                "unallocated": build_unallocated_query("energy_joules"),
            },
            width=12,
        ),
    ]


def build_idle_panels() -> list[JsonObject]:
    def build_idle_table(
        title: str,
        description: str,
        labels: list[str],
        idle_seconds_query: str,
        linked_dashboard: str | None,
    ) -> JsonObject:
        # The conversion to hours follows `topk`, so it applies to at most `MAX_TABLE_ROWS` series.
        group_labels = ", ".join("container" if label == "workload" else label for label in labels)
        idle_hours_query = (
            f"topk({MAX_TABLE_ROWS}, sum by ({group_labels}) ({idle_seconds_query}))"
            f" {SECONDS_TO_HOURS} > 0"
        )
        total_query = f"sum by ({', '.join(labels)}) ({add_workload_label(idle_hours_query)})"
        columns = [TableColumn("Idle GPU-hours", total_query, decimals=1)]
        description += f" At most {MAX_TABLE_ROWS} rows."
        return build_table_panel(
            title,
            description,
            labels,
            columns,
            size=(24, 8),
            linked_dashboard=linked_dashboard,
            sort_by=("Idle GPU-hours", True),
        )

    return [
        build_idle_table(
            "Allocated and idle now",
            "The owner has had the GPU for 30 minutes, and has used under 1% of its share in that"
            " time. The hours count from when it got the GPU.",
            [*GPU_LABELS, *WORKLOAD_LABELS],
            f"{build_selector(ALLOCATED_METRIC, *OWNER_MATCHERS)}"
            f" - {build_selector(BUSY_METRIC, *OWNER_MATCHERS)}"
            f" and {ON_ALLOCATION} ({build_idle_allocation_query(*OWNER_MATCHERS)})",
            "node",
        ),
        build_idle_table(
            "Workloads by idle time",
            "Allocated time in the range that was not busy, of pods and jobs that have ended too.",
            WORKLOAD_LABELS,
            f"{build_increase_query(ALLOCATED_METRIC)} - {build_increase_query(BUSY_METRIC)}",
            None,
        ),
    ]


def build_selected_workload_query(template: str, metric: str) -> str:
    """Formats `template` with selectors of `metric` for the workloads that match `$workload`."""
    return " or ".join(
        template.format(
            build_selector(
                metric, *OWNER_MATCHERS, f'{label}=~"$workload"', f'{label}!=""', *matchers
            )
        )
        for label, matchers in {"job_id": [], "pod": [], "container": ['pod=""']}.items()
    )


def build_selected_workload_panels() -> list[JsonObject]:
    def build_node_rate_query(metric: str) -> str:
        return build_rate_query(f'{metric}{{instance=~"$workload_nodes"}}')

    def build_per_gpu_query(template: str, metric: str) -> str:
        return f"sum by (instance, gpu, uuid) ({build_selected_workload_query(template, metric)})"

    increase_template = "increase({}[$__range])"
    rate_template = build_rate_query("{}")
    # The clock counters are per GPU, so only steps entirely within the allocation are included.
    allocated_steps_query = build_selected_workload_query(
        "({0} and {0} offset $__rate_interval)", "gpu_allocation_info"
    )
    busy_cycles_query, busy_seconds_query = (
        f"({build_node_rate_query(f'gpu_busy_{counter}_total')} > 0"
        f" and {ON_GPU} ({allocated_steps_query}))"
        for counter in ("cycles", "seconds")
    )
    mean_clock_query = " / ".join(
        f"sum_over_time({query}[$__range:$__interval])"
        for query in (busy_cycles_query, busy_seconds_query)
    )
    mean_clock_query += f" / {HERTZ_PER_MHZ}"
    allocated_query = build_per_gpu_query(increase_template, ALLOCATED_METRIC)
    legend = "GPU {{gpu}} on {{instance}}"
    no_selection_text = "Name a job or pod at the top, or click one in a table"
    return [
        build_labeled_stat_panel(
            "Slowest GPU",
            "The one with the lowest mean SM clock while busy. A job that waits for all its GPUs"
            " runs at this one's speed.",
            f"bottomk(1, {mean_clock_query})",
            legend,
            MEGAHERTZ_UNIT,
            no_data_text=no_selection_text,
        ),
        build_table_panel(
            "Its GPUs",
            "Slowest first. The clock is the whole GPU's, while this workload had it. For a short"
            " job, zoom in.",
            GPU_LABELS,
            [
                TableColumn("Busy clock", mean_clock_query, MEGAHERTZ_UNIT),
                TableColumn("GPU-hours", f"{allocated_query} {SECONDS_TO_HOURS}", decimals=1),
                TableColumn(
                    "Busy share",
                    f"{build_per_gpu_query(increase_template, BUSY_METRIC)}"
                    f" / ({allocated_query} > 0)",
                    "percentunit",
                ),
                TableColumn(
                    "Energy",
                    f"{build_per_gpu_query(increase_template, ENERGY_METRIC)} {JOULES_TO_KWH}",
                    "kwatth",
                    decimals=1,
                ),
            ],
            size=(18, TABLE_HEIGHT),
            linked_dashboard="clocks",
            no_data_text=no_selection_text,
            sort_by=("Busy clock", False),
        ),
        build_time_series_panel(
            "Clock while busy",
            "Of the whole GPU. GPUs that do the same work should run close together.",
            MEGAHERTZ_UNIT,
            {
                legend: (
                    f"{busy_cycles_query}"
                    f" / {build_node_rate_query('gpu_busy_seconds_total')} / {HERTZ_PER_MHZ}"
                )
            },
            no_data_text=no_selection_text,
        ),
        build_time_series_panel(
            "Busy time",
            "The share of each GPU's time in which this workload's kernels ran.",
            "percentunit",
            {legend: build_per_gpu_query(rate_template, BUSY_METRIC)},
            no_data_text=no_selection_text,
        ),
        build_time_series_panel(
            "Power charged",
            "This workload's part of what each GPU draws.",
            "watt",
            {legend: build_per_gpu_query(rate_template, ENERGY_METRIC)},
            no_data_text=no_selection_text,
        ),
        build_time_series_panel(
            EFFICIENCY_TITLE,
            EFFICIENCY_DESCRIPTION,
            "percentunit",
            {legend: build_per_gpu_query(rate_template, TENSOR_METRIC)},
            width=12,
            no_data_text=no_selection_text,
        ),
        build_time_series_panel(
            "Stalled time",
            "The share of each GPU's time in which this workload's kernels ran and did no work.",
            "percentunit",
            {legend: build_per_gpu_query(rate_template, STALLED_METRIC)},
            width=12,
            no_data_text=no_selection_text,
        ),
    ]


def generate_dashboard() -> JsonObject:
    owner_variables = [
        build_query_variable(
            label,
            label.capitalize(),
            f"label_values({build_selector(ALLOCATED_METRIC)}, {label})",
            is_multi_value=True,
        )
        for label in OWNER_LABELS
    ]
    presence_query = build_selected_workload_query(
        "present_over_time({}[$__range])", ALLOCATED_METRIC
    )
    workload_nodes_query = f"group by (instance) ({presence_query})"
    return build_dashboard(
        "usage",
        "GPU-hours, busy time and energy by owner, idle allocations, and one job's GPUs.",
        [
            *fleet_selectors.TEMPLATE_VARIABLES,
            *owner_variables,
            build_text_variable(
                "workload",
                "Slurm job or pod",
                "A job's ID or a pod's name, or a regular expression such as pretrain-.*",
            ),
            build_text_variable(
                "pod_label",
                "Pod label",
                "A name in workloads.pod_labels, with _ in place of punctuation.",
                default="team",
            ),
            build_hidden_variable("workload_nodes", workload_nodes_query, "instance"),
        ],
        [
            build_row("In the time range"),
            *build_total_panels(),
            *limit_data_points(build_trend_panels(), MAX_DATA_POINTS),
            build_row("By owner"),
            *limit_data_points(build_owner_panels(), MAX_DATA_POINTS),
            build_label_table(),
            build_row("Efficiency and idle allocations"),
            build_efficiency_table(),
            *build_idle_panels(),
            build_row("One job or pod: $workload"),
            *limit_data_points(build_selected_workload_panels(), MAX_WORKLOAD_DATA_POINTS),
        ],
    )
