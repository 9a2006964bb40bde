"""Times the dashboards' queries and the rules on a real Prometheus that holds a simulated fleet.

Usage: python3 bench/fleet.py BINARY [--gpus 2000] [--hours 6]

To avoid scraping in real time, this records the demo's eight GPUs and replays the recording by
remote write as the history of many nodes, whose pods and jobs are replaced each hour.
"""

import argparse
import json
import math
import os
import re
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
GPUS_PER_NODE = 8
SCRAPE_SECONDS = 30
RECORDED_SCRAPES = 240
RECORDING_SECONDS = 0.1
SCRAPES_PER_WRITE = 60
WORKLOAD_SCRAPES = 3600 // SCRAPE_SECONDS
# A workload's counters are retained for ten minutes after it ends.
RETENTION_SCRAPES = 600 // SCRAPE_SECONDS
# Prometheus's staleness marker: the NaN that ends a series.
STALE_MARKER = struct.pack("<Q", 0x7FF0000000000002)
# By owner label: the number of distinct values generated from each value in the demo.
OWNER_COUNTS = {"namespace": 20, "user": 200, "account": 20}
# The usage dashboard's selected workload is every pod and job of one hour on this many nodes.
WORKLOAD_NODES = 32
RUN_COUNT = 5
REMOTE_WRITE_HEADERS = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
# Ignores proxy environment variables, since every request goes to loopback.
HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Series:
    labels: dict[str, str]
    is_counter: bool
    values: list[float]

    def get_value(self, scrape_index: int) -> float:
        """Repeats the recording cyclically. Counters keep increasing at the recorded rate."""
        cycle_count, index = divmod(scrape_index, len(self.values) - 1)
        if not self.is_counter:
            return self.values[index]
        cycle_delta = self.values[-1] - self.values[0]
        delta = cycle_count * cycle_delta + self.values[index] - self.values[0]
        return self.values[0] + delta * SCRAPE_SECONDS / RECORDING_SECONDS


def fetch_url(url: str, body: bytes | None = None) -> bytes:
    request = urllib.request.Request(url, body, REMOTE_WRITE_HEADERS if body else {})
    with HTTP_OPENER.open(request, timeout=300) as response:
        return bytes(response.read())


def query_api(url: str, path: str, params: dict[str, str]) -> Any:  # noqa: ANN401
    return json.loads(fetch_url(f"{url}/api/v1/{path}?{urllib.parse.urlencode(params)}"))["data"]


def read_prometheus_metric(url: str, name: str) -> float:
    return float(re.findall(rf"^{name} (\S+)$", fetch_url(f"{url}/metrics").decode(), re.M)[0])


def read_cpu_seconds(url: str) -> float:
    return read_prometheus_metric(url, "process_cpu_seconds_total")


@contextmanager
def start_server(command: list[str], ready_path: str, environment: dict[str, str]) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*command, f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            while process.poll() is None:
                try:
                    fetch_url(f"http://{address}{ready_path}")
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                sys.exit(f"{command[0]} exited with status {process.returncode} during startup")
            yield f"http://{address}"
        finally:
            process.terminate()


def record_demo(binary: str) -> list[Series]:
    environment = {"GPUWARDEN_POLL__INTERVAL": "100ms", "GPUWARDEN_POLL__SLOW_INTERVAL": "100ms"}
    series_by_key: dict[str, Series] = {}
    # A dry run exports the correction counters, and leaves the demo's drift uncorrected.
    with start_server([binary, "--demo", "--enforce=dry-run"], "/readyz", environment) as url:
        # Workload counters are 0 in their first scrape.
        time.sleep(1)
        fetch_url(f"{url}/metrics")
        # The demo's drift and XID events occur within this delay.
        start_time = time.monotonic() + 4
        for scrape_index in range(RECORDED_SCRAPES):
            time.sleep(max(0, start_time + scrape_index * RECORDING_SECONDS - time.monotonic()))
            text = fetch_url(f"{url}/metrics").decode() + "up 1\n"
            for key, value in re.findall(r"^([a-z].*) (\S+)$", text, re.M):
                if key not in series_by_key:
                    name = key.partition("{")[0]
                    labels = dict(re.findall(r'(\w+)="([^"]*)"', key), __name__=name)
                    series_by_key[key] = Series(labels, f"# TYPE {name} counter" in text, [])
                series_by_key[key].values.append(float(value))
    return list(series_by_key.values())


def encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


def encode_field(field_number: int, payload: bytes) -> bytes:
    """Encodes a length-delimited protobuf field."""
    return bytes([field_number << 3 | 2]) + encode_varint(len(payload)) + payload


