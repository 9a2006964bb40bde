"""GPU workloads. Each runs in a subprocess, with this file as its script."""

import ctypes
import importlib
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import nvml
from cycles import CycleCounter

STALL_THRESHOLD_SECONDS = 0.002
# The driver updates its clock every 100 ms, with a value that matches the cycles of 10 ms earlier.
CLOCK_LAG_SECONDS = 0.06
# One line per batch: midpoint on CLOCK_MONOTONIC, duration in seconds, counted cycles.
BATCHES_FILE = "batches"
# One line per reading: time on CLOCK_MONOTONIC less the lag, SM clock in MHz.
CLOCKS_FILE = "clocks"


class LoadTotals(NamedTuple):
    """Busy time, and its cycles by the driver's clock and by the counter of one SM."""

    busy_seconds: float
    driver_cycles: float
    counted_cycles: float


class LoadTrace:
    """The cumulative totals that `run_bursts` has written to `trace_directory` so far."""

    def __init__(self, trace_directory: Path) -> None:
        clock_rows = read_rows(trace_directory / CLOCKS_FILE)
        clock_times = [timestamp for timestamp, _ in clock_rows]
        self.timestamps: list[float] = []
        self.totals = [(0.0, 0.0, 0.0)]
        for timestamp, seconds, cycles in read_rows(trace_directory / BATCHES_FILE):
            _, clock_mhz = clock_rows[min(bisect(clock_times, timestamp), len(clock_rows) - 1)]
            busy, driver, counted = self.totals[-1]
            self.timestamps.append(timestamp)
            self.totals.append(
                (busy + seconds, driver + seconds * clock_mhz * 1e6, counted + cycles)
            )

    def sum_interval(self, start_time: float, end_time: float) -> LoadTotals:
        first, last = (
            self.totals[bisect(self.timestamps, bound)] for bound in (start_time, end_time)
        )
        return LoadTotals(*(after - before for before, after in zip(first, last, strict=True)))


def read_rows(path: Path) -> list[tuple[float, ...]]:
    """Parses the complete lines of a file that another process is appending to."""
    return [tuple(map(float, line.split())) for line in path.read_text().split("\n")[:-1]]


@contextmanager
def start_workload(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    """Runs this file with `arguments`, waits until it is ready, and kills it on exit."""
    command = [sys.executable, __file__, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            if process.stdout is None or not process.stdout.readline():
                raise RuntimeError(f"workload {arguments[0]} exited before it was ready")
            yield process
        finally:
            process.kill()


def start_bursts(
    phases: list[list[float]], trace_directory: Path
) -> AbstractContextManager[subprocess.Popen[str]]:
    return start_workload("bursts", json.dumps(phases), str(trace_directory))


def multiply_matrices() -> None:
    torch = importlib.import_module("torch")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    torch.mm(matrix, matrix)
    print("ready", flush=True)
    while True:
        for _ in range(50):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()


def sample_clock(path: Path) -> None:
    """Appends the driver's SM clock to `path` every 10 ms."""
    with path.open("w", buffering=1) as file:
        while True:
            clock_mhz = nvml.read_sm_clock_mhz()
            file.write(f"{time.monotonic() - CLOCK_LAG_SECONDS:.4f} {clock_mhz}\n")
            time.sleep(0.01)


def run_bursts(phases: list[list[float]], trace_directory: Path) -> None:
    """Runs each [busy time, period, duration] of `phases`, in seconds, and records a trace."""
    torch = importlib.import_module("torch")
    threading.Thread(target=sample_clock, args=[trace_directory / CLOCKS_FILE], daemon=True).start()
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    torch.mm(matrix, matrix)
    counter = CycleCounter()
    torch.cuda.synchronize()
    with (trace_directory / BATCHES_FILE).open("w", buffering=1) as file:
        print("ready", flush=True)
        phase_start = time.monotonic()
        for busy_seconds, period, duration in phases:
            phase_end = phase_start + duration
            while (batch_start := time.monotonic()) < phase_end:
                period_offset = (batch_start - phase_start) % period
                if period_offset >= busy_seconds:
                    time.sleep(min(period - period_offset, phase_end - batch_start))
                    continue
                counter.start_timing()
                for _ in range(4):
                    torch.mm(matrix, matrix)
                seconds, cycles = counter.stop_timing()
                file.write(f"{batch_start + seconds / 2:.4f} {seconds} {cycles}\n")
            phase_start = phase_end
    # The parent treats an exit as a failure.
    sys.stdin.readline()


def run_job(duty_cycle: float, offset: float, seconds: float) -> None:
    """Is busy for `duty_cycle` of each second from `offset`, or at random times if `offset` < 0.

    Starts after a line on stdin. Prints the seconds that its work would take without contention.
    """
    torch = importlib.import_module("torch")
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def run_batch() -> float:
        start_time = time.monotonic()
        for _ in range(25):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()
        return time.monotonic() - start_time

    batch_seconds = statistics.median(run_batch() for _ in range(200))
    print("ready", flush=True)
    sys.stdin.readline()
    end_time, busy_seconds = time.monotonic() + seconds, 0.0
    while time.monotonic() < end_time:
        if offset < 0:
            batch_count = random.randint(10, 60)
            for _ in range(batch_count):
                run_batch()
            busy_seconds += batch_count * batch_seconds
            time.sleep(random.uniform(0, 70 * batch_seconds * (1 - duty_cycle) / duty_cycle))
        elif (time.monotonic() - offset) % 1 < duty_cycle:
            busy_seconds += run_batch()
        else:
            time.sleep(0.002)
    print(busy_seconds, flush=True)
    sys.stdin.readline()


def run_allocation_loop(seconds: float) -> None:
    """Allocates and frees 2 MiB in a loop, with the driver calls under cudaMalloc and cudaFree."""
    cuda = ctypes.CDLL("libcuda.so.1")
    context, memory = ctypes.c_void_p(), ctypes.c_uint64()
    if code := (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
    ):
        raise RuntimeError(f"cannot create a CUDA context on device 0: error {code}")
    print("ready", flush=True)
    durations = []
    end_time = time.perf_counter() + seconds
    while (start_time := time.perf_counter()) < end_time:
        if code := cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(2 << 20)):
            raise RuntimeError(f"cuMemAlloc_v2 returned {code}")
        cuda.cuMemFree_v2(memory)
        durations.append(time.perf_counter() - start_time)
    stalls = [duration for duration in durations if duration > STALL_THRESHOLD_SECONDS]
    print(
        f"{len(durations) / seconds:.0f} iterations/s, {len(stalls)} stalls over 2 ms,",
        f"stalled {sum(stalls) / seconds * 1e3:.2f} ms/s, longest {max(durations) * 1e3:.1f} ms",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1] == "multiply":
        multiply_matrices()
    elif sys.argv[1] == "bursts":
        run_bursts(json.loads(sys.argv[2]), Path(sys.argv[3]))
    elif sys.argv[1] == "job":
        run_job(*map(float, sys.argv[2:5]))
    else:
        run_allocation_loop(float(sys.argv[2]))
