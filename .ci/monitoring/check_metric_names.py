"""Fails if a file refers to a metric that the catalog does not declare.

Usage: check_metric_names.py FILE...

Tests use synthetic series, so they would otherwise still pass after a metric is renamed.
"""

import re
import sys
from fnmatch import filter as filter_by_pattern
from pathlib import Path

CATALOG_PATH = Path("crates/device/src/catalog.rs")
# Label values that match the pattern of a metric name.
LABEL_VALUES = {"gpu_reset"}


def main() -> None:
    declared_names = set(re.findall(r'(?:Gauge|Counter) "(\w+)"', CATALOG_PATH.read_text()))
    text = "\n".join(Path(path).read_text() for path in sys.argv[1:])
    # A name after a colon is part of a recording rule's name.
    used_names = set(re.findall(r"(?<![\w:])gpu(?:warden)?_(?:\w|%%s)+", text)) - LABEL_VALUES
    # An annotation builds a name with printf, so %%s matches any text.
    patterns = {name.replace("%%s", "*") for name in used_names}
    if unknown_names := {p for p in patterns if not filter_by_pattern(declared_names, p)}:
        sys.exit(f"metrics not declared in {CATALOG_PATH}: {', '.join(sorted(unknown_names))}")
    print(f"all {len(used_names)} referenced metrics are declared in {CATALOG_PATH}")


if __name__ == "__main__":
    main()
