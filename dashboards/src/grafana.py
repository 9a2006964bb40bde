"""Builders for the subset of Grafana's dashboard JSON model that the dashboards use."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

JsonObject = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
CHART_HEIGHT = 8
# The height at which a table shows eight rows without scrolling.
TABLE_HEIGHT = 10
STAT_SIZE = (3, 3)
MIN_COLUMN_WIDTH_PX = 70
# By label. The other columns share the remaining width equally.
COLUMN_WIDTHS_PX = {
    "instance": 330,
    "gpu": 75,
    "uuid": 380,
    "cluster_uuid": 340,
    "workload": 280,
    "severity": 110,
    "numa_node": 70,
}
# Labels that identify rows or supply link parameters, but are not displayed.
HIDDEN_LABELS = frozenset({"uuid", "pod", "job_id", "dashboard"})
SEVERITY_COLORS = {
    "down": "red",
    "failed": "red",
    "degraded": "orange",
    "unknown": "purple",
    "warning": "yellow",
    "info": "blue",
}
# The time for which an exporter that cannot be scraped is still listed.
TARGET_LOOKBACK = "1d"
SCHEMA_VERSION = 39
# Values of Grafana's numeric enums.
VARIABLE_REFRESH_ON_TIME_RANGE_CHANGE = 2
VARIABLE_SORT_NATURAL_ASCENDING = 7
VARIABLE_HIDDEN = 2
CURSOR_SYNC_CROSSHAIR = 1
DASHBOARD_TITLES = {"fleet": "Fleet", "node": "Node and GPU", "clocks": "Clocks", "usage": "Usage"}
COLUMN_HEADERS = {
    "instance": "Node",
    "gpu": "GPU",
    "uuid": "UUID",
    "name": "Model",
    "xid": "XID",
    "workload": "Pod or job",
    "action": "What to do",
    "driver_version": "Driver",
    "cuda_version": "CUDA",
    "vbios_version": "VBIOS",
    "pci_bus_id": "PCI address",
    "numa_node": "NUMA",
    "mig_instance": "Instance",
    "cluster_uuid": "Cluster",
    "clique_id": "Clique",
}
EFFICIENCY_TITLE = "FLOP efficiency (estimate)"
EFFICIENCY_DESCRIPTION = (
    "Tensor activity times the SM clock over its maximum. Work outside the tensor cores does not"
    " count. Hopper and later."
)
LEGEND_OPTIONS = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
# A fixed suffix, because clocks are configured in MHz and Grafana's hertz unit would display
# 1410 MHz as 1.41 GHz. Grafana inserts the space before the suffix.
MEGAHERTZ_UNIT = "suffix:MHz"
# Unit conversion factors, as PromQL literals.
HERTZ_PER_MHZ = "1e6"
MS_PER_SECOND = "1000"

# Maps a sample value to its display text and color.
StateMappings = Mapping[int, tuple[str, str]]


@dataclass(frozen=True)
class TableColumn:
    """A table column whose values come from the PromQL expression `expr`.

    `ref_id` names the query in Grafana's editor, and defaults to a letter.
    """

    title: str
    expr: str
    unit: str = "none"
    state_mappings: StateMappings | None = None
    decimals: int = 0
    ref_id: str | None = None


def build_value_mappings(state_mappings: StateMappings) -> list[JsonObject]:
    options = {
        str(value): {"text": text, "color": color}
        for value, (text, color) in state_mappings.items()
    }
    return [{"type": "value", "options": options}]


def build_field_override(matcher: str, matcher_options: str, properties: JsonObject) -> JsonObject:
    return {
        "matcher": {"id": matcher, "options": matcher_options},
        "properties": [{"id": key, "value": value} for key, value in properties.items()],
    }


def build_fixed_color(color: str) -> JsonObject:
    return {"mode": "fixed", "fixedColor": color}


def add_override(panel: JsonObject, field_name: str, properties: JsonObject) -> JsonObject:
    """Appends an override for the column or series `field_name`, and returns `panel`."""
    panel["fieldConfig"]["overrides"].append(build_field_override("byName", field_name, properties))
    return panel


def build_panel(
    panel_type: str, title: str, description: str, size: tuple[int, int], targets: list[JsonObject]
) -> JsonObject:
    return {
        "type": panel_type,
        "title": title,
        "description": description,
        "gridPos": {"w": size[0], "h": size[1]},
        "datasource": DATASOURCE,
        "targets": [
            {"refId": ascii_uppercase[index], "datasource": DATASOURCE, **target}
            for index, target in enumerate(targets)
        ],
    }


def resize_panel(panel: JsonObject, width: int, height: int) -> JsonObject:
    return panel | {"gridPos": {"w": width, "h": height}}


def limit_data_points(panels: Sequence[JsonObject], max_data_points: int) -> list[JsonObject]:
    """Sets `maxDataPoints` on each panel, which limits the number of steps in its range queries."""
    return [panel | {"maxDataPoints": max_data_points} for panel in panels]


def build_instant_target(expr: str) -> JsonObject:
    return {"expr": expr, "instant": True, "range": False}


def build_range_targets(queries_by_legend: Mapping[str, str]) -> list[JsonObject]:
    return [
        {"expr": expr, "legendFormat": name, "range": True}
        for name, expr in queries_by_legend.items()
    ]


def build_row(title: str, repeat_variable: str | None = None) -> JsonObject:
    return {
        "type": "row",
        "title": title,
        "collapsed": False,
        "gridPos": {"w": GRID_WIDTH, "h": 1},
        "panels": [],
        **({"repeat": repeat_variable} if repeat_variable else {}),
    }


def build_stat_panel(
    title: str, description: str, expr: str, unit: str = "none", severity: str | None = None
) -> JsonObject:
    """Builds a single-value panel. Values of 1 or more have the color of `severity`, if set."""
    # The base color also applies to "No data", so it is never green.
    threshold_steps: list[JsonObject] = [{"color": "text", "value": None}]
    if severity:
        threshold_steps.append({"color": "green", "value": 0})
        threshold_steps.append({"color": SEVERITY_COLORS[severity], "value": 1})
    defaults = {
        "unit": unit,
        "color": {"mode": "thresholds"},
        "thresholds": {"mode": "absolute", "steps": threshold_steps},
    }
    return build_panel("stat", title, description, STAT_SIZE, [build_instant_target(expr)]) | {
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": {
            "reduceOptions": {"calcs": ["lastNotNull"], "values": False},
            "colorMode": "value",
            "graphMode": "none",
            "justifyMode": "auto",
            "orientation": "auto",
            "percentChangeColorMode": "standard",
            "showPercentChange": False,
            "textMode": "value",
            "wideLayout": True,
        },
    }


def add_divisor(panel: JsonObject, ref_id: str, divisor_expr: str, field_name: str) -> JsonObject:
    """Adds the field `field_name`, which is the query `ref_id` divided by `divisor_expr`.

    Grafana runs the two queries concurrently, so each takes half as long as a PromQL division.
    `panel` must have table queries, and its first transformation must merge them.
    """
    (dividend_target,) = (target for target in panel["targets"] if target["refId"] == ref_id)
    panel["targets"].append(dividend_target | {"refId": "Divisor", "expr": divisor_expr})
    options = {
        "mode": "binary",
        "binary": {"left": f"Value #{ref_id}", "operator": "/", "right": "Value #Divisor"},
        "alias": field_name,
        "timeSeries": False,
    }
    panel["transformations"].insert(1, {"id": "calculateField", "options": options})
    nan_mapping = {"type": "special", "options": {"match": "null+nan", "result": {"text": "-"}}}
    return add_override(panel, field_name, {"mappings": [nan_mapping]})


def build_ratio_stat_panel(title: str, description: str, dividend: str, divisor: str) -> JsonObject:
    panel = build_stat_panel(title, description, dividend, "percentunit")
    panel["targets"][0]["format"] = "table"
    panel["transformations"] = [
        {"id": "merge", "options": {}},
        {"id": "filterFieldsByName", "options": {"include": {"names": [title]}}},
    ]
    return add_divisor(panel, "A", divisor, title)


def divide_table_column(table: JsonObject, ref_id: str, divisor_expr: str) -> JsonObject:
    """Displays the column of the query `ref_id` divided by `divisor_expr`."""
    organize_options = table["transformations"][-1]["options"]
    dividend_field = f"Value #{ref_id}"
    title = organize_options["renameByName"].pop(dividend_field)
    organize_options["indexByName"][title] = organize_options["indexByName"].pop(dividend_field)
    organize_options["excludeByName"] |= {dividend_field: True, "Value #Divisor": True}
    return add_divisor(table, ref_id, divisor_expr, title)


def build_labeled_stat_panel(
    title: str, description: str, expr: str, legend: str, unit: str, no_data_text: str
) -> JsonObject:
    """Builds a single-value panel that also displays the series name, formatted by `legend`."""
    stat_panel = resize_panel(build_stat_panel(title, description, expr, unit), 6, TABLE_HEIGHT)
    stat_panel["targets"][0]["legendFormat"] = legend
    stat_panel["options"]["textMode"] = "value_and_name"
    stat_panel["fieldConfig"]["defaults"] |= {"noValue": no_data_text, "decimals": 0}
    return stat_panel


def build_time_series_panel(
    title: str,
    description: str,
    unit: str,
    queries_by_legend: Mapping[str, str],
    width: int = 8,
    dashed_pattern: str | None = None,
    no_data_text: str = "Not reported",
    colors_by_legend: Mapping[str, str] | None = None,
) -> JsonObject:
    """Builds a line chart.

    Series whose legend matches `dashed_pattern` are limits or settings, drawn as dashed steps.
    Series that are not in `colors_by_legend` take their colors from the palette, in order.
    """
    custom_config: JsonObject = {"drawStyle": "line", "lineWidth": 1, "showPoints": "never"}
    if unit != "celsius":
        custom_config["axisSoftMin"] = 0
    if unit == "percentunit":
        custom_config["axisSoftMax"] = 1
    dashed_properties = {
        "custom.lineStyle": {"fill": "dash", "dash": [10, 10]},
        "custom.lineInterpolation": "stepAfter",
    }
    color = {"mode": "palette-classic"}
    overrides = [
        build_field_override("byName", legend, {"color": build_fixed_color(series_color)})
        for legend, series_color in (colors_by_legend or {}).items()
    ]
    if dashed_pattern:
        overrides.append(build_field_override("byRegexp", f"/{dashed_pattern}/", dashed_properties))
    return build_panel(
        "timeseries",
        title,
        description,
        (width, CHART_HEIGHT),
        build_range_targets(queries_by_legend),
    ) | {
        "fieldConfig": {
            "defaults": {
                "unit": unit,
                "noValue": no_data_text,
                "color": color,
                "custom": custom_config,
            },
            "overrides": overrides,
        },
        "options": {"legend": LEGEND_OPTIONS, "tooltip": {"mode": "multi", "sort": "desc"}},
    }


def convert_to_count_chart(panel: JsonObject, draw_style: str | None = None) -> JsonObject:
    """Gives a line chart an integer axis. With `draw_style`, its series are filled and stacked."""
    defaults = panel["fieldConfig"]["defaults"]
    defaults["decimals"] = 0
    defaults["custom"] |= {"axisSoftMax": 4, "lineInterpolation": "stepAfter"}
    if draw_style:
        # Without an outline, a series whose value is 0 does not cover the one below it.
        defaults["custom"] |= {
            "drawStyle": draw_style,
            "fillOpacity": 85,
            "lineWidth": 0,
            "stacking": {"mode": "normal", "group": "A"},
        }
    return panel


def build_timeline_panel(
    title: str,
    description: str,
    queries_by_legend: Mapping[str, str],
    state_mappings: StateMappings,
    width: int = 8,
    no_data_text: str = "Not reported",
) -> JsonObject:
    defaults = {
        "color": build_fixed_color("text"),
        "mappings": build_value_mappings(state_mappings),
        "noValue": no_data_text,
        "custom": {"fillOpacity": 80, "lineWidth": 0},
    }
    return build_panel(
        "state-timeline",
        title,
        description,
        (width, CHART_HEIGHT),
        build_range_targets(queries_by_legend),
    ) | {
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": {
            "legend": LEGEND_OPTIONS | {"showLegend": False},
            "tooltip": {"mode": "single", "sort": "none"},
            "mergeValues": True,
            "rowHeight": 0.8,
            "showValue": "auto",
        },
    }


def add_workload_label(expr: str) -> str:
    """Sets the label `workload` to the Slurm job's ID, the pod's name or the container's name."""
    for label in ("container", "pod", "job_id"):
        expr = f'label_replace({expr}, "workload", "$1", "{label}", "(.+)")'
    return expr


