"""Compares an exporter's first scrape with nvidia-smi, shortly after a load starts or stops."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

import workload
from agreement import query_nvidia_smi
from exporters import Exporter, ExporterFactory, sleep_until

SCRAPE_DELAY_SECONDS = 4
# The metrics for utilization, power and process count, each with its factor to nvidia-smi's unit.
GPUWARDEN_METRICS = {"gpu_utilization_ratio": 100, "gpu_power_watts": 1, "gpu_processes": 1}
PEER_METRICS = {
    "nvidia_utilization_gpu": 1,
    "nvidia_power_usage": 1e-3,
    "nvidia_compute_processes": 1,
}


def print_first_scrapes(event: str, exporters: Mapping[str, Exporter]) -> None:
    time.sleep(SCRAPE_DELAY_SECONDS)
    print(f"first scrape, {SCRAPE_DELAY_SECONDS} s after the load {event}:", flush=True)
    for name, exporter in exporters.items():
        scrape = exporter.scrape_metrics()
        expected_percent, expected_watts = query_nvidia_smi("gpu", "utilization.gpu,power.draw")[0]
        expected_count = len(query_nvidia_smi("compute-apps", "pid"))
        metrics = PEER_METRICS if name == "peer" else GPUWARDEN_METRICS
        percent, watts, count = (scrape.get_value(key) * factor for key, factor in metrics.items())
        print(
            f"  {name}: {percent:.0f}%, {watts:.0f} W, {count:.0f} processes;",
            f"nvidia-smi: {expected_percent}%, {expected_watts} W, {expected_count} processes",
            flush=True,
        )


def measure_freshness(factories: Mapping[str, ExporterFactory], load_seconds: int) -> None:
    """Starts two instances of each exporter before the load, and scrapes each instance once."""
    with ExitStack() as stack:
        first_instances, second_instances = (
            {name: stack.enter_context(factory()) for name, factory in factories.items()}
            for _ in range(2)
        )
        with workload.start_workload("multiply"):
            end_time = time.monotonic() + load_seconds
            print_first_scrapes("started", first_instances)
            sleep_until(end_time)
        print_first_scrapes("stopped", second_instances)
