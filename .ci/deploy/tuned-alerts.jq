# Computes the expected rules: the default rules with the overrides in alert-values.yaml.
del(.groups[].rules[] | select(.alert == "GpuwardenDown"))
| (.groups[].rules[] | select(.alert).annotations.runbook_url) |= "https://wiki.example/gpu/" + ltrimstr("docs/")
| (.groups[].rules[] | select(.alert == "GpuClockDrift")) |= . * {
    expr: "gpu_clock_drifted > 0",
    for: "1h",
    labels: {severity: "info", team: "gpu"},
    annotations: {owner: "The team of {{ $labels.instance }}"}
  }
