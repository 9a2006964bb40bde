"""PromQL queries that select the nodes and GPUs with a problem.

Only `JOB_STRAGGLER_QUERY` needs a recording rule.
"""

from fleet_selectors import ON_ALLOCATION, ON_GPU, build_selector
from grafana import TARGET_LOOKBACK

THROTTLED_TIME_RATIO = 0.1
BUSY_UTILIZATION_RATIO = 0.05
STRAGGLER_MIN_BUSY_RATIO = 0.5
STRAGGLER_CLOCK_RATIO = 0.8
MIN_PEER_COUNT = 3
NEAR_POWER_LIMIT_RATIO = 0.8
POWER_QUANTILE = 0.75
STALLED_TIME_RATIO = 0.95
WORKING_TIME_RATIO = 0.05


def build_health_selector(state: str) -> str:
    return build_selector("gpu_health_state", f'state="{state}"')


def build_throttling_query(reason_pattern: str) -> str:
    """Selects GPUs throttled for more than `THROTTLED_TIME_RATIO` of the last 5 minutes.

    The query uses the driver's counter if it exists, and otherwise the mean of the scraped gauge.
    """
    matcher = f'reason=~"{reason_pattern}"'
    return (
        f"(rate({build_selector('gpu_clock_event_seconds_total', matcher)}[5m])"
        f" or avg_over_time({build_selector('gpu_clock_event_active', matcher)}[5m]))"
        f" > {THROTTLED_TIME_RATIO}"
    )


def add_owner_label(expr: str) -> str:
    """Sets the label `owner` to what the alerts' label `workload` would be."""
    expr = (
        f'label_join({expr}, "owner", ";", "job_id", "namespace", "pod", "container", "instance")'
    )
    for pattern, replacement in {
        "([^;]+);.*": "job $1",
        ";(.*);(.+?)(?:-[0-9]+)?;.*;.*": "pod $1/$2",
        ";;;(.*);(.*)": "container $1 on $2",
    }.items():
        expr = f'label_replace({expr}, "owner", "{replacement}", "owner", "{pattern}")'
    return expr


def build_stalled_query() -> str:
    """Selects the stalled GPUs of each workload that has no working GPU, as GpuJobStalled does.

    Working GPUs are selected from the entire fleet, regardless of the template variables.
    """
    allocated_rate, busy_rate, stalled_rate = (
        f"rate(gpu_workload_{kind}_seconds_total[3m])" for kind in ("allocated", "busy", "stalled")
    )

    def build_allocation_query(allocations: str, rate: str, min_ratio: float) -> str:
        return add_owner_label(
            f"{allocations} and {ON_ALLOCATION} {rate} > {min_ratio} * {allocated_rate}"
            f" unless {ON_GPU} count by (instance, uuid) (gpu_allocation_info) > 1"
        )

    stalled_query = build_allocation_query(
        build_selector("gpu_allocation_info"), stalled_rate, STALLED_TIME_RATIO
    )
    working_query = build_allocation_query(
        "gpu_allocation_info", f"({busy_rate} - {stalled_rate} or {busy_rate})", WORKING_TIME_RATIO
    )
    return (
        f"{stalled_query} unless on (owner) {working_query}"
        " unless on (namespace) namespace:stall_alert:exempt"
    )


