# Tests GpuAllocatedIdle.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: a workload with GPUs that are idle for an hour has one alert, until it uses them
    interval: 1m
    input_series:
      # The job uses one of its three GPUs.
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x70}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 0x70}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", job_id="42"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="a2", job_id="42"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="2", uuid="a2", job_id="42"}', values: 0+0.3x70}
      # An idle pod shares a GPU with a busy one, and starts to work after 65 minutes.
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", namespace="ml", pod="notebook"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="3", uuid="a3", namespace="ml", pod="notebook"}', values: 0+30x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="3", uuid="a3", namespace="ml", pod="notebook"}', values: 0x65 30+30x4}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", namespace="ml", pod="server"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="3", uuid="a3", namespace="ml", pod="server"}', values: 0+30x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="3", uuid="a3", namespace="ml", pod="server"}', values: 0+30x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: GpuAllocatedIdle, exp_alerts: []}
      - eval_time: 61m
        alertname: GpuAllocatedIdle
        exp_alerts:
          - exp_labels: {severity: info, workload: job 42}
            exp_annotations:
              summary: job 42 has left 2 of its GPUs idle for an hour.
              runbook: docs/alerts.md#gpuallocatedidle
              runbook_url: docs/alerts.md#gpuallocatedidle
          - exp_labels: {severity: info, namespace: ml, workload: pod ml/notebook}
            exp_annotations:
              summary: pod ml/notebook has left 1 of its GPUs idle for an hour.
              runbook: docs/alerts.md#gpuallocatedidle
              runbook_url: docs/alerts.md#gpuallocatedidle
    promql_expr_test:
      - eval_time: 68m
        expr: count by (alertname, workload) (ALERTS)
        exp_samples:
          - {labels: '{alertname="GpuAllocatedIdle", workload="job 42"}', value: 1}

  - name: an idle allocation that is exempt, short, unmeasured or on a failed GPU does not fire, nor does light use
    interval: 1m
    input_series:
      - {series: 'namespace:idle_alert:exempt{namespace="serving"}', values: 1x70}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", namespace="serving", pod="standby"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", namespace="serving", pod="standby"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", namespace="serving", pod="standby"}', values: 0x70}
      # Two successive jobs of under an hour.
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="1"}', values: 1x54 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", job_id="1"}', values: 0+60x54 3240x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", job_id="1"}', values: 0x64 stale}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="2"}', values: _x55 1x15}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", job_id="2"}', values: _x55 0+60x15}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", job_id="2"}', values: _x55 0x15}
      # A GPU that does not measure its busy time.
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", job_id="3"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="a2", job_id="3"}', values: 0+60x70}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", job_id="4"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="3", uuid="a3", job_id="4"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="3", uuid="a3", job_id="4"}', values: 0x70}
      - {series: 'gpu_health_state{instance="a", gpu="3", uuid="a3", state="failed"}', values: 1x70}
      # 2% busy.
      - {series: 'gpu_allocation_info{instance="a", gpu="4", uuid="a4", job_id="5"}', values: 1x70}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="4", uuid="a4", job_id="5"}', values: 0+60x70}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="4", uuid="a4", job_id="5"}', values: 0+1.2x70}
    promql_expr_test:
      - {eval_time: 70m, expr: 'last_over_time(ALERTS{alertname="GpuAllocatedIdle"}[70m])', exp_samples: []}
