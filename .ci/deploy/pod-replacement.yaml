# A promtool test of the chart's rules. The old pod's failed scrape at 20m marks the series stale.
rule_files: [chart-rules.json]
evaluation_interval: 30s
tests:
  - name: a firing alert survives a pod replacement, and resolves when its cause ends
    interval: 30s
    input_series:
      - {series: 'gpu_clock_drifted{instance="a", gpu="0", uuid="a0"}', values: 1x39 stale 1x9 0x10}
    promql_expr_test:
      - eval_time: 21m
        expr: count(ALERTS{alertname="GpuClockDrift", alertstate="firing"})
        exp_samples: [{labels: '{}', value: 1}]
      - eval_time: 28m
        expr: ALERTS{alertname="GpuClockDrift"}
        exp_samples: []
