"""Measures gpuwarden beside a baseline build and a peer on a real NVIDIA GPU.

It calls no NVML setter and needs no root. It requires nvidia-smi, and PyTorch for the loads.
Install the peer with: cargo install nvidia-gpu-exporter --version 1.0.0 --locked
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import agreement
import attribution
import workload
from comparison import LOADS, Subject, run_comparison
from exporters import (
    DRY_RUN_FLAGS,
    NO_KERNEL_LOG,
    ExporterFactory,
    sleep_until,
    start_gpuwarden,
    start_peer,
)
from freshness import measure_freshness
from schedule import PATTERNS

PARTS = ["agreement", "freshness", "startup", "comparison", "stalls", "attribution", "run", "peak"]
EXPORTER_NAMES = ["gpuwarden", "dry-run", "filtered", "peak-power", "baseline", "peer"]
# Clocks, utilization, power, temperature, memory and processes.
FILTERED_METRICS = (
    "gpu_clock_current_hertz,gpu_utilization_ratio,gpu_memory_utilization_ratio,gpu_power_watts,"
    "gpu_temperature_celsius,gpu_memory_*_bytes,gpu_processes"
)
DEFAULT_SUBJECTS = [
    *(f"gpuwarden:{pattern}" for pattern in PATTERNS),
    "dry-run:15s",
    "filtered:15s",
    "peak-power:15s",
    "baseline:15s",
    "baseline:jittered",
    "baseline:never",
    "peer:15s",
]


def measure_agreement(binaries: Mapping[str, str]) -> None:
    def compare_builds(state: str) -> None:
        for name, binary in binaries.items():
            with start_gpuwarden(binary, GPUWARDEN_WORKLOADS__MAX_PROCESSES="8") as exporter:
                report = "\n  ".join(agreement.compare_fields(exporter))
                print(f"agreement, {name}, {state}: {report}", flush=True)

    compare_builds("idle")
    with workload.start_workload("multiply"):
        time.sleep(3)
        compare_builds("busy")


def measure_startup(binary: str) -> None:
    durations_ms = []
    for _ in range(7):
        start_time = time.perf_counter()
        with start_gpuwarden(binary):
            durations_ms.append((time.perf_counter() - start_time) * 1e3)
    report = f"ready in {statistics.median(durations_ms):.0f} ms, max {max(durations_ms):.0f} ms"
    for command in ["status", "health", "check-config"]:
        start_time = time.perf_counter()
        subprocess.check_output(
            [binary, "--config=/dev/null", command], env=os.environ | NO_KERNEL_LOG
        )
        report += f", {command} {(time.perf_counter() - start_time) * 1e3:.0f} ms"
    print(f"startup: {report}", flush=True)


def measure_stalls(factories: Mapping[str, ExporterFactory], durations: Mapping[int, int]) -> None:
    """Runs the allocation loop beside each exporter. `durations` is seconds by scrape interval."""
    for interval, seconds in durations.items():
        print(f"allocation loop for {seconds} s, scrape interval {interval} s:", flush=True)
        for name, factory in [("no exporter", None), *factories.items()]:
            with (
                factory() if factory else nullcontext() as exporter,
                workload.start_workload("allocate", str(seconds)) as process,
            ):
                start_time = time.monotonic()
                for index in range(seconds // interval):
                    sleep_until(start_time + (index + 0.5) * interval)
                    if exporter is not None:
                        exporter.scrape_metrics()
                print(f"  {name}: {process.communicate()[0].strip()}", flush=True)


def measure_peak_power(factory: ExporterFactory) -> None:
    """Scrapes before one 200 ms burst, 5 s after it, and after it has left the window."""
    phases: list[list[float]] = [[0, 1, 18], [0.2, 1, 1]]
    with (
        factory() as exporter,
        tempfile.TemporaryDirectory() as trace_directory,
        workload.start_bursts(phases, Path(trace_directory)),
    ):
        start_time = time.monotonic()
        for seconds in [17, 23, 36]:
            sleep_until(start_time + seconds)
            scrape = exporter.scrape_metrics()
            print(
                f"{seconds - 18:+} s from the burst: {scrape.get_value('gpu_power_watts'):.0f} W,",
                f"peak {scrape.get_value('gpu_power_peak_watts'):.0f} W",
                flush=True,
            )


def parse_binary(path: str) -> str:
    if shutil.which(path) is None:
        raise argparse.ArgumentTypeError(f"{path} is not an executable file")
    return path


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_option("--gpuwarden", type=parse_binary, default="target/release/gpuwarden")
    add_option("--baseline", type=parse_binary, help="another gpuwarden build to compare with")
    add_option("--peer", type=parse_binary, help="the path of nvidia-gpu-exporter")
    add_option("--only", nargs="+", choices=PARTS, default=PARTS, help="parts to run, in order")
    add_option(
        "--subjects",
        nargs="+",
        choices=[f"{name}:{pattern}" for name in EXPORTER_NAMES for pattern in PATTERNS],
        default=DEFAULT_SUBJECTS,
        metavar="EXPORTER:PATTERN",
        help=f"one of {EXPORTER_NAMES} and one of {PATTERNS}; skipped if its binary is not given",
    )
    add_option("--copies", type=int, default=1, help="instance count of gpuwarden:15s")
    add_option("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="busy s/period s")
    add_option(
        "--load-seconds",
        nargs="+",
        type=int,
        default=[],
        help="duration of each load (default 60); CPU is comparable only for multiples of 60",
    )
    add_option("--warm-up-seconds", type=int, default=15, help="excluded from the CPU figures")
    add_option("--seed", type=int, default=1, help="seed of the scrape schedule")
    add_option("--freshness-seconds", type=int, default=20, help="load duration for freshness")
    add_option("--stall-seconds-1s", type=int, default=30, help="per exporter; 0 skips")
    add_option("--stall-seconds-15s", type=int, default=90, help="per exporter; 0 skips")
    options = parser.parse_args()
    if len(options.load_seconds) > len(options.loads) or min(options.load_seconds, default=1) < 1:
        parser.error("--load-seconds takes at most one positive duration per entry of --loads")
    return options


def build_subjects(
    specifications: list[str], factories: Mapping[str, ExporterFactory]
) -> list[Subject]:
    subjects = []
    for index, specification in enumerate(specifications):
        name, pattern = specification.split(":")
        copy_number = specifications[: index + 1].count(specification)
        suffix = f"#{copy_number}" if copy_number > 1 else ""
        if name in factories:
            subjects.append(Subject(specification + suffix, pattern, factories[name]))
    return subjects


def main() -> None:
    options = parse_options()
    binary = options.gpuwarden
    builds = {"gpuwarden": binary} | ({"baseline": options.baseline} if options.baseline else {})
    factories: dict[str, ExporterFactory] = {
        name: partial(start_gpuwarden, path) for name, path in builds.items()
    }
    if options.peer:
        factories["peer"] = partial(start_peer, options.peer)
    variants: dict[str, ExporterFactory] = {
        "dry-run": partial(start_gpuwarden, binary, DRY_RUN_FLAGS),
        "filtered": partial(start_gpuwarden, binary, GPUWARDEN_METRICS__INCLUDE=FILTERED_METRICS),
        "peak-power": partial(start_gpuwarden, binary, GPUWARDEN_METRICS__PEAK_POWER_WINDOW="15s"),
    }
    subjects = build_subjects(
        options.subjects + ["gpuwarden:15s"] * (options.copies - 1), factories | variants
    )
    loads = list(zip(options.loads, chain(options.load_seconds, repeat(60)), strict=False))
    stall_seconds = {1: options.stall_seconds_1s, 15: options.stall_seconds_15s}
    stall_seconds = {interval: seconds for interval, seconds in stall_seconds.items() if seconds}
    runners: dict[str, Callable[[], None]] = {
        "agreement": lambda: measure_agreement(builds),
        "freshness": lambda: measure_freshness(factories, options.freshness_seconds),
        "startup": lambda: measure_startup(binary),
        "comparison": lambda: run_comparison(
            subjects, loads, options.warm_up_seconds, options.seed
        ),
        "stalls": lambda: measure_stalls(factories, stall_seconds),
        "attribution": lambda: attribution.compare_jobs(binary),
        "run": lambda: attribution.compare_run_energy(binary),
        "peak": lambda: measure_peak_power(variants["peak-power"]),
    }

    print(*agreement.query_nvidia_smi("gpu", "name,driver_version")[0], sep=", ", flush=True)
    failed_parts = []
    for part in options.only:
        try:
            runners[part]()
        except Exception:
            # The parts are independent, so the remaining ones still run.
            traceback.print_exc()
            failed_parts.append(part)
    if failed_parts:
        sys.exit(f"failed parts: {', '.join(failed_parts)}")


if __name__ == "__main__":
    main()
