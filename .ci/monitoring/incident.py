"""Simulates incidents, and checks the notifications that Alertmanager sends for them.

Usage: incident.py PORT ALERTMANAGER_URL

On PORT it serves the metrics of each node at /NODE, and receives webhooks at any path. Prometheus
must scrape each node in `NODES` under that name, and evaluate the alert rules.
"""

import json
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TIMEOUT_SECONDS = 120
STALLED_JOB_NODES = ("rank-0", "rank-1")
NODES = ("failed-gpu", "failed-switch", "no-driver", "unreachable", "drifted", *STALLED_JOB_NODES)
# Longer than GpuFailed's window of 30 minutes, which the check scales to 30 s.
OUTAGE_SECONDS = 40
BUILD_INFO = 'gpuwarden_build_info{version="0"} 1\n'


@dataclass(frozen=True)
class Notification:
    receiver: str
    # The workload if the notification is grouped by workload, and otherwise the node.
    subject: str
    group_key: str
    # ALERTNAME or ALERTNAME/GPU for each alert that is firing, sorted.
    firing_alerts: list[str]


# A node that is absent is powered off.
metrics_by_node = dict.fromkeys(NODES, BUILD_INFO)
scraped_nodes: set[str] = set()
notifications: list[Notification] = []


def format_alert(labels: dict[str, str]) -> str:
    return "/".join(labels[name] for name in ("alertname", "gpu") if name in labels)


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        node = self.path.lstrip("/")
        metrics = metrics_by_node.get(node)
        if metrics and node in STALLED_JOB_NODES:
            metrics += build_stalled_job_metrics()
        self.send_response(HTTPStatus.OK if metrics else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write((metrics or "").encode())
        scraped_nodes.add(node)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        firing_alerts = sorted(
            format_alert(alert["labels"]) for alert in body["alerts"] if alert["status"] == "firing"
        )
        subject = ",".join(body["groupLabels"].values())
        notifications.append(
            Notification(body["receiver"], subject, body["groupKey"], firing_alerts)
        )
        self.send_response(HTTPStatus.OK)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """Disables the access log."""


def build_gpu_metrics(gpu: int, fault: str | None = None, is_drifted: bool = False) -> str:
    labels = f'gpu="{gpu}",uuid="GPU-{gpu}"'
    lines = [
        f'gpu_health_state{{{labels},state="failed"}} {int(fault is not None)}',
        f"gpu_clock_drifted{{{labels}}} {int(is_drifted)}",
    ]
    if fault:
        fault_labels = f'fault="{fault}",severity="failed",action="reboot"'
        lines.append(f"gpu_fault_info{{{labels},{fault_labels}}} 1")
    return "\n".join(lines) + "\n"


def build_stalled_job_metrics() -> str:
    labels = 'gpu="0",uuid="GPU-0",job_id="42"'
    seconds = time.monotonic()
    counters = [
        f"gpu_workload_{kind}_seconds_total{{{labels}}} {seconds}\n"
        for kind in ("allocated", "busy", "stalled")
    ]
    return f"gpu_allocation_info{{{labels}}} 1\n" + "".join(counters)


def list_notified_alerts(receiver: str, subject: str) -> list[list[str]]:
    return [
        notification.firing_alerts
        for notification in notifications
        if (notification.receiver, notification.subject) == (receiver, subject)
    ]


def is_inhibited(node: str | None, alert_name: str) -> bool:
    with HTTP_OPENER.open(f"{sys.argv[2]}/api/v2/alerts", timeout=TIMEOUT_SECONDS) as response:
        return any(
            alert["status"]["inhibitedBy"]
            for alert in json.load(response)
            if alert["labels"].get("instance") == node
            and format_alert(alert["labels"]) == alert_name
        )


def wait_until(description: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            print(*notifications, sep="\n", file=sys.stderr)
            sys.exit(f"timed out after {TIMEOUT_SECONDS} s waiting for: {description}")
        time.sleep(0.2)
    print(description)


def run_incidents() -> None:
    wait_until("every node is scraped", lambda: scraped_nodes >= set(NODES))
    metrics_by_node["failed-gpu"] += build_gpu_metrics(3, "lost", is_drifted=True)
    metrics_by_node["failed-switch"] += "".join(
        build_gpu_metrics(gpu, "switch_failure") for gpu in range(8)
    )
    metrics_by_node["no-driver"] += 'gpuwarden_backend_up{backend="nvidia"} 0\n'
    metrics_by_node["drifted"] += build_gpu_metrics(0, is_drifted=True)
    wait_until("a failed GPU pages", lambda: list_notified_alerts("pager", "failed-gpu"))
    wait_until("its drift is inhibited", lambda: is_inhibited("failed-gpu", "GpuClockDrift/3"))
    wait_until("a driver that is down pages", lambda: list_notified_alerts("pager", "no-driver"))

    for node in ("failed-gpu", "unreachable"):
        del metrics_by_node[node]
    outage_end_time = time.monotonic() + OUTAGE_SECONDS
    wait_until("a stalled job opens a ticket", lambda: list_notified_alerts("tickets", "job 42"))
    wait_until(
        "powering off the failed GPU's node is inhibited",
        lambda: is_inhibited("failed-gpu", "GpuwardenDown"),
    )
    wait_until(
        f"the node stays off for {OUTAGE_SECONDS} s", lambda: time.monotonic() > outage_end_time
    )
    metrics_by_node["failed-gpu"] = BUILD_INFO + build_gpu_metrics(3)
    wait_until(
        "the incident is resolved when the node is back",
        lambda: list_notified_alerts("pager", "failed-gpu")[-1] == [],
    )


def check_notifications() -> None:
    expected_alerts = {
        ("pager", "failed-gpu"): [["GpuFailed/3"], []],
        ("pager", "failed-switch"): [[f"GpuFailed/{gpu}" for gpu in range(8)]],
        ("pager", "no-driver"): [["GpuwardenBackendDown"]],
        ("pager", "unreachable"): [["GpuwardenDown"]],
        ("tickets", "drifted"): [["GpuClockDrift/0"]],
        ("tickets", "job 42"): [["GpuJobStalled"]],
    }
    keys = {(notification.receiver, notification.subject) for notification in notifications}
    actual_alerts = {key: list_notified_alerts(*key) for key in keys}
    # One failed scrape would resolve these, so only the first notification is deterministic.
    for subject in ("drifted", "job 42"):
        del actual_alerts.get(("tickets", subject), [])[1:]
    if actual_alerts != expected_alerts:
        sys.exit(f"notifications: expected {expected_alerts}, found {actual_alerts}")
    group_keys = {notification.group_key for notification in notifications}
    if len(group_keys) != len(keys):
        sys.exit(f"expected one groupKey for each of {keys}, found {group_keys}")
    print(f"each of {len(keys)} incidents has one groupKey, and only the expected notifications")


def check_remaining_inhibit_rules() -> None:
    """Posts alerts directly, for combinations that overlap only briefly in a simulated incident."""
    label_sets = [
        {"instance": "restarting", "alertname": "GpuwardenBackendDown", "severity": "critical"},
        {"instance": "restarting", "alertname": "GpuwardenDown", "severity": "critical"},
        {"instance": "stopped", "alertname": "GpuwardenDown", "severity": "critical"},
        {"instance": "stopped", "alertname": "GpuDegraded", "severity": "warning"},
        {"instance": "two-gpus", "alertname": "GpuFailed", "severity": "critical", "uuid": "a"},
        {"instance": "two-gpus", "alertname": "GpuStraggler", "severity": "warning", "uuid": "a"},
        {"instance": "two-gpus", "alertname": "GpuDegraded", "severity": "warning", "uuid": "b"},
        {"instance": "slow", "alertname": "GpuJobStraggler", "uuid": "a", "workload": "job 1"},
        {"instance": "slow", "alertname": "GpuStraggler", "uuid": "a"},
        {"alertname": "GpuJobStalled", "workload": "job 2"},
        {"alertname": "GpuAllocatedIdle", "workload": "job 2"},
    ]
    body = json.dumps([{"labels": labels} for labels in label_sets]).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{sys.argv[2]}/api/v2/alerts", body, headers)
    HTTP_OPENER.open(request, timeout=TIMEOUT_SECONDS).close()
    wait_until(
        "a restart loop, a stopped node's warnings and a failed GPU's warnings are inhibited",
        lambda: (
            is_inhibited("restarting", "GpuwardenDown")
            and is_inhibited("stopped", "GpuDegraded")
            and is_inhibited("two-gpus", "GpuStraggler")
        ),
    )
    wait_until(
        "a job straggler's duplicate and a stalled job's idle GPUs are inhibited",
        lambda: is_inhibited("slow", "GpuStraggler") and is_inhibited(None, "GpuAllocatedIdle"),
    )
    if is_inhibited("slow", "GpuJobStraggler"):
        sys.exit("GpuJobStalled inhibits GpuJobStraggler of a different workload")
    if is_inhibited("two-gpus", "GpuDegraded"):
        sys.exit("GpuFailed inhibits GpuDegraded of a GPU with a different uuid")


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), RequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run_incidents()
    check_notifications()
    check_remaining_inhibit_rules()


if __name__ == "__main__":
    main()
