"""The table of problems: one row for each, with its severity, its location and what to do.

Each query sets the same labels, so Grafana's merge transformation concatenates their results.
"""

import re

from conditions import (
    BACKEND_DOWN_QUERY,
    DETACHED_QUERY,
    DRIFTED_QUERY,
    ENFORCEMENT_FAILURE_QUERY,
    HELD_QUERY,
    JOB_STRAGGLER_QUERY,
    REJECTED_RULE_QUERY,
    THROTTLED_QUERY,
    UNKNOWN_HEALTH_QUERY,
    UNREACHABLE_QUERY,
    build_stalled_query,
    build_straggler_query,
)
from fleet_selectors import MAX_TABLE_ROWS, ON_GPU, SCOPE_MATCHERS, build_selector
from grafana import (
    GRID_WIDTH,
    SEVERITY_COLORS,
    JsonObject,
    TableColumn,
    add_override,
    build_dashboard_url,
    build_table_panel,
    build_value_mappings,
)
from node_selectors import NODE_MATCHER

# The label `severity` holds the rank, so that the column sorts by severity and not by name.
SEVERITY_RANKS = {severity: rank for rank, severity in enumerate(SEVERITY_COLORS, 1)}
FLEET_TABLE_HEIGHT = 12
NODE_TABLE_HEIGHT = 6
RECURRING_CORRECTION_COUNT = 3
# By the label `action` of `gpu_fault_info`.
ACTION_TEXTS = {
    "restart_workload": "Restart the pod or job",
    "reset": "Stop the GPU's work, and reset it",
    "reboot": "Drain the node, and reboot it",
    "replace": "Replace the GPU",
}
# For the action `check_hardware`: the part to inspect, by regular expression for the fault's name.
PARTS_BY_FAULT_PATTERN = {
    "thermal_slowdown|overheated": "the cooling",
    "power_.*": "the power cables and supplies",
    "pcie_.*|missing": "the slot and riser",
    "link_.*": "the links and bridges",
    "fabric_.*": "Fabric Manager",
    ".*": "the hardware",
}
# A GPU with one of these faults is also throttled and straggling, which need no rows of their own.
SLOWDOWN_FAULT_SELECTOR = build_selector("gpu_fault_info", 'fault=~"thermal_slowdown|power_brake"')


def set_label(expr: str, label: str, template: str) -> str:
    """Sets `label` to `template`, in which `{name}` is replaced with the value of that label."""
    source_labels = re.findall(r"\{(\w+)\}", template)
    if not source_labels:
        return f'label_replace({expr}, "{label}", "{template}", "", "")'
    quoted_labels = ", ".join(f'"{name}"' for name in source_labels)
    joined_query = f'label_join({expr}, "{label}", ";", {quoted_labels})'
    replacement = template.format(**{name: f"${n}" for n, name in enumerate(source_labels, 1)})
    pattern = ";".join(["(.*?)"] * len(source_labels))
    return f'label_replace({joined_query}, "{label}", "{replacement}", "{label}", "{pattern}")'


def build_row_query(
    expr: str, severity: str, problem: str, action: str, dashboard: str = "node"
) -> str:
    """Converts at most `MAX_TABLE_ROWS` series of `expr` to rows that link to `dashboard`."""
    query = f"topk({MAX_TABLE_ROWS}, {expr})"
    templates = {
        "problem": problem,
        "action": action,
        "severity": str(SEVERITY_RANKS[severity]),
        "dashboard": dashboard,
    }
    for label, template in templates.items():
        query = set_label(query, label, template)
    return query


def build_node_row_query(expr: str, severity: str, problem: str, action: str) -> str:
    # In a link, the value "All" selects every GPU.
    return set_label(build_row_query(expr, severity, problem, action), "uuid", "All")


def add_percent_label(ratio_query: str) -> str:
    return f'count_values without () ("percent", round(100 * ({ratio_query})))'


def build_fault_query(severity: str, hardware_instruction: str) -> str:
    selector = build_selector("gpu_fault_info", f'severity="{severity}"')
    query = build_row_query(selector, severity, "{fault}", "{action}: {fault}")
    texts_by_pattern = {f"{action}: .*": text for action, text in ACTION_TEXTS.items()}
    texts_by_pattern |= {
        f"check_hardware: ({pattern})": f"{hardware_instruction} {part}"
        for pattern, part in PARTS_BY_FAULT_PATTERN.items()
    }
    for pattern, text in texts_by_pattern.items():
        query = f'label_replace({query}, "action", "{text}", "action", "{pattern}")'
    return query