def get_column_header(label: str) -> str:
    return COLUMN_HEADERS.get(label, label.replace("_", " ").capitalize())


def build_table_target(labels: Sequence[str], expr: str) -> JsonObject:
    if "workload" in labels:
        expr = add_workload_label(expr)
    # The merge transformation joins rows only if all queries return the same label set.
    return build_instant_target(f"max by ({', '.join(labels)}) ({expr})") | {"format": "table"}


def build_table_panel(
    title: str,
    description: str,
    labels: Sequence[str],
    columns: Sequence[TableColumn],
    size: tuple[int, int] = (12, TABLE_HEIGHT),
    linked_dashboard: str | None = None,
    no_data_text: str = "None",
    sort_by: tuple[str, bool] | None = None,
    hidden_labels: Set[str] = HIDDEN_LABELS,
) -> JsonObject:
    """Builds a table with one row per combination of `labels` and one query per column.

    A column with an empty title contributes only its labels. `linked_dashboard` is the name of the
    dashboard that each row links to. `sort_by` is a column header and a descending flag.
    """
    targets = [build_table_target(labels, column.expr) for column in columns]
    ref_ids = [
        column.ref_id or letter for column, letter in zip(columns, ascii_uppercase, strict=False)
    ]
    targets = [target | {"refId": ref_id} for target, ref_id in zip(targets, ref_ids, strict=True)]
    value_fields = [f"Value #{ref_id}" for ref_id in ref_ids] if len(columns) > 1 else ["Value"]
    columns_by_field = dict(zip(value_fields, columns, strict=True))
    headers_by_field = {label: get_column_header(label) for label in labels}
    headers_by_field |= {
        field: column.title for field, column in columns_by_field.items() if column.title
    }
    organize_options = {
        "excludeByName": {
            field: True for field in ["Time", *columns_by_field] if field not in headers_by_field
        },
        "indexByName": {field: index for index, field in enumerate(headers_by_field)},
        "renameByName": headers_by_field,
    }
    # `noValue` applies to both an empty table and an empty cell, so cells override it. Links copy
    # the text of label cells, so those must stay empty.
    overrides = [build_field_override("byRegexp", "/.*/", {"noValue": ""})]
    overrides += [
        build_field_override("byName", column.title, build_column_properties(column))
        for column in columns
        if column.title
    ]
    overrides += build_label_overrides(labels, linked_dashboard, hidden_labels)
    custom_config = {
        "align": "auto",
        "cellOptions": {"type": "auto"},
        "inspect": False,
        "minWidth": MIN_COLUMN_WIDTH_PX,
    }
    sort_header, is_descending = sort_by or (headers_by_field[labels[0]], False)
    return build_panel("table", title, description, size, targets) | {
        "transformations": [
            {"id": "merge", "options": {}},
            {"id": "organize", "options": organize_options},
        ],
        "fieldConfig": {
            "defaults": {"noValue": no_data_text, "custom": custom_config},
            "overrides": overrides,
        },
        "options": {
            "showHeader": True,
            "frameIndex": 0,
            "cellHeight": "sm",
            "sortBy": [{"displayName": sort_header, "desc": is_descending}],
        },
    }