def build_straggler_query() -> str:
    """Returns the GpuStraggler alert's expression with its recording rules inlined.

    Peers are selected from the entire fleet, regardless of the template variables.
    """
    # Clocks are multiples of 1 MHz, so the sum of hertz and watts encodes both settings. This
    # avoids one join in each occurrence of `busy_clock_query`.
    setting_values = 'gpu_clock_applied_hertz{clock="sm"} or gpu_power_limit_watts or 0 * gpu_info'
    settings_query = (
        f'count_values by (instance, uuid) ("settings", sum by (instance, uuid) ({setting_values}))'
    )
    busy_clock_query = (
        "rate(gpu_busy_cycles_total[10m])"
        f" / (rate(gpu_busy_seconds_total[10m]) > {STRAGGLER_MIN_BUSY_RATIO})"
        f" * {ON_GPU} group_left (name) group by (instance, uuid, name) (gpu_info)"
        f" * {ON_GPU} group_left (settings) {settings_query}"
    )
    peer_labels = "(name, settings)"
    peer_median_query = (
        f"quantile by {peer_labels} (0.5, {busy_clock_query})"
        f" and count by {peer_labels} ({busy_clock_query}) >= {MIN_PEER_COUNT}"
    )
    near_power_limit_query = " or ".join(
        f"quantile_over_time({POWER_QUANTILE}, {metric_prefix}_watts[10m])"
        f" >= {NEAR_POWER_LIMIT_RATIO} * {metric_prefix}_limit_watts"
        for metric_prefix in ("gpu_power", "gpu_module_power")
    )
    return (
        f"min by (instance, gpu, uuid) (({busy_clock_query})"
        f" / on {peer_labels} group_left () ({peer_median_query}) < {STRAGGLER_CLOCK_RATIO}"
        f" unless {ON_GPU} ({near_power_limit_query}))"
        f" and {ON_GPU} {build_selector('gpu_info')} unless {ON_GPU} {HELD_QUERY}"
    )


def build_unheld_drift_query(setting_matcher: str, other_scope: str) -> str:
    """Selects drift of the settings in `setting_matcher`, excluding held GPUs.

    Drift under a hold is intentional, unless every hold on the GPU has the scope `other_scope`.
    """
    covering_holds = build_selector("gpu_hold_info", f'scope!="{other_scope}"')
    held_gpus = (
        f"{HELD_QUERY} unless {ON_GPU}"
        f" ({build_selector('gpu_hold_info')} unless {ON_GPU} {covering_holds})"
    )
    return (
        f"{build_selector('gpu_clock_drift_info', setting_matcher)} unless {ON_GPU} ({held_gpus})"
    )


HELD_QUERY = build_selector("gpuwarden_enforcement_state", 'state="held"') + " == 1"
# Inlined, the rules behind this series would read each GPU's series dozens of times.
JOB_STRAGGLER_QUERY = build_selector("gpu:workload_straggler:clock_ratio")
DETACHED_QUERY = build_selector("gpuwarden_detached") + " == 1"
UNREACHABLE_QUERY = (
    f"{build_selector('up')} == 0 and on (job, instance)"
    f" present_over_time({build_selector('gpuwarden_build_info')}[{TARGET_LOOKBACK}])"
)
BACKEND_DOWN_QUERY = (
    f"{build_selector('gpuwarden_backend_up')} == 0 unless on (instance) {DETACHED_QUERY}"
)
FAILED_QUERY = f"{build_health_selector('failed')} == 1"
DEGRADED_QUERY = f"{build_health_selector('degraded')} == 1"
UNKNOWN_HEALTH_QUERY = (
    f"{build_health_selector('unknown')} == 1 unless {ON_GPU} {build_selector('gpu_asleep')} == 1"
    f" unless on (instance) {DETACHED_QUERY}"
)
DRIFTED_QUERY = " or ".join(
    [
        build_unheld_drift_query('setting!="power_limit"', "power"),
        build_unheld_drift_query('setting="power_limit"', "clocks"),
    ]
)
ENFORCEMENT_FAILURE_QUERY = (
    build_selector("gpuwarden_enforcement_state", 'state=~"contested|failed"') + " == 1"
)
UNSUPPORTED_QUERY = build_selector("gpuwarden_enforcement_state", 'state="unsupported"') + " == 1"
# Matches a validation error, which starts with the setting name, or a rule that is blocked on the
# kubelet. The other reasons apply to GPUs that gpuwarden never writes to.
REJECTION_REASON_SELECTOR = build_selector(
    "gpuwarden_enforcement_reason_info",
    'code=~"value_rejected|kubelet_pending"',
)
REJECTED_RULE_QUERY = f"{UNSUPPORTED_QUERY} and {ON_GPU} {REJECTION_REASON_SELECTOR}"
THROTTLED_QUERY = (
    f"({build_throttling_query('sw_thermal')}"
    f" unless {ON_GPU} avg_over_time({build_selector('gpu_utilization_ratio')}[5m])"
    f" < {BUSY_UTILIZATION_RATIO})"
    f" or {build_throttling_query('hw_thermal|hw_power_brake|hw_slowdown')}"
)
