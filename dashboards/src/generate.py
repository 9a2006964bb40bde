"""Generates the dashboard JSON files: python3 dashboards/src/generate.py [OUTPUT_DIRECTORY]"""

import json
import sys
from pathlib import Path

import clocks
import fleet
import node
import usage


def main() -> None:
    output_directory = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    for module in (fleet, node, clocks, usage):
        output_path = output_directory / f"{module.__name__}.json"
        output_path.write_text(json.dumps(module.generate_dashboard(), indent=2) + "\n")


if __name__ == "__main__":
    main()
