"""The clocks dashboard: current, applied, original and target settings of one node's GPUs."""

from grafana import (
    HERTZ_PER_MHZ,
    MEGAHERTZ_UNIT,
    MS_PER_SECOND,
    SEVERITY_COLORS,
    TABLE_HEIGHT,
    JsonObject,
    TableColumn,
    add_override,
    build_dashboard,
    build_row,
    build_table_panel,
    build_text_variable,
    build_time_series_panel,
    build_timeline_panel,
    convert_to_count_chart,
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

SETTING_VALUE_KINDS = ["applied", "original", "target"]
SERIES_COLORS = {
    "current": "green",
    "drawn": "green",
    "mean while busy": "super-light-green",
    "applied": "blue",
    "original": "text",
    "target": "purple",
    "cap": "red",
    "corrected": "yellow",
}
ENFORCEMENT_STATE_COLORS = {
    "off": "blue",
    "in_policy": "green",
    "drifted": SEVERITY_COLORS["warning"],
    "held": "super-light-blue",
    "contested": "orange",
    "failed": "red",
    "unsupported": "dark-yellow",
}
ENFORCEMENT_MAPPINGS = dict(enumerate(ENFORCEMENT_STATE_COLORS.items(), 1))
ENFORCEMENT_STATE_QUERY = build_state_query(
    "gpuwarden_enforcement_state", "state", ENFORCEMENT_MAPPINGS
)
DRIFT_MAPPINGS = {0: ("on target", "green"), 1: ("drifted", SEVERITY_COLORS["warning"])}
CLOCK_SOURCE_MAPPINGS = {
    code: (source, "text")
    for code, source in enumerate(["application", "range", "written", "inferred"], 1)
}
CLOCK_EVENT_MAPPINGS = {
    0: (" ", "transparent"),
    1: ("active", SEVERITY_COLORS["info"]),
    2: ("slowed", SEVERITY_COLORS["degraded"]),
}
CORRECTION_PANEL_HEIGHT = 8
# Few enough steps that each bar is visible.
MAX_CORRECTION_BARS = 90
# One step is about one scrape at the default time range.
MAX_CORRECTION_LOG_STEPS = 1500
# Each step of the canary chart evaluates the whole fleet.
MAX_CANARY_STEPS = 60
CANARY_MIN_BUSY_RATIO = 0.5
CANARY_MAX_STALLED_RATIO = 0.05
# The chart's monitor sets `exporter_pod`. A canary pod on standby does not yet serve its node.
CANARY_NODES_QUERY = (
    '(gpuwarden_build_info{exporter_pod=~".+-canary-[a-z0-9]+"}'
    " unless on (instance, exporter_pod) gpuwarden_standby == 1"
    ' or gpuwarden_build_info{instance=~"$canary_nodes"})'
)


def build_correction_query(**labels: str) -> str:
    """Counts the corrections since the previous step.

    Unlike `increase`, the subtraction does not extrapolate, so each correction counts as exactly 1
    in exactly one step. The 1h window spans failed scrapes.
    """
    selector = build_selector("gpuwarden_corrections_total", **labels)
    return f"{selector} - last_over_time({selector}[1h] offset $__interval) > 0"


def build_clock_event_query() -> str:
    """Selects the reasons that are active in the time range, as keys of `CLOCK_EVENT_MAPPINGS`."""
    selector = build_selector("gpu_clock_event_active")
    slowdown_selector = build_selector("gpu_clock_event_active", reason="sw_thermal|hw_.*")
    return (
        f"(2 * {slowdown_selector} or {selector})"
        f" and max_over_time({selector}[$__range] @ end()) == 1"
    )


def build_clock_mhz_query(value_kind: str, clock: str) -> str:
    return f"{build_selector(f'gpu_clock_{value_kind}_hertz', clock=clock)} / {HERTZ_PER_MHZ}"


def build_policy_panels() -> list[JsonObject]:
    def build_power_limit_column(value_kind: str) -> TableColumn:
        return TableColumn(
            value_kind.capitalize(), build_selector(f"gpu_power_limit_{value_kind}_watts"), "watt"
        )

    rule_timeline = build_timeline_panel(
        "Rules in force",
        "Which rule, counting from 1, gives a setting its target. One that matches a namespace"
        " or pod comes and goes with the workload.",
        {GPU_LEGEND + " {{setting}}: rule {{rule}}": build_selector("gpu_clock_target_info")},
        {1: (" ", "green")},
        no_data_text="None",
    )
    source_columns = [
        TableColumn(
            title,
            build_state_query(
                "gpu_clock_applied_info", "source", CLOCK_SOURCE_MAPPINGS, clock=clock
            ),
            state_mappings=CLOCK_SOURCE_MAPPINGS,
        )
        for title, clock in {"SM clock": "sm", "Memory clock": "memory"}.items()
    ]
    cap_end_ms_query = f"{MS_PER_SECOND} * {build_selector('gpu_power_cap_end_timestamp_seconds')}"
    return [
        build_table_panel(
            "Power limit",
            "Enforced includes the platform's own limits. The cap is the lowest that applies now,"
            " and the target already allows for it. A cap with no end time stays.",
            GPU_LABELS,
            [
                TableColumn("Enforced", build_selector("gpu_power_limit_watts"), "watt"),
                *map(build_power_limit_column, [*SETTING_VALUE_KINDS, "default"]),
                TableColumn("Cap", build_selector("gpu_power_cap_watts"), "watt"),
                TableColumn("Cap ends", cap_end_ms_query, "dateTimeFromNow"),
            ],
            size=(24, TABLE_HEIGHT),
            no_data_text="Not reported",
        ),
        build_table_panel(
            "Who has each GPU",
            "A rule that matches a namespace or pod applies only while every user matches.",
            [*GPU_LABELS, "namespace", "workload", "pod", "job_id"],
            [TableColumn("", build_selector("gpu_allocation_info"))],
        ),
        build_table_panel(
            "Holds",
            "The enforcer leaves the settings in a hold's scope alone, but still applies a cap.",
            [*GPU_LABELS, "owner", "scope"],
            [TableColumn("", build_selector("gpu_hold_info"))],
        ),
        resize_panel(rule_timeline, 12, TABLE_HEIGHT),
        build_table_panel(
            "Source of the applied clock",
            "application: read back. range: the driver's ceiling. written: our lock, remembered."
            " inferred: the clock at which the busy GPU stays.",
            GPU_LABELS,
            source_columns,
            no_data_text="Not reported",
        ),
    ]


def build_clock_table() -> JsonObject:
    def build_clock_columns(*value_kinds: str) -> list[TableColumn]:
        return [
            TableColumn(kind.capitalize(), build_clock_mhz_query(kind, "sm"), MEGAHERTZ_UNIT)
            for kind in value_kinds
        ]

    correction_count_query = f"sum by (gpu, uuid) ({build_selector('gpuwarden_corrections_total')})"
    table = build_table_panel(
        "SM clock",
        "Current is what it runs at; applied, the setting in force; original, the setting first"
        " found in this boot; target, what the policy asks for. A current clock below the applied"
        " one is normal. Drift is a setting that differs from its target. Corrections are those of"
        " every setting in this boot.",
        GPU_LABELS,
        [
            *build_clock_columns("current", *SETTING_VALUE_KINDS),
            TableColumn(
                "Drift", build_selector("gpu_clock_drifted"), state_mappings=DRIFT_MAPPINGS
            ),
            TableColumn(
                "Enforcement", ENFORCEMENT_STATE_QUERY, state_mappings=ENFORCEMENT_MAPPINGS
            ),
            TableColumn("Corrections", correction_count_query),
            *build_clock_columns("default", "max"),
        ],
        size=(24, TABLE_HEIGHT),
        no_data_text="Not reported",
    )
    steps = [{"color": "text", "value": None}, {"color": SERIES_COLORS["corrected"], "value": 1}]
    return add_override(
        table,
        "Corrections",
        {
            "color": {"mode": "thresholds"},
            "thresholds": {"mode": "absolute", "steps": steps},
            "custom.cellOptions": {"type": "color-text"},
        },
    )


def build_correction_panels() -> list[JsonObject]:
    description = (
        "Drifts that gpuwarden has corrected, including those that lasted less than a scrape"
        " interval. Applying a new policy is not a correction."
    )
    no_data_text = "No corrections in this time range"
    log_table = build_table_panel(
        "Each correction",
        f"{description} The time is that of the next step of the query.",
        [*GPU_LABELS, "setting", "cause"],
        [TableColumn("Count", build_correction_query())],
        size=(12, CORRECTION_PANEL_HEIGHT),
        no_data_text=no_data_text,
        sort_by=("Time", True),
    )
    # A range query returns one row for each step that has a correction.
    log_table["targets"][0] |= {"instant": False, "range": True}
    organize_options = log_table["transformations"][-1]["options"]
    del organize_options["excludeByName"]["Time"]
    organize_options["indexByName"]["Time"] = -1
    add_override(log_table, "Time", {"custom.width": 180})
    add_override(log_table, "Count", {"custom.width": 70})
    # Grafana derives the bar width from the gap between points, so a corrected GPU has a point at
    # every step.
    selector = build_selector("gpuwarden_corrections_total")
    zero_query = f"0 * (changes({selector}[$__range] @ end()) > 0)"
    bar_chart = build_time_series_panel(
        "Corrections",
        description,
        "none",
        {GPU_LEGEND: f"sum by (gpu, uuid) ({build_correction_query()} or {zero_query})"},
        no_data_text=no_data_text,
    )
    bar_chart = resize_panel(convert_to_count_chart(bar_chart, "bars"), 12, CORRECTION_PANEL_HEIGHT)
    return [
        log_table | {"maxDataPoints": MAX_CORRECTION_LOG_STEPS},
        bar_chart | {"maxDataPoints": MAX_CORRECTION_BARS},
    ]


def build_enforcement_panels() -> list[JsonObject]:
    enforcer_message_query = " or ".join(
        f'label_replace({build_selector(metric)}, "note", "{replacement}", "{label}", "(.*)")'
        for metric, label, replacement in [
            ("gpuwarden_enforcement_reason_info", "reason", "$1"),
            ("gpuwarden_clock_planned_write_info", "write", "would $1"),
        ]
    )
    write_chart = build_time_series_panel(
        "Writes",
        "Writes to the GPU in this boot, for corrections and for new policies.",
        "none",
        {GPU_LEGEND + " {{result}}": build_selector("gpuwarden_clock_writes_total") + " > 0"},
        no_data_text="No writes",
    )
    return [
        build_timeline_panel(
            "Drift",
            "Of any clock setting or the power limit.",
            {GPU_LEGEND: build_selector("gpu_clock_drifted")},
            DRIFT_MAPPINGS,
        ),
        build_timeline_panel(
            "Enforcement state",
            "off means that gpuwarden only watches; held, that someone has taken the GPU from it.",
            {GPU_LEGEND: f"max by (gpu, uuid) ({ENFORCEMENT_STATE_QUERY})"},
            ENFORCEMENT_MAPPINGS,
        ),
        convert_to_count_chart(write_chart),
        build_table_panel(
            "Drifted settings",
            "changed: read back. lock_lost and foreign_lock: inferred from the running clock.",
            [*GPU_LABELS, "setting", "cause"],
            [TableColumn("", build_selector("gpu_clock_drift_info"))],
            size=(8, 6),
        ),
        build_table_panel(
            "Enforcer's notes",
            "Why a GPU is held, contested, failed or unsupported, and what a dry run would write.",
            [*GPU_LABELS, "note"],
            [TableColumn("", enforcer_message_query)],
            size=(16, 6),
        ),
    ]


def build_canary_chart() -> JsonObject:
    same_model_query = f"(gpu_info @ end() and on (name) gpu_info{{{NODE_MATCHER}}} @ end())"
    # A stalled GPU is busy at low power, which would look like a saving.
    stalled_query = (
        f"rate(gpu_stalled_seconds_total[$__rate_interval]) > {CANARY_MAX_STALLED_RATIO}"
    )

    def build_energy_query(set_operator: str) -> str:
        busy_query = f"rate(gpu_busy_seconds_total[$__rate_interval]) > {CANARY_MIN_BUSY_RATIO}"
        return (
            f"avg(rate(gpu_energy_joules_total[$__rate_interval]) / ({busy_query})"
            f" and on (instance, uuid) {same_model_query}"
            f" {set_operator} on (instance) {CANARY_NODES_QUERY} unless {stalled_query})"
            f" and on () {CANARY_NODES_QUERY}"
        )

    chart = build_time_series_panel(
        "Energy for each busy second",
        "The mean of the fleet's GPUs of this node's model that are over 50% busy and not stalled."
        " A lower clock can also lengthen the work, so confirm a saving with the energy per token.",
        "joule",
        {"canary": build_energy_query("and"), "rest": build_energy_query("unless")},
        width=24,
        no_data_text="No canary: enable the chart's canary, or name its nodes at the top",
        colors_by_legend={"canary": "yellow", "rest": "blue"},
    )
    return chart | {"maxDataPoints": MAX_CANARY_STEPS}


def build_per_gpu_panels() -> list[JsonObject]:
    def build_clock_queries(clock: str) -> dict[str, str]:
        return {
            value_kind: build_clock_mhz_query(value_kind, clock)
            for value_kind in ["current", *SETTING_VALUE_KINDS]
        }

    busy_clock_query = (
        f"{build_rate_query('gpu_busy_cycles_total')}"
        f" / ({build_rate_query('gpu_busy_seconds_total')} > 0) / {HERTZ_PER_MHZ}"
    )
    power_limit_queries = {
        value_kind: build_selector(f"gpu_power_limit_{value_kind}_watts")
        for value_kind in SETTING_VALUE_KINDS
    }

    def build_setting_chart(
        title: str, description: str, unit: str, queries: dict[str, str], width: int = 8
    ) -> JsonObject:
        colors = {legend: SERIES_COLORS[legend] for legend in queries}
        chart = build_time_series_panel(
            title, description, unit, queries, width, "target|original|cap", colors_by_legend=colors
        )
        return add_override(chart, "applied", {"custom.lineInterpolation": "stepAfter"})

    corrected_clock_query = (
        f"{build_clock_mhz_query('target', 'sm')}"
        f" and on (uuid) ({build_correction_query(setting='sm')})"
    )
    sm_clock_chart = build_setting_chart(
        "SM clock against its settings",
        "Under load the current clock changes many times a second; trust the mean. Each dot is a"
        " correction of the SM clock.",
        MEGAHERTZ_UNIT,
        {"mean while busy": busy_clock_query}
        | build_clock_queries("sm")
        | {"corrected": corrected_clock_query},
        width=12,
    )
    point_properties = {
        "custom.drawStyle": "points",
        "custom.showPoints": "always",
        "custom.pointSize": 9,
    }
    return [
        build_row("GPU ${uuid:text}", repeat_variable="uuid"),
        add_override(sm_clock_chart, "corrected", point_properties),
        build_timeline_panel(
            "Why the clock is held down",
            "The reasons seen at a scrape in the time range. idle and sw_power_cap are normal.",
            {"{{reason}}": build_clock_event_query()},
            CLOCK_EVENT_MAPPINGS,
            width=12,
            no_data_text="No reason was active",
        ),
        build_setting_chart(
            "Memory clock against its settings",
            "Settings that agree overlap.",
            MEGAHERTZ_UNIT,
            build_clock_queries("memory"),
        ),
        build_setting_chart(
            "Power against its limit",
            "The limit's applied, target and original settings, and the policy's cap.",
            "watt",
            {"drawn": build_selector("gpu_power_watts")}
            | power_limit_queries
            | {"cap": build_selector("gpu_power_cap_watts")},
        ),
        build_time_series_panel(
            "Share of time held down",
            "As the driver counts it, between scrapes too. Reasons overlap.",
            "percentunit",
            {"{{reason}}": build_rate_query("gpu_clock_event_seconds_total")},
        ),
    ]


def generate_dashboard() -> JsonObject:
    return build_dashboard(
        "clocks",
        "What each GPU's clocks are, were and should be, and why they are held down.",
        [
            *TEMPLATE_VARIABLES,
            build_text_variable(
                "canary_nodes",
                "Canary nodes",
                "A regular expression for instance. The chart's canary nodes are always included.",
            ),
        ],
        [
            build_clock_table(),
            *build_correction_panels(),
            build_row("Drift and enforcement"),
            *build_enforcement_panels(),
            build_row("Power caps, rules and holds"),
            *build_policy_panels(),
            build_row("Proof of a saving: the canary against the rest"),
            build_canary_chart(),
            *build_per_gpu_panels(),
        ],
    )
