"""Starts an exporter on loopback, scrapes it, and reads its CPU time and memory use."""

import gzip
import math
import os
import re
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path

READY_TIMEOUT_SECONDS = 20
SOCKET_TIMEOUT_SECONDS = 5
REQUEST = b"GET /metrics HTTP/1.1\r\nHost: bench\r\nAccept-Encoding: gzip\r\n\r\n"
CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
# An empty config and an explicit mode prevent enforcement of the node's own policy.
READ_ONLY_FLAGS = ["--config=/dev/null", "--enforce=off"]
DRY_RUN_FLAGS = ["--config=/dev/null", "--enforce=dry-run"]
NO_KERNEL_LOG = {"GPUWARDEN_HEALTH__KERNEL_LOG": "/dev/null"}


@dataclass
class Scrape:
    """One response. `timestamp` is the time of the request, on CLOCK_MONOTONIC."""

    timestamp: float
    latency_seconds: float
    series: dict[str, float]

    def select_series(self, metric: str) -> dict[str, float]:
        return {key: value for key, value in self.series.items() if key.split("{")[0] == metric}

    def get_value(self, metric: str, *labels: str) -> float:
        """Returns the first series of `metric` whose key contains all `labels`, or NaN."""
        for key, value in self.select_series(metric).items():
            if all(label in key for label in labels):
                return value
        return math.nan


class Exporter:
    """A running exporter, scraped as Prometheus does: gzip, on a keep-alive connection."""

    def __init__(self, pid: int, port: int) -> None:
        self.pid = pid
        self.port = port
        self.connection: socket.socket | None = None

    def scrape_metrics(self) -> Scrape:
        """Fetches /metrics. The latency runs from the request to the last byte."""
        # The connection is kept only after a complete response.
        connection, self.connection = self.connection, None
        # An idle connection is readable if the server has closed it.
        if connection is None or select.select([connection], [], [], 0)[0]:
            connection = socket.create_connection(("127.0.0.1", self.port), SOCKET_TIMEOUT_SECONDS)
        start_time = time.monotonic()
        connection.sendall(REQUEST)
        header, _, body = connection.recv(1 << 20).partition(b"\r\n\r\n")
        content_length = CONTENT_LENGTH.search(header)
        if content_length is None or not header.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(f"expected status 200 with Content-Length, got {header!r}")
        while len(body) < int(content_length[1]):
            if not (chunk := connection.recv(1 << 20)):
                raise ConnectionError(f"response body truncated at {len(body)} bytes")
            body += chunk
        latency_seconds = time.monotonic() - start_time
        self.connection = connection
        lines = (gzip.decompress(body) if b"gzip" in header else body).decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line and line[0] != "#")
        return Scrape(start_time, latency_seconds, {key: float(value) for key, value in samples})

    def wait_until_ready(self, path: str) -> bool:
        """Returns whether `path` responded with 200 within READY_TIMEOUT_SECONDS."""
        deadline = time.monotonic() + READY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            client = HTTPConnection("127.0.0.1", self.port, timeout=SOCKET_TIMEOUT_SECONDS)
            with suppress(OSError), closing(client):
                client.request("GET", path)
                if client.getresponse().status == HTTPStatus.OK:
                    return True
            time.sleep(0.002)
        return False

    def read_cpu_seconds(self) -> float:
        # The clock ID that clock_getcpuclockid returns: all threads, in nanosecond resolution.
        return time.clock_gettime((~self.pid << 3) | 2)

    def read_peak_megabytes(self) -> float:
        """Returns VmHWM, or VmRSS on a kernel without it, or NaN if the process has exited."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        kibibytes = re.findall(r"^Vm(?:HWM|RSS):\s+(\d+)", status, re.MULTILINE)
        return max(map(float, kibibytes), default=math.nan) * 1024 / 1e6


ExporterFactory = Callable[[], AbstractContextManager[Exporter]]


def sleep_until(deadline: float) -> None:
    time.sleep(max(0.0, deadline - time.monotonic()))


@contextmanager
def start_exporter(
    command: list[str], environment: Mapping[str, str], ready_path: str
) -> Iterator[Exporter]:
    """Runs `command` with a loopback address appended, and waits until it serves `ready_path`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile() as log_file:
        process = subprocess.Popen(
            [*command, f"127.0.0.1:{port}"],
            env={**os.environ, **environment},
            stdout=log_file,
            stderr=log_file,
        )
        try:
            exporter = Exporter(process.pid, port)
            if not exporter.wait_until_ready(ready_path):
                log_tail = Path(log_file.name).read_text()[-1000:]
                raise TimeoutError(f"{command[0]} did not serve {ready_path}; log: {log_tail}")
            yield exporter
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SOCKET_TIMEOUT_SECONDS)
            process.kill()
            process.wait()


@contextmanager
def start_gpuwarden(
    binary: str, flags: list[str] = READ_ONLY_FLAGS, **environment: str
) -> Iterator[Exporter]:
    with tempfile.TemporaryDirectory() as state_directory:
        environment |= NO_KERNEL_LOG | {"GPUWARDEN_STATE_DIR": state_directory}
        with start_exporter([binary, *flags, "--listen"], environment, "/readyz") as exporter:
            yield exporter


def start_peer(binary: str) -> AbstractContextManager[Exporter]:
    # The peer has no readiness endpoint. It reads NVML for each scrape, so probing has no effect.
    return start_exporter([binary, "--web-listen-address"], {}, "/metrics")
