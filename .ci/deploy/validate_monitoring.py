"""Validates the Prometheus Operator objects in the YAML files that the arguments name.

The models are generated from the operator's CRDs, and have their fields, enums and patterns.
"""

import sys
from pathlib import Path
from typing import Any

# .ci/checks/chart.sh installs these in an environment that mypy does not use.
import yaml  # type: ignore
from cloudcoil.models.prometheus_operator import v1  # type: ignore

EXPECTED_KINDS = {"PodMonitor", "PrometheusRule", "ServiceMonitor"}


def validate_manifest(manifest: dict[str, Any]) -> None:
    """Raises ValueError if `manifest` has an invalid value or an unknown field."""
    model = getattr(v1, manifest["kind"])
    model.model_validate(manifest, extra="forbid", by_alias=True, by_name=False)


def assert_unknown_field_is_rejected(pod_monitor: dict[str, Any]) -> None:
    pod_monitor["spec"]["podMetricsEndpoints"][0]["tlsConfig"] = {"caFile": "ca.crt"}
    try:
        validate_manifest(pod_monitor)
    except ValueError:
        return
    sys.exit("expected the PodMonitor model to reject tlsConfig.caFile")


def main() -> None:
    manifests = [
        manifest
        for path in sys.argv[1:]
        for manifest in yaml.safe_load_all(Path(path).read_text())
        if manifest and manifest["apiVersion"] == "monitoring.coreos.com/v1"
    ]
    manifests_by_kind = {manifest["kind"]: manifest for manifest in manifests}
    if manifests_by_kind.keys() != EXPECTED_KINDS:
        sys.exit(f"expected the kinds {sorted(EXPECTED_KINDS)}, found {sorted(manifests_by_kind)}")
    for manifest in manifests:
        validate_manifest(manifest)
    assert_unknown_field_is_rejected(manifests_by_kind["PodMonitor"])


if __name__ == "__main__":
    main()
