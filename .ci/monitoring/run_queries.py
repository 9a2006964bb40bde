"""Runs every dashboard query against a Prometheus server, and checks the results.

Usage: run_queries.py PROMETHEUS_URL

The server must scrape the demo as the instances `read-only`, `enforcing` and `dry-run`, and
faulty-node.txt as the instance `faulty`.
"""

import json
import re
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from queries import Json, Request, build_requests

HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The first and the last sample of a 30 s range can each be 1 s old.
USAGE_SUM_TOLERANCE = 0.07
# The server has under a minute of samples. panels.yaml tests the original durations.
SHORTENED_DURATIONS = {"offset 30m": "offset 20s", "[10m]": "[30s]", "[3m]": "[20s]"}

# The panels and queries that must be empty for the instance `read-only`, each with the instance
# for which it must return data.
DATA_INSTANCE_BY_TITLE = {
    "Problems (table Nodes)": "faulty",
    "Problems (table Failed)": "faulty",
    "Problems (table Enforcement)": "faulty",
    "Fault monitoring (table C)": "faulty",
    "SM clock (table G)": "enforcing",
    "XGMI links": "faulty",
    "XGMI traffic": "faulty",
    "Fabric": "faulty",
    "Fabric problems": "faulty",
    "Fans": "faulty",
    "Diagnostics": "faulty",
    "Writes": "enforcing",
    "Holds": "enforcing",
    "Enforcer's notes": "dry-run",
    "GPUs under a power cap": "dry-run",
    "Rules in force": "enforcing",
    "Power limit (table F)": "enforcing",
    "Power limit (table G)": "enforcing",
    "Power against its limit (timeseries E)": "enforcing",
}
# Queries that must succeed, but whose result depends on when the demo is first scraped, or that
# select states that no instance has. panels.yaml and the render check test their results.
POSSIBLY_EMPTY_TITLES = {
    "Corrections (timeseries A)",
    "Each correction (table A)",
    "Fault monitoring (table B)",
    "Problems (table JobStragglers)",
    "Problems (table Monitoring)",
    "Problems (table Settings)",
    "Problems (table Stragglers)",
    "Problems (table Throttled)",
    "SM clock against its settings (timeseries F)",
}
STAT_PANEL_TITLES = [
    "Nodes down",
    "Failed",
    "Degraded",
    "Unknown",
    "Drifted",
    "Throttled",
    "Straggling",
    "Stalled",
    "Failed diagnosis",
    "Allocated, idle",
    "GPUs",
]
# The values of each instance, in the order of STAT_PANEL_TITLES.
EXPECTED_STAT_VALUES = {
    "read-only": [0, 0, 1, 0, 1, 1, 1, 1, 0, 1, 8],
    "faulty": [1, 2, 1, 1, 0, 0, 0, 0, 1, 0, 4],
}
EXPECTED_GPUS_BY_QUERY = {
    "Problems (table Degraded)": ["5"],
    "Problems (table Drift)": ["3"],
    # The fault of GPU 5 explains its throttling and its low clock, and GPU 3's drift its setting.
    "Problems (table Throttled)": [],
    "Problems (table Stragglers)": [],
    "Problems (table Settings)": [],
    "Problems (table Monitoring)": [],
    "XIDs in the last hour (table A)": ["2"],
    "Allocated and idle (table A)": ["4"],
}
HUNG_JOB_ID = "4206"


def assert_equal(actual: object, expected: object, description: str) -> None:
    if actual != expected:
        sys.exit(f"{description}: expected {expected}, found {actual}")


def send_request(request: Request) -> list[Json]:
    params = dict(request["params"])
    for duration, replacement in SHORTENED_DURATIONS.items():
        params = {key: text.replace(duration, replacement) for key, text in params.items()}
    url = f"{sys.argv[1]}/api/v1/{request['path']}?{urllib.parse.urlencode(params)}"
    try:
        with HTTP_OPENER.open(url, timeout=60) as response:
            data = json.load(response)["data"]
    except urllib.error.HTTPError as error:
        sys.exit(f"query {request['title']} returned HTTP {error.code}: {error.read().decode()}")
    return list(data["result"]) if isinstance(data, dict) else [{"value": value} for value in data]


