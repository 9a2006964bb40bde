"""Runs exporters side by side under loads of known timing, and reports their cost and accuracy."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import nvml
import workload
from exporters import Exporter, ExporterFactory, Scrape, sleep_until
from schedule import build_schedule

# The busy time and the period of each load, in seconds.
LOADS = {
    "steady": (1.0, 1.0),
    "0.05/0.1": (0.05, 0.1),
    "0.1/0.5": (0.1, 0.5),
    "0.3/1": (0.3, 1.0),
    "1.4/2": (1.4, 2.0),
    "2.5/5": (2.5, 5.0),
    "5/10": (5.0, 10.0),
    "idle": (0.0, 1.0),
}
# 5 s, less a tolerance for the wake-up latency of scrapes that are scheduled exactly 5 s apart.
MIN_ENERGY_SECONDS = 4.98
MAX_ENERGY_ERROR = 0.03
BUSY_WINDOW_SECONDS, BUSY_WINDOW_TOLERANCE = 60, 10
ANOMALY_PREFIXES = ("gpu_fault_info", "gpu_clock_last_drift", "gpuwarden_clock_planned_write")
LEGEND = """\
CPU: ms/s over the whole phase. A phase of whole minutes holds a whole number of periods of every
  schedule except `random`, whose cost depends on the scrape count printed beside it.
energy: worst error over all scrape pairs at least 5 s apart that end in the phase, against NVML's
  counter read after each scrape; then the pairs over 3%, and the largest error in joules. One
  update of that counter can fall between the two reads.
busy: worst error in points over the pairs 50 to 70 s apart that end in the phase.
clock: mean while busy between the phase's first and last scrape, against the driver's clock."""


@dataclass
class Sample:
    """The counters of one scrape, and the reference energy that was read directly after it."""

    scrape: Scrape
    timestamp: float
    reference_joules: float
    joules: float
    busy_seconds: float
    busy_cycles: float


SamplePair = tuple[Sample, Sample]


@dataclass
class Subject:
    """An exporter process with one of `schedule.PATTERNS`, and its measurements."""

    name: str
    pattern: str
    factory: ExporterFactory
    samples: list[Sample] = field(default_factory=list)
    scrape_errors: list[str] = field(default_factory=list)

    def record_sample(self, exporter: Exporter) -> None:
        try:
            scrape = exporter.scrape_metrics()
        except OSError as error:
            self.scrape_errors.append(repr(error))
            return
        reference_joules = nvml.read_energy_joules()
        metrics = ("gpu_energy_joules_total", "gpu_busy_seconds_total", "gpu_busy_cycles_total")
        counters = (scrape.get_value(metric, 'gpu="0"') for metric in metrics)
        self.samples.append(Sample(scrape, scrape.timestamp, reference_joules, *counters))


@dataclass
class Phase:
    """One load on CLOCK_MONOTONIC. `load_start` precedes `start` by the warm-up, if any."""

    load: str
    load_start: float
    start: float
    end: float

    def contains_sample(self, sample: Sample) -> bool:
        return self.load_start <= sample.timestamp < self.end


def run_comparison(
    subjects: Sequence[Subject], loads: Sequence[tuple[str, int]], warm_up_seconds: int, seed: int
) -> None:
    """Runs each (load, seconds) of `loads`, and prints a report after each.

    The warm-up extends the first load. It is excluded from the cost, but not from the accuracy.
    """
    total_seconds = sum(seconds for _, seconds in loads)
    patterns = [subject.pattern for subject in subjects]
    schedule = build_schedule(patterns, -warm_up_seconds, total_seconds, seed)
    load_plan = [[*LOADS[load], seconds] for load, seconds in loads]
    load_plan[0][2] += warm_up_seconds
    print(LEGEND, flush=True)
    nvml.read_energy_joules()
    with ExitStack() as stack:
        trace_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        exporters = [stack.enter_context(subject.factory()) for subject in subjects]
        process = stack.enter_context(workload.start_bursts(load_plan, trace_directory))
        load_start = time.monotonic()
        origin = start = load_start + warm_up_seconds

        def scrape_until(deadline: float) -> list[float]:
            """Runs the schedule up to `deadline`, and returns each exporter's CPU seconds then."""
            while schedule and origin + schedule[0][0] < deadline:
                offset, index = schedule.pop(0)
                sleep_until(origin + offset)
                subjects[index].record_sample(exporters[index])
            sleep_until(deadline)
            return [exporter.read_cpu_seconds() for exporter in exporters]

        start_cpu = scrape_until(start)
        for phase_number, (load, seconds) in enumerate(loads, 1):
            phase = Phase(load, load_start, start, start + seconds)
            end_cpu = scrape_until(phase.end)
            if process.poll() is not None:
                raise RuntimeError(f"the workload exited with status {process.returncode}")
            trace = workload.LoadTrace(trace_directory)
            totals = trace.sum_interval(phase.start, phase.end)
            print(
                f"\nload {load}, {seconds} s: busy {totals.busy_seconds / seconds:.1%}",
                f"at {format_reference_clocks(totals)}",
                flush=True,
            )
            for index, (subject, exporter) in enumerate(zip(subjects, exporters, strict=True)):
                if phase_number == len(loads) and not subject.samples:
                    # Collects the error counters of a subject that is never scraped.
                    subject.record_sample(exporter)
                cpu_cost = (end_cpu[index] - start_cpu[index]) / seconds * 1e3
                summary = f"CPU {cpu_cost:.2f}, peak {exporter.read_peak_megabytes():.1f} MB"
                print_report(subject, summary, phase, trace)
            start_cpu, load_start, start = end_cpu, phase.end, phase.end


