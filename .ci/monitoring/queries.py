"""Builds the requests that Grafana sends to Prometheus for a dashboard.

When run as a script, prints them as JSON.
Usage: queries.py DASHBOARD START END SCRAPE_INTERVAL [NAME=VALUE]...
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

Json = dict[str, Any]

# Without maxDataPoints, Grafana requests about one data point per pixel.
PANEL_WIDTH_PIXELS = 1000


class Request(TypedDict):
    title: str
    path: str
    params: dict[str, str]


def substitute_variables(text: str, values: dict[str, str]) -> str:
    """Replaces each $name in `text` with `values[name]`, or raises KeyError if it is missing.

    Numeric references such as $1 are unchanged, since label_replace uses them.
    """
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], text)


def build_requests(
    dashboard: Json, start: float, end: float, scrape_interval: int, selected_values: dict[str, str]
) -> Iterator[Request]:
    """Yields a request for each query variable and each panel target of `dashboard`.

    A query variable that is not in `selected_values` defaults to All, and a text box to its initial
    text. Hidden variables have no default.
    """
    variables = [
        variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"
    ]
    values = {
        variable["name"]: variable["allValue"] for variable in variables if "allValue" in variable
    }
    values |= {
        variable["name"]: variable["query"]
        for variable in dashboard["templating"]["list"]
        if variable["type"] == "textbox"
    }
    values |= selected_values | {"__range": f"{math.ceil(end - start)}s"}
    time_range = {"start": str(start), "end": str(end)}

    def build_instant_request(title: str, query: str) -> Request:
        return Request(title=title, path="query", params={"query": query, "time": str(end)})

    for variable in variables:
        title = f"${variable['name']}"
        query = substitute_variables(variable["query"], values)
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            params = {"match[]": match[1], **time_range}
            yield Request(title=title, path=f"label/{match[2]}/values", params=params)
        elif match := re.fullmatch(r"query_result\((.+)\)", query):
            yield build_instant_request(title, match[1])
        else:
            raise ValueError(f"unsupported query for variable {title}: {query}")

    for panel in dashboard["panels"]:
        point_count = panel.get("maxDataPoints", PANEL_WIDTH_PIXELS)
        step = max(scrape_interval, math.ceil((end - start) / point_count))
        rate_interval = max(step + scrape_interval, 4 * scrape_interval)
        interval_values = {"__interval": f"{step}s", "__rate_interval": f"{rate_interval}s"}
        for target in panel.get("targets", []):
            title = f"{panel['title']} ({panel['type']} {target['refId']})"
            query = substitute_variables(target["expr"], values | interval_values)
            if target["range"]:
                params = {"query": query, "step": str(step), **time_range}
                yield Request(title=title, path="query_range", params=params)
            else:
                yield build_instant_request(title, query)


def main() -> None:
    path, start, end, interval, *assignments = sys.argv[1:]
    selected_values = dict(assignment.split("=", 1) for assignment in assignments)
    dashboard = json.loads(Path(path).read_text())
    requests = build_requests(dashboard, float(start), float(end), int(interval), selected_values)
    json.dump(list(requests), sys.stdout)


if __name__ == "__main__":
    main()
