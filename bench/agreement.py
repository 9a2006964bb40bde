"""Compares one gpuwarden scrape of GPU 0 with the values that nvidia-smi reports."""

import subprocess
import time

from exporters import Exporter, Scrape

MIB = 1 << 20
MHZ = 1e6
# How long nvidia-smi is sampled before the scrape, and again after it.
SAMPLING_SECONDS = 1

# By nvidia-smi field: metric, labels, metric units per field unit, and tolerance in field units.
NUMERIC_FIELDS: dict[str, tuple[str, list[str], float, float]] = {
    "clocks.sm": ("gpu_clock_current_hertz", ['clock="sm"'], MHZ, 15),
    "clocks.gr": ("gpu_clock_current_hertz", ['clock="graphics"'], MHZ, 15),
    "clocks.mem": ("gpu_clock_current_hertz", ['clock="memory"'], MHZ, 0),
    "clocks.video": ("gpu_clock_current_hertz", ['clock="video"'], MHZ, 15),
    "clocks.applications.gr": ("gpu_clock_applied_hertz", ['clock="sm"'], MHZ, 0),
    "clocks.applications.mem": ("gpu_clock_applied_hertz", ['clock="memory"'], MHZ, 0),
    "clocks.default_applications.gr": ("gpu_clock_default_hertz", ['clock="sm"'], MHZ, 0),
    "clocks.max.sm": ("gpu_clock_max_hertz", ['clock="sm"'], MHZ, 0),
    "clocks.max.mem": ("gpu_clock_max_hertz", ['clock="memory"'], MHZ, 0),
    "clocks_event_reasons.gpu_idle": ("gpu_clock_event_active", ['"idle"'], 1, 0),
    "clocks_event_reasons.sw_power_cap": ("gpu_clock_event_active", ['"sw_power_cap"'], 1, 0),
    "clocks_event_reasons_counters.sw_power_cap": (
        "gpu_clock_event_seconds_total",
        ['"sw_power_cap"'],
        1e-6,
        0,
    ),
    "utilization.gpu": ("gpu_utilization_ratio", [], 0.01, 1),
    "utilization.memory": ("gpu_memory_utilization_ratio", [], 0.01, 2),
    "utilization.encoder": ("gpu_engine_utilization_ratio", ['"encoder"'], 0.01, 0),
    "utilization.decoder": ("gpu_engine_utilization_ratio", ['"decoder"'], 0.01, 0),
    "utilization.jpeg": ("gpu_engine_utilization_ratio", ['"jpeg"'], 0.01, 0),
    "utilization.ofa": ("gpu_engine_utilization_ratio", ['"ofa"'], 0.01, 0),
    "memory.total": ("gpu_memory_total_bytes", [], MIB, 1),
    "memory.reserved": ("gpu_memory_reserved_bytes", [], MIB, 1),
    "memory.used": ("gpu_memory_used_bytes", [], MIB, 1),
    "memory.free": ("gpu_memory_free_bytes", [], MIB, 1),
    "power.draw": ("gpu_power_watts", [], 1, 3),
    "power.limit": ("gpu_power_limit_applied_watts", [], 1, 0),
    "enforced.power.limit": ("gpu_power_limit_watts", [], 1, 0),
    "power.default_limit": ("gpu_power_limit_default_watts", [], 1, 0),
    "power.min_limit": ("gpu_power_limit_min_watts", [], 1, 0),
    "power.max_limit": ("gpu_power_limit_max_watts", [], 1, 0),
    "temperature.gpu": ("gpu_temperature_celsius", ['sensor="gpu"'], 1, 1),
    "temperature.memory": ("gpu_temperature_celsius", ['sensor="memory"'], 1, 1),
    "pcie.link.gen.current": ("gpu_pcie_link_generation", [], 1, 0),
    "pcie.link.gen.max": ("gpu_pcie_link_max_generation", [], 1, 0),
    "pcie.link.width.current": ("gpu_pcie_link_width", [], 1, 0),
    "pcie.link.width.max": ("gpu_pcie_link_max_width", [], 1, 0),
    "ecc.errors.corrected.volatile.total": ("gpu_ecc_errors_total", ['"correctable"'], 1, 0),
    "ecc.errors.uncorrected.volatile.total": ("gpu_ecc_errors_total", ['"uncorrectable"'], 1, 0),
    "ecc.errors.corrected.aggregate.total": (
        "gpu_ecc_lifetime_errors_total",
        ['"correctable"'],
        1,
        0,
    ),
}
# By nvidia-smi field: the label that must have the same value.
TEXT_FIELDS = {
    "name": "name",
    "uuid": "uuid",
    "serial": "serial",
    "driver_version": "driver_version",
    "vbios_version": "vbios_version",
    "compute_cap": "compute_capability",
}
ALL_FIELDS = [*NUMERIC_FIELDS, *TEXT_FIELDS]


def query_nvidia_smi(table: str, fields: str) -> list[list[str]]:
    """Returns the rows of `--query-{table}={fields}` for GPU 0."""
    command = ["nvidia-smi", "--id=0", f"--query-{table}={fields}", "--format=csv,noheader,nounits"]
    output = subprocess.check_output(command, text=True)
    return [line.split(", ") for line in output.strip().splitlines()]


def sample_fields() -> list[dict[str, str]]:
    rows = []
    deadline = time.monotonic() + SAMPLING_SECONDS
    while time.monotonic() < deadline:
        cells = query_nvidia_smi("gpu", ",".join(ALL_FIELDS))[0]
        rows.append(dict(zip(ALL_FIELDS, cells, strict=True)))
    return rows


def parse_number(text: str) -> float | None:
    """Returns None for a field that nvidia-smi reports as unavailable."""
    flags = {"Active": 1.0, "Not Active": 0.0}
    return flags.get(text) if text in flags or text.startswith(("[", "N/A")) else float(text)


def compare_fields(exporter: Exporter) -> list[str]:
    """Checks that each value lies in the range that nvidia-smi reported around the scrape."""
    rows = sample_fields()
    scrape = exporter.scrape_metrics()
    rows += sample_fields()

    mismatches = [
        f"{field}: nvidia-smi {rows[0][field]}, no {label} label with that value"
        for field, label in TEXT_FIELDS.items()
        if not any(f'{label}="{rows[0][field]}"' in key for key in scrape.series)
    ]
    for field, (metric, labels, scale, tolerance) in NUMERIC_FIELDS.items():
        expected = [value for row in rows if (value := parse_number(row[field])) is not None]
        if not expected:
            continue
        actual = round(scrape.get_value(metric, 'gpu="0"', *labels) / scale, 3)
        low, high = min(expected), max(expected)
        if not low - tolerance <= actual <= high + tolerance:
            mismatches.append(f"{field}: nvidia-smi {low} to {high}, {metric} {actual}")
    summary = f"{len(ALL_FIELDS) - len(mismatches)} of {len(ALL_FIELDS)} fields agree"
    return [summary, *mismatches, *compare_processes(scrape)]


def compare_processes(scrape: Scrape) -> list[str]:
    lines = []
    for pid, expected_mib in query_nvidia_smi("compute-apps", "pid,used_memory"):
        actual_mib = scrape.get_value("gpu_process_memory_used_bytes", f'pid="{pid}"') / MIB
        utilization = scrape.get_value("gpu_process_utilization_ratio", f'pid="{pid}"')
        lines.append(
            f"process {pid}: nvidia-smi {expected_mib} MiB,"
            f" exporter {actual_mib:.0f} MiB at utilization {utilization}"
        )
    return lines