def build_column_properties(column: TableColumn) -> JsonObject:
    if column.state_mappings:
        return {
            "noValue": "-",
            "color": build_fixed_color("text"),
            "mappings": build_value_mappings(column.state_mappings),
            "custom.cellOptions": {"type": "color-text"},
        }
    decimals = 1 if column.unit == "bytes" else column.decimals
    return {"noValue": "-", "unit": column.unit, "decimals": decimals}


def build_label_overrides(
    labels: Sequence[str], linked_dashboard: str | None, hidden_labels: Set[str]
) -> list[JsonObject]:
    properties_by_label: dict[str, JsonObject] = {}
    for label in labels:
        if label in hidden_labels:
            # `custom.hidden` is the option's name in older versions of Grafana.
            properties_by_label[label] = {"custom.hideFrom.viz": True, "custom.hidden": True}
            continue
        properties_by_label[label] = {"custom.wrapText": True}
        if label in COLUMN_WIDTHS_PX:
            properties_by_label[label]["custom.width"] = COLUMN_WIDTHS_PX[label]
    if linked_dashboard:
        link_title = DASHBOARD_TITLES[linked_dashboard]
        url = build_dashboard_url(linked_dashboard) + "&var-instance=${__data.fields.Node}"
        properties_by_label["instance"]["links"] = [{"title": link_title, "url": url}]
        url += "&var-uuid=${__data.fields.UUID}"
        properties_by_label["gpu"]["links"] = [{"title": link_title, "url": url}]
    if "workload" in labels:
        url = build_dashboard_url("usage") + "&var-workload=${__value.raw}"
        url += "&var-namespace=${__data.fields.Namespace}"
        properties_by_label["workload"]["links"] = [
            {"title": DASHBOARD_TITLES["usage"], "url": url}
        ]
    return [
        build_field_override("byName", get_column_header(label), properties)
        for label, properties in properties_by_label.items()
    ]


