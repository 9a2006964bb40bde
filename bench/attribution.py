"""Compares per-job usage attribution, and the report of `gpuwarden run`, with reference values."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import nvml
import workload
from exporters import NO_KERNEL_LOG, sleep_until, start_gpuwarden

JOB_SECONDS = 58
# Each job's duty cycle, and its start offset within each second. A negative offset means random.
SCENARIOS = {
    "alternating": [(0.2, 0.0), (0.6, 0.3)],
    "overlapping at random": [(0.2, -1.0), (0.6, -1.0)],
}


def compare_jobs(binary: str) -> None:
    """Runs two processes, which a fake procfs assigns to separate Slurm jobs."""
    for name, job_parameters in SCENARIOS.items():
        with ExitStack() as stack:
            procfs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            jobs = []
            for job_id, (duty_cycle, offset) in enumerate(job_parameters):
                arguments = map(str, [duty_cycle, offset, JOB_SECONDS])
                job = stack.enter_context(workload.start_workload("job", *arguments))
                (procfs / str(job.pid)).mkdir()
                (procfs / f"{job.pid}/cgroup").write_text(f"0::/slurm/uid_1/job_{job_id}\n")
                jobs.append(job)
            time.sleep(1)
            exporter = stack.enter_context(start_gpuwarden(binary, GPUWARDEN_PROCFS=str(procfs)))
            for job in jobs:
                print(file=job.stdin, flush=True)
            start_time, start_cpu = time.monotonic(), exporter.read_cpu_seconds()
            for second in range(0, 61, 15):
                sleep_until(start_time + second)
                scrape = exporter.scrape_metrics()
            cpu_cost = (exporter.read_cpu_seconds() - start_cpu) / 60 * 1e3
            print(f"two jobs, {name}; CPU {cpu_cost:.2f} ms/s", flush=True)
            for job_id, job in enumerate(jobs):
                expected = float(job.stdout.readline()) if job.stdout else 0.0
                actual = scrape.get_value("gpu_workload_busy_seconds_total", f'job_id="{job_id}"')
                print(
                    f"  job {job_id}: busy {expected / JOB_SECONDS:.1%} by its own timing,",
                    f"attributed {actual / JOB_SECONDS:.1%}",
                    flush=True,
                )


def compare_run_energy(binary: str) -> None:
    """Runs `gpuwarden run` with no clock or power option, so that it writes nothing to the GPU."""
    with workload.start_workload("multiply"), tempfile.NamedTemporaryFile() as report_file:
        time.sleep(1)
        start_joules = nvml.read_energy_joules()
        arguments = ["--config=/dev/null", "run", "--json", report_file.name, "--", "sleep", "10"]
        subprocess.run([binary, *arguments], env=os.environ | NO_KERNEL_LOG, check=True)
        expected_joules = nvml.read_energy_joules() - start_joules
        actual_joules = json.load(report_file)["gpus"][0]["energy_joules"]
    print(f"run: {actual_joules:.0f} J, NVML counter delta {expected_joules:.0f} J", flush=True)