def encode_snappy(data: bytes) -> bytes:
    """Encodes `data` as one uncompressed Snappy literal, since remote write requires Snappy."""
    return encode_varint(len(data)) + b"\xfc" + struct.pack("<I", len(data) - 1) + data


def encode_labels(series: Series, node: int, generation: int) -> bytes:
    labels = series.labels | {"job": "gpuwarden", "instance": f"node-{node}:9400"}
    if "uuid" in labels:
        labels["uuid"] = f"GPU-{node:08x}{labels['uuid'][12:]}"
    for name in labels.keys() & {"pod", "job_id"}:
        labels[name] = f"n{node}g{generation}-{labels[name]}"
    for name in labels.keys() & OWNER_COUNTS.keys():
        labels[name] += f"-{node % OWNER_COUNTS[name]}"
    return b"".join(
        encode_field(1, encode_field(1, name.encode()) + encode_field(2, value.encode()))
        for name, value in sorted(labels.items())
    )


def iterate_generations(series: Series, scrapes: range) -> Iterator[tuple[int, dict[int, bytes]]]:
    """Yields each generation of `series` within `scrapes`, with packed values by scrape index."""
    if not series.labels.keys() & {"pod", "job_id"}:
        yield 0, {n: struct.pack("<d", series.get_value(n)) for n in scrapes}
        return
    for generation in range(scrapes.stop // WORKLOAD_SCRAPES + 2):
        # Generation 0 is truncated, so that whole hours of history end mid-generation.
        start_index = generation * WORKLOAD_SCRAPES - 3 * WORKLOAD_SCRAPES // 4
        end_index = start_index + WORKLOAD_SCRAPES
        stale_index = end_index + (RETENTION_SCRAPES if series.is_counter else 0)
        initial_value = series.get_value(start_index) if series.is_counter else 0
        values = {
            n: STALE_MARKER
            if n == stale_index
            else struct.pack("<d", series.get_value(min(n, end_index)) - initial_value)
            for n in scrapes
            if start_index <= n <= stale_index
        }
        if values:
            yield generation, values


def replay_recording(
    url: str, recording: list[Series], node_count: int, start: int, written_count: int
) -> int:
    """Writes the scrapes from index `written_count` to the present, and returns the total count."""
    get_labels = cache(
        lambda index, node, generation: encode_labels(recording[index], node, generation)
    )
    while (due_count := (int(time.time()) - start) // SCRAPE_SECONDS + 1) > written_count:
        scrapes = range(written_count, min(due_count, written_count + SCRAPES_PER_WRITE))
        timestamps = {
            n: b"\x10" + encode_varint((start + n * SCRAPE_SECONDS) * 1000) for n in scrapes
        }
        samples = {
            (index, generation): b"".join(
                encode_field(2, b"\x09" + value + timestamps[n]) for n, value in values.items()
            )
            for index, series in enumerate(recording)
            for generation, values in iterate_generations(series, scrapes)
        }
        for node in range(node_count):
            body = b"".join(
                encode_field(1, get_labels(index, node, generation) + encoded)
                for (index, generation), encoded in samples.items()
            )
            fetch_url(f"{url}/api/v1/write", encode_snappy(body))
        written_count = scrapes.stop
        print(f"wrote {written_count} of {due_count} scrapes", file=sys.stderr)
    return written_count


def wait_until_idle(url: str) -> None:
    """Waits for Prometheus's CPU use to drop, since compaction would compete with the queries."""
    previous_cpu = -math.inf
    while (cpu_seconds := read_cpu_seconds(url)) - previous_cpu > 0.3:
        previous_cpu = cpu_seconds
        time.sleep(5)


def time_dashboard(url: str, name: str, start: int, end: int) -> None:
    command = [ROOT / ".ci/monitoring/queries.py", ROOT / f"dashboards/{name}.json"]
    node_pattern = "|".join(map(str, range(WORKLOAD_NODES)))
    variables = [
        "instance=node-0:9400",
        f"workload=n({node_pattern})g{(end - start) // 3600}-.*",
        f"workload_nodes=node-({node_pattern}):9400",
        f"canary_nodes=node-({node_pattern}):9400",
    ]
    arguments = [*command, start, end, SCRAPE_SECONDS, *variables]
    medians = []
    for request in json.loads(subprocess.check_output([sys.executable, *map(str, arguments)])):
        durations, cpu_before = [], read_cpu_seconds(url)
        for _ in range(RUN_COUNT):
            start_time = time.perf_counter()
            data = query_api(url, request["path"], request["params"])
            durations.append(1e3 * (time.perf_counter() - start_time))
        # CPU time is less sensitive than wall time to other load on the machine.
        cpu_ms = 1e3 * (read_cpu_seconds(url) - cpu_before) / RUN_COUNT
        row_count = len(data["result"] if isinstance(data, dict) else data)
        medians.append(statistics.median(durations))
        if name in ("fleet", "usage") or medians[-1] > 100:
            summary = f"min {min(durations):4.0f}, max {max(durations):4.0f}, CPU {cpu_ms:4.0f}"
            print(f"{medians[-1]:5.0f} ms ({summary}) {row_count:4} rows  {request['title']}")
    print(
        f"{name}: {len(medians)} queries, median {statistics.median(medians):.0f} ms,"
        f" slowest {max(medians):.0f} ms, {sum(medians):.0f} ms in total"
    )


def time_rules(url: str, config: Path) -> None:
    rules = [str(ROOT / "deploy/rules/gpuwarden.rules.yaml")]
    config.write_text(json.dumps({"global": {"evaluation_interval": "5s"}, "rule_files": rules}))
    fetch_url(f"{url}/-/reload", b"")
    durations = []
    time.sleep(5)
    for _ in range(RUN_COUNT):
        time.sleep(6)
        groups = query_api(url, "rules", {})["groups"]
        if failed_rules := [
            rule for group in groups for rule in group["rules"] if rule["health"] != "ok"
        ]:
            sys.exit(f"rule evaluation failed: {failed_rules}")
        durations.append(sum(group["evaluationTime"] for group in groups))
    print(f"rules: {1e3 * statistics.median(durations):.0f} ms to evaluate all groups once")


def report_size(url: str, data_directory: Path, gpu_count: int, series_per_gpu: float) -> None:
    print(f"{series_per_gpu:.1f} series per GPU, including node-level series")
    resident_bytes = read_prometheus_metric(url, "process_resident_memory_bytes")
    print(f"Prometheus: {resident_bytes / 1e9:.2f} GB resident")
    sample_counts = {
        meta.parent: json.loads(meta.read_text())["stats"]["numSamples"]
        for meta in data_directory.glob("*/meta.json")
    }
    if not sample_counts:
        print("no size on disk: Prometheus writes its first block after three hours")
        return
    largest_block = max(sample_counts, key=lambda block: sample_counts[block])
    size = sum(file.stat().st_size for file in largest_block.rglob("*") if file.is_file())
    bytes_per_sample = size / sample_counts[largest_block]
    print(f"{bytes_per_sample:.2f} bytes per sample in the largest block, including its index")
    for count in (gpu_count, 10_000):
        series_count = count * series_per_gpu
        daily_bytes = series_count * 86400 / SCRAPE_SECONDS * bytes_per_sample
        print(f"{count} GPUs: {series_count:.0f} series, {daily_bytes / 1e9:.2f} GB a day")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--gpus", type=int, default=2000)
    parser.add_argument("--hours", type=float, default=6)
    options = parser.parse_args()
    recording, node_count = record_demo(options.binary), math.ceil(options.gpus / GPUS_PER_NODE)
    with tempfile.TemporaryDirectory() as directory:
        config, data_directory = Path(directory, "prometheus.yaml"), Path(directory, "data")
        config.write_text("{}")
        command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={data_directory}"]
        command += ["--web.enable-remote-write-receiver", "--web.enable-lifecycle"]
        with start_server(command, "/-/ready", {}) as url:
            span_seconds = int(options.hours * 3600)
            start = int(time.time()) - span_seconds
            written_count = replay_recording(url, recording, node_count, start, 0)
            end = start + (written_count - 1) * SCRAPE_SECONDS
            wait_until_idle(url)
            count = query_api(url, "query", {"query": "count(gpu_up)", "time": str(end)})
            gpu_count = int(count["result"][0]["value"][1])
            print(
                f"{gpu_count} GPUs, {options.hours:g} hours, load average {os.getloadavg()[0]:.1f}"
            )
            for name in ("fleet", "usage", "node", "clocks"):
                time_dashboard(url, name, end - span_seconds, end)
            # Rules are evaluated at the current time, so write the scrapes due since the replay.
            replay_recording(url, recording, node_count, start, written_count)
            time_rules(url, config)
            report_size(url, data_directory, gpu_count, len(recording) / GPUS_PER_NODE)


if __name__ == "__main__":
    main()
