"""Prints a rule file that records dashboard queries, so that promtool can test them.

Usage: panel_rules.py TEST_FILE...
"""

import json
import re
import sys
from pathlib import Path

from queries import Json, build_requests

# Each panel must list the same GPUs as its alert.
ALERT_BY_PANEL = {
    "fleet/Problems (table Stragglers)": "GpuStraggler",
    "fleet/Problems (table Drift)": "GpuClockDrift",
}
VARIABLE_VALUES = {"instance": "a", "workload": "42|worker-.*", "workload_nodes": "a|b"}


def build_recording_rule(title: str) -> Json:
    """Returns a rule that records the query `title` as the metric `panel`.

    `title` is DASHBOARD/QUERY, or PAGE.md/INDEX for a page's promql block in docs/.
    """
    return {"record": "panel", "expr": read_query(title), "labels": {"title": title}}


def read_query(title: str) -> str:
    source_name, _, query_title = title.partition("/")
    if source_name.endswith(".md"):
        blocks = re.findall(r"```promql\n(.*?)```", Path("docs", source_name).read_text(), re.S)
        return str(blocks[int(query_title)])
    dashboard = json.loads(Path(f"dashboards/{source_name}.json").read_text())
    requests = build_requests(
        dashboard, start=0, end=3600, scrape_interval=60, selected_values=VARIABLE_VALUES
    )
    (query,) = (
        request["params"]["query"] for request in requests if request["title"] == query_title
    )
    return query


def build_mismatch_alert(title: str, alert_name: str) -> Json:
    """Returns an alert that fires if the panel `title` and `alert_name` select different GPUs.

    Pending alerts are included. The `for` duration tolerates any evaluation order of rule groups.
    """
    panel_gpus = f'group by (uuid) (panel{{title="{title}"}})'
    alert_gpus = f'group by (uuid) (ALERTS{{alertname=~"{alert_name}"}})'
    return {
        "alert": "PanelAlertMismatch",
        "expr": f"({panel_gpus} unless {alert_gpus}) or ({alert_gpus} unless {panel_gpus})",
        "for": "2m",
        "labels": {"title": title},
    }


def main() -> None:
    test_source = "".join(Path(path).read_text() for path in sys.argv[1:])
    titles = {*ALERT_BY_PANEL, *re.findall(r'title="([^"]+)"', test_source)}
    rules = [build_recording_rule(title) for title in sorted(titles)]
    rules += [build_mismatch_alert(title, name) for title, name in ALERT_BY_PANEL.items()]
    json.dump({"groups": [{"name": "panels", "rules": rules}]}, sys.stdout)


if __name__ == "__main__":
    main()