def build_dashboard_url(name: str) -> str:
    return f"/d/gpuwarden-{name}?${{__url_time_range}}&${{datasource:queryparam}}"


def build_query_variable(
    name: str, label: str, query: str, is_multi_value: bool, regex: str = ""
) -> JsonObject:
    all_option = {"allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": DATASOURCE,
        "query": query,
        "regex": regex,
        "refresh": VARIABLE_REFRESH_ON_TIME_RANGE_CHANGE,
        "sort": VARIABLE_SORT_NATURAL_ASCENDING,
        "multi": is_multi_value,
        "includeAll": is_multi_value,
        **(all_option if is_multi_value else {}),
    }


def build_target_variable(
    name: str, display_name: str, label: str, is_multi_value: bool, matchers: str = ""
) -> JsonObject:
    """Builds a variable that lists `label` of the exporters seen in the last day or the time range.

    Grafana replaces a selected value that is not listed, so the list must include every node that
    a table links to, even one that has no driver or is powered off.
    """
    selector = f"gpuwarden_build_info{{{matchers}}}"
    # The 1h resolution bounds the cost of a long time range.
    query = (
        f"query_result(group by ({label}) (present_over_time({selector}[{TARGET_LOOKBACK}])"
        f" or present_over_time({selector}[$__range:1h])))"
    )
    return build_query_variable(name, display_name, query, is_multi_value, f'/{label}="([^"]+)"/')


