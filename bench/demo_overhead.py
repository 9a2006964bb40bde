"""Compares builds of gpuwarden side by side on the demo, which excludes the driver's cost."""

import argparse
import statistics
import time
from contextlib import ExitStack

from exporters import Exporter, sleep_until, start_gpuwarden

WARM_UP_SECONDS = 10


def scrape_round_robin(exporters: list[Exporter], seconds: int) -> list[list[float]]:
    """Scrapes each exporter once per second, and returns each one's latencies in seconds."""
    start_time, latencies = time.monotonic(), [list[float]() for _ in exporters]
    for second in range(seconds):
        for index, exporter in enumerate(exporters):
            sleep_until(start_time + second + index / len(exporters))
            latencies[index].append(exporter.scrape_metrics().latency_seconds)
    return latencies


def compare_builds(binaries: list[str], gpu_count: int, seconds: int) -> None:
    with ExitStack() as stack:
        flags = ["--config=/dev/null", f"--demo={gpu_count}"]
        exporters = [stack.enter_context(start_gpuwarden(binary, flags)) for binary in binaries]
        scrape_round_robin(exporters, WARM_UP_SECONDS)
        start_cpu = [exporter.read_cpu_seconds() for exporter in exporters]
        latencies = scrape_round_robin(exporters, seconds)
        for index, binary in enumerate(binaries):
            cpu_cost = (exporters[index].read_cpu_seconds() - start_cpu[index]) / seconds * 1e3
            median_ms = statistics.median(latencies[index]) * 1e3
            print(f"{gpu_count} GPUs, {binary}: CPU {cpu_cost:.2f} ms/s, scrape {median_ms:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", nargs="+")
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    for gpu_count in [8, 80]:
        compare_builds(options.binaries, gpu_count, options.seconds)