def build_node_query() -> str:
    reason_selector = build_selector("gpuwarden_backend_reason_info")
    on_backend = "on (instance, backend)"
    backend_query = (
        f"({reason_selector} and {on_backend} ({BACKEND_DOWN_QUERY}))"
        f" or {on_backend} ({BACKEND_DOWN_QUERY})"
    )
    # Without this row, a Prometheus that scrapes no exporter would show "No problems".
    no_data_query = (
        f"absent({build_selector('gpuwarden_build_info')}) unless on () ({UNREACHABLE_QUERY})"
    )
    rows = [
        (UNREACHABLE_QUERY, "down", "cannot be scraped", "Check the node and the service's log"),
        (
            backend_query,
            "down",
            "{backend} driver: {reason}",
            "Check the driver, and reboot if it was upgraded",
        ),
        (no_data_query, "unknown", "no metrics from gpuwarden", "Check the scrape configuration"),
        (DETACHED_QUERY, "info", "detached, so no GPU is monitored", "Run gpuwarden attach"),
        (
            f"{build_selector('gpuwarden_config_last_reload_successful')} == 0",
            "warning",
            "config file rejected",
            "Run gpuwarden check-config",
        ),
        (
            f"{build_selector('gpuwarden_kubelet_up')} == 0",
            "warning",
            "cannot query the kubelet",
            "Check the kubelet's pod-resources socket",
        ),
        (
            f"{build_selector('gpuwarden_node_condition_up')} == 0",
            "warning",
            "cannot update the Node's condition",
            "Check the service account's permissions",
        ),
    ]
    return " or ".join(build_node_row_query(*row) for row in rows)


def build_monitoring_query() -> str:
    """Selects GPUs that cannot be read, and NVIDIA GPUs for which no fault source is monitored."""
    down_vendors = f'label_replace({BACKEND_DOWN_QUERY}, "vendor", "$1", "backend", "(.*)")'
    unknown_query = (
        f"{UNKNOWN_HEALTH_QUERY} unless {ON_GPU}"
        f" ({build_selector('gpu_info')} and on (instance, vendor) {down_vendors})"
    )
    physical_gpus = build_selector(
        "gpu_info", 'vendor="nvidia"', 'virtualization=~"|none|passthrough"'
    )
    usable_gpus = build_selector("gpu_health_state", 'state=~"ok|degraded"') + " == 1"
    unmonitored_query = (
        f"max without (source) ({build_selector('gpu_fault_source_up')}) == 0"
        f" and {ON_GPU} {usable_gpus} and {ON_GPU} {physical_gpus}"
        f" unless {ON_GPU} {build_selector('gpu_asleep')}"
    )
    rows = [
        (unknown_query, "unknown", "cannot be read", "Run gpuwarden health on the node"),
        (unmonitored_query, "warning", "no fault source is monitored", "Restart the service"),
    ]
    return " or ".join(build_row_query(*row) for row in rows)


def build_enforcement_query() -> str:
    def add_reason(state_query: str) -> str:
        return (
            f"{build_selector('gpuwarden_enforcement_reason_info')} * {ON_GPU} group_left (state)"
            f" group by (instance, uuid, state) ({state_query})"
        )

    query = build_row_query(
        add_reason(f"{ENFORCEMENT_FAILURE_QUERY} or {REJECTED_RULE_QUERY}"),
        "warning",
        "enforcement {state}: {reason}",
        "Check the service's privileges and state_dir",
        "clocks",
    )
    for state, action in {
        "contested": "Stop the other writer, or give it a hold",
        "unsupported": "Correct the rule",
    }.items():
        query = f'label_replace({query}, "action", "{action}", "state", "{state}")'
    return query


def build_setting_query() -> str:
    """Selects settings that are wrong without being drift, and drift that keeps recurring."""
    applied_selector = build_selector("gpu_clock_applied_hertz")
    target_selector = build_selector("gpu_clock_target_info")
    rule_clocks = f'label_replace({target_selector}, "clock", "$1", "setting", "(.+)")'
    below_default_query = (
        f"{applied_selector} < {build_selector('gpu_clock_default_hertz')}"
        f" unless on (instance, uuid, clock) {rule_clocks} unless {ON_GPU} {HELD_QUERY}"
        f" unless {ON_GPU} {build_selector('gpu_clock_drift_info')}"
    )
    recurring_query = (
        f"sum without (cause) (increase({build_selector('gpuwarden_corrections_total')}[1h]))"
        f" >= {RECURRING_CORRECTION_COUNT} unless {ON_GPU} {ENFORCEMENT_FAILURE_QUERY}"
    )
    rows = [
        (
            f"{build_selector('gpu_clock_change_unattended')} == 1",
            "warning",
            "a changed setting was not restored",
            "Run gpuwarden restore --enforce=off",
        ),
        (
            below_default_query,
            "warning",
            "{clock} clock is set below its default",
            "Reset the clock, or add a rule for it",
        ),
        (
            recurring_query,
            "info",
            "{setting} setting was corrected repeatedly",
            "Stop the other writer, or give it a hold",
        ),
    ]
    return " or ".join(build_row_query(*row, dashboard="clocks") for row in rows)


