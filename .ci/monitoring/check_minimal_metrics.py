"""Checks that the minimal metric set is exactly what the alerts use, and that it stays small.

Usage: check_minimal_metrics.py <SCRAPE

SCRAPE is the demo's, with enforcement off.
"""

import re
import sys
import tomllib
from pathlib import Path

RULES_PATH = Path("deploy/rules/gpuwarden.rules.yaml")
CONFIG_PATH = Path("deploy/rules/minimal-metrics.toml")
MAX_SERIES_PER_GPU = 40
GPUS_PER_NODE = 8
# A real node also monitors the kernel log, which the demo does not.
KERNEL_LOG_SERIES_COUNT = 1


def main() -> None:
    included_names = set(tomllib.loads(CONFIG_PATH.read_text())["metrics"]["include"])
    # A name that ends in "_" is the prefix of a printf format, and does not match.
    used_names = set(re.findall(r"\bgpu(?:warden)?_\w*[a-z0-9]\b", RULES_PATH.read_text()))
    if missing_names := used_names - included_names:
        sys.exit(f"{RULES_PATH} uses metrics that {CONFIG_PATH} lacks: {sorted(missing_names)}")
    if unused_names := included_names - used_names:
        sys.exit(f"{CONFIG_PATH} has metrics that no alert uses: {sorted(unused_names)}")

    samples = re.findall(r"^(\w+)(\S*)", sys.stdin.read(), re.M)
    label_sets = [labels for name, labels in samples if name in included_names]
    # GPU 0 of the demo is a healthy H100 with one workload.
    gpu_series_count = sum('gpu="0"' in labels for labels in label_sets)
    node_series_count = sum('gpu="' not in labels for labels in label_sets)
    series_count = gpu_series_count + KERNEL_LOG_SERIES_COUNT + node_series_count / GPUS_PER_NODE
    message = f"the {len(used_names)} metrics of the alerts give {series_count:.1f} series per GPU"
    if not gpu_series_count or series_count > MAX_SERIES_PER_GPU:
        sys.exit(f"{message}, expected some for GPU 0 and at most {MAX_SERIES_PER_GPU}")
    print(message)


if __name__ == "__main__":
    main()
