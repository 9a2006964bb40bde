# Tests GpuJobStraggler. Cycles per minute are 60 times the clock in Hz. The clocks, power and tensor work of healthy
# GPUs are those measured on an H100 and an H200.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: a GPU at 1190 MHz beside 1400 MHz is named with its job
    interval: 1m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="a0"}', values: 0+84000e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="a0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="a0"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+32.4x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="a1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="a1"}', values: 0+84600e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="a1"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="a1"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+32.4x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="42"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="a2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="a2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="a2"}', values: 0+83700e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="2", uuid="a2"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="2", uuid="a2"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="2", uuid="a2"}', values: 0+32.4x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", job_id="42"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="a3", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="a3"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="a3"}', values: 0+71400e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="3", uuid="a3"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="3", uuid="a3"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="3", uuid="a3"}', values: 0+32.4x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", job_id="42"}', values: 1x25}
      # The same clock, in another job.
      - {series: 'gpu_info{instance="b", gpu="0", uuid="b0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="0", uuid="b0"}', values: 0+71400e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="0", uuid="b0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="0", uuid="b0"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", job_id="43"}', values: 1x25}
    alert_rule_test:
      - {eval_time: 19m, alertname: GpuJobStraggler, exp_alerts: []}
      - eval_time: 22m
        alertname: GpuJobStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "3", uuid: a3, name: H100, workload: job 42}
            exp_annotations:
              summary: GPU 3 on a runs at 85% of the clock of the other GPUs of job 42.
              runbook: docs/alerts.md#gpujobstraggler
              runbook_url: docs/alerts.md#gpujobstraggler
    promql_expr_test:
      - eval_time: 25m
        expr: group by (alertname, uuid, workload) (ALERTS{alertname="GpuJobStraggler", alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStraggler", uuid="a3", workload="job 42"}', value: 1}

  - name: a leftover power limit, a held lock and a thermal fault each fire in a job with two GPUs
    interval: 1m
    input_series:
      # The limit is the cause, although this GPU also has more tensor work.
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="a0"}', values: 0+84000e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="a0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="a0"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+18.0x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="a1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="a1"}', values: 0+54000e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="a1"}', values: 348x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="a1"}', values: 350x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+24.0x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="1"}', values: 1x25}
      # Locked at exactly 90%.
      - {series: 'gpu_info{instance="a", gpu="2", uuid="a2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="a2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="a2"}', values: 0+84000e6x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", job_id="2"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="a3", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="a3"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="a3"}', values: 0+75600e6x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", job_id="2"}', values: 1x25}
      - {series: 'gpu_clock_applied_hertz{instance="a", gpu="3", uuid="a3", clock="sm"}', values: 1260e6x25}
      - {series: 'gpuwarden_enforcement_state{instance="a", gpu="3", uuid="a3", state="held"}', values: 1x25}
      # Overheated.
      - {series: 'gpu_info{instance="a", gpu="4", uuid="a4", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="4", uuid="a4"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="4", uuid="a4"}', values: 0+84000e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="4", uuid="a4"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="4", uuid="a4"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="4", uuid="a4", job_id="3"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="5", uuid="a5", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="5", uuid="a5"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="5", uuid="a5"}', values: 0+66000e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="5", uuid="a5"}', values: 520x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="5", uuid="a5"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="5", uuid="a5", job_id="3"}', values: 1x25}
      - {series: 'gpu_health_state{instance="a", gpu="5", uuid="a5", state="degraded"}', values: 1x25}
      - {series: 'gpu_fault_info{instance="a", gpu="5", uuid="a5", fault="thermal_slowdown", severity="degraded"}', values: 1x25}
    promql_expr_test:
      - eval_time: 25m
        expr: group by (alertname, uuid, workload) (ALERTS{alertname="GpuJobStraggler", alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStraggler", uuid="a1", workload="job 1"}', value: 1}
          - {labels: '{alertname="GpuJobStraggler", uuid="a3", workload="job 2"}', value: 1}
          - {labels: '{alertname="GpuJobStraggler", uuid="a5", workload="job 3"}', value: 1}

  - name: pods that differ only in a numeric suffix are one workload, of which half can be slow
    interval: 1m
    input_series:
      # These GPUs wait for the slow node, so their power is below the limit.
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="a0"}', values: 0+118800e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="a0"}', values: 450x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="a0"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", namespace="ml", pod="worker-0"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="a1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="a1"}', values: 0+118800e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="a1"}', values: 450x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="a1"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", namespace="ml", pod="worker-0"}', values: 1x25}
      - {series: 'gpu_info{instance="b", gpu="0", uuid="b0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="0", uuid="b0"}', values: 0+72000e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="0", uuid="b0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="0", uuid="b0"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", namespace="ml", pod="worker-10"}', values: 1x25}
      - {series: 'gpu_info{instance="b", gpu="1", uuid="b1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="1", uuid="b1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="1", uuid="b1"}', values: 0+72000e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="1", uuid="b1"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="1", uuid="b1"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", namespace="ml", pod="worker-10"}', values: 1x25}
      # Another namespace.
      - {series: 'gpu_info{instance="b", gpu="2", uuid="b2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="2", uuid="b2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="2", uuid="b2"}', values: 0+72000e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="2", uuid="b2"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="2", uuid="b2"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="2", uuid="b2", namespace="other", pod="worker-2"}', values: 1x25}
      # Shared by two pods.
      - {series: 'gpu_info{instance="b", gpu="3", uuid="b3", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="3", uuid="b3"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="3", uuid="b3"}', values: 0+72000e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="3", uuid="b3"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="3", uuid="b3"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="3", uuid="b3", namespace="ml", pod="worker-3"}', values: 1x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="3", uuid="b3", namespace="ml", pod="worker-4"}', values: 1x25}
      # Another model.
      - {series: 'gpu_info{instance="b", gpu="4", uuid="b4", name="L4"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="4", uuid="b4"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="4", uuid="b4"}', values: 0+72000e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="4", uuid="b4"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="4", uuid="b4"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="4", uuid="b4", namespace="ml", pod="worker-5"}', values: 1x25}
    promql_expr_test:
      - eval_time: 25m
        expr: group by (alertname, uuid, workload) (ALERTS{alertname="GpuJobStraggler", alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStraggler", uuid="b0", workload="pod ml/worker"}', value: 1}
          - {labels: '{alertname="GpuJobStraggler", uuid="b1", workload="pod ml/worker"}', value: 1}

  - name: a container is a workload on its own node only
    interval: 1m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="a0"}', values: 0+84000e6x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", container="train"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="a1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="a1"}', values: 0+71400e6x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", container="train"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="a2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="a2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="a2"}', values: 0+71400e6x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", container="other"}', values: 1x25}
      - {series: 'gpu_info{instance="b", gpu="0", uuid="b0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="0", uuid="b0"}', values: 0+71400e6x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", container="train"}', values: 1x25}
    promql_expr_test:
      - eval_time: 25m
        expr: group by (alertname, uuid, workload) (ALERTS{alertname="GpuJobStraggler", alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuJobStraggler", uuid="a1", workload="container train on a"}', value: 1}

  - name: healthy variation and heavier work are never pending
    interval: 1m
    input_series:
      # The same work on different cards, up to 9% below the median.
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="a0"}', values: 0+92040e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="0", uuid="a0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="0", uuid="a0"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="1"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="a1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="a1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="a1"}', values: 0+88020e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="1", uuid="a1"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="1", uuid="a1"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", job_id="1"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="a2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="a2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="a2"}', values: 0+84720e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="2", uuid="a2"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="2", uuid="a2"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", job_id="1"}', values: 1x25}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="a3", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="a3"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="a3"}', values: 0+80400e6x25}
      - {series: 'gpu_power_watts{instance="a", gpu="3", uuid="a3"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="a", gpu="3", uuid="a3"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", job_id="1"}', values: 1x25}
      # A matrix product beside decoding, with no profiling counters.
      - {series: 'gpu_info{instance="b", gpu="0", uuid="b0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="0", uuid="b0"}', values: 0+118800e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="0", uuid="b0"}', values: 270x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="0", uuid="b0"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", job_id="2"}', values: 1x25}
      - {series: 'gpu_info{instance="b", gpu="1", uuid="b1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="1", uuid="b1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="1", uuid="b1"}', values: 0+118800e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="1", uuid="b1"}', values: 270x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="1", uuid="b1"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", job_id="2"}', values: 1x25}
      - {series: 'gpu_info{instance="b", gpu="2", uuid="b2", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="2", uuid="b2"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="2", uuid="b2"}', values: 0+83700e6x25}
      - {series: 'gpu_power_watts{instance="b", gpu="2", uuid="b2"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="b", gpu="2", uuid="b2"}', values: 700x25}
      - {series: 'gpu_allocation_info{instance="b", gpu="2", uuid="b2", job_id="2"}', values: 1x25}
      # A matrix product beside integer work.
      - {series: 'gpu_info{instance="c", gpu="0", uuid="c0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="c", gpu="0", uuid="c0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="c", gpu="0", uuid="c0"}', values: 0+118800e6x25}
      - {series: 'gpu_power_watts{instance="c", gpu="0", uuid="c0"}', values: 497x25}
      - {series: 'gpu_power_limit_watts{instance="c", gpu="0", uuid="c0"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="c", gpu="0", uuid="c0"}', values: 0+0x25}
      - {series: 'gpu_allocation_info{instance="c", gpu="0", uuid="c0", job_id="3"}', values: 1x25}
      - {series: 'gpu_info{instance="c", gpu="1", uuid="c1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="c", gpu="1", uuid="c1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="c", gpu="1", uuid="c1"}', values: 0+83700e6x25}
      - {series: 'gpu_power_watts{instance="c", gpu="1", uuid="c1"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="c", gpu="1", uuid="c1"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="c", gpu="1", uuid="c1"}', values: 0+37.8x25}
      - {series: 'gpu_allocation_info{instance="c", gpu="1", uuid="c1", job_id="3"}', values: 1x25}
      # Large and small matrix products, both at the power limit.
      - {series: 'gpu_info{instance="d", gpu="0", uuid="d0", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="d", gpu="0", uuid="d0"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="d", gpu="0", uuid="d0"}', values: 0+94260e6x25}
      - {series: 'gpu_power_watts{instance="d", gpu="0", uuid="d0"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="d", gpu="0", uuid="d0"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="d", gpu="0", uuid="d0"}', values: 0+34.98x25}
      - {series: 'gpu_allocation_info{instance="d", gpu="0", uuid="d0", job_id="4"}', values: 1x25}
      - {series: 'gpu_info{instance="d", gpu="1", uuid="d1", name="H100"}', values: 1x25}
      - {series: 'gpu_busy_seconds_total{instance="d", gpu="1", uuid="d1"}', values: 0+60x25}
      - {series: 'gpu_busy_cycles_total{instance="d", gpu="1", uuid="d1"}', values: 0+83700e6x25}
      - {series: 'gpu_power_watts{instance="d", gpu="1", uuid="d1"}', values: 698x25}
      - {series: 'gpu_power_limit_watts{instance="d", gpu="1", uuid="d1"}', values: 700x25}
      - {series: 'gpu_tensor_peak_seconds_total{instance="d", gpu="1", uuid="d1"}', values: 0+37.92x25}
      - {series: 'gpu_allocation_info{instance="d", gpu="1", uuid="d1", job_id="4"}', values: 1x25}
    promql_expr_test:
      - eval_time: 25m
        expr: group by (alertname, uuid, workload) (last_over_time(ALERTS{alertname="GpuJobStraggler"}[25m]))
        exp_samples: []
