# Tests the alerts for health states and fault sources.
# Each ALERTS query matches all firing alerts, so an unexpected alert fails the test.
rule_files: [../gpuwarden.rules.yaml]
evaluation_interval: 1m
tests:
  - name: a memory fault with ECC errors, a reset request and four XIDs fires one alert
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x4 1x35}
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="degraded"}', values: 0x40}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="uncorrectable_memory", severity="failed", action="reset"}', values: _x5 1x35}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="reset_required", severity="failed", action="reset"}', values: _x6 1x34}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="repair_pending", severity="degraded", action="reset"}', values: _x6 1x34}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="contained_memory_error", severity="degraded", action="restart_workload"}', values: _x5 1x14 stale}
      - {series: 'gpu_ecc_errors_total{instance="a", gpu="0", uuid="g0", severity="uncorrectable"}', values: 0x4 2x35}
      - {series: 'gpu_recovery_action_info{instance="a", gpu="0", uuid="g0", action="gpu_reset"}', values: _x6 1x34}
      - {series: 'gpu_row_remap_pending{instance="a", gpu="0", uuid="g0"}', values: 0x5 1x34}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="0", uuid="g0", xid="48"}', values: _x5 290x35}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="0", uuid="g0", xid="63"}', values: _x5 290x35}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="0", uuid="g0", xid="94"}', values: _x5 290x35}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="0", uuid="g0", xid="154"}', values: _x5 290x35}
      # The fault terminates one pod, and another pod is allocated the GPU.
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="ml", pod="train-0", container="main"}', values: 1x4 stale}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="ml", pod="next", container="main"}', values: _x8 1x32}
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuFailed, exp_alerts: []}
      - eval_time: 5m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: uncorrectable_memory. Action: reset.'
              description: 'Affected: pod ml/train-0.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
      - eval_time: 40m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: reset_required, uncorrectable_memory. Action: reset.'
              description: 'Affected: pod ml/train-0.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
    promql_expr_test:
      # Expect a single ALERTS series with no gap.
      - eval_time: 40m
        expr: count_over_time(ALERTS[1h])
        exp_samples:
          - {labels: '{alertname="GpuFailed", alertstate="firing", severity="critical", instance="a", gpu="0", uuid="g0"}', value: 36}

  - name: GpuFailed annotations list the highest-ranked action and deduplicated workloads
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 1x10}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="firmware_error", severity="failed", action="reset"}', values: 1x10}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="lost", severity="failed", action="reboot"}', values: _x2 1x8}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="pcie_fatal", severity="failed", action="check_hardware"}', values: _x4 1x6}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="remap_failed", severity="failed", action="replace"}', values: _x6 1x4}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="ml", pod="b", container="one"}', values: 1x10}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="ml", pod="b", container="two"}', values: 1x10}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", namespace="ml", pod="a", container="one"}', values: 1x10}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", job_id="42"}', values: 1x10}
      - {series: 'gpu_allocation_info{instance="a", gpu="1", uuid="g1", job_id="43"}', values: 1x10}
    alert_rule_test:
      - eval_time: 3m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: firmware_error, lost. Action: reboot.'
              description: 'Affected: job 42, pod ml/a, pod ml/b.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
      - eval_time: 5m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: firmware_error, lost, pcie_fatal. Action: check_hardware.'
              description: 'Affected: job 42, pod ml/a, pod ml/b.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
      - eval_time: 7m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: firmware_error, lost, pcie_fatal, remap_failed. Action: replace.'
              description: 'Affected: job 42, pod ml/a, pod ml/b.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed

  - name: label values are escaped in annotation templates
    interval: 1m
    input_series:
      - {series: 'gpu_fault_info{instance="a\"} or vector(1) #\\", gpu="0", uuid="g0", fault="lost", severity="failed", action="reboot"}', values: 1x5}
      - {series: 'gpu_allocation_info{instance="a\"} or vector(1) #\\", gpu="0", uuid="g0", namespace="%s", pod="{{ $value }}"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: 'a"} or vector(1) #\', gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a"} or vector(1) #\ has failed: lost. Action: reboot.'
              description: 'Affected: pod %s/{{ $value }}.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed

  - name: GpuFailed keeps firing for 30m after the exporter stops
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0 0 1 stale}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="lost", severity="failed", action="reboot"}', values: _ _ 1 stale}
    alert_rule_test:
      - eval_time: 31m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: lost. Action: reboot.'
              description: 'Affected: no known pod or job.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
      - {eval_time: 33m, alertname: GpuFailed, exp_alerts: []}

  - name: GpuFailed outlasts the outage of its node or driver, and still names the fault and the container
    interval: 1m
    input_series:
      - {series: 'up{job="gpuwarden", instance="a"}', values: 1 1 1 0x86 1x20}
      - {series: 'gpu_health_state{job="gpuwarden", instance="a", gpu="0", uuid="g0", state="failed"}', values: 0 0 1 stale _x86 0x20}
      - {series: 'gpu_fault_info{job="gpuwarden", instance="a", gpu="0", uuid="g0", fault="lost", severity="failed", action="reboot"}', values: _ _ 1 stale}
      - {series: 'gpu_allocation_info{job="gpuwarden", instance="a", gpu="0", uuid="g0", container="train"}', values: 1 1 1 stale}
      # The driver is down for an hour, and the card is then replaced.
      - {series: 'gpuwarden_backend_up{job="gpuwarden", instance="b", backend="nvidia"}', values: 1 1 1 0x59 1x40}
      - {series: 'gpu_health_state{job="gpuwarden", instance="b", gpu="0", uuid="b0", state="failed"}', values: 0 0 1 stale}
      - {series: 'gpu_fault_info{job="gpuwarden", instance="b", gpu="0", uuid="b0", fault="lost", severity="failed", action="reboot"}', values: _ _ 1 stale}
    alert_rule_test:
      - eval_time: 92m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, job: gpuwarden, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: lost. Action: reboot.'
              description: 'Affected: container train.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
      - {eval_time: 92m, alertname: GpuwardenDown, exp_alerts: []}
      - {eval_time: 96m, alertname: GpuFailed, exp_alerts: []}
    promql_expr_test:
      - eval_time: 60m
        expr: count by (uuid) (ALERTS{alertname="GpuFailed"})
        exp_samples:
          - {labels: '{uuid="g0"}', value: 1}
          - {labels: '{uuid="b0"}', value: 1}

  - name: GpuFailed stays resolved during an exporter outage after a reset
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 1x4 0x9 stale}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="firmware_error", severity="failed", action="reset"}', values: 1x4 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuFailed, exp_alerts: []}
      - {eval_time: 20m, alertname: GpuFailed, exp_alerts: []}
    promql_expr_test:
      - eval_time: 8m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuFailed", severity="critical", uuid="g0"}', value: 1}

  - name: only a persistent hang fires GpuFailed, as one continuous alert
    interval: 1m
    input_series:
      # Transient.
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x4 1 1 0x4 1 0x20}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="hung", severity="failed", action="reset"}', values: _x5 1 1 stale _x4 1 stale}
      # Transient, in the GPU's first scrape.
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="failed"}', values: _x5 1 0x20}
      - {series: 'gpu_fault_info{instance="a", gpu="1", uuid="g1", fault="fabric_failed", severity="failed", action="check_hardware"}', values: _x5 1 stale}
      # Persistent, with a 2-minute gap.
      - {series: 'gpu_health_state{instance="a", gpu="2", uuid="g2", state="failed"}', values: 0x4 1x4 0 0 1x20}
      - {series: 'gpu_fault_info{instance="a", gpu="2", uuid="g2", fault="hung", severity="failed", action="reset"}', values: _x5 1x4 stale _ 1x20}
    alert_rule_test:
      - {eval_time: 6m, alertname: GpuFailed, exp_alerts: []}
    promql_expr_test:
      - eval_time: 20m
        expr: sum by (uuid) (count_over_time(ALERTS{alertname=~".+", alertstate="firing"}[2h]))
        exp_samples:
          - {labels: '{uuid="g2"}', value: 14}

  - name: a thermal limit, an initialization failure or a recovery timeout of 1 minute does not fire GpuFailed
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x4 1 0x10}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="thermal_limit_exceeded", severity="failed", action="check_hardware"}', values: _x5 1 stale}
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="failed"}', values: 0x4 1 0x10}
      - {series: 'gpu_fault_info{instance="a", gpu="1", uuid="g1", fault="initialization_failed", severity="failed", action="reset"}', values: _x5 1 stale}
      - {series: 'gpu_health_state{instance="a", gpu="2", uuid="g2", state="failed"}', values: 0x4 1 0x10}
      - {series: 'gpu_fault_info{instance="a", gpu="2", uuid="g2", fault="recovery_timed_out", severity="failed", action="reset"}', values: _x5 1 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: GpuFailed, exp_alerts: []}

  - name: recurring 1-minute failures fire GpuFailed
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x15 1 0 1 0 1 0 1 0 1 0 1 0}
    alert_rule_test:
      - {eval_time: 21m, alertname: GpuFailed, exp_alerts: []}
    promql_expr_test:
      - eval_time: 27m
        expr: count by (alertname, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuFailed", uuid="g0"}', value: 1}

  - name: a link that is down for a minute after a slow reboot does not fire GpuFailed
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x15 stale _x11 1 0x10}
    promql_expr_test:
      - {eval_time: 35m, expr: 'count_over_time(ALERTS{alertname="GpuFailed"}[1h])', exp_samples: []}

  - name: GpuDegraded fires for persistent or recurring faults only
    interval: 1m
    input_series:
      # Persistent.
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="degraded"}', values: 0 1x40}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="thermal_slowdown", severity="degraded", action="check_hardware"}', values: _ 1x40}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="repair_pending", severity="degraded", action="reset"}', values: _ 1x40}
      - {series: 'gpu_allocation_info{instance="a", gpu="0", uuid="g0", job_id="42"}', values: 1x3 stale}
      # Recurring: degraded for 1 minute in every 4.
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="degraded"}', values: 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0 0 1 0 0}
      # A single 2-minute slowdown.
      - {series: 'gpu_health_state{instance="a", gpu="2", uuid="g2", state="degraded"}', values: 0 1 1 0x40}
      # A burst of errors, whose fault stays active for 15 minutes.
      - {series: 'gpu_health_state{instance="a", gpu="3", uuid="g3", state="degraded"}', values: 0 1x14 0x30}
      # Healthy: an application XID, lifetime ECC errors and power capping.
      - {series: 'gpu_health_state{instance="a", gpu="4", uuid="g4", state="degraded"}', values: 0x40}
      - {series: 'gpu_health_state{instance="a", gpu="4", uuid="g4", state="ok"}', values: 1x40}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="4", uuid="g4", xid="31"}', values: _ 50x40}
      - {series: 'gpu_ecc_lifetime_errors_total{instance="a", gpu="4", uuid="g4", severity="uncorrectable"}', values: 3x40}
      - {series: 'gpu_clock_event_active{instance="a", gpu="4", uuid="g4", reason="sw_power_cap"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuDegraded, exp_alerts: []}
      - eval_time: 40m
        alertname: GpuDegraded
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a is degraded: repair_pending, thermal_slowdown. Action: check_hardware.'
              description: 'Affected: job 42.'
              runbook: docs/alerts.md#gpudegraded
              runbook_url: docs/alerts.md#gpudegraded
    promql_expr_test:
      - eval_time: 30m
        expr: sum by (uuid) (count_over_time(ALERTS{alertname=~".+", alertstate="firing"}[2h]))
        exp_samples:
          - {labels: '{uuid="g0"}', value: 20}
          - {labels: '{uuid="g1"}', value: 20}
          - {labels: '{uuid="g3"}', value: 10}

  - name: GpuFailed replaces GpuDegraded when a degraded GPU fails
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="degraded"}', values: 1x14 0x10}
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="failed"}', values: 0x14 1x10}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="link_errors", severity="degraded", action="check_hardware"}', values: 1x25}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="link_failure", severity="failed", action="reset"}', values: _x15 1x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: GpuFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gpu: "0", uuid: g0}
            exp_annotations:
              summary: 'GPU 0 on a has failed: link_failure. Action: reset.'
              description: 'Affected: no known pod or job.'
              runbook: docs/alerts.md#gpufailed
              runbook_url: docs/alerts.md#gpufailed
    promql_expr_test:
      - eval_time: 14m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuDegraded", severity="warning", uuid="g0"}', value: 1}
      - eval_time: 15m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuFailed", severity="critical", uuid="g0"}', value: 1}

  - name: thermal_slowdown suppresses GpuStraggler, but repair_pending does not
    interval: 1m
    input_series:
      - {series: 'gpu_up{instance="a", gpu="0", uuid="g0"}', values: 1x30}
      - {series: 'gpu_info{instance="a", gpu="0", uuid="g0", name="H100"}', values: 1x30}
      - {series: 'gpu_utilization_ratio{instance="a", gpu="0", uuid="g0"}', values: 1x30}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="0", uuid="g0"}', values: 0+60x30}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="0", uuid="g0"}', values: 0+54000e6x30}
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="degraded"}', values: 1x30}
      - {series: 'gpu_fault_info{instance="a", gpu="0", uuid="g0", fault="thermal_slowdown", severity="degraded", action="check_hardware"}', values: 1x30}
      - {series: 'gpu_up{instance="a", gpu="1", uuid="g1"}', values: 1x30}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="g1", name="H100"}', values: 1x30}
      - {series: 'gpu_utilization_ratio{instance="a", gpu="1", uuid="g1"}', values: 1x30}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="1", uuid="g1"}', values: 0+60x30}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="1", uuid="g1"}', values: 0+54000e6x30}
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="degraded"}', values: 1x30}
      - {series: 'gpu_fault_info{instance="a", gpu="1", uuid="g1", fault="repair_pending", severity="degraded", action="reset"}', values: 1x30}
      - {series: 'gpu_up{instance="a", gpu="2", uuid="g2"}', values: 1x30}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="g2", name="H100"}', values: 1x30}
      - {series: 'gpu_utilization_ratio{instance="a", gpu="2", uuid="g2"}', values: 1x30}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="2", uuid="g2"}', values: 0+60x30}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="2", uuid="g2"}', values: 0+118800e6x30}
      - {series: 'gpu_up{instance="a", gpu="3", uuid="g3"}', values: 1x30}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="g3", name="H100"}', values: 1x30}
      - {series: 'gpu_utilization_ratio{instance="a", gpu="3", uuid="g3"}', values: 1x30}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="3", uuid="g3"}', values: 0+60x30}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="3", uuid="g3"}', values: 0+118800e6x30}
      - {series: 'gpu_up{instance="a", gpu="4", uuid="g4"}', values: 1x30}
      - {series: 'gpu_info{instance="a", gpu="4", uuid="g4", name="H100"}', values: 1x30}
      - {series: 'gpu_utilization_ratio{instance="a", gpu="4", uuid="g4"}', values: 1x30}
      - {series: 'gpu_busy_seconds_total{instance="a", gpu="4", uuid="g4"}', values: 0+60x30}
      - {series: 'gpu_busy_cycles_total{instance="a", gpu="4", uuid="g4"}', values: 0+118800e6x30}
    promql_expr_test:
      - eval_time: 25m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuDegraded", severity="warning", uuid="g0"}', value: 1}
          - {labels: '{alertname="GpuDegraded", severity="warning", uuid="g1"}', value: 1}
          - {labels: '{alertname="GpuStraggler", severity="warning", uuid="g1"}', value: 1}

  - name: GpuHealthUnknown fires unless the GPU is runtime-suspended
    interval: 1m
    input_series:
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="unknown"}', values: 1x20}
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="unknown"}', values: 1x20}
      - {series: 'gpu_asleep{instance="a", gpu="1", uuid="g1"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuHealthUnknown, exp_alerts: []}
    promql_expr_test:
      - eval_time: 16m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuHealthUnknown", severity="warning", uuid="g0"}', value: 1}

  - name: GpuFaultsUnwatched fires only if a fault source is expected
    interval: 1m
    input_series:
      # NVIDIA, with no events from the start.
      - {series: 'gpu_health_state{instance="a", gpu="0", uuid="g0", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="0", uuid="g0", vendor="nvidia", virtualization="none"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="0", uuid="g0", source="events"}', values: 0x70}
      # AMD, where the kernel log becomes unreadable.
      - {series: 'gpu_health_state{instance="a", gpu="1", uuid="g1", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="1", uuid="g1", vendor="amd"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="1", uuid="g1", source="kernel_log"}', values: 1x4 0x65}
      # NVIDIA, with one of two sources up.
      - {series: 'gpu_health_state{instance="a", gpu="2", uuid="g2", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="2", uuid="g2", vendor="nvidia", virtualization="none"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="2", uuid="g2", source="events"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="2", uuid="g2", source="kernel_log"}', values: 0x70}
      # AMD with the kernel log disabled (g3), and in a container that cannot read it (g4).
      - {series: 'gpu_health_state{instance="a", gpu="3", uuid="g3", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="g3", vendor="amd"}', values: 1x70}
      - {series: 'gpu_health_state{instance="a", gpu="4", uuid="g4", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="4", uuid="g4", vendor="amd"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="4", uuid="g4", source="kernel_log"}', values: 0x70}
      # A vGPU (g5), and a laptop GPU with runtime suspend (g6).
      - {series: 'gpu_health_state{instance="a", gpu="5", uuid="g5", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="5", uuid="g5", vendor="nvidia", virtualization="vgpu"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="5", uuid="g5", source="events"}', values: 0x70}
      - {series: 'gpu_health_state{instance="a", gpu="6", uuid="g6", state="ok"}', values: 1x70}
      - {series: 'gpu_info{instance="a", gpu="6", uuid="g6", vendor="nvidia"}', values: 1x70}
      - {series: 'gpu_asleep{instance="a", gpu="6", uuid="g6"}', values: 0x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="6", uuid="g6", source="events"}', values: 0x70}
      # An unreadable GPU.
      - {series: 'gpu_health_state{instance="a", gpu="7", uuid="g7", state="ok"}', values: 1 0x69}
      - {series: 'gpu_info{instance="a", gpu="7", uuid="g7", vendor="nvidia"}', values: 1x70}
      - {series: 'gpu_fault_source_up{instance="a", gpu="7", uuid="g7", source="events"}', values: 1 0x69}
    alert_rule_test:
      - {eval_time: 14m, alertname: GpuFaultsUnwatched, exp_alerts: []}
    promql_expr_test:
      - eval_time: 21m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuFaultsUnwatched", severity="warning", uuid="g0"}', value: 1}
          - {labels: '{alertname="GpuFaultsUnwatched", severity="warning", uuid="g1"}', value: 1}
      - eval_time: 70m
        expr: count by (alertname, severity, uuid) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GpuFaultsUnwatched", severity="warning", uuid="g0"}', value: 1}
          - {labels: '{alertname="GpuFaultsUnwatched", severity="warning", uuid="g1"}', value: 1}