def query_dashboard(
    dashboard: Json, instance: str, range_seconds: int = 60
) -> dict[str, list[Json]]:
    """Returns the result rows of each query of `dashboard` for `instance`, keyed by title."""
    now = time.time()
    selected_values = dict.fromkeys(["instance", "nodes", "workload_nodes"], instance)
    selected_values |= {"workload": "pretrain-.*", "canary_nodes": "enforcing"}
    requests = list(build_requests(dashboard, now - range_seconds, now, 1, selected_values))
    results = {request["title"]: send_request(request) for request in requests}
    assert_equal(len(results), len(requests), f"unique query titles in {dashboard['title']}")
    return results


def check_queries_return_data(dashboard: Json) -> None:
    instances = {"read-only", ".*", *DATA_INSTANCE_BY_TITLE.values()}
    results = {instance: query_dashboard(dashboard, instance) for instance in instances}
    empty_count = 0
    for title, rows in results["read-only"].items():
        if title in POSSIBLY_EMPTY_TITLES:
            continue
        panel_instance = DATA_INSTANCE_BY_TITLE.get(title.partition(" (")[0], "read-only")
        instance = DATA_INSTANCE_BY_TITLE.get(title, panel_instance)
        assert_equal(bool(rows), instance == "read-only", f"{title} has data for read-only")
        assert_equal(bool(results[instance][title]), True, f"{title} has data for {instance}")
        empty_count += not rows
    print(
        f"{dashboard['title']}: {len(results['read-only'])} queries succeed, "
        f"and {empty_count} are empty for read-only, as expected"
    )


def check_fleet_panels(dashboard: Json) -> None:
    for instance, expected_values in EXPECTED_STAT_VALUES.items():
        results = query_dashboard(dashboard, instance)
        values = [int(results[f"{title} (stat A)"][0]["value"][1]) for title in STAT_PANEL_TITLES]
        assert_equal(values, expected_values, f"{STAT_PANEL_TITLES} of {instance}")
    results = query_dashboard(dashboard, "read-only")
    for title, expected_gpus in EXPECTED_GPUS_BY_QUERY.items():
        gpus = [row["metric"]["gpu"] for row in results[title]]
        assert_equal(gpus, expected_gpus, f"GPUs in {title}")
    stalled_jobs = [row["metric"]["job_id"] for row in results["Stalled jobs (table A)"]]
    assert_equal(stalled_jobs, [HUNG_JOB_ID], "stalled jobs")
    for title, rows in query_dashboard(dashboard, ".*").items():
        if "(timeseries" in title:
            labels = {label for row in rows for label in row["metric"]}
            assert_equal(labels - {"reason"}, set(), f"labels other than reason in {title}")
    print("the fleet stats and tables match the expected GPUs, and no graph has per-GPU series")


def index_values_by_label(rows: list[Json], label: str) -> dict[str, float]:
    return {row["metric"][label]: float(row["value"][1]) for row in rows}


def check_usage_totals(dashboard: Json) -> None:
    """Checks that attributed and unallocated usage sum to the GPUs' totals."""
    # The range excludes the first samples, in which the counters are still 0.
    results = query_dashboard(dashboard, "read-only", range_seconds=30)
    timestamp = str(results["Energy (stat A)"][0]["value"][0])
    for attributed_title, unallocated_title, total_query in [
        ("GPU-hours", "Unallocated hours", 'gpu_up{instance="read-only"} * 30 / 3600'),
        (
            "Energy",
            "Unallocated energy",
            'increase(gpu_energy_joules_total{instance="read-only"}[30s]) / 3.6e6',
        ),
    ]:
        params = {"query": f"sum({total_query})", "time": timestamp}
        (total_row,) = send_request(Request(title=attributed_title, path="query", params=params))
        rows = [results[f"{title} (stat A)"][0] for title in (attributed_title, unallocated_title)]
        ratio = sum(float(row["value"][1]) for row in rows) / float(total_row["value"][1])
        message = f"{attributed_title} plus {unallocated_title} is {ratio:.1%} of the total"
        is_within_tolerance = abs(ratio - 1) < USAGE_SUM_TOLERANCE
        if not is_within_tolerance:
            sys.exit(f"{message}, expected 100% within {USAGE_SUM_TOLERANCE:.0%}")
        print(message)


