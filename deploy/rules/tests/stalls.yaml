# Tests GpuJobStalled. Each hang starts after 5 minutes.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: a job whose GPUs wait for an idle rank on another node
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0x5 60+60x14}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 0x5 60+60x14}
      - {series: 'gpu_allocation_info{instance="b", gpu="3", uuid="b3", job_id="42"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="3", uuid="b3", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="3", uuid="b3", job_id="42"}', values: 0+60x5 300x14}
      - {series: 'gpu_workload_stalled_seconds_total{instance="b", gpu="3", uuid="b3", job_id="42"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuJobStalled, exp_alerts: []}
      - eval_time: 11m
        alertname: GpuJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, workload: job 42}
            exp_annotations:
              summary: job 42 has stalled on 2 of its GPUs, and none is working.
              description: "Not stalled, and so the likely cause: GPU 3 on b."
              runbook: docs/alerts.md#gpujobstalled
              runbook_url: docs/alerts.md#gpujobstalled
    promql_expr_test:
      - eval_time: 11m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStalled"}', value: 1}

  - name: only pods that all stall and are not exempt fire
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", namespace="ml", pod="worker-0"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", namespace="ml", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", namespace="ml", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", namespace="ml", pod="worker-0"}', values: 0x5 60+60x14}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", namespace="ml", pod="worker-1"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="0", uuid="b0", namespace="ml", pod="worker-1"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="0", uuid="b0", namespace="ml", pod="worker-1"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="b", gpu="0", uuid="b0", namespace="ml", pod="worker-1"}', values: 0x5 60+60x14}
      # One GPU waits while another works.
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", namespace="pipeline", pod="worker-0"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", namespace="pipeline", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", namespace="pipeline", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="1", uuid="a1", namespace="pipeline", pod="worker-0"}', values: 0x5 60+60x14}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", namespace="pipeline", pod="worker-1"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="1", uuid="b1", namespace="pipeline", pod="worker-1"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="1", uuid="b1", namespace="pipeline", pod="worker-1"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="b", gpu="1", uuid="b1", namespace="pipeline", pod="worker-1"}', values: 0x20}
      - {series: 'namespace:stall_alert:exempt{namespace="serving"}', values: 1x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", namespace="serving", pod="worker-0"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="a2", namespace="serving", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="2", uuid="a2", namespace="serving", pod="worker-0"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="2", uuid="a2", namespace="serving", pod="worker-0"}', values: 0x5 60+60x14}
    alert_rule_test:
      - eval_time: 11m
        alertname: GpuJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, workload: pod ml/worker}
            exp_annotations:
              summary: pod ml/worker has stalled on 2 of its GPUs, and none is working.
              description: "No GPU differs from the others."
              runbook: docs/alerts.md#gpujobstalled
              runbook_url: docs/alerts.md#gpujobstalled

  - name: a successor on the GPU and a job with a working GPU that has no counters do not fire
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 1x4 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 0+60x4 240x15}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 0+60x4 240x15}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 0+60x4 240x15}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="2"}', values: _x5 1x15}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", job_id="2"}', values: _x5 0+60x15}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", job_id="2"}', values: _x5 0x15}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", job_id="2"}', values: _x5 0x15}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="3"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", job_id="3"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", job_id="3"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="1", uuid="a1", job_id="3"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", job_id="3"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="1", uuid="b1", job_id="3"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="1", uuid="b1", job_id="3"}', values: 0+60x20}
    promql_expr_test:
      - eval_time: 15m
        expr: count by (workload) (last_over_time(ALERTS{alertname="GpuJobStalled"}[15m]))
        exp_samples:
          - {labels: '{workload="job 1"}', value: 2}

  - name: a stalled container fires while another container works
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", container="hung"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", container="hung"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", container="hung"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", container="hung"}', values: 0x5 60+60x14}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", container="working"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", container="working"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", container="working"}', values: 0+60x20}
    promql_expr_test:
      - eval_time: 11m
        expr: count by (alertname, workload) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStalled", workload="container hung on a"}', value: 1}