def print_report(subject: Subject, summary: str, phase: Phase, trace: workload.LoadTrace) -> None:
    samples = subject.samples
    # Includes the last scrape before the phase, so that the first and last span whole periods.
    first_index = max(0, sum(sample.timestamp < phase.start for sample in samples) - 1)
    latencies = [
        sample.scrape.latency_seconds * 1e3
        for sample in samples
        if phase.start <= sample.timestamp < phase.end
    ]
    if latencies:
        summary += f", {len(latencies)} scrapes, median {statistics.median(latencies):.1f} ms"
    lines = [
        [f"{subject.name}: {summary}", format_health(subject, samples[first_index:])],
        [
            format_energy_error(samples, phase),
            format_power_range(samples, phase) if phase.load == "steady" else "",
        ],
        [format_busy_error(samples, phase, trace), format_mean_clock(samples, phase, trace)],
        [format_group_costs(samples[first_index:])],
    ]
    joined_lines = ("; ".join(filter(None, parts)) for parts in lines)
    print("\n    ".join(filter(None, joined_lines)), flush=True)


def divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def find_worst(errors: Iterable[float]) -> float:
    """Returns the error of the largest magnitude that is not NaN, or NaN if there is none."""
    return max((error for error in errors if not math.isnan(error)), key=abs, default=math.nan)


def format_reference_clocks(totals: workload.LoadTotals) -> str:
    driver_mhz = divide_or_nan(totals.driver_cycles / 1e6, totals.busy_seconds)
    counted_mhz = divide_or_nan(totals.counted_cycles / 1e6, totals.busy_seconds)
    return f"driver {driver_mhz:.0f}, counted {counted_mhz:.0f} MHz"


def format_health(subject: Subject, samples: Sequence[Sample]) -> str:
    parts = []
    if samples:
        last = samples[-1].scrape
        series_count = sum(key.startswith(("gpu_", "nvidia_")) for key in last.series)
        error_count = sum(last.select_series("gpuwarden_poll_errors_total").values())
        keys = {key for sample in samples for key in sample.scrape.series}
        anomalies = sorted(key for key in keys if key.startswith(ANOMALY_PREFIXES))
        parts += [f"{series_count} series", f"{error_count:.0f} poll errors"]
        parts.append(f"ANOMALIES {anomalies}" if anomalies else "no fault/drift/write")
        missing_count = sum(
            math.isnan(sample.joules + sample.busy_seconds + sample.busy_cycles)
            for sample in samples
        )
        if missing_count and any(key.startswith("gpuwarden_") for key in keys):
            parts.append(f"{missing_count} scrapes with MISSING COUNTERS")
    if subject.scrape_errors:
        parts.append(f"{len(subject.scrape_errors)} FAILED SCRAPES: {subject.scrape_errors[-1]}")
    return ", ".join(parts)