def build_queries_by_ref_id() -> dict[str, str]:
    """Returns the queries. Grafana runs them concurrently, and each has its own row limit."""
    without_slowdown_fault = f"unless {ON_GPU} {SLOWDOWN_FAULT_SELECTOR}"
    return {
        "Nodes": build_node_query(),
        "Failed": build_fault_query("failed", "Drain the node, and check"),
        "Degraded": build_fault_query("degraded", "Check"),
        "Monitoring": build_monitoring_query(),
        "Enforcement": build_enforcement_query(),
        "Drift": build_row_query(
            DRIFTED_QUERY,
            "warning",
            "{setting} setting has drifted ({cause})",
            "Restore the setting, or hold the GPU",
            "clocks",
        ),
        "Settings": build_setting_query(),
        "Throttled": build_row_query(
            add_percent_label(f"({THROTTLED_QUERY}) {without_slowdown_fault}"),
            "warning",
            "throttled {percent}% of the time by {reason}",
            "Check the cooling and the power supplies",
            "clocks",
        ),
        "Stragglers": build_row_query(
            add_percent_label(
                f"bottomk({MAX_TABLE_ROWS}, {build_straggler_query()} {without_slowdown_fault}"
                f" unless {ON_GPU} {JOB_STRAGGLER_QUERY})"
            ),
            "warning",
            "straggler at {percent}% of its peers' clock",
            "Look for a clock lock, then reset the GPU",
            "clocks",
        ),
        "JobStragglers": build_row_query(
            add_percent_label(
                f"bottomk({MAX_TABLE_ROWS}, {JOB_STRAGGLER_QUERY} {without_slowdown_fault})"
            ),
            "warning",
            "straggler at {percent}% of the clock of {workload}",
            "Check its clock and power limit settings",
            "clocks",
        ),
        "Stalled": build_node_row_query(
            f"group by (instance, owner) ({build_stalled_query()})",
            "warning",
            "{owner} has stalled",
            "Read its logs, and restart it",
        ),
    }


def build_problem_table(
    location_labels: list[str], scope_matchers: str, node_parameter: str, height: int
) -> JsonObject:
    """Builds the table for the nodes in `scope_matchers`. Links select `node_parameter`."""
    columns = [
        TableColumn("", query.replace(SCOPE_MATCHERS, scope_matchers), ref_id=ref_id)
        for ref_id, query in build_queries_by_ref_id().items()
    ]
    table = build_table_panel(
        "Problems",
        "At the end of the time range, worst first, without the alerts' waiting times. At most"
        f" {MAX_TABLE_ROWS} rows of each kind. Click a problem to see its GPU.",
        ["severity", *location_labels, "problem", "action", "uuid", "dashboard"],
        columns,
        size=(GRID_WIDTH, height),
        no_data_text="No problems",
    )
    # Each sort is stable, so rows of one severity are ordered by node and then by GPU.
    table["transformations"][1:1] = [
        {"id": "sortBy", "options": {"sort": [{"field": label}]}}
        for label in reversed(location_labels)
    ]
    severity_mappings = {
        rank: (severity, SEVERITY_COLORS[severity]) for severity, rank in SEVERITY_RANKS.items()
    }
    severity_properties = {
        "mappings": build_value_mappings(severity_mappings),
        "custom.cellOptions": {"type": "color-background", "mode": "basic"},
    }
    url = build_dashboard_url("${__data.fields.Dashboard}")
    url += f"&var-instance={node_parameter}&var-uuid=${{__data.fields.UUID}}"
    add_override(table, "Severity", severity_properties)
    return add_override(table, "Problem", {"links": [{"title": "Show details", "url": url}]})


def build_fleet_problem_table() -> JsonObject:
    node_parameter = "${__data.fields.Node}"
    table = build_problem_table(
        ["instance", "gpu"], SCOPE_MATCHERS, node_parameter, FLEET_TABLE_HEIGHT
    )
    url = f"{build_dashboard_url('node')}&var-instance={node_parameter}"
    return add_override(table, "Node", {"links": [{"title": "Show the node", "url": url}]})


def build_node_problem_table() -> JsonObject:
    return build_problem_table(["gpu"], NODE_MATCHER, "${instance}", NODE_TABLE_HEIGHT)
