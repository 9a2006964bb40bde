# Alert overrides. tuned-alerts.jq applies the same overrides to compute the expected rules.
prometheusRule:
  enabled: true
  runbookBaseUrl: https://wiki.example/gpu/
  alerts:
    GpuwardenDown: {enabled: false}
    GpuClockDrift:
      expr: gpu_clock_drifted > 0
      for: 1h
      labels: {severity: info, team: gpu}
      annotations: {owner: "The team of {{ $labels.instance }}"}