def build_hidden_variable(name: str, expr: str, label: str) -> JsonObject:
    """Builds a hidden variable that expands to every value of `label` in the result of `expr`."""
    variable = build_query_variable(
        name, name, f"query_result({expr})", is_multi_value=True, regex=f'/{label}="([^"]+)"/'
    )
    # Without `allValue`, Grafana expands "All" to the list of values.
    del variable["allValue"]
    return variable | {"hide": VARIABLE_HIDDEN}


def build_text_variable(name: str, label: str, description: str, default: str = "") -> JsonObject:
    return {
        "type": "textbox",
        "name": name,
        "label": label,
        "description": description,
        "query": default,
    }


def assign_grid_positions(panels: Sequence[JsonObject]) -> list[JsonObject]:
    """Assigns panel IDs and grid positions from left to right, wrapping at `GRID_WIDTH`."""
    positioned_panels: list[JsonObject] = []
    x = y = next_row_y = 0
    for panel_id, panel in enumerate(panels, 1):
        size = panel["gridPos"]
        if x + size["w"] > GRID_WIDTH:
            x = 0
            y = next_row_y
        positioned_panels.append({"id": panel_id, **panel, "gridPos": {"x": x, "y": y, **size}})
        x += size["w"]
        next_row_y = max(next_row_y, y + size["h"])
    return positioned_panels


def build_dashboard(
    name: str, description: str, variables: Sequence[JsonObject], panels: Sequence[JsonObject]
) -> JsonObject:
    datasource_variable = {"type": "datasource", "name": "datasource", "label": "Data source"}
    links = [
        {
            "type": "link",
            "title": title,
            "url": f"/d/gpuwarden-{other_name}",
            "icon": "dashboard",
            "tooltip": "",
            "tags": [],
            "asDropdown": False,
            "includeVars": True,
            "keepTime": True,
            "targetBlank": False,
        }
        for other_name, title in DASHBOARD_TITLES.items()
        if other_name != name
    ]
    return {
        "uid": f"gpuwarden-{name}",
        "title": f"gpuwarden / {DASHBOARD_TITLES[name]}",
        "description": description,
        "tags": ["gpuwarden", "gpu"],
        "schemaVersion": SCHEMA_VERSION,
        "editable": True,
        "graphTooltip": CURSOR_SYNC_CROSSHAIR,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "links": links,
        "templating": {"list": [datasource_variable | {"query": "prometheus"}, *variables]},
        "panels": assign_grid_positions(panels),
    }