def format_group_costs(samples: Sequence[Sample]) -> str:
    if len(samples) < 2:
        return ""
    first, last = samples[0].scrape, samples[-1].scrape
    costs = {
        key.split('"')[1]: (total - first.series.get(key, 0)) / (last.timestamp - first.timestamp)
        for key, total in last.select_series("gpuwarden_poll_seconds_total").items()
    }
    return ", ".join(f"{group} {cost * 1e3:.3f}" for group, cost in costs.items() if cost)


def list_energy_pairs(samples: Sequence[Sample], phase: Phase) -> list[SamplePair]:
    """Returns the pairs at least 5 s apart that end in `phase`, ordered by end and then start."""
    valid_samples = [sample for sample in samples if not math.isnan(sample.joules)]
    return [
        (first, last)
        for last in filter(phase.contains_sample, valid_samples)
        for first in valid_samples
        if last.timestamp - first.timestamp >= MIN_ENERGY_SECONDS
    ]


def format_energy_error(samples: Sequence[Sample], phase: Phase) -> str:
    absolute_errors, relative_errors = [], []
    for first, last in list_energy_pairs(samples, phase):
        expected_joules = last.reference_joules - first.reference_joules
        absolute_errors.append(last.joules - first.joules - expected_joules)
        relative_errors.append(divide_or_nan(absolute_errors[-1], expected_joules))
    if not absolute_errors:
        return ""
    failure_count = sum(abs(error) > MAX_ENERGY_ERROR for error in relative_errors)
    return (
        f"energy {find_worst(relative_errors):+.1%}"
        f" ({failure_count}/{len(relative_errors)} over, {find_worst(absolute_errors):+.0f} J)"
    )


def format_power_range(samples: Sequence[Sample], phase: Phase) -> str:
    """Formats the range of rates from each scrape's latest predecessor at least 5 s earlier."""
    phase_samples = list(filter(phase.contains_sample, samples))
    pairs = {pair[1].timestamp: pair for pair in list_energy_pairs(phase_samples, phase)}.values()
    if not pairs:
        return ""
    rates = [
        (last.joules - first.joules) / (last.timestamp - first.timestamp) for first, last in pairs
    ]
    first, last = phase_samples[0], phase_samples[-1]
    true_watts = (last.reference_joules - first.reference_joules) / (
        last.timestamp - first.timestamp
    )
    return f"rate {min(rates):.0f} to {max(rates):.0f} W, true mean {true_watts:.0f}"


def format_busy_error(samples: Sequence[Sample], phase: Phase, trace: workload.LoadTrace) -> str:
    """Pairs each scrape in `phase` with the one that is nearest to a minute earlier."""
    errors = []
    for last in filter(phase.contains_sample, samples):
        target_time = last.timestamp - BUSY_WINDOW_SECONDS
        first = min(samples, key=lambda sample: abs(sample.timestamp - target_time))
        if abs(first.timestamp - target_time) <= BUSY_WINDOW_TOLERANCE:
            expected_seconds = trace.sum_interval(first.timestamp, last.timestamp).busy_seconds
            error_seconds = last.busy_seconds - first.busy_seconds - expected_seconds
            errors.append(error_seconds / (last.timestamp - first.timestamp) * 100)
    worst_error = find_worst(errors)
    return "" if math.isnan(worst_error) else f"busy {worst_error:+.1f} points"


def format_mean_clock(samples: Sequence[Sample], phase: Phase, trace: workload.LoadTrace) -> str:
    valid_samples = [
        sample
        for sample in filter(phase.contains_sample, samples)
        if not math.isnan(sample.busy_cycles)
    ]
    if len(valid_samples) < 2 or phase.load == "idle":
        return ""
    first, last = valid_samples[0], valid_samples[-1]
    totals = trace.sum_interval(first.timestamp, last.timestamp)
    hertz = divide_or_nan(
        last.busy_cycles - first.busy_cycles, last.busy_seconds - first.busy_seconds
    )
    error = divide_or_nan(hertz * totals.busy_seconds, totals.driver_cycles) - 1
    return f"clock {error:+.1%}: {hertz / 1e6:.0f}, {format_reference_clocks(totals)}"