def check_usage_panels(dashboard: Json) -> None:
    results = query_dashboard(dashboard, "read-only")
    for title, expected_gpus in {
        "Allocated and idle now (table A)": ["4"],
        "Its GPUs (table A)": ["0", "1", "5"],
        "Slowest GPU (stat A)": ["5"],
    }.items():
        gpus = sorted(row["metric"]["gpu"] for row in results[title])
        assert_equal(gpus, expected_gpus, f"GPUs in {title}")
    pattern = dashboard["templating"]["list"][-1]["regex"].strip("/")
    series_text = " ".join(
        f'{{instance="{row["metric"]["instance"]}"}} 1' for row in results["$workload_nodes"]
    )
    assert_equal(re.findall(pattern, series_text), ["read-only"], "values of $workload_nodes")
    print("the usage tables list the idle GPU and the workload's slowest GPU")


def check_policy_panels(dashboard: Json) -> None:
    results = query_dashboard(dashboard, "enforcing")
    cap_watts = index_values_by_label(results["Power limit (table F)"], "gpu")
    assert_equal(cap_watts, {"0": 560}, "power cap by GPU")
    limit_watts = index_values_by_label(results["Power limit (table B)"], "gpu")
    assert_equal(limit_watts["0"], 560, "power limit of GPU 0")
    label_sets = [row["metric"] for row in results["Rules in force (state-timeline A)"]]
    active_rules = [(labels["gpu"], labels["setting"], labels["rule"]) for labels in label_sets]
    assert_equal(active_rules, [("4", "sm", "1")], "active rules as (gpu, setting, rule)")
    print("the clocks dashboard shows the power cap and the namespace rule")


def check_uuid_variable(dashboard: Json) -> None:
    """Applies the regex of $uuid to the text form of each series, as Grafana does."""
    pattern = dashboard["templating"]["list"][-1]["regex"].split("/")[1].replace("?<", "?P<")
    rows = query_dashboard(dashboard, "read-only")["$uuid"]
    assert_equal(len(rows), 8, "option count of $uuid")
    for labels in (row["metric"] for row in rows):
        series_text = ", ".join(f'{name}="{value}"' for name, value in labels.items())
        captures = [first or second for first, second in re.findall(pattern, series_text)]
        expected_captures = [f"{labels['gpu']}: {labels['name']}", labels["uuid"]]
        assert_equal(captures, expected_captures, "regex captures of $uuid")


def main() -> None:
    paths = sorted(Path("dashboards").glob("*.json"))
    dashboards = {path.stem: json.loads(path.read_text()) for path in paths}
    all_uids = {dashboard["uid"] for dashboard in dashboards.values()}
    for dashboard in dashboards.values():
        linked_uids = set(re.findall(r"/d/(gpuwarden-\w+)", json.dumps(dashboard))) | {
            dashboard["uid"]
        }
        assert_equal(linked_uids, all_uids, f"dashboards linked from {dashboard['title']}")
        check_queries_return_data(dashboard)
    check_fleet_panels(dashboards["fleet"])
    check_usage_totals(dashboards["usage"])
    check_usage_panels(dashboards["usage"])
    check_policy_panels(dashboards["clocks"])
    check_uuid_variable(dashboards["node"])


if __name__ == "__main__":
    main()
