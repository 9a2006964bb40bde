# Tests the usage totals at a scrape interval of 60 s. Each expected value is the exact usage, mostly in seconds
# or joules, except where a comment gives the loss.
rule_files: [../gpuwarden.usage.rules.yaml]
evaluation_interval: 1m
tests:
  - name: short jobs are counted exactly, where increase() reads high
    interval: 1m
    input_series:
      # 40 s between two scrapes.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", job_id="1", user="ann", account="physics"}', values: _ 0 40x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", uuid="g0", job_id="1", user="ann", account="physics"}', values: _ 0 30x9 stale}
      - {series: 'gpu_workload_energy_joules_total{instance="a", uuid="g0", job_id="1", user="ann", account="physics"}', values: _ 0 18000x9 stale}
      # 150 s.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", job_id="2", user="ann", account="physics"}', values: _x3 0 80 140 150x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", uuid="g0", job_id="2", user="ann", account="physics"}', values: _x3 0 40 70 75x9 stale}
      - {series: 'gpu_workload_energy_joules_total{instance="a", uuid="g0", job_id="2", user="ann", account="physics"}', values: _x3 0 32000 50000 54000x9 stale}
    promql_expr_test:
      - eval_time: 30m
        expr: round(3600 * sum by (user, account) (sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{user="ann", account="physics"}', value: 190}
      - eval_time: 30m
        expr: round(3600 * sum by (user) (sum_over_time(owner:gpu_busy_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{user="ann"}', value: 105}
      - eval_time: 30m
        expr: round(3.6e6 * sum(sum_over_time(owner:gpu_energy_kwh:increase1m[1d])))
        exp_samples:
          - {labels: '{}', value: 72000}
      - eval_time: 30m
        expr: sum(increase(gpu_workload_allocated_seconds_total[1d])) / 190 > bool 1.04
        exp_samples:
          - {labels: '{}', value: 1}

  - name: a scrape gap loses nothing
    interval: 1m
    input_series:
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", namespace="spans-gap", pod="p"}', values: 0+60x5 stale _x19 1560+60x4 1800x9 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g1", namespace="starts-in-gap", pod="p"}', values: _x26 400+60x4 640x9 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g2", namespace="within-gap", pod="p"}', values: _x26 40x4 stale}
    promql_expr_test:
      - eval_time: 50m
        expr: round(3600 * sum by (namespace) (sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{namespace="spans-gap"}', value: 1800}
          - {labels: '{namespace="starts-in-gap"}', value: 640}
          - {labels: '{namespace="within-gap"}', value: 40}

  - name: a restart of the exporter with other target labels counts nothing twice
    interval: 1m
    input_series:
      # The two exporters overlap, and the old series has no staleness marker.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", exporter_pod="old", uuid="g0", namespace="overlap", pod="p"}', values: 0+60x10}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", exporter_pod="new", uuid="g0", namespace="overlap", pod="p"}', values: _x9 540+60x11 1200x9 stale}
      - {series: 'gpu_workload_labels_info{instance="a", exporter_pod="old", namespace="overlap", pod="p", label_team="vision"}', values: 1x10}
      - {series: 'gpu_workload_labels_info{instance="b", exporter_pod="new", namespace="overlap", pod="p", label_team="vision"}', values: _x9 1x21 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g1", namespace="gap", pod="p"}', values: 0+60x10 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", uuid="g1", namespace="gap", pod="p"}', values: _x13 780+60x7 1200x9 stale}
    promql_expr_test:
      - eval_time: 40m
        expr: round(3600 * sum by (namespace, label_team) (sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{namespace="overlap", label_team="vision"}', value: 1200}
          - {labels: '{namespace="gap"}', value: 1200}

  - name: a counter that is reset is counted from zero
    interval: 1m
    input_series:
      # A requeued job, whose first series has expired.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", job_id="1", user="requeued"}', values: 0 60 100x9 stale _x10 0 60 120 130x9 stale}
      # The exporter loses its state 20 s after a scrape. Those 20 s of 3,600 are lost.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g1", job_id="2", user="reset"}', values: 0+60x30 40+60x29 1780x9 stale}
    promql_expr_test:
      - eval_time: 75m
        expr: round(3600 * sum by (user) (sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{user="requeued"}', value: 230}
          - {labels: '{user="reset"}', value: 3580}

  - name: GPUs that have no UUID are told apart by their node
    interval: 1m
    input_series:
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="pci-0000:18:00.0", job_id="1"}', values: 0 60x9 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", uuid="pci-0000:18:00.0", job_id="1"}', values: 0 60x9 stale}
    promql_expr_test:
      - eval_time: 15m
        expr: round(3600 * sum(sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{}', value: 120}

  - name: the past usage of an old workload is not charged when the rules are first loaded
    interval: 1m
    input_series:
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", job_id="1"}', values: 86400+60x10}
    promql_expr_test:
      - eval_time: 10m
        expr: round(3600 * sum(sum_over_time(owner:gpu_hours:increase1m[1d])), 0.01)
        exp_samples:
          - {labels: '{}', value: 600}

  - name: the previous day's totals end at midnight, and keep the labels of a deleted pod
    interval: 1m
    input_series:
      # From 23:50 to 00:20.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", uuid="g0", namespace="ml", pod="train"}', values: _x1430 0+60x30 1800x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", uuid="g0", namespace="ml", pod="train"}', values: _x1430 0+30x30 900x9 stale}
      - {series: 'gpu_workload_energy_joules_total{instance="a", uuid="g0", namespace="ml", pod="train"}', values: _x1430 0+36000x30 1080000x9 stale}
      - {series: 'gpu_workload_labels_info{instance="a", namespace="ml", pod="train", label_team="vision"}', values: _x1430 1x40 stale}
    promql_expr_test:
      - eval_time: 25h
        expr: round(3600 * owner:gpu_hours:previous_day, 0.01)
        exp_samples:
          - {labels: '{namespace="ml", label_team="vision"}', value: 600}
      - eval_time: 25h
        expr: round(3600 * owner:gpu_busy_hours:previous_day, 0.01)
        exp_samples:
          - {labels: '{namespace="ml", label_team="vision"}', value: 300}
      - eval_time: 25h
        expr: round(owner:gpu_energy_kwh:previous_day, 0.001)
        exp_samples:
          - {labels: '{namespace="ml", label_team="vision"}', value: 0.1}
      - eval_time: 25h
        expr: round(3600 * sum by (label_team) (sum_over_time(owner:gpu_hours:increase1m[30d])), 0.01)
        exp_samples:
          - {labels: '{label_team="vision"}', value: 1800}
