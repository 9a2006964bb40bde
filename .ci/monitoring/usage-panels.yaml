# Tests the usage that panels attribute to each workload, on synthetic series with a 1 h time range.
# panel_rules.py records each query that is referenced here as the metric `panel`, with $workload set to job
# 42 and the pods worker-*.
rule_files: [set by .ci/checks/dashboards.sh]
evaluation_interval: 1m
tests:
  - name: attributed and unallocated usage sum to the GPU totals
    interval: 1m
    input_series:
      # A GPU that draws 500 W, shared by a busy pod and an idle one.
      - {series: 'gpu_utilization_ratio{instance="a", gpu="0", uuid="g0"}', values: 0.8x60}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="serving", pod="busy"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="g0", namespace="serving", pod="busy"}', values: 0+30x60}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="g0", namespace="serving", pod="busy"}', values: 0+48x60}
      - {series: 'gpu_workload_energy_joules_total{instance="a", gpu="0", uuid="g0", namespace="serving", pod="busy"}', values: 0+27000x60}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="notebooks", pod="idle"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="g0", namespace="notebooks", pod="idle"}', values: 0+30x60}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="g0", namespace="notebooks", pod="idle"}', values: 0x60}
      - {series: 'gpu_workload_energy_joules_total{instance="a", gpu="0", uuid="g0", namespace="notebooks", pod="idle"}', values: 0+3000x60}
      # A job with 40% utilization on one GPU and 0% on the other.
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="g1", job_id="42", user="ann", account="physics"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="g1", job_id="42", user="ann", account="physics"}', values: 0+60x60}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="g1", job_id="42", user="ann", account="physics"}', values: 0+24x60}
      - {series: 'gpu_workload_energy_joules_total{instance="a", gpu="1", uuid="g1", job_id="42", user="ann", account="physics"}', values: 0+18000x60}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="g2", job_id="42", user="ann", account="physics"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="g2", job_id="42", user="ann", account="physics"}', values: 0+60x60}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="2", uuid="g2", job_id="42", user="ann", account="physics"}', values: 0x60}
      - {series: 'gpu_workload_energy_joules_total{instance="a", gpu="2", uuid="g2", job_id="42", user="ann", account="physics"}', values: 0+6000x60}
      - {series: 'gpu_unallocated_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0x60}
      - {series: 'gpu_unallocated_busy_seconds_total{instance="a", gpu="1", uuid="g1"}', values: 0x60}
      - {series: 'gpu_unallocated_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0x60}
      # A 25% allocation of a GPU that reports neither utilization nor energy.
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="g3", namespace="serving", pod="slice"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="3", uuid="g3", namespace="serving", pod="slice"}', values: 0+15x60}
      - {series: 'gpu_unallocated_seconds_total{instance="a", gpu="3", uuid="g3"}', values: 0+45x60}
      # An unallocated GPU.
      - {series: 'gpu_unallocated_seconds_total{instance="a", gpu="4", uuid="g4"}', values: 0+60x60}
      - {series: 'gpu_unallocated_energy_joules_total{instance="a", gpu="4", uuid="g4"}', values: 0+4200x60}
    promql_expr_test:
      - eval_time: 60m
        expr: round(sum(panel{title="usage/GPU-hours (stat A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 3.25}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Busy share (stat A)"}) / sum(panel{title="usage/Busy share (stat Divisor)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 0.4}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Idle GPU-hours (stat A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 2.1}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Energy (stat A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 0.9}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Unallocated hours (stat A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 1.75}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Unallocated energy (stat A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 0.07}
      - eval_time: 60m
        expr: round(sum by (namespace) (panel{title="usage/By namespace (table A)"}), 0.001)
        exp_samples:
          - {labels: '{namespace="serving"}', value: 0.75}
          - {labels: '{namespace="notebooks"}', value: 0.5}
      - eval_time: 60m
        expr: round(sum by (namespace) (panel{title="usage/By namespace (table B)"}) / sum by (namespace) (panel{title="usage/By namespace (table Divisor)"}), 0.001)
        exp_samples:
          - {labels: '{namespace="serving"}', value: 1.6}
          - {labels: '{namespace="notebooks"}', value: 0}
      - eval_time: 60m
        expr: round(sum by (namespace) (panel{title="usage/By namespace (table C)"}), 0.001)
        exp_samples:
          - {labels: '{namespace="serving"}', value: 0.45}
          - {labels: '{namespace="notebooks"}', value: 0.05}
      - eval_time: 60m
        expr: round(sum by (user) (panel{title="usage/By user (table B)"}) / sum by (user) (panel{title="usage/By user (table Divisor)"}), 0.001)
        exp_samples:
          - {labels: '{user="ann"}', value: 0.2}
      - eval_time: 60m
        expr: round(sum by (account) (panel{title="usage/By account (table A)"}), 0.001)
        exp_samples:
          - {labels: '{account="physics"}', value: 2}
      - eval_time: 60m
        expr: round(sum(panel{title="usage/Power (timeseries A)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 900}
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="usage/Allocated and idle now (table A)"}), 0.001)
        exp_samples:
          - {labels: '{uuid="g0"}', value: 0.5}
          - {labels: '{uuid="g2"}', value: 1}
      - eval_time: 60m
        expr: round(sum by (pod, job_id) (panel{title="usage/Workloads by idle time (table A)"}), 0.001)
        exp_samples:
          - {labels: '{pod="idle"}', value: 0.5}
          - {labels: '{job_id="42"}', value: 1.6}
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="fleet/Allocated and idle (table A)"}), 0.001)
        exp_samples:
          - {labels: '{uuid="g0"}', value: 1}
          - {labels: '{uuid="g2"}', value: 1}
      - eval_time: 60m
        expr: round(sum(panel{title="fleet/GPUs in use (timeseries B)"}), 0.001)
        exp_samples:
          - {labels: '{}', value: 3.25}
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="node/Power by workload (timeseries A)"}), 0.001)
        exp_samples:
          - {labels: '{uuid="g0"}', value: 500}
          - {labels: '{uuid="g1"}', value: 300}
          - {labels: '{uuid="g2"}', value: 100}

  - name: a finished job's usage and mean clocks cover only its allocation period
    interval: 1m
    input_series:
      # Job 42 is allocated g0 (1400 MHz) and b1 (900 MHz) for 30 minutes, after which their clocks swap.
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", job_id="42", user="ann", account="physics"}', values: 1x30 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="g0", job_id="42", user="ann", account="physics"}', values: 0+60x30 1800x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="g0", job_id="42", user="ann", account="physics"}', values: 0+60x30 1800x9 stale}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0+60x60}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="g0"}', values: 0+84000e6x30 2574000e6+54000e6x29}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", job_id="42", user="ann", account="physics"}', values: 1x30 stale}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="1", uuid="b1", job_id="42", user="ann", account="physics"}', values: 0+60x30 1800x9 stale}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="1", uuid="b1", job_id="42", user="ann", account="physics"}', values: 0+60x30 1800x9 stale}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="1", uuid="b1"}', values: 0+60x60}
      - {series: 'gpu_busy_cycles_total{instance="b", gpu="1", uuid="b1"}', values: 0+54000e6x30 1704000e6+84000e6x29}
      # GPUs of other jobs, one with a lower clock.
      - {series: 'gpu_allocation_info{instance="c", gpu="0", uuid="c0", job_id="420"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="c", gpu="0", uuid="c0", job_id="420"}', values: 0+60x60}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="g2", job_id="421"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="g2", job_id="421"}', values: 0+60x60}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0+60x60}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="g2"}', values: 0+30000e6x60}
    promql_expr_test:
      - eval_time: 60m
        expr: round(sum by (instance) (panel{title="usage/$workload_nodes"}), 0.001)
        exp_samples:
          - {labels: '{instance="a"}', value: 1}
          - {labels: '{instance="b"}', value: 1}
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="usage/Slowest GPU (stat A)"}), 1)
        exp_samples:
          - {labels: '{uuid="b1"}', value: 900}
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="usage/Its GPUs (table A)"}), 1)
        exp_samples:
          - {labels: '{uuid="g0"}', value: 1400}
          - {labels: '{uuid="b1"}', value: 900}
      # The exact value is 0.5. increase() extrapolates at both ends of the series.
      - eval_time: 60m
        expr: round(sum by (uuid) (panel{title="usage/Its GPUs (table B)"}), 0.001)
        exp_samples:
          - {labels: '{uuid="g0"}', value: 0.502}
          - {labels: '{uuid="b1"}', value: 0.502}

  - name: only a workload with no working GPU is listed as stalled
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="0", uuid="a0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", job_id="42"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="0", uuid="b0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="0", uuid="b0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="b", gpu="0", uuid="b0", job_id="42"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", namespace="ml", pod="worker-0", container="main"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", namespace="ml", pod="worker-0", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="1", uuid="a1", namespace="ml", pod="worker-0", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="1", uuid="a1", namespace="ml", pod="worker-0", container="main"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="b", gpu="1", uuid="b1", namespace="ml", pod="worker-1", container="main"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="b", gpu="1", uuid="b1", namespace="ml", pod="worker-1", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="b", gpu="1", uuid="b1", namespace="ml", pod="worker-1", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="b", gpu="1", uuid="b1", namespace="ml", pod="worker-1", container="main"}', values: 0+0x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="2", uuid="a2", namespace="ml", pod="solo-1", container="main"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="a2", namespace="ml", pod="solo-1", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="2", uuid="a2", namespace="ml", pod="solo-1", container="main"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="2", uuid="a2", namespace="ml", pod="solo-1", container="main"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="3", uuid="a3", container="hung"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="3", uuid="a3", container="hung"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="3", uuid="a3", container="hung"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="3", uuid="a3", container="hung"}', values: 0+60x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="4", uuid="a4", container="working"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="4", uuid="a4", container="working"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="4", uuid="a4", container="working"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="4", uuid="a4", container="working"}', values: 0+0x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="5", uuid="a5", namespace="serving", pod="persistent"}', values: 1x20}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="5", uuid="a5", namespace="serving", pod="persistent"}', values: 0+60x20}
      - {series: 'gpu_workload_busy_seconds_total{instance="a", gpu="5", uuid="a5", namespace="serving", pod="persistent"}', values: 0+60x20}
      - {series: 'gpu_workload_stalled_seconds_total{instance="a", gpu="5", uuid="a5", namespace="serving", pod="persistent"}', values: 0+60x20}
      - {series: 'namespace:stall_alert:exempt{namespace="serving"}', values: 1x20}
    promql_expr_test:
      - eval_time: 10m
        expr: count by (instance, problem) (panel{title="fleet/Problems (table Stalled)"})
        exp_samples:
          - {labels: '{instance="a", problem="job 42 has stalled"}', value: 1}
          - {labels: '{instance="b", problem="job 42 has stalled"}', value: 1}
          - {labels: '{instance="a", problem="pod ml/solo has stalled"}', value: 1}
          - {labels: '{instance="a", problem="container hung on a has stalled"}', value: 1}
      - eval_time: 10m
        expr: count by (workload) (ALERTS{alertname="GpuJobStalled"})
        exp_samples:
          - {labels: '{workload="job 42"}', value: 1}
          - {labels: '{workload="pod ml/solo"}', value: 1}
          - {labels: '{workload="container hung on a"}', value: 1}

  - name: the canary is compared with the busy GPUs of the same model
    interval: 1m
    input_series:
      - {series: 'gpuwarden_build_info{instance="a", exporter_pod="gpuwarden-canary-x7k2p"}', values: 1x20}
      - {series: 'gpu_info{instance="a", gpu="0", uuid="a0", name="H100"}', values: 1x20}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="a0"}', values: 0+60x20}
      - {series: 'gpu_energy_joules_total{instance="a", gpu="0", uuid="a0"}', values: 0+12000x20}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", namespace="serving", pod="vllm-a"}', values: 1x20}
      - {series: 'gpu_workload_energy_joules_total{instance="a", gpu="0", uuid="a0", namespace="serving", pod="vllm-a"}', values: 0+12000x20}
      - {series: 'vllm:generation_tokens_total{instance="pod-a:8000", namespace="serving", pod="vllm-a"}', values: 0+48000x20}
      # A canary pod is on standby beside this node's own, for 15 minutes.
      - {series: 'gpuwarden_build_info{instance="b", exporter_pod="gpuwarden-4fj9s"}', values: 1x20}
      - {series: 'gpu_info{instance="b", gpu="0", uuid="b0", name="H100"}', values: 1x20}
      - {series: 'gpu_busy_seconds_total{instance="b", gpu="0", uuid="b0"}', values: 0+48x20}
      - {series: 'gpu_energy_joules_total{instance="b", gpu="0", uuid="b0"}', values: 0+14400x20}
      - {series: 'gpu_allocation_info{instance="b", gpu="0", uuid="b0", namespace="serving", pod="vllm-b"}', values: 1x20}
      - {series: 'gpu_workload_energy_joules_total{instance="b", gpu="0", uuid="b0", namespace="serving", pod="vllm-b"}', values: 0+14400x20}
      - {series: 'vllm:generation_tokens_total{instance="pod-b:8000", namespace="serving", pod="vllm-b"}', values: 0+28800x20}
      - {series: 'gpuwarden_build_info{instance="b", exporter_pod="gpuwarden-canary-m2c8d"}', values: 1x15 stale}
      - {series: 'gpuwarden_standby{instance="b", exporter_pod="gpuwarden-canary-m2c8d"}', values: 1x15 stale}
      # Stalled, idle, and another model.
      - {series: 'gpu_info{instance="e", gpu="0", uuid="e0", name="H100"}', values: 1x20}
      - {series: 'gpu_busy_seconds_total{instance="e", gpu="0", uuid="e0"}', values: 0+60x20}
      - {series: 'gpu_stalled_seconds_total{instance="e", gpu="0", uuid="e0"}', values: 0+60x20}
      - {series: 'gpu_energy_joules_total{instance="e", gpu="0", uuid="e0"}', values: 0+7800x20}
      - {series: 'gpuwarden_build_info{instance="c", exporter_pod="gpuwarden-9tq5w"}', values: 1x20}
      - {series: 'gpu_info{instance="c", gpu="0", uuid="c0", name="H100"}', values: 1x20}
      - {series: 'gpu_busy_seconds_total{instance="c", gpu="0", uuid="c0"}', values: 0+1x20}
      - {series: 'gpu_energy_joules_total{instance="c", gpu="0", uuid="c0"}', values: 0+4200x20}
      - {series: 'gpuwarden_build_info{instance="d", exporter_pod="gpuwarden-b6n4z"}', values: 1x20}
      - {series: 'gpu_info{instance="d", gpu="0", uuid="d0", name="L4"}', values: 1x20}
      - {series: 'gpu_busy_seconds_total{instance="d", gpu="0", uuid="d0"}', values: 0+60x20}
      - {series: 'gpu_energy_joules_total{instance="d", gpu="0", uuid="d0"}', values: 0+4000x20}
    promql_expr_test:
      - eval_time: 14m
        expr: round(sum(panel{title="clocks/Energy for each busy second (timeseries A)"}), 0.01)
        exp_samples:
          - {labels: '{}', value: 200}
      - eval_time: 14m
        expr: round(sum(panel{title="clocks/Energy for each busy second (timeseries B)"}), 0.01)
        exp_samples:
          - {labels: '{}', value: 300}
      - eval_time: 20m
        expr: round(sum(panel{title="dashboards.md/0"}), 0.01)
        exp_samples:
          - {labels: '{}', value: 200}
      - eval_time: 20m
        expr: round(sum(panel{title="dashboards.md/1"}), 0.01)
        exp_samples:
          - {labels: '{}', value: 0.25}

  - name: usage by label and FLOP efficiency
    interval: 1m
    input_series:
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="a0", namespace="ml", pod="train"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="0", uuid="a0", namespace="ml", pod="train"}', values: 0+60x60}
      - {series: 'gpu_workload_tensor_peak_seconds_total{instance="a", gpu="0", uuid="a0", namespace="ml", pod="train"}', values: 0+36x60}
      - {series: 'gpu_workload_labels_info{instance="a", namespace="ml", pod="train", label_team="vision"}', values: 1x60}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="a1", namespace="ml", pod="test"}', values: 1x60}
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="1", uuid="a1", namespace="ml", pod="test"}', values: 0+30x60}
      - {series: 'gpu_workload_labels_info{instance="a", namespace="ml", pod="test"}', values: 1x60}
      # A deleted pod, whose two exporters give it two label series.
      - {series: 'gpu_workload_allocated_seconds_total{instance="a", gpu="2", uuid="a2", namespace="ml", pod="deleted"}', values: 0+60x30 1800x9 stale}
      - {series: 'gpu_workload_labels_info{instance="a", exporter_pod="old", namespace="ml", pod="deleted", label_team="vision"}', values: 1x20 stale}
      - {series: 'gpu_workload_labels_info{instance="a", exporter_pod="new", namespace="ml", pod="deleted", label_team="vision"}', values: _x20 1x19 stale}
    promql_expr_test:
      - eval_time: 60m
        expr: round(sum by (label) (panel{title="usage/By pod label $pod_label (table A)"}), 0.1)
        exp_samples:
          - {labels: '{label="vision"}', value: 1.5}
          - {labels: '{label="(not set)"}', value: 0.5}
      - eval_time: 60m
        expr: round(sum by (pod) (panel{title="usage/Running workloads (table D)"}), 0.01)
        exp_samples:
          - {labels: '{pod="train"}', value: 0.6}
